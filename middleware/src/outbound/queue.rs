//! The caps on calls to a provider.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::Instant;

const AT_ONCE: usize = 16;
const WAITING: usize = 2048;

/// A rate that is paid after the fact, so that only the calls that turn out wasted need count.
pub struct RejectionLimiter {
    interval: Duration,
    burst: Duration,
    /// When all that was spent is earned back.
    settled: Mutex<Instant>,
}

impl RejectionLimiter {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { interval, burst: interval * burst.saturating_sub(1), settled: Mutex::new(Instant::now()) }
    }

    /// How long until there is something to spend, if there is nothing now.
    pub fn wait(&self) -> Option<Duration> {
        left(*self.settled.lock())?.checked_sub(self.burst).filter(|wait| !wait.is_zero())
    }

    pub fn spend(&self) {
        let mut settled = self.settled.lock();
        *settled = Instant::now().max(*settled) + self.interval;
    }
}

/// One queue of calls.
pub struct CallQueue {
    places: Arc<Semaphore>,
    turns: Semaphore,
    paused_until: Mutex<Instant>,
}

impl CallQueue {
    pub fn new() -> Self {
        Self {
            places: Arc::new(Semaphore::new(WAITING)),
            turns: Semaphore::new(AT_ONCE),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// A place in the queue, unless it is full.
    pub fn join(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.places).try_acquire_owned().ok()
    }

    pub async fn turn(&self, patience: Duration) -> Option<SemaphorePermit<'_>> {
        tokio::time::timeout(patience, self.turns.acquire()).await.ok()?.ok()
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
    deadline.checked_duration_since(Instant::now()).filter(|wait| !wait.is_zero())
}
