//! Records of a new kind, through the public API.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::*;
use crate::base::clock;
use crate::store::{Collection, Record, RecordStore, RestoreReport, StoreBackup};

const MINUTE: Duration = Duration::from_secs(60);
const OLD_SECRET: &[u8] = &[1; 32];
const NEW_SECRET: &[u8] = &[2; 32];

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
struct Note {
    text: String,
    owner: Option<String>,
    until: Option<SystemTime>,
}

impl Record for Note {
    const KIND: &'static str = "note";

    fn expires_at(&self) -> Option<SystemTime> {
        self.until
    }

    fn owner(&self) -> Option<String> {
        self.owner.clone()
    }
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct ApiKey(String);

impl Record for ApiKey {
    const KIND: &'static str = "note-key";
    const SEALED: bool = true;

    fn owner(&self) -> Option<String> {
        Some("ada".into())
    }
}

fn note_of(owner: &str) -> Note {
    Note {
        owner: Some(owner.into()),
        ..Note::default()
    }
}

fn expiring(owner: &str, lifetime: Duration) -> Note {
    Note {
        until: Some(clock::now() + lifetime),
        ..note_of(owner)
    }
}

/// Opens the store as one more process would.
fn open(backend: &MemoryBackend) -> (RecordStore, Collection<Note>) {
    let store = RecordStore::new(backend.table());
    let notes = store.collection();
    (store, notes)
}

async fn keys_of(notes: &Collection<Note>, owner: &str) -> Vec<String> {
    notes.of_owner(owner).await.unwrap().into_keys().collect()
}

async fn all_keys(notes: &Collection<Note>) -> Vec<String> {
    notes.list().await.unwrap().into_keys().collect()
}

async fn restore(store: &RecordStore, backup: &StoreBackup) -> [usize; 3] {
    let written = store.restore(backup, |_, _, _| false).await.unwrap();
    let RestoreReport {
        added,
        damaged,
        undecided,
        ..
    } = written.value;
    [added, damaged, undecided]
}

/// Returns the details of all findings, and whether none failed.
async fn diagnosis(store: &RecordStore) -> (String, bool) {
    let findings = store.diagnose().await;
    let is_healthy = findings.iter().all(|finding| finding.fix.is_none());
    let details: Vec<String> = findings.into_iter().map(|it| it.detail).collect();
    (details.join("\n"), is_healthy)
}

#[tokio::test(start_paused = true)]
async fn of_processes_that_race_to_insert_or_replace_a_record_one_wins() {
    let backend = MemoryBackend::default();
    let processes: Vec<_> = (0..5).map(|_| open(&backend).1).collect();
    let note = note_of("ada");
    let inserted = join_all(processes.iter().map(|notes| notes.insert("a", &note))).await;
    assert_eq!(inserted.iter().filter(|it| **it == Ok(true)).count(), 1);

    let mut read = processes[0].get("a").await.unwrap().unwrap();
    read.record.text = "changed".into();
    let replaced = join_all(processes.iter().map(|notes| notes.replace(&read))).await;
    let winners = replaced.into_iter().filter(|it| it.clone().unwrap().value);
    assert_eq!(winners.count(), 1);
    assert_eq!(processes[1].replace_quietly(&read).await, Ok(false));
}

#[tokio::test(start_paused = true)]
async fn a_cached_record_needs_no_round_trip_and_follows_other_processes() {
    let backend = MemoryBackend::default();
    let (store, here) = open(&backend);
    let (_, there) = open(&backend);
    assert_eq!(here.cached("a").await, Ok(None));
    there.insert("a", &note_of("ada")).await.unwrap();
    sleep(MINUTE / 60).await;
    assert!(here.cached("a").await.unwrap().is_some());
    backend.set_down(true);
    assert!(here.cached("a").await.unwrap().is_some());
    backend.set_down(false);

    let mut read = there.get("a").await.unwrap().unwrap();
    read.record.text = "changed".into();
    let changed = store.changed();
    assert!(there.replace(&read).await.unwrap().value);
    changed.await;
    assert_eq!(here.cached("a").await.unwrap().unwrap().text, "changed");

    let mut read = here.get("a").await.unwrap().unwrap();
    read.record.text = "quietly".into();
    assert_eq!(here.replace_quietly(&read).await, Ok(true));
    assert_eq!(here.cached("a").await.unwrap().unwrap().text, "quietly");

    backend.lose_replica();
    let revoked = here.revoke(["a", "a", "unknown"]).await.unwrap();
    assert!(revoked.unconfirmed.is_some());
    assert_eq!(revoked.value, ["a"]);
    assert_eq!(here.cached("a").await, Ok(None));
    assert_eq!(here.revoke(["a"]).await.unwrap().unconfirmed, None);
}

#[tokio::test(start_paused = true)]
async fn a_cached_record_ends_with_the_stale_grace() {
    let backend = MemoryBackend::default();
    let (store, notes) = open(&backend);
    drop(store.stale_grace(MINUTE).unwrap());
    notes.insert("a", &Note::default()).await.unwrap();
    sleep(MINUTE).await;
    notes.cached("a").await.unwrap();
    backend.set_down(true);
    sleep(MINUTE * 9 / 10).await;
    assert!(notes.cached("a").await.is_ok());
    sleep(MINUTE / 10).await;
    let error = notes.cached("a").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn an_expired_record_is_absent_at_once_and_deleted_by_the_next_sweep() {
    let backend = MemoryBackend::default();
    let (_, notes) = open(&backend);
    notes.insert("lasting", &note_of("ada")).await.unwrap();
    for key in ["a", "b", "c", "d", "e"] {
        notes
            .insert(key, &expiring("bob", 2 * MINUTE))
            .await
            .unwrap();
    }
    sleep(MINUTE * 3 / 2).await;
    assert!(notes.cached("a").await.unwrap().is_some());
    sleep(MINUTE).await;
    assert_eq!(notes.cached("a").await, Ok(None));
    assert_eq!(all_keys(&notes).await, ["lasting"]);
    assert_eq!(notes.revoke(["b"]).await.unwrap().value, [""; 0]);
    assert_eq!(notes.insert("c", &note_of("ada")).await, Ok(true));
    assert!(backend.snapshot().contains_key("note:a"));

    sleep(10 * MINUTE).await;
    let mut content = backend.snapshot();
    content.retain(|key, _| key.starts_with("note:") || key.starts_with("~owner:"));
    let expected = ["note:c", "note:lasting", "~owner:ada"];
    assert_eq!(Vec::from_iter(content.into_keys()), expected);
}

#[tokio::test(start_paused = true)]
async fn an_owners_records_are_found_without_reading_anyone_elses() {
    let backend = MemoryBackend::default();
    let (_, notes) = open(&backend);
    let processes = ["a", "b", "c"].map(|key| (key, open(&backend).1));
    let note = note_of("ada");
    let inserts = processes
        .iter()
        .map(|(key, notes)| notes.insert(key, &note));
    assert!(join_all(inserts).await.iter().all(|it| *it == Ok(true)));
    drop(processes);
    for number in 0..30 {
        let key = number.to_string();
        notes.insert(&key, &note_of("bob")).await.unwrap();
    }
    assert_eq!(keys_of(&notes, "ada").await, ["a", "b", "c"]);
    sleep(MINUTE * 3 / 2).await;

    let mut read = notes.get("b").await.unwrap().unwrap();
    read.record.owner = Some("cyd".into());
    assert!(notes.replace(&read).await.unwrap().value);
    drop(notes.revoke(["c"]).await.unwrap());
    let before = backend.calls();
    assert_eq!(keys_of(&notes, "ada").await, ["a"]);
    assert_eq!(backend.calls() - before, 2);
    assert_eq!(keys_of(&notes, "cyd").await, ["b"]);
    assert_eq!(backend.snapshot()["~owner:ada"], r#"["note:a"]"#);
}

#[tokio::test(start_paused = true)]
async fn processes_that_change_one_owners_index_at_once_all_succeed() {
    let backend = MemoryBackend::default();
    let processes = ["a", "b", "c"].map(|key| (key, open(&backend).1));
    for (key, notes) in &processes {
        notes.insert(key, &note_of("ada")).await.unwrap();
    }
    let moves = processes.iter().map(async |(key, notes)| {
        let mut read = notes.get(key).await.unwrap().unwrap();
        read.record.owner = Some("bob".into());
        notes.replace(&read).await.unwrap().value
    });
    assert_eq!(join_all(moves).await, [true; 3]);
    assert_eq!(
        backend.snapshot()["~owner:bob"],
        r#"["note:a","note:b","note:c"]"#
    );

    let revocations = processes
        .iter()
        .map(async |(key, notes)| notes.revoke([key]).await.unwrap().value);
    assert_eq!(join_all(revocations).await.concat(), ["a", "b", "c"]);
    let content = backend.snapshot();
    assert!(!content.keys().any(|key| key.starts_with("~owner:")));
}

#[tokio::test(start_paused = true)]
async fn a_table_that_was_rolled_back_is_not_swept() {
    let backend = MemoryBackend::default();
    let (_, notes) = open(&backend);
    notes
        .insert("expiring", &expiring("ada", 5 * MINUTE))
        .await
        .unwrap();
    notes.insert("revoked", &note_of("ada")).await.unwrap();
    let older = backend.snapshot();
    drop(notes.revoke(["revoked"]).await.unwrap());
    sleep(MINUTE / 2).await;
    backend.roll_back(&older);
    sleep(15 * MINUTE).await;
    let mut content = backend.snapshot();
    // The mark is the only write.
    assert!(content.remove("~lost").is_some());
    let mut expected = older;
    let writes: u64 = serde_json::from_slice(&expected[WRITE_COUNT_KEY]).unwrap();
    expected.insert(WRITE_COUNT_KEY.into(), (writes + 1).to_string().into());
    assert_eq!(content, expected);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_repairs_the_indexes_after_a_writer_that_keeps_none() {
    let backend = MemoryBackend::default();
    let text = r#"{"version":1,"owner":"ada","value":{"text":""}}"#;
    for key in ["note:kept", "note:deleted", "note:damaged"] {
        backend.set(key, text);
    }
    let (store, notes) = open(&backend);
    assert_eq!(keys_of(&notes, "ada").await.len(), 3);
    store.follow();
    sleep(MINUTE).await;
    assert!(backend.snapshot().contains_key("~head"));

    backend.unset("note:deleted");
    backend.set("note:added", text);
    backend.set("note:damaged", "{");
    sleep(11 * MINUTE).await;
    let expected = r#"["note:added","note:damaged","note:kept"]"#;
    assert_eq!(backend.snapshot()["~owner:ada"], expected);
    assert_eq!(keys_of(&notes, "ada").await, ["added", "kept"]);
}

#[tokio::test(start_paused = true)]
async fn following_an_empty_store_writes_nothing() {
    let backend = MemoryBackend::default();
    let (store, _) = open(&backend);
    store.follow();
    sleep(2 * MINUTE).await;
    assert_eq!(backend.snapshot(), Content::new());
}

#[tokio::test(start_paused = true)]
async fn after_a_flush_nothing_is_read_or_added_until_a_restore() {
    let backend = MemoryBackend::default();
    let (store, notes) = open(&backend);
    notes.insert("a", &note_of("ada")).await.unwrap();
    sleep(MINUTE / 60).await;
    notes.cached("a").await.unwrap();
    let backup = store.backup().await.unwrap();
    backend.flush();
    sleep(2 * MINUTE).await;
    let errors = [
        notes.cached("a").await.unwrap_err(),
        notes.get("a").await.unwrap_err(),
        notes.insert("b", &Note::default()).await.unwrap_err(),
    ];
    assert!(errors.iter().all(|it| it.kind() == ErrorKind::RolledBack));

    assert_eq!(restore(&store, &backup).await, [1, 0, 0]);
    assert!(notes.cached("a").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_restore_adds_what_was_lost_and_nothing_that_ended() {
    let backend = MemoryBackend::default();
    let (store, notes) = open(&backend);
    assert!(store.backup().await.unwrap().is_empty());
    for key in ["lost", "revoked", "on-trail", "changed"] {
        notes.insert(key, &note_of(key)).await.unwrap();
    }
    notes
        .insert("expired", &expiring("", MINUTE))
        .await
        .unwrap();
    backend.set("note:damaged", "{");
    backend.set("Not a kind:a", "{}");
    let backup = serde_json::to_string(&store.backup().await.unwrap()).unwrap();
    let backup: StoreBackup = serde_json::from_str(&backup).unwrap();
    assert!(!backup.is_empty());

    sleep(2 * MINUTE).await;
    backend.flush();
    let (store, notes) = open(&backend);
    notes.insert("changed", &note_of("new")).await.unwrap();
    notes.insert("revoked", &note_of("new")).await.unwrap();
    drop(notes.revoke(["revoked"]).await.unwrap());
    let on_trail = |kind: &str, key: &str, owner: Option<&str>| {
        (kind, key, owner) == ("note", "on-trail", Some("on-trail"))
    };
    let report = store.restore(&backup, on_trail).await.unwrap().value;
    assert_eq!([report.added, report.damaged, report.undecided], [1, 2, 0]);
    assert_eq!(all_keys(&notes).await, ["changed", "lost"]);
    assert_eq!(keys_of(&notes, "new").await, ["changed"]);
    assert_eq!(backend.snapshot()["~owner:lost"], r#"["note:lost"]"#);

    // An earlier release has deleted something, and the log cannot say what.
    backend.set("stamp", "1");
    assert_eq!(restore(&store, &backup).await, [0, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn restoring_and_revoking_take_a_few_round_trips_for_a_thousand_records() {
    let backend = MemoryBackend::default();
    let keys: Vec<String> = (0..1000).map(|number| number.to_string()).collect();
    for key in &keys {
        let text = format!(r#"{{"version":1,"owner":"{key}","value":{{"text":""}}}}"#);
        backend.set(&format!("note:{key}"), &text);
    }
    let (store, notes) = open(&backend);
    let backup = store.backup().await.unwrap();
    backend.flush();
    let before = backend.calls();
    assert_eq!(restore(&store, &backup).await, [1000, 0, 0]);
    assert_eq!(notes.revoke(&keys).await.unwrap().value.len(), 1000);
    assert!(backend.calls() - before < 20);
}

#[tokio::test(start_paused = true)]
async fn a_sealed_record_moves_to_a_new_secret_by_itself() {
    let backend = MemoryBackend::default();
    let with_secrets = |secret, previous| open(&backend).0.secret(secret, previous).unwrap();
    let store = with_secrets(OLD_SECRET, None);
    let key = ApiKey("hunter2".into());
    store.collection().insert("a", &key).await.unwrap();
    store
        .collection()
        .insert("a", &note_of("ada"))
        .await
        .unwrap();
    assert!(!format!("{:?}", backend.snapshot()).contains("hunter2"));
    assert_eq!(keys_of(&store.collection(), "ada").await, ["a"]);
    let healthy = ("in memory; note: 1; note-key: 1".to_owned(), true);
    assert_eq!(diagnosis(&store).await, healthy);

    store.collection::<ApiKey>().cached("a").await.unwrap();
    let store = store.secret(NEW_SECRET, None).unwrap();
    let error = store.collection::<ApiKey>().cached("a").await.unwrap_err();
    assert!(error.to_string().contains("previous_secret_file"));
    let (details, is_healthy) = diagnosis(&store).await;
    assert!(details.contains("1 are damaged, or sealed") && !is_healthy);

    let store = store.secret(NEW_SECRET, Some(OLD_SECRET)).unwrap();
    let (details, is_healthy) = diagnosis(&store).await;
    assert!(details.contains("1 still need previous_secret_file") && is_healthy);
    sleep(11 * MINUTE).await;
    assert_eq!(diagnosis(&store).await, healthy);
    let keys = with_secrets(NEW_SECRET, None).collection::<ApiKey>();
    assert_eq!(keys.get("a").await.unwrap().unwrap().record, key);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_forged_moved_damaged_or_too_new_is_refused_and_hides_no_other() {
    let backend = MemoryBackend::default();
    let store = open(&backend).0.secret(OLD_SECRET, None).unwrap();
    let keys = store.collection::<ApiKey>();
    keys.insert("good", &ApiKey("hunter2".into()))
        .await
        .unwrap();
    let good = String::from_utf8(backend.snapshot()["note-key:good"].to_vec()).unwrap();
    for (text, cause) in [
        (r#"{"version":1,"value":"forged"}"#, "is damaged"),
        (&good, "another secret"),
        ("{", "is damaged"),
        (r#"{"version":2}"#, "later release"),
    ] {
        backend.set("note-key:bad", text);
        let error = keys.get("bad").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Damaged);
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(keys.list().await.unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_too_large_or_has_no_secret_is_not_stored() {
    let backend = MemoryBackend::default();
    let (store, notes) = open(&backend);
    let of_size = |size| Note {
        text: "x".repeat(size),
        ..Note::default()
    };
    let errors = [
        notes.insert("a", &of_size(1 << 20)).await,
        store.collection().insert("a", &ApiKey(String::new())).await,
    ];
    for error in errors {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(notes.insert("a", &of_size(1_000_000)).await, Ok(true));
    let error = store.secret(OLD_SECRET, Some(&[0; 31])).unwrap_err();
    assert_eq!(error.setting(), "previous_secret_file");
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("records.sqlite");
    let db = rusqlite::Connection::open(&path).unwrap();
    db.execute_batch(include_str!("fixtures/records-1.sql"))
        .unwrap();
    for store in [RecordStore::open_read_only(&path), RecordStore::open(&path)] {
        let store = store.unwrap().secret(OLD_SECRET, None).unwrap();
        assert_eq!(keys_of(&store.collection(), "ada").await, ["a"]);
        let keys = store.collection::<ApiKey>().list().await.unwrap();
        assert_eq!(keys["a"], ApiKey("hunter2".into()));
        let backup = store.backup().await.unwrap();
        let empty = open(&MemoryBackend::default()).0;
        assert_eq!(restore(&empty, &backup).await, [2, 0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_tells_whether_its_backup_was_made_after_the_loss() {
    for is_after_loss in [false, true] {
        let backend = MemoryBackend::default();
        let store = RecordStore::new(backend.table());
        let notes = store.collection::<Note>();
        assert!(notes.insert("a", &note_of("ada")).await.unwrap());
        let mut backup = store.backup().await.unwrap();
        let older = backend.snapshot();
        assert_eq!(notes.revoke(["a"]).await.unwrap().value, ["a"]);
        backend.roll_back(&older);
        sleep(MINUTE).await;
        if is_after_loss {
            backup = store.backup().await.unwrap();
        }
        let written = store.restore(&backup, |_, _, _| false).await.unwrap();
        assert_eq!(written.value.is_backup_after_loss, is_after_loss);
    }
}
