//! Counts one limit's requests in this process, in bounded memory.
//!
//! The algorithm is GCRA, a token bucket whose whole state is the time at which it is full again.
//! The script in `shared.rs` is the same algorithm for Redis.
//!
//! The buckets are not in a cache, because evicting a bucket would refill it. A bucket is dropped
//! only once it is full again. A request for which there is no room is counted in an overflow
//! bucket.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Digest;
use crate::base::share::{Holder, Pool, Share};

const MOST_BUCKETS: usize = 100_000;
/// Under `per_tool`, every tool name that a caller makes up takes a bucket.
const MOST_BUCKETS_PER_CALLER: usize = 1000;
const OVERFLOW_BUCKETS: usize = 4096;
/// The shortest time between two searches for buckets that are full again.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// The token buckets of one limit. All times in them are measured from `start`.
pub(super) struct Buckets {
    /// How long it takes to earn one request back.
    interval: Duration,
    /// How long it takes an empty bucket to fill.
    period: Duration,
    start: Instant,
    /// Limits how many buckets there are, in all and for each caller.
    room: Arc<Pool>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    buckets: HashMap<Digest, Bucket>,
    /// When each overflow bucket is full again. A keyed hash assigns each caller one of them. The
    /// list is empty until room first runs out.
    overflow: Vec<Cell<Duration>>,
    next_sweep: Duration,
}

struct Bucket {
    full_at: Duration,
    _room: Share,
}

impl Buckets {
    pub fn new(requests: NonZeroU32, per: Duration) -> Self {
        let interval = per / requests.get();
        Self {
            interval,
            period: interval * requests.get(),
            start: Instant::now(),
            room: Pool::new(MOST_BUCKETS),
            table: Mutex::default(),
        }
    }

    /// Takes one request from `caller`'s bucket `key`. If it is empty, the error is the wait until
    /// it has one.
    pub fn take(&self, caller: Holder, key: Digest) -> Result<(), Duration> {
        let mut table = self.table.lock();
        let now = self.start.elapsed();
        if let Some(bucket) = table.buckets.get_mut(&key) {
            bucket.full_at = self.after_one_more(bucket.full_at, now)?;
            return Ok(());
        }
        // A new bucket starts where the overflow bucket stands, so that getting room earns no extra
        // requests.
        let full_at = self.after_one_more(table.overflow_full_at(caller), now)?;
        table.sweep(now);
        if let Some(room) = self.room.take_one(caller, MOST_BUCKETS_PER_CALLER) {
            table.buckets.insert(
                key,
                Bucket {
                    full_at,
                    _room: room,
                },
            );
        } else {
            table.overflow.resize(OVERFLOW_BUCKETS, Cell::default());
            caller.slot(&table.overflow).set(full_at);
        }
        Ok(())
    }

    /// Returns what [`take`](Self::take) would, without taking a request or adding a bucket.
    pub fn peek(&self, caller: Holder, key: Digest) -> Result<(), Duration> {
        let table = self.table.lock();
        let full_at = match table.buckets.get(&key) {
            Some(bucket) => bucket.full_at,
            None => table.overflow_full_at(caller),
        };
        self.after_one_more(full_at, self.start.elapsed()).map(drop)
    }

    /// Returns when a bucket is full again after one more request, or else how long that request
    /// has to wait.
    fn after_one_more(&self, full_at: Duration, now: Duration) -> Result<Duration, Duration> {
        let full_at = full_at.max(now) + self.interval;
        let latest = now + self.period;
        if full_at > latest {
            return Err(full_at - latest);
        }
        Ok(full_at)
    }
}

impl Table {
    fn overflow_full_at(&self, caller: Holder) -> Duration {
        if self.overflow.is_empty() {
            return Duration::ZERO;
        }
        caller.slot(&self.overflow).get()
    }

    /// Drops the buckets that are full again, since a new bucket is just the same.
    fn sweep(&mut self, now: Duration) {
        if now >= self.next_sweep {
            self.buckets.retain(|_, bucket| bucket.full_at > now);
            self.next_sweep = now + SWEEP_INTERVAL;
        }
    }
}

impl fmt::Debug for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buckets").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn one_a_minute() -> Buckets {
        Buckets::new(NonZeroU32::MIN, MINUTE)
    }

    #[test]
    fn only_a_call_that_is_counted_takes_up_room() {
        let buckets = one_a_minute();
        buckets.peek(Holder::of("alice"), 1).unwrap();
        assert!(buckets.table.lock().buckets.is_empty());
        buckets.take(Holder::of("alice"), 1).unwrap();
        assert_eq!(buckets.table.lock().buckets.len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn made_up_tools_refill_nobodys_bucket_and_leave_room_for_others() {
        let buckets = one_a_minute();
        let [alice, mallory] = ["alice", "mallory"].map(Holder::of);
        buckets.take(alice, 0).unwrap();
        let flood =
            (1..=2 * MOST_BUCKETS as u128).filter(|&key| buckets.take(mallory, key).is_ok());
        assert_eq!(flood.count(), MOST_BUCKETS_PER_CALLER + 1);
        assert_eq!(buckets.take(alice, 0), Err(MINUTE));
        assert_eq!(buckets.take(mallory, 1), Err(MINUTE));

        advance(MINUTE).await;
        buckets.take(mallory, Digest::MAX).unwrap();
        assert_eq!(buckets.table.lock().buckets.len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_table_still_counts_and_getting_room_earns_nothing() {
        let buckets = one_a_minute();
        for key in 0..MOST_BUCKETS as u128 {
            buckets.take(Holder::of(key), key).unwrap();
        }
        advance(MINUTE / 2).await;
        let late = Holder::of("late");
        buckets.take(late, Digest::MAX).unwrap();
        assert_eq!(buckets.table.lock().buckets.len(), MOST_BUCKETS);
        assert_eq!(buckets.take(late, Digest::MAX), Err(MINUTE));

        advance(MINUTE / 2).await;
        buckets.table.lock().sweep(MINUTE);
        assert_eq!(buckets.take(late, Digest::MAX), Err(MINUTE / 2));
    }
}
