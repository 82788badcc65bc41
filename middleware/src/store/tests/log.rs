//! What the change log says of a table's past.

use std::time::Duration;

use futures_util::future::join_all;

use super::*;
use crate::base::clock;
use crate::store::log::{CLOCK_SKEW, Change, HEAD_KEY, LOG_LENGTH, Position, Progress, entry_key};

const ANY_KEY: Progress = Progress::Advanced(Change::AnyKey);

/// A table that has had one announced write, and its position after that.
async fn begun() -> (MemoryBackend, Table, Position) {
    let backend = MemoryBackend::default();
    let table = backend.table();
    announce(&table, "first", "1").await;
    let position = table.position().await.unwrap();
    (backend, table, position)
}

/// Returns the progress since `known`, after checking that a guarded read agrees with it.
async fn since(table: &Table, known: &Position) -> Progress {
    let now = table.position().await.unwrap();
    let progress = table.progress(known, &now).await.unwrap();
    let keys = vec!["first".to_owned()];
    let read = table.read_unless_rolled_back(known, keys.clone()).await;
    match read.unwrap() {
        Some(values) => {
            assert_ne!(progress, Progress::RolledBack);
            assert_eq!(values, table.read(keys).await.unwrap());
        }
        None => assert_eq!(progress, Progress::RolledBack),
    }
    progress
}

fn keys(keys: &[&str]) -> Progress {
    Progress::Advanced(Change::Keys(keys.iter().map(|&key| key.into()).collect()))
}

async fn announce_times(table: &Table, times: u64) {
    for number in 0..times {
        announce(table, "busy", &number.to_string()).await;
    }
}

async fn announced_since(table: &Table, time: u64) -> Option<Vec<String>> {
    let mut keys = Vec::from_iter(table.keys_announced_since(time).await.unwrap()?);
    keys.sort();
    Some(keys)
}

#[tokio::test]
async fn it_names_the_keys_that_announced_writes_changed_and_no_others() {
    let (_, table, known) = begun().await;
    assert_eq!(since(&table, &known).await, Progress::Unchanged);
    write_quietly(&table, "quiet", "1").await;
    assert_eq!(since(&table, &known).await, Progress::Unchanged);

    announce(&table, "a", "1").await;
    let condition = swap("quiet", Some("1"), Some("1"));
    let swaps = vec![condition, swap("b", None, Some("1"))];
    assert!(table.announce(swaps).await.unwrap().done().is_some());
    assert_eq!(since(&table, &known).await, keys(&["a", "b"]));
}

#[tokio::test]
async fn a_conflict_writes_nothing_and_names_its_key() {
    let (backend, table, _) = begun().await;
    let before = backend.snapshot();
    let swaps = vec![swap("a", None, Some("1")), swap("first", None, Some("2"))];
    let outcome = table.announce(swaps).await.unwrap();
    assert!(matches!(outcome, Outcome::Conflict(key) if key == "first"));
    assert_eq!(backend.snapshot(), before);
}

#[tokio::test(start_paused = true)]
async fn processes_that_announce_at_once_all_get_into_the_log() {
    let (backend, table, known) = begun().await;
    let names = ["a", "b", "c", "d", "e"];
    join_all(names.map(async |name| announce(&backend.table(), name, "1").await)).await;
    let Progress::Advanced(Change::Keys(mut logged)) = since(&table, &known).await else {
        panic!("the log has a gap");
    };
    logged.sort();
    assert_eq!(logged, names);
}

#[tokio::test]
async fn a_table_without_a_stamp_is_untracked_until_its_first_announced_write() {
    let table = MemoryBackend::default().table();
    let empty = table.position().await.unwrap();
    let untracked = Progress::Advanced(Change::Untracked);
    assert_eq!(since(&table, &empty).await, untracked);

    table.begin_log().await.unwrap();
    assert_eq!(since(&table, &empty).await, ANY_KEY);
    let begun = table.position().await.unwrap();
    table.begin_log().await.unwrap();
    assert_eq!(since(&table, &begun).await, Progress::Unchanged);
}

#[tokio::test]
async fn a_lost_announced_write_is_a_rollback_however_many_writes_follow() {
    let (backend, table, _) = begun().await;
    let older = backend.snapshot();
    announce(&table, "revocation", "1").await;
    let known = table.position().await.unwrap();
    let newest = backend.snapshot();

    for lost in [older, Content::new()] {
        backend.roll_back(&lost);
        for _ in 0..4 {
            assert_eq!(since(&table, &known).await, Progress::RolledBack);
            announce(&table, "other", "1").await;
        }
    }
    backend.roll_back(&newest);
    assert_eq!(since(&table, &known).await, Progress::Unchanged);
}

#[tokio::test]
async fn a_restore_ends_a_rollback_and_losing_the_restore_is_another() {
    let (backend, table, known) = begun().await;
    announce_times(&table, 3).await;
    let before_restore = backend.snapshot();
    backend.flush();
    drop(table.begin_epoch().await.unwrap());
    assert_eq!(since(&table, &known).await, ANY_KEY);

    let restored = table.position().await.unwrap();
    announce(&table, "a", "1").await;
    assert_eq!(since(&table, &restored).await, keys(&["a"]));
    backend.roll_back(&before_restore);
    announce_times(&table, LOG_LENGTH).await;
    assert_eq!(since(&table, &restored).await, Progress::RolledBack);
}

#[tokio::test]
async fn an_epoch_is_later_than_the_one_before_whatever_the_clock_says() {
    let backend = MemoryBackend::default();
    let table = backend.table();
    let head = r#"{"epoch":9000000000000000000,"number":1,"stamp":"7"}"#;
    backend.set(HEAD_KEY, head);
    let known = table.position().await.unwrap();
    drop(table.begin_epoch().await.unwrap());
    assert_eq!(since(&table, &known).await, ANY_KEY);
}

#[tokio::test]
async fn lost_quiet_writes_may_have_changed_any_key() {
    let (backend, table, _) = begun().await;
    let older = backend.snapshot();
    write_quietly(&table, "a", "1").await;
    write_quietly(&table, "b", "1").await;
    let known = table.position().await.unwrap();
    backend.roll_back(&older);
    assert_eq!(since(&table, &known).await, ANY_KEY);
    announce(&table, "c", "1").await;
    assert_eq!(since(&table, &known).await, ANY_KEY);
}

#[tokio::test]
async fn a_write_by_an_earlier_release_may_have_changed_any_key() {
    let (backend, table, known) = begun().await;
    backend.set("stamp", "8");
    assert_eq!(since(&table, &known).await, ANY_KEY);
    let seen = table.position().await.unwrap();
    assert_eq!(since(&table, &seen).await, Progress::Unchanged);

    // Whether it comes before or after an announced write between two polls.
    announce(&table, "a", "1").await;
    assert_eq!(since(&table, &known).await, ANY_KEY);
    let known = table.position().await.unwrap();
    announce(&table, "b", "1").await;
    backend.set("stamp", "9");
    assert_eq!(since(&table, &known).await, ANY_KEY);
}

#[tokio::test]
async fn a_stamp_is_a_number_that_lua_holds_exactly_and_far_from_the_one_before() {
    let table = MemoryBackend::default().table();
    let mut before = 0_u64;
    for _ in 0..50 {
        announce(&table, "a", "1").await;
        let stamp = table.get("stamp").await.unwrap().unwrap();
        let stamp: u64 = serde_json::from_slice(&stamp).unwrap();
        assert!(stamp < 1 << 53 && stamp.abs_diff(before) > 2 * LOG_LENGTH);
        before = stamp;
    }
}

#[tokio::test]
async fn the_log_keeps_its_last_1024_entries() {
    let (backend, table, known) = begun().await;
    announce_times(&table, LOG_LENGTH - 1).await;
    assert_eq!(since(&table, &known).await, keys(&["busy"; 1023]));
    announce(&table, "last", "1").await;
    assert_eq!(since(&table, &known).await, Progress::TooFarAhead);
    let mut content = backend.snapshot();
    content.retain(|key, _| key.starts_with("~log:"));
    assert_eq!(content.len(), 1024);
}

#[tokio::test]
async fn damaged_bookkeeping_is_never_taken_for_no_change() {
    let (backend, table, known) = begun().await;
    announce(&table, "a", "1").await;
    backend.set(&entry_key(2), "{");
    assert_eq!(since(&table, &known).await, ANY_KEY);
    assert_eq!(announced_since(&table, 0).await, None);

    backend.set(HEAD_KEY, "{");
    assert_eq!(since(&table, &known).await, Progress::RolledBack);
    drop(table.begin_epoch().await.unwrap());
    assert_eq!(since(&table, &known).await, ANY_KEY);
}

#[tokio::test(start_paused = true)]
async fn it_lists_what_was_announced_since_a_time_or_says_that_it_cannot() {
    let skew = Duration::from_secs(CLOCK_SKEW);
    let backend = MemoryBackend::default();
    let table = backend.table();
    assert_eq!(announced_since(&table, 0).await.unwrap(), [""; 0]);
    backend.set("stamp", "3");
    assert_eq!(announced_since(&table, 0).await, None);
    announce(&table, "old", "1").await;
    assert_eq!(announced_since(&table, 0).await, None);

    tokio::time::advance(skew).await;
    announce(&table, "within-skew", "1").await;
    tokio::time::advance(skew / 2).await;
    let time = clock::unix();
    announce(&table, "new", "1").await;
    let expected = ["new", "within-skew"];
    assert_eq!(announced_since(&table, time).await.unwrap(), expected);

    announce_times(&table, LOG_LENGTH - 3).await;
    assert_eq!(announced_since(&table, time).await.unwrap().len(), 3);
    announce_times(&table, 1).await;
    assert_eq!(announced_since(&table, time).await, None);
}

#[tokio::test]
async fn a_missing_replica_is_a_warning_only_if_something_was_written() {
    let (backend, table, _) = begun().await;
    let receipt = async || table.announce(Vec::new()).await.unwrap().done();
    let written = table.confirm(receipt().await, 7).await.unwrap();
    assert_eq!((written.value, written.unconfirmed), (7, None));

    backend.lose_replica();
    let written = table.confirm(receipt().await, 7).await.unwrap();
    let written = written.map(|value| value + 1);
    let warning = written.unconfirmed.as_ref().unwrap();
    assert_eq!(warning.to_string(), "a replica is missing");
    assert_eq!(written.log_warning(), 8);
    assert_eq!(table.confirm(None, ()).await.unwrap().unconfirmed, None);
}
