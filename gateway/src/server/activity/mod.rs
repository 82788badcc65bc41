//! What a connection is doing, and so when it has to be closed.
//!
//! Requests only note times here. One timer per connection looks at them now and then, so that no request
//! has to set and cancel timers of its own.

mod socket;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use seatgate::Scheduler;
use seatgate::util::client_network;
use tokio::time::{Instant, sleep, timeout};

pub(super) use self::socket::TrackedSocket;
use crate::config::ConnectionLimits;

const STUCK: Duration = Duration::from_secs(5);
const FLUSH_POLL: Duration = Duration::from_millis(10);
/// HTTP/2 writes from another task and as flow control allows, and hyper shows neither. So it is given this long.
const HTTP2_HANDOVER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

struct State {
    scheduler: Scheduler,
    requests: usize,
    /// When the last request ended.
    idle_since: Instant,
    /// When the first byte of a request came whose head is not complete.
    head_since: Option<Instant>,
    /// Since when the client has taken nothing of what we write.
    blocked_since: Option<Instant>,
    /// The first request's head is due from the moment of connecting.
    is_new: bool,
    /// Between requests, HTTP/2 exchanges frames that begin none.
    is_http2: bool,
    holder: ConnectionOwner,
    is_evicted: bool,
    /// Whether a write has had to wait, for the client or for its turn, since the last flush.
    is_unflushed: bool,
    /// Work that the connection has caused, in bytes, and that its reads have yet to take a turn for.
    charged: usize,
}

/// Whose connection it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ConnectionOwner {
    Address(IpAddr),
    /// By the hash of the first credentials that were served on it.
    Caller(u64),
}

impl Activity {
    pub fn new(peer: IpAddr, scheduler: Scheduler) -> Self {
        let now = Instant::now();
        let state = State {
            scheduler,
            requests: 0,
            idle_since: now,
            head_since: None,
            is_new: true,
            blocked_since: None,
            is_http2: false,
            holder: ConnectionOwner::Address(client_network(peer)),
            is_evicted: false,
            is_unflushed: false,
            charged: 0,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn begin(&self, is_http2: bool) -> RequestGuard {
        let mut state = self.state();
        state.requests += 1;
        (state.head_since, state.is_new, state.is_http2) = (None, false, is_http2);
        RequestGuard {
            activity: self.clone(),
            counted: true,
            is_evicted: state.is_evicted,
            is_unknown: matches!(state.holder, ConnectionOwner::Address(_)),
        }
    }

    /// Whose it is and since when it is idle, if it is. One whose client has stopped reading counts too.
    pub fn idle(&self) -> Option<(ConnectionOwner, Instant)> {
        let state = self.state();
        state.is_idle().then_some((state.holder, state.idle_since))
    }

    /// Marks it to be closed, if it is still idle. A request that begins after this is not forwarded.
    pub fn evict(&self) -> bool {
        let mut state = self.state();
        state.is_evicted = state.is_idle();
        state.is_evicted
    }

    /// Returns whose connection this is.
    pub fn holder(&self) -> ConnectionOwner {
        self.state().holder
    }

    pub fn is_evicted(&self) -> bool {
        self.state().is_evicted
    }

    pub fn is_http2(&self) -> bool {
        self.state().is_http2
    }

    /// When the connection is overdue if nothing more happens. A running request has no deadline.
    pub fn deadline(
        &self,
        limits: &ConnectionLimits,
        between_requests: Duration,
    ) -> Option<Instant> {
        let state = self.state();
        match (state.blocked_since, state.head_since) {
            (Some(since), _) => Some(since + limits.idle_timeout),
            (None, None) if state.is_new => {
                Some(state.idle_since + limits.header_timeout.min(between_requests))
            }
            (None, Some(_)) if state.is_new => Some(state.idle_since + limits.header_timeout),
            (None, Some(since)) => Some(since + limits.header_timeout),
            (None, None) => (state.requests == 0).then(|| state.idle_since + between_requests),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    fn is_idle(&self) -> bool {
        self.blocked_since
            .map_or(self.requests == 0, |since| since.elapsed() > STUCK)
    }
}

/// A request in progress, until its response has ended.
pub(super) struct RequestGuard {
    activity: Activity,
    counted: bool,
    pub is_evicted: bool,
    /// Whether the connection still counts against its address.
    pub is_unknown: bool,
}

impl RequestGuard {
    pub fn served(&self, caller: ConnectionOwner) {
        self.activity.state().holder = caller;
    }

    pub fn holder(&self) -> ConnectionOwner {
        self.activity.state().holder
    }

    /// Makes the connection's reads wait as if it had moved `bytes` more.
    pub fn charge(&self, bytes: usize) {
        self.activity.state().charged += bytes;
    }

    /// Resolves once what hyper holds has been written, or the client has had its time to take it.
    pub fn flushed(&self) -> impl Future<Output = ()> + Send + use<> {
        let activity = self.activity.clone();
        let flushed = async move {
            sleep(if activity.is_http2() {
                HTTP2_HANDOVER
            } else {
                FLUSH_POLL
            })
            .await;
            while activity.state().is_unflushed {
                sleep(FLUSH_POLL).await;
            }
        };
        timeout(STUCK, flushed).map(drop)
    }

    /// HTTP/2's flow control holds a reply back without blocking the socket. So there a request counts only
    /// while it waits for the upstream, and a connection on which all wait for the client is idle.
    pub fn count(&mut self, counted: bool) {
        let mut state = self.activity.state();
        state.requests = state.requests + usize::from(counted) - usize::from(self.counted);
        (self.counted, state.idle_since) = (counted, Instant::now());
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.count(false);
    }
}
