//! Tracks what a connection is doing, which decides when it is closed.
//!
//! Requests only record times here. One timer for each connection checks those times, so that no
//! request has to set and cancel timers of its own.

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

/// A client that has read nothing for this long counts as idle.
const STUCK: Duration = Duration::from_secs(5);
const FLUSH_POLL: Duration = Duration::from_millis(10);
/// How long HTTP/2 gets to write a reply's last frames. It writes them from another task, as flow
/// control allows, and hyper does not report when it is done.
const HTTP2_HANDOVER: Duration = Duration::from_millis(500);

/// The state of one connection, shared by its socket, its requests and the listener.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

struct State {
    scheduler: Scheduler,
    /// How many requests keep the connection from being idle.
    requests: usize,
    /// When the last request ended.
    idle_since: Instant,
    /// When the first byte of a request arrived, while its head is incomplete.
    head_since: Option<Instant>,
    /// When a write first had to wait for the client, while it still has to.
    blocked_since: Option<Instant>,
    /// Whether no request has begun yet. The first head's timeout runs from the time of connecting.
    is_new: bool,
    /// Whether the connection speaks HTTP/2, where a frame that arrives need not begin a request.
    is_http2: bool,
    holder: ConnectionOwner,
    is_evicted: bool,
    /// Whether a write has had to wait, for the client or for its turn, since the last flush.
    is_unflushed: bool,
    /// Work that the connection has caused, in bytes, and that will delay its next read.
    charged: usize,
}

/// Whom a connection counts against.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ConnectionOwner {
    /// The peer's network, until a request with a valid token has been served.
    Address(IpAddr),
    /// A hash of the first credentials that were served on the connection.
    Caller(u64),
}

impl Activity {
    /// Starts tracking a connection from `peer` that has just been accepted.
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

    /// Records that a request's head is complete. The request counts until the guard is dropped.
    pub fn begin(&self, is_http2: bool) -> RequestGuard {
        let mut state = self.state();
        state.requests += 1;
        state.head_since = None;
        state.is_new = false;
        state.is_http2 = is_http2;
        RequestGuard {
            activity: self.clone(),
            counted: true,
            is_evicted: state.is_evicted,
            is_unknown: matches!(state.holder, ConnectionOwner::Address(_)),
        }
    }

    /// Returns the connection's owner and the end of its last request, if it is idle. A connection
    /// whose client has stopped reading is idle too.
    pub fn idle(&self) -> Option<(ConnectionOwner, Instant)> {
        let state = self.state();
        state.is_idle().then_some((state.holder, state.idle_since))
    }

    /// Marks the connection to be closed if it is still idle, and returns whether it was. A request
    /// that begins afterwards is not forwarded.
    pub fn evict(&self) -> bool {
        let mut state = self.state();
        state.is_evicted = state.is_idle();
        state.is_evicted
    }

    /// Returns whose connection this is.
    pub fn holder(&self) -> ConnectionOwner {
        self.state().holder
    }

    /// Returns whether [`evict`](Self::evict) has marked the connection.
    pub fn is_evicted(&self) -> bool {
        self.state().is_evicted
    }

    /// Returns whether the latest request used HTTP/2.
    pub fn is_http2(&self) -> bool {
        self.state().is_http2
    }

    /// Returns when the connection times out if nothing more happens, or `None` while a request is
    /// running. `between_requests` is how long it may be idle.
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
        match self.blocked_since {
            Some(since) => since.elapsed() > STUCK,
            None => self.requests == 0,
        }
    }
}

/// A request in progress, until its response has ended.
pub(super) struct RequestGuard {
    activity: Activity,
    counted: bool,
    /// Whether the listener has chosen to close the connection.
    pub is_evicted: bool,
    /// Whether the connection still counts against its address.
    pub is_unknown: bool,
}

impl RequestGuard {
    /// Makes the connection count against `caller` from now on.
    pub fn served(&self, caller: ConnectionOwner) {
        self.activity.state().holder = caller;
    }

    /// Returns whom the connection counts against.
    pub fn holder(&self) -> ConnectionOwner {
        self.activity.state().holder
    }

    /// Delays the connection's reads as if it had transferred `bytes` more.
    pub fn charge(&self, bytes: usize) {
        self.activity.state().charged += bytes;
    }

    /// Resolves once hyper has written what it holds, or after [`STUCK`] if the client does not
    /// read it.
    pub fn flushed(&self) -> impl Future<Output = ()> + Send + use<> {
        let activity = self.activity.clone();
        let flushed = async move {
            let first_wait = if activity.is_http2() {
                HTTP2_HANDOVER
            } else {
                FLUSH_POLL
            };
            sleep(first_wait).await;
            while activity.state().is_unflushed {
                sleep(FLUSH_POLL).await;
            }
        };
        timeout(STUCK, flushed).map(drop)
    }

    /// Sets whether this request keeps its connection from being idle.
    ///
    /// HTTP/2's flow control holds a reply back without blocking the socket. So an HTTP/2 request
    /// counts only while it waits for the upstream, and a connection is idle if all of its requests
    /// wait for the client.
    pub fn count(&mut self, counted: bool) {
        let mut state = self.activity.state();
        state.requests = state.requests + usize::from(counted) - usize::from(self.counted);
        state.idle_since = Instant::now();
        self.counted = counted;
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.count(false);
    }
}
