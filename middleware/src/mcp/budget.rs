//! The bytes of request bodies that are in memory, in all and for each caller.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};

use super::refusal::Refusal;

/// Callers are counted in this many slots, so that no request takes a lock. Two who share a slot share a cap.
const SLOTS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Budget {
    all: AtomicUsize,
    by_caller: [AtomicUsize; SLOTS],
    /// Keyed, so that nobody can aim for another's slot.
    slots: RandomState,
    warned: Once,
}

impl Default for Budget {
    fn default() -> Self {
        let by_caller = [const { AtomicUsize::new(0) }; SLOTS];
        Self { all: AtomicUsize::new(0), by_caller, slots: RandomState::new(), warned: Once::new() }
    }
}

/// One body's part of the budget, given back on drop.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    slot: usize,
    bytes: usize,
    most_in_all: usize,
    most_for_caller: usize,
}

impl Reservation {
    /// A caller gets a quarter of `total`, so that it cannot shut the others out, but always one whole `body`.
    pub fn new(budget: &Arc<Budget>, subject: &str, total: usize, body: usize) -> Self {
        let slot = budget.slots.hash_one(subject) as usize % SLOTS;
        let (most_in_all, most_for_caller) = (total.max(body), (total / 4).max(body));
        Self { budget: Arc::clone(budget), slot, bytes: 0, most_in_all, most_for_caller }
    }

    /// Counts `bytes` whatever the caps, and returns what is then held in all and by the caller.
    pub fn count(&mut self, bytes: usize) -> (usize, usize) {
        self.bytes += bytes;
        let add = |count: &AtomicUsize| count.fetch_add(bytes, Ordering::Relaxed) + bytes;
        (add(&self.budget.all), add(&self.budget.by_caller[self.slot]))
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Refusal> {
        // Counted first and checked after. A reservation that is refused is dropped, which gives it all back.
        let (in_all, of_caller) = self.count(bytes);
        if in_all <= self.most_in_all && of_caller <= self.most_for_caller {
            return Ok(());
        }
        let fix = "raise limits.buffered; further cases are only counted, as `overloaded`";
        self.budget
            .warned
            .call_once(|| tracing::warn!(in_all, of_caller, fix, "too many body bytes are in memory"));
        Err(Refusal::Overloaded)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.all.fetch_sub(self.bytes, Ordering::Relaxed);
        self.budget.by_caller[self.slot].fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
