//! Lets the service behind a gate count what it buffers against the gate's limit.

use std::fmt;

use super::Gate;
use crate::base::share::Holder;
use crate::identity::Identity;
use crate::mcp::budget::{Reservation, SMALL};
use crate::mcp::limits::Limits;

/// One caller's access to [`Limits::buffered`], for a service that holds whole messages in memory.
///
/// A caller may use at most half of what other callers are not using. Messages of up to 2 KiB are not counted.
#[derive(Clone, Debug)]
pub struct CallerBudget {
    limits: Limits,
    caller: Holder,
}

/// The room that one message takes of a [`CallerBudget`]. Dropping it gives the room back.
pub struct BufferPermit(Reservation);

impl Gate {
    /// Returns the budget against which the service behind this gate counts what it buffers for `caller`.
    pub fn budget_of(&self, caller: &Identity) -> CallerBudget {
        CallerBudget {
            limits: self.auth.limits.clone(),
            caller: caller.holder(),
        }
    }
}

impl CallerBudget {
    /// The size in bytes up to which a message is small. A quarter of the limit is kept for small messages.
    pub const LARGEST_SMALL: usize = SMALL;

    /// Counts the service's own copy of a request that the gate has admitted.
    ///
    /// This never fails. If the caller is now over their share, the gate refuses their next request.
    pub fn count_request(&self, bytes: usize) -> BufferPermit {
        let mut reservation = self.limits.reserve(self.caller);
        reservation.force(bytes);
        BufferPermit(reservation)
    }

    /// Waits, without a deadline, until there is room for a reply of `bytes`.
    ///
    /// Ask for the most that the reply can come to, and then [`set`](BufferPermit::set) its real size. Two tasks that
    /// each wait for more while they hold a large permit could wait for each other.
    pub async fn wait_for_reply(&self, bytes: usize) -> BufferPermit {
        // The gate may have to copy this reply to filter it, and must not wait for the share that the reply holds.
        let holder = self.caller.within(Holder::of("the service's replies"));
        let mut reservation = self.limits.reserve_reply(holder);
        while reservation.wait_for(bytes).await.is_err() {}
        BufferPermit(reservation)
    }

    /// Runs `work` on a message of `bytes` in this caller's turn, as [`Scheduler::run`](crate::Scheduler::run) does.
    ///
    /// # Panics
    ///
    /// A panic in `work` is passed on to the task that awaits it.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.limits
            .shared_scheduler()
            .run_for(self.caller, bytes, work)
            .await
    }
}

impl BufferPermit {
    /// Changes the permit to the real size of its message.
    pub fn set(&mut self, bytes: usize) {
        self.0.force(bytes);
    }
}

impl fmt::Debug for BufferPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPermit").finish_non_exhaustive()
    }
}
