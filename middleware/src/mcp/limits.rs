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
/// The parser recurses once per level.
pub(crate) const DEEPEST: usize = 1024;

/// Bounds on requests. Clones draw on one budget of buffered bytes and open requests, of which no caller can take
/// more than they leave free.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(crate) body: usize,
    pub(crate) depth: usize,
    pub(crate) body_timeout: Duration,
    budget: Arc<Budget>,
    requests: Arc<Pool>,
    requests_per_caller: usize,
    /// A caller has a share on each route, so that one stuck upstream leaves them the others.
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
    /// The largest body in bytes: 4 MiB unless set, and at most 1 GiB.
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

    /// The deepest nesting of objects and arrays, the message itself included: 128 unless set, and at most 1024.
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

    /// How long a whole body may take to arrive: 30 s unless set.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.body_timeout = timeout;
        self
    }

    /// How many bytes of requests and replies may be held at once: 64 MiB unless set. A quarter of that is kept
    /// for messages of up to 256 KiB. One message always fits where no other is held.
    pub fn buffered(mut self, bytes: usize) -> Self {
        self.budget = Budget::new(bytes, self.budget.scheduler.clone());
        self
    }

    /// How many requests may be open at once, streams included: 16,384 unless set.
    pub fn requests(mut self, count: usize) -> Self {
        self.requests = Pool::new(count);
        self
    }

    /// How many of those may be one caller's, at one gate: 512 unless set.
    pub fn requests_per_caller(mut self, count: usize) -> Self {
        self.requests_per_caller = count;
        self
    }

    /// Shares processor time through `scheduler`, in place of a scheduler that only these limits and their clones use.
    pub fn scheduler(mut self, scheduler: Scheduler) -> Self {
        self.budget = self.budget.with_scheduler(scheduler);
        self
    }

    /// The largest body in bytes, for a caller that reads messages itself.
    pub fn max_body(&self) -> usize {
        self.body
    }

    /// Returns the scheduler that shares processor time between the callers under these limits.
    pub(crate) fn shared_scheduler(&self) -> &Scheduler {
        &self.budget.scheduler
    }

    pub(crate) fn of_route(self, route: &str) -> Self {
        Self {
            route: Holder::of(route),
            ..self
        }
    }

    pub(crate) fn reserve(&self, caller: Holder) -> Reservation {
        Reservation::new(&self.budget, caller.within(self.route))
    }

    /// A caller has one share for replies on all routes, apart from those for the requests that wait for them.
    pub(crate) fn reserve_reply(&self, caller: Holder) -> Reservation {
        Reservation::new(&self.budget, caller)
    }

    pub(crate) fn open_request(&self, caller: Holder) -> Result<Share, Refusal> {
        let share = self
            .requests
            .take_one(caller.within(self.route), self.requests_per_caller);
        share.ok_or(Refusal::OverShare("open requests and streams"))
    }

    /// For a request whose token is still being checked. An address may be a whole company's.
    pub(crate) fn wait_for_verdict(&self, address: Holder) -> Result<Share, Refusal> {
        let share = self
            .requests
            .take_one(address.within(self.route), usize::MAX);
        share.ok_or(Refusal::OverShare(
            "requests that wait for their token's check",
        ))
    }
}
