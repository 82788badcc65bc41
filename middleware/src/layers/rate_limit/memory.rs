//! One limit's counts in this process: governor's algorithm over a bounded store.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::StateStore;
use governor::{Quota, RateLimiter, clock};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Digest;

const MOST_BUCKETS: u64 = 100_000;

pub(super) struct Buckets(RateLimiter<BucketKey, Store, Clock, NoOpMiddleware<Duration>>);

impl Buckets {
    pub fn new(requests: NonZeroU32, per: Duration) -> Self {
        let quota = Quota::with_period(per / requests.get()).unwrap_or(Quota::per_second(requests));
        // The default policy may turn a new caller away from a full cache, which would leave them uncounted.
        let cache = Cache::builder()
            .max_capacity(MOST_BUCKETS)
            .eviction_policy(EvictionPolicy::lru());
        // An allowance that was not touched for a whole period is full again, like a new one.
        let store = Store(cache.time_to_idle(per).build());
        Self(RateLimiter::new(
            quota.allow_burst(requests),
            store,
            Clock(Instant::now()),
        ))
    }

    /// Uses up one request, or tells how long until there is one.
    pub fn take(&self, bucket: Digest) -> Result<(), Duration> {
        self.check(BucketKey {
            bucket,
            takes: true,
        })
    }

    /// The same without using it up.
    pub fn peek(&self, bucket: Digest) -> Result<(), Duration> {
        self.check(BucketKey {
            bucket,
            takes: false,
        })
    }

    fn check(&self, probe: BucketKey) -> Result<(), Duration> {
        self.0
            .check_key(&probe)
            .map_err(|until| until.wait_time_from(clock::Clock::now(self.0.clock())))
    }
}

impl fmt::Debug for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buckets").finish_non_exhaustive()
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct BucketKey {
    bucket: Digest,
    takes: bool,
}

struct Store(Cache<Digest, Arc<Mutex<Option<Nanos>>>>);

impl StateStore for Store {
    type Key = BucketKey;

    fn measure_and_replace<T, F, E>(&self, probe: &BucketKey, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        // A refused call must not add an allowance, or a flood of made-up tools would push out the real ones.
        let bucket = if probe.takes {
            self.0.get_with(probe.bucket, Arc::default)
        } else {
            self.0.get(&probe.bucket).unwrap_or_default()
        };
        let mut state = bucket.lock();
        let (outcome, next) = decide(*state)?;
        if probe.takes {
            *state = Some(next);
        }
        Ok(outcome)
    }
}

/// The time since a start, by tokio's clock, which tests can pause.
struct Clock(Instant);

impl clock::Clock for Clock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_is_counted_takes_up_room() {
        let store = Store(Cache::new(MOST_BUCKETS));
        for takes in [false, true] {
            let probe = BucketKey { bucket: 1, takes };
            store
                .measure_and_replace(&probe, |_| Ok::<_, ()>(((), Nanos::new(1))))
                .unwrap();
            assert_eq!(store.0.contains_key(&1), takes);
        }
    }
}
