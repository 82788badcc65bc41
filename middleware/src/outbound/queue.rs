//! Limits how many calls go to a provider at once, and how many of them may fail.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::base::share::{Holder, Pool, Share};

/// How many calls of one queue run at once.
const AT_ONCE: usize = 32;
/// How many calls one queue holds.
const WAITING: usize = 4096;
/// Addresses are hashed into this many slots, so that their number takes no memory.
const ADDRESS_SLOTS: usize = 256;
const LARGEST_BURST: u32 = 300;
/// After this many failed calls in a minute, an address may use only half of the allowance.
const SEVERAL: u32 = 10;
const MINUTE: Duration = Duration::from_secs(60);

/// A token bucket whose check and charge are separate steps, so that its user can count only some
/// calls, such as those that failed.
pub struct TokenBucket {
    interval: Duration,
    burst: Duration,
    /// When the bucket is full again.
    settled: Mutex<Instant>,
}

impl TokenBucket {
    /// Creates a bucket that holds `burst` calls, and gains one in each `interval`.
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self {
            interval,
            burst: interval * burst.saturating_sub(1),
            settled: Mutex::new(Instant::now()),
        }
    }

    /// Returns how long the next call has to wait, or `None` if it can be made now.
    pub fn wait(&self) -> Option<Duration> {
        left(*self.settled.lock())?
            .checked_sub(self.burst)
            .filter(|wait| !wait.is_zero())
    }

    /// Counts one call.
    pub fn spend(&self) {
        let mut settled = self.settled.lock();
        *settled = Instant::now().max(*settled) + self.interval;
    }
}

/// Limits how many calls about new tokens may fail.
///
/// An address with several recent failures may use only half of the allowance, so that it cannot
/// keep new callers at other addresses waiting.
pub struct Allowance {
    all: TokenBucket,
    /// A bucket with the same rate as `all`, and half of its size.
    half: TokenBucket,
    by_address: [TokenBucket; ADDRESS_SLOTS],
}

impl Allowance {
    pub fn new(per_minute: u32) -> Self {
        let burst = per_minute.min(LARGEST_BURST);
        let interval = MINUTE / per_minute;
        Self {
            all: TokenBucket::new(burst, interval),
            half: TokenBucket::new(burst.div_ceil(2), interval),
            by_address: std::array::from_fn(|_| TokenBucket::new(SEVERAL, MINUTE / SEVERAL)),
        }
    }

    /// Returns how long a new token from `address` has to wait, or `None` if it can be checked now.
    pub fn wait(&self, address: Holder) -> Option<Duration> {
        let wait = self.all.wait();
        let has_failed_often = address.slot(&self.by_address).wait().is_some();
        if has_failed_often {
            return wait.max(self.half.wait());
        }
        wait
    }

    /// Counts one failed call about a token from `address`.
    pub fn spend(&self, address: Holder) {
        self.all.spend();
        self.half.spend();
        // An address is charged for at most two minutes ahead, so that it recovers soon.
        let own = address.slot(&self.by_address);
        if own.wait().is_none_or(|wait| wait < MINUTE) {
            own.spend();
        }
    }
}

/// A queue of calls to a provider. One address gets a fair share of its places, and at most half of
/// the calls that run at once.
pub struct CallQueue {
    places: Arc<Pool>,
    turns: Semaphore,
    own_turns: [Semaphore; ADDRESS_SLOTS],
    paused_until: Mutex<Instant>,
}

impl CallQueue {
    pub fn new() -> Self {
        Self {
            places: Pool::new(WAITING),
            turns: Semaphore::new(AT_ONCE),
            own_turns: [const { Semaphore::const_new(AT_ONCE / 2) }; ADDRESS_SLOTS],
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// Takes a place in the queue, or returns `None` if `address` has used up its share.
    pub fn join(&self, address: Holder) -> Option<Share> {
        self.places.take_one(address, usize::MAX)
    }

    /// Waits until a call from `address` may run, for as long as it holds the permits. Returns
    /// `None` after `patience`.
    pub async fn turn(
        &self,
        address: Holder,
        patience: Duration,
    ) -> Option<[SemaphorePermit<'_>; 2]> {
        let both = async {
            Some([
                address.slot(&self.own_turns).acquire().await.ok()?,
                self.turns.acquire().await.ok()?,
            ])
        };
        tokio::time::timeout(patience, both).await.ok()?
    }

    /// Stops new calls for at least `wait`.
    pub fn pause(&self, wait: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Instant::now() + wait);
    }

    /// Returns how much of a pause is left.
    pub fn paused_for(&self) -> Option<Duration> {
        left(*self.paused_until.lock())
    }
}

/// Returns the time until `deadline`, or `None` if it has passed.
pub fn left(deadline: Instant) -> Option<Duration> {
    deadline
        .checked_duration_since(Instant::now())
        .filter(|wait| !wait.is_zero())
}
