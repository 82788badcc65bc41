//! The commands cover a kind of record that the gateway has never heard of.

use seatgate::store::{Collection, Record, RecordStore};

use super::*;

const NEW_SECRET: &str = "a-new-secret-of-at-least-thirty-two-bytes";

#[derive(serde::Deserialize, serde::Serialize)]
struct Locker {
    user: String,
    code: String,
}

impl Record for Locker {
    const KIND: &'static str = "locker";
    const SEALED: bool = true;

    fn owner(&self) -> Option<String> {
        Some(self.user.clone())
    }
}

impl Team {
    /// Starts a team in which alice and bob have a locker each, under their own name as its key.
    async fn with_lockers() -> Self {
        let team = Self::start("").await;
        for user in ["alice", "bob"] {
            let locker = Locker {
                user: user.to_owned(),
                code: format!("the code of {user}"),
            };
            assert!(team.lockers().insert(user, &locker).await.unwrap());
        }
        team
    }

    fn lockers(&self) -> Collection<Locker> {
        let secret = self.folder.read("seatgate.secret");
        let store = RecordStore::open(self.folder.path("records.sqlite")).unwrap();
        let store = store.secret(secret.trim().as_bytes(), None).unwrap();
        store.collection()
    }

    async fn codes(&self) -> Vec<String> {
        let lockers = self.lockers().list().await.unwrap();
        lockers.into_values().map(|locker| locker.code).collect()
    }
}

#[tokio::test]
async fn a_new_kind_of_record_is_backed_up_sealed_and_restored() {
    let mut team = Team::with_lockers().await;
    team.run("backup saved").await;
    let backup = std::fs::read(team.folder.path("saved")).unwrap();
    let backup = String::from_utf8_lossy(&backup);
    assert!(backup.contains(r#"{"formatVersion":2,"#) && !backup.contains("the code of"));

    team.lose(&["seatgate.toml", "saved", "audit.jsonl"]).await;
    let said = team.run("restore saved").await;
    assert!(said.contains("records: 2 restored"), "{said}");
    assert_eq!(team.codes().await, ["the code of alice", "the code of bob"]);
}

#[tokio::test]
async fn a_block_revokes_a_new_kind_of_record_for_good() {
    let mut team = Team::with_lockers().await;
    team.run("backup saved").await;
    team.run("user block --unseen bob").await;
    team.run("user unblock bob").await;
    assert_eq!(team.codes().await, ["the code of alice"]);
    let event = team.line("--event revocation --user bob").await;
    assert_eq!(event["kind"], "locker");

    team.lose(&["seatgate.toml", "saved", "audit.jsonl"]).await;
    team.run("restore saved").await;
    assert_eq!(team.codes().await, ["the code of alice"]);

    // A store that has gone back in time holds the record again.
    let revived = Locker {
        user: "bob".to_owned(),
        code: "revived".to_owned(),
    };
    assert!(team.lockers().insert("bob", &revived).await.unwrap());
    team.run("restore saved").await;
    assert_eq!(team.codes().await, ["the code of alice"]);
}

#[tokio::test]
async fn doctor_counts_a_new_kind_of_record_and_says_which_secret_it_needs() {
    let team = Team::with_lockers().await;
    team.folder.write("new.secret", NEW_SECRET);
    for (keys, finding) in [
        ("", "locker: 2"),
        (
            "secret_file = 'new.secret'\nprevious_secret_file = 'seatgate.secret'",
            "2 still need previous_secret_file",
        ),
        (
            "secret_file = 'new.secret'",
            "2 are damaged, or sealed under another secret",
        ),
    ] {
        team.folder.configure(&team.config(keys, ""));
        let report = team.attempt("doctor").await.stdout;
        assert!(report.contains(finding), "{report}");
    }
}

#[tokio::test]
async fn without_records_no_command_makes_their_file_and_a_backup_keeps_format_1() {
    let team = Team::start("").await;
    for line in ["backup saved", "user block ci", "restore saved"] {
        team.run(line).await;
    }
    assert!(!team.folder.path("records.sqlite").exists());
    let backup = std::fs::read(team.folder.path("saved")).unwrap();
    assert!(String::from_utf8_lossy(&backup).contains(r#"{"formatVersion":1,"#));
}

#[tokio::test]
async fn doctor_reports_a_store_of_records_that_was_emptied() {
    let team = Team::with_lockers().await;
    let witness = team.lockers();
    assert!(witness.cached("alice").await.unwrap().is_some());
    for end in ["", "-wal", "-shm"] {
        _ = std::fs::remove_file(team.folder.path(&format!("records.sqlite{end}")));
    }
    eventually("the witness has let go of the file", async || {
        witness.get("alice").await.is_err()
    })
    .await;
    assert!(team.codes().await.is_empty());
    eventually("doctor reports the loss", async || {
        let report = team.attempt("doctor").await.stdout;
        report.contains("no gateway trusts it")
    })
    .await;
}
