//! What a follower tells its view, and when it stops trusting it.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::*;
use crate::store::cache::{Cached, RecordCache};
use crate::store::follower::{FollowPolicy, Follower, View, check_stale_grace};
use crate::store::log::{Change, LOG_LENGTH};
use crate::store::retry::Retry;

const SECOND: Duration = Duration::from_secs(1);

/// A view that notes what it is told.
#[derive(Default)]
struct Recorder {
    changes: Mutex<Vec<Change>>,
    failure: Mutex<Option<ErrorKind>>,
}

impl View for Recorder {
    async fn update(&self, _table: &Table, change: Change) -> Result<bool, StoreError> {
        if let Some(kind) = *self.failure.lock() {
            return Err(StoreError::new(kind, "the view failed"));
        }
        let is_news = change != Change::Keys(vec!["irrelevant".into()]);
        self.changes.lock().push(change);
        Ok(is_news)
    }
}

struct Site {
    backend: MemoryBackend,
    table: Table,
    follower: Follower<Recorder>,
}

impl Site {
    /// A strict follower, as for grants.
    async fn strict() -> Self {
        Self::new(false, true).await
    }

    /// Replaces the follower with a strict one that has seen nothing, as a restart does.
    fn restart(&mut self) {
        let policy = FollowPolicy {
            subject: "the things",
            consequence: "nothing works",
            outlasts_outage: false,
            refuses_rollback: true,
        };
        self.follower = Follower::new(self.backend.table(), Recorder::default(), policy);
        self.follower.start();
    }

    async fn new(outlasts_outage: bool, refuses_rollback: bool) -> Self {
        let backend = MemoryBackend::default();
        let table = backend.table();
        announce(&table, "first", "1").await;
        let policy = FollowPolicy {
            subject: "the things",
            consequence: "nothing works",
            outlasts_outage,
            refuses_rollback,
        };
        let follower = Follower::new(backend.table(), Recorder::default(), policy);
        assert!(!follower.is_usable());
        follower.start();
        let site = Self {
            backend,
            table,
            follower,
        };
        assert_eq!(site.poll().await, [Change::AnyKey]);
        site
    }

    /// Has the follower poll, and returns what its view was told since the last call.
    async fn poll(&self) -> Vec<Change> {
        self.follower.catch_up().await;
        std::mem::take(&mut self.follower.view().changes.lock())
    }

    async fn failure(&self) -> Option<ErrorKind> {
        let usable = self.follower.require_usable().await;
        usable.err().map(|error| error.kind())
    }

    async fn read(&self) -> Result<Option<Bytes>, ErrorKind> {
        let values = self.follower.read(vec!["first".into()]).await;
        Ok(values.map_err(|error| error.kind())?.remove(0))
    }

    /// Rolls the table back past a write that the follower has seen, and returns its newest content.
    async fn lose_a_write(&self) -> Content {
        let older = self.backend.snapshot();
        announce(&self.table, "revocation", "1").await;
        self.poll().await;
        let newest = self.backend.snapshot();
        self.backend.roll_back(&older);
        newest
    }
}

#[tokio::test(start_paused = true)]
async fn it_polls_ten_times_a_second_with_one_round_trip_until_it_is_dropped() {
    let site = Site::strict().await;
    let before = site.backend.calls();
    sleep(10 * SECOND).await;
    assert!((95..=100).contains(&(site.backend.calls() - before)));
    assert_eq!(site.poll().await, []);

    drop(site.follower);
    let before = site.backend.calls();
    sleep(SECOND).await;
    assert_eq!(site.backend.calls(), before);
}

#[tokio::test(start_paused = true)]
async fn early_polls_come_at_once_but_at_most_a_hundred_a_second() {
    let site = Site::strict().await;
    let start = Instant::now();
    for _ in 0..20 {
        site.poll().await;
    }
    assert!((190..=230).contains(&start.elapsed().as_millis()));
}

#[tokio::test(start_paused = true)]
async fn it_signals_only_a_change_that_the_view_cares_about() {
    let site = Site::strict().await;
    let mut changed = Box::pin(site.follower.changed());
    announce(&site.table, "irrelevant", "1").await;
    sleep(SECOND).await;
    assert!((&mut changed).now_or_never().is_none());
    site.poll().await;

    announce(&site.table, "a", "1").await;
    assert_eq!(site.poll().await, [Change::Keys(vec!["a".into()])]);
    assert!(changed.now_or_never().is_some());
    assert!(site.follower.changed().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_the_copy_is_usable_for_the_grace_and_its_end_is_signalled() {
    for seconds in [5, 30] {
        let site = Site::strict().await;
        if seconds != 5 {
            site.follower.set_stale_grace(seconds * SECOND);
        }
        assert!(!site.follower.is_in_outage());
        let changed = site.follower.changed();
        let start = Instant::now();
        site.backend.set_down(true);
        sleep(seconds * SECOND - SECOND / 5).await;
        assert!(site.follower.is_in_outage());
        assert_eq!(site.failure().await, None);

        changed.await;
        assert_eq!(start.elapsed().as_secs(), u64::from(seconds));
        assert_eq!(site.failure().await, Some(ErrorKind::Unavailable));

        site.backend.set_down(false);
        assert_eq!(site.failure().await, None);
        assert_eq!(site.poll().await, [Change::AnyKey]);
        assert_eq!(site.follower.failure(), None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_outlasts_outages_still_ends_with_any_other_failure() {
    let site = Site::new(true, false).await;
    site.backend.set_down(true);
    sleep(60 * SECOND).await;
    assert!(site.follower.is_usable());

    site.backend.fail_with(Some(ErrorKind::Io));
    site.poll().await;
    assert!(!site.follower.is_usable() && !site.follower.is_in_outage());
    site.backend.set_down(true);
    site.poll().await;
    assert!(!site.follower.is_usable());
}

#[tokio::test(start_paused = true)]
async fn a_change_that_the_view_failed_to_take_is_offered_again() {
    let site = Site::strict().await;
    *site.follower.view().failure.lock() = Some(ErrorKind::Damaged);
    announce(&site.table, "a", "1").await;
    site.poll().await;
    assert_eq!(site.failure().await, Some(ErrorKind::Damaged));

    *site.follower.view().failure.lock() = None;
    assert_eq!(site.poll().await, [Change::AnyKey]);
    assert!(site.follower.is_usable());
}

#[tokio::test(start_paused = true)]
async fn a_rollback_is_refused_at_once_and_until_the_newest_data_is_back() {
    let site = Site::strict().await;
    let newest = site.lose_a_write().await;
    // Before the next poll.
    assert_eq!(site.read().await, Err(ErrorKind::RolledBack));
    let changed = site.follower.changed();
    assert_eq!(site.poll().await, []);
    assert!(changed.now_or_never().is_some());
    assert_eq!(site.failure().await, Some(ErrorKind::RolledBack));
    let message = site.follower.failure().unwrap().to_string();
    assert!(message.contains("went backwards") && message.contains("the things"));

    site.backend.roll_back(&newest);
    assert_eq!(site.poll().await, [Change::AnyKey]);
    assert_eq!(site.read().await, Ok(Some("1".into())));
}

#[tokio::test(start_paused = true)]
async fn only_a_restore_ends_a_rollback_not_an_outage_or_a_log_that_has_moved_on() {
    let site = Site::strict().await;
    site.lose_a_write().await;
    site.poll().await;
    site.backend.set_down(true);
    site.poll().await;
    site.backend.set_down(false);
    for _ in 0..=LOG_LENGTH {
        announce(&site.table, "busy", "1").await;
    }
    assert_eq!(site.failure().await, Some(ErrorKind::RolledBack));
    assert_eq!(site.read().await, Err(ErrorKind::RolledBack));

    drop(site.table.begin_epoch().await.unwrap());
    assert_eq!(site.failure().await, None);
    assert!(site.read().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_mark_passes_from_follower_to_follower_until_a_restore() {
    let mut site = Site::strict().await;
    site.lose_a_write().await;
    let older = site.backend.snapshot();
    // Each loss takes the mark with it, and only the follower that was started last outlives it.
    for content in [&older, &Content::new(), &older] {
        site.backend.roll_back(content);
        site.poll().await;
        site.restart();
        // Before the first poll.
        assert_eq!(site.read().await, Err(ErrorKind::RolledBack));
        assert_eq!(site.failure().await, Some(ErrorKind::RolledBack));
    }
    assert_eq!(site.table.diagnose().await.len(), 1);

    drop(site.table.begin_epoch().await.unwrap());
    assert_eq!(site.failure().await, None);
    site.restart();
    assert_eq!(site.failure().await, None);
    assert!(site.table.diagnose().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_mark_that_races_with_a_restore_never_outlasts_it() {
    for head_start in 0..16 {
        let backend = MemoryBackend::default();
        let table = backend.table();
        announce(&table, "revocation", "1").await;
        let known = table.position().await.unwrap();
        backend.flush();
        let after = async |turns: i32| {
            for _ in 0..turns {
                tokio::task::yield_now().await;
            }
        };
        let mark = async {
            after(head_start).await;
            table.mark_rollback(&known).await.unwrap();
        };
        let restore = async {
            after(4).await;
            drop(table.begin_epoch().await.unwrap());
        };
        tokio::join!(mark, restore);
        assert!(!backend.snapshot().contains_key("~lost"), "{head_start}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_loss_of_a_write_that_kept_no_log_is_a_rollback_too() {
    let site = Site::strict().await;
    let older = site.backend.snapshot();
    site.backend.set("stamp", "8");
    sleep(SECOND).await;
    assert_eq!(site.failure().await, None);
    site.backend.roll_back(&older);
    site.poll().await;
    assert_eq!(site.failure().await, Some(ErrorKind::RolledBack));
}

#[tokio::test(start_paused = true)]
async fn a_follower_writes_nothing_if_the_log_is_whole_or_its_view_judges_rollbacks() {
    for refuses_rollback in [true, false] {
        let site = Site::new(false, refuses_rollback).await;
        announce(&site.table, "a", "1").await;
        if !refuses_rollback {
            site.backend.set("stamp", "8");
        }
        let before = site.backend.snapshot();
        sleep(SECOND).await;
        assert_eq!(site.backend.snapshot(), before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_merely_fell_behind_reads_everything_again() {
    let site = Site::strict().await;
    let writer = MemoryBackend::default();
    writer.roll_back(&site.backend.snapshot());
    for _ in 0..LOG_LENGTH {
        announce(&writer.table(), "busy", "1").await;
    }
    site.backend.roll_back(&writer.snapshot());
    assert_eq!(site.poll().await, [Change::AnyKey]);
}

#[tokio::test(start_paused = true)]
async fn a_view_that_judges_rollbacks_itself_is_told_to_read_everything_again() {
    let site = Site::new(false, false).await;
    site.lose_a_write().await;
    assert_eq!(site.poll().await, [Change::AnyKey]);
    assert!(site.follower.is_usable());
}

#[test]
fn a_stale_grace_is_between_a_second_and_an_hour() {
    for (millis, is_valid) in [
        (999, false),
        (1000, true),
        (3_600_000, true),
        (3_600_001, false),
    ] {
        let grace = Duration::from_millis(millis);
        assert_eq!(check_stale_grace(grace).ok(), is_valid.then_some(grace));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_end_at_their_deadline() {
    let retry = Retry::within(SECOND);
    let start = Instant::now();
    while retry.pause().await.is_ok() {}
    assert!((1000..1020).contains(&start.elapsed().as_millis()));
}

/// Caches `key` with the text that the table has for it.
async fn cache_now(cache: &RecordCache<String, ()>, table: &Table, key: &str, size: usize) {
    let ticket = cache.ticket();
    let cached = Cached::new((), size, table.get(key).await.unwrap().as_deref());
    cache.insert(table, key.into(), cached, ticket).await;
}

#[tokio::test]
async fn a_cache_drops_exactly_the_entries_whose_records_changed() {
    let table = MemoryBackend::default().table();
    let cache = RecordCache::new(1 << 20);
    let cached = || ["a", "b", "same", "absent"].map(|key| cache.get(key).is_some());
    for key in ["a", "b", "same"] {
        write_quietly(&table, key, "1").await;
        cache_now(&cache, &table, key, 0).await;
    }
    cache_now(&cache, &table, "absent", 0).await;
    assert_eq!(cache.update(&table, Change::Untracked).await, Ok(false));
    assert_eq!(cache.update(&table, Change::AnyKey).await, Ok(true));

    for key in ["a", "b", "absent"] {
        write_quietly(&table, key, "2").await;
    }
    let change = Change::Keys(vec!["a".into(), "same".into()]);
    assert_eq!(cache.update(&table, change).await, Ok(true));
    assert_eq!(cached(), [false, true, true, true]);
    assert_eq!(cache.update(&table, Change::Untracked).await, Ok(true));
    assert_eq!(cached(), [false, false, true, false]);
    cache.clear();
    assert_eq!(cached(), [false; 4]);
}

#[tokio::test]
async fn a_value_read_before_an_update_is_cached_only_if_it_is_still_true() {
    let backend = MemoryBackend::default();
    let table = backend.table();
    for (now, is_down, is_kept) in [("1", false, true), ("2", false, false), ("1", true, false)] {
        let cache = RecordCache::new(1 << 20);
        let ticket = cache.ticket();
        write_quietly(&table, "a", now).await;
        cache.update(&table, Change::AnyKey).await.unwrap();
        backend.set_down(is_down);
        let cached = Cached::new((), 0, Some(b"1"));
        cache.insert(&table, "a".to_owned(), cached, ticket).await;
        assert_eq!(cache.get("a").is_some(), is_kept);
    }
}

#[tokio::test]
async fn a_cache_stays_within_its_bytes() {
    let table = MemoryBackend::default().table();
    let cache = RecordCache::new(1 << 20);
    let keys: Vec<String> = (0..4000).map(|number| number.to_string()).collect();
    for key in &keys {
        cache_now(&cache, &table, key, 768).await;
    }
    let kept = keys.iter().filter(|key| cache.get(*key).is_some()).count();
    assert!((900..=1024).contains(&kept), "{kept}");
}
