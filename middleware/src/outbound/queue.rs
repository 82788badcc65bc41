//! The caps on calls to a provider.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::base::share::{Holder, Pool, Share};

const AT_ONCE: usize = 32;
const WAITING: usize = 4096;
const ADDRESS_SLOTS: usize = 256;
const LARGEST_BURST: u32 = 300;
const SEVERAL: u32 = 10;
const MINUTE: Duration = Duration::from_secs(60);

/// A rate that is paid after the fact, so that only the calls that turn out wasted need count.
pub struct RejectionLimiter {
    interval: Duration,
    burst: Duration,
    /// When all that was spent is earned back.
    settled: Mutex<Instant>,
}

impl RejectionLimiter {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self {
            interval,
            burst: interval * burst.saturating_sub(1),
            settled: Mutex::new(Instant::now()),
        }
    }

    /// How long until there is something to spend, if there is nothing now.
    pub fn wait(&self) -> Option<Duration> {
        left(*self.settled.lock())?
            .checked_sub(self.burst)
            .filter(|wait| !wait.is_zero())
    }

    pub fn spend(&self) {
        let mut settled = self.settled.lock();
        *settled = Instant::now().max(*settled) + self.interval;
    }
}

/// How many calls about new tokens may come to nothing. An address that has had several such lately can use only
/// half of that, so that it keeps no newcomer elsewhere waiting.
pub struct Allowance {
    all: RejectionLimiter,
    /// The same rate with half the burst.
    half: RejectionLimiter,
    by_address: [RejectionLimiter; ADDRESS_SLOTS],
}

impl Allowance {
    pub fn new(per_minute: u32) -> Self {
        let burst = per_minute.min(LARGEST_BURST);
        let interval = MINUTE / per_minute;
        Self {
            all: RejectionLimiter::new(burst, interval),
            half: RejectionLimiter::new(burst.div_ceil(2), interval),
            by_address: std::array::from_fn(|_| RejectionLimiter::new(SEVERAL, MINUTE / SEVERAL)),
        }
    }

    pub fn wait(&self, address: Holder) -> Option<Duration> {
        self.all
            .wait()
            .max(address.slot(&self.by_address).wait().and(self.half.wait()))
    }

    pub fn spend(&self, address: Holder) {
        self.all.spend();
        self.half.spend();
        // At most two minutes' worth, so that an address is soon forgiven.
        let own = address.slot(&self.by_address);
        if own.wait().is_none_or(|wait| wait < MINUTE) {
            own.spend();
        }
    }
}

/// One queue of calls, in which an address gets a fair share of the places and half of the turns.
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

    pub fn join(&self, address: Holder) -> Option<Share> {
        self.places.take_one(address, usize::MAX)
    }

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

    pub fn pause(&self, wait: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Instant::now() + wait);
    }

    pub fn paused_for(&self) -> Option<Duration> {
        left(*self.paused_until.lock())
    }
}

/// The time until `deadline`, if it is still ahead.
pub fn left(deadline: Instant) -> Option<Duration> {
    deadline
        .checked_duration_since(Instant::now())
        .filter(|wait| !wait.is_zero())
}
