//! The bounds on requests, and on what they hold in memory.

use std::sync::Arc;
use std::time::Duration;

use super::budget::{Budget, Reservation};
use super::refusal::Refusal;
use crate::base::error::ConfigError;
use crate::base::scheduler::Scheduler;
use crate::base::share::{Holder, Pool, Share};

const MIB: usize = 1 << 20;
const LARGEST_BODY: usize = 1024 * MIB;
/// The highest depth limit that can be set. The parser recurses once for each level.
pub(crate) const DEEPEST: usize = 1024;

/// Limits on the size of a request, and on the memory and the number of all open requests.
///
/// Clones share one budget of memory and of open requests. A caller may use at most half of what
/// other callers are not using.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(crate) body: usize,
    pub(crate) depth: usize,
    pub(crate) body_timeout: Duration,
    budget: Arc<Budget>,
    requests: Arc<Pool>,
    requests_per_caller: usize,
    /// Identifies the route. A caller has a separate share on each route, so that one stuck
    /// upstream does not keep them from the others.
    route: Holder,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body: 4 * MIB,
            depth: 128,
            body_timeout: Duration::from_secs(30),
            budget: Budget::new(64 * MIB, Scheduler::default()),
            requests: Pool::new(16_384),
            requests_per_caller: 512,
            route: Holder::default(),
        }
    }
}

impl Limits {
    /// Sets the size limit for a request's body, in bytes. The default is 4 MiB.
    ///
    /// # Errors
    ///
    /// Fails unless `bytes` is between 1 byte and 1 GiB.
    pub fn body(mut self, bytes: usize) -> Result<Self, ConfigError> {
        if !(1..=LARGEST_BODY).contains(&bytes) {
            return Err(ConfigError::new(
                "body",
                "the body limit must be between 1 byte and 1GiB",
            ));
        }
        self.body = bytes;
        Ok(self)
    }

    /// Sets how deeply objects and arrays may be nested, counting the message itself. The default
    /// is 128.
    ///
    /// # Errors
    ///
    /// Fails unless `levels` is between 1 and 1024.
    pub fn depth(mut self, levels: usize) -> Result<Self, ConfigError> {
        if !(1..=DEEPEST).contains(&levels) {
            return Err(ConfigError::new(
                "depth",
                format!("the depth limit must be between 1 and {DEEPEST}"),
            ));
        }
        self.depth = levels;
        Ok(self)
    }

    /// Sets how long a whole body may take to arrive. The default is 30 s.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.body_timeout = timeout;
        self
    }

    /// Sets how many bytes of requests and replies may be in memory at once. The default is 64 MiB.
    ///
    /// A quarter of that is reserved for messages of up to 256 KiB. A message always fits while no
    /// other is held.
    pub fn buffered(mut self, bytes: usize) -> Self {
        self.budget = Budget::new(bytes, self.budget.scheduler.clone());
        self
    }

    /// Sets how many requests and streams may be open at once. The default is 16,384.
    pub fn requests(mut self, count: usize) -> Self {
        self.requests = Pool::new(count);
        self
    }

    /// Sets how many requests and streams one caller may have open at one gate. The default is 512.
    pub fn requests_per_caller(mut self, count: usize) -> Self {
        self.requests_per_caller = count;
        self
    }

    /// Shares processor time through `scheduler`, in place of a scheduler that only these limits
    /// and their clones use.
    pub fn scheduler(mut self, scheduler: Scheduler) -> Self {
        self.budget = self.budget.with_scheduler(scheduler);
        self
    }

    /// Returns the size limit for a request's body in bytes, for code that reads messages itself.
    pub fn max_body(&self) -> usize {
        self.body
    }

    /// Returns the scheduler that shares processor time between the callers under these limits.
    pub(crate) fn shared_scheduler(&self) -> &Scheduler {
        &self.budget.scheduler
    }

    /// Returns limits with the same budget, in which callers have separate shares for `route`.
    pub(crate) fn of_route(self, route: &str) -> Self {
        Self {
            route: Holder::of(route),
            ..self
        }
    }

    /// Returns an empty reservation for one of `caller`'s requests on this route.
    pub(crate) fn reserve(&self, caller: Holder) -> Reservation {
        Reservation::new(&self.budget, caller.within(self.route))
    }

    /// Returns an empty reservation for a reply to `caller`.
    ///
    /// A caller has one share for replies on all routes. It is separate from their shares for
    /// requests, because a request holds its memory while it waits for the reply.
    pub(crate) fn reserve_reply(&self, caller: Holder) -> Reservation {
        Reservation::new(&self.budget, caller)
    }

    /// Counts one more open request of `caller`, until the result is dropped.
    pub(crate) fn open_request(&self, caller: Holder) -> Result<Share, Refusal> {
        let share = self
            .requests
            .take_one(caller.within(self.route), self.requests_per_caller);
        share.ok_or(Refusal::OverShare("open requests and streams"))
    }

    /// Counts a request from `address` whose token is still being checked. `requests_per_caller`
    /// does not apply, because a whole company may share one address.
    pub(crate) fn wait_for_verdict(&self, address: Holder) -> Result<Share, Refusal> {
        let share = self
            .requests
            .take_one(address.within(self.route), usize::MAX);
        share.ok_or(Refusal::OverShare(
            "requests that wait for their token's check",
        ))
    }
}
