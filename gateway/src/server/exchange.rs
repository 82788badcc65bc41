//! Passes one request to its route's gate, and records its metrics, trace and activity.

use std::convert::Infallible;
use std::future::ready;
use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::header::{AUTHORIZATION, CONNECTION};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use prometheus_client::metrics::gauge::Gauge;
use seatgate::pages::prefers_html;
use seatgate::util::{ClientConnection, Framed, refused_sender};
use seatgate::{Body, PeerAddress, Refusal, Scheduler};

use super::activity::{Activity, ConnectionOwner, RequestGuard};
use super::{Shared, admin};
use crate::telemetry::Trace;

/// The size limit for a request's head.
pub(super) const LARGEST_HEAD: usize = 64 << 10;
/// The most headers in a request. hyper has this limit for HTTP/1.1, and it is applied to HTTP/2
/// too.
const MOST_FIELDS: usize = 100;
/// The work that the scheduler counts for a refusal, in bytes. Refusals never wait for an upstream,
/// so nothing else would slow down a client that repeats them.
const REFUSAL: usize = 8 << 10;

/// Returns the response to `request`. With `turned_away` that is a 503, because the listener has no
/// room for the connection.
pub(super) fn answer(
    request: Request<Incoming>,
    connection: &Arc<ClientConnection>,
    turned_away: bool,
    activity: &Activity,
    shared: &Arc<Shared>,
) -> impl Future<Output = Result<Response<Reply>, Infallible>> + Send + use<> {
    let peer = PeerAddress(connection.peer());
    let is_http2 = request.version() == Version::HTTP_2;
    let mut guard = activity.begin(is_http2);
    let setup = shared.setup.load();
    let index = setup.routes.find(request.uri().path());
    let route = &setup.routes.all[index];
    let probe = match admin::probe_status(&request, shared) {
        Some(status) if !route.gate.serves(request.uri().path()) => Some(status),
        _ => None,
    };
    let measured = match &route.metrics {
        Some(metrics) if probe.is_none() => Some((Arc::clone(metrics), Instant::now())),
        _ => None,
    };
    let failures = Arc::clone(&route.failures);

    let turned_away = turned_away || guard.is_evicted;
    let sign_in = setup
        .routes
        .sign_in
        .as_ref()
        .filter(|(endpoints, _)| endpoints.serves(request.uri().path()));
    let exchange = setup.routes.exchange.as_ref();
    let exchange = exchange.filter(|endpoints| endpoints.serves(request.uri().path()));
    let is_post = request.method() == Method::POST && sign_in.is_none() && exchange.is_none();
    let caller = guard.is_unknown.then(|| caller_of(request.headers(), peer));
    let mut request = request.map(Body::new);
    let trace = (shared.traces && probe.is_none()).then(|| Trace::start(&request, &route.path));
    if let Some(trace) = &trace {
        request.extensions_mut().insert(trace.clone());
    }
    let response = if turned_away {
        Either::Left(ready(Refusal::Overloaded.into_reply(None)).boxed())
    } else if is_too_large(&request) {
        Either::Left(bare(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE))
    } else if let Some(status) = probe {
        Either::Left(bare(status))
    } else if let Some((sign_in, _)) = sign_in {
        request.extensions_mut().insert(peer);
        Either::Left(sign_in.clone().answer(request).boxed())
    } else if let Some(exchange) = exchange {
        request.extensions_mut().insert(peer);
        Either::Left(exchange.clone().answer(request).boxed())
    } else if prefers_html(&request) {
        Either::Left(setup.routes.call_for_browser(route, request, connection))
    } else {
        Either::Right(route.call(request, connection))
    };

    let shared = Arc::clone(shared);
    async move {
        let mut response = response.await;
        // A 502 or 504 is not delayed, since its request has already waited for the upstream.
        if response.extensions().get::<Refusal>().is_some()
            && !matches!(response.status().as_u16(), 502 | 504)
        {
            let sender = refused_sender(&response);
            Box::pin(pace_refusal(
                &shared.scheduler,
                &mut guard,
                sender,
                is_http2,
            ))
            .await;
        }
        if !is_http2 && (turned_away || shared.leaving.load(Ordering::Relaxed)) {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        // Only a successful POST shows that a token is valid. Anyone gets metadata and preflights.
        if let Some(caller) = caller
            && is_post
            && response.status().is_success()
        {
            guard.served(caller);
        }
        if is_post {
            failures.note(&response);
        }
        if let Some(trace) = &trace {
            trace.answer(&response);
        }
        let mut open_stream = None;
        if let Some((metrics, start)) = measured {
            metrics.answered(&response, start.elapsed());
            if response.body().size_hint().exact().is_none() {
                open_stream = Some(GaugeGuard::new(&metrics.streams));
            }
        }
        if is_http2 {
            guard.count(false);
        }
        Ok(response.map(|body| Reply {
            body: Framed::new(body),
            failure: None,
            guard,
            is_http2,
            _open_stream: open_stream,
            _trace: trace,
        }))
    }
}

/// Returns a response that has only a status.
fn bare(status: StatusCode) -> BoxFuture<'static, Response<Body>> {
    let mut response = Response::default();
    *response.status_mut() = status;
    ready(response).boxed()
}

/// Slows down a client whose request was refused, without keeping its connection from being
/// evicted.
///
/// In HTTP/1.1 the refusal waits for a turn, and the connection counts as idle meanwhile. In
/// HTTP/2, 200 refusals could wait on one connection, so each is sent at once and delays the next
/// read instead.
async fn pace_refusal(
    scheduler: &Scheduler,
    guard: &mut RequestGuard,
    sender: Option<u64>,
    is_http2: bool,
) {
    if is_http2 {
        return guard.charge(REFUSAL);
    }
    guard.count(false);
    scheduler
        .wait_for_turn(sender.ok_or(guard.holder()), REFUSAL)
        .await;
    guard.count(true);
}

/// Identifies a caller by a keyed hash of their `Authorization` header, or else of their address.
fn caller_of(headers: &HeaderMap, peer: PeerAddress) -> ConnectionOwner {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    ConnectionOwner::Caller(KEY.hash_one(headers.get(AUTHORIZATION).ok_or(peer.0)))
}

/// Returns whether the request's head is over the limits. hyper limits only its buffer, which a
/// single read can exceed.
fn is_too_large<B>(request: &Request<B>) -> bool {
    let target = request
        .uri()
        .path_and_query()
        .map_or(0, |target| target.as_str().len());
    let fields = request
        .headers()
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + 4);
    request.headers().len() > MOST_FIELDS || target + fields.sum::<usize>() > LARGEST_HEAD
}

/// A response's body, together with the guards that must live until it ends.
pub(super) struct Reply {
    body: Framed,
    /// Yields the body's error once the earlier frames are written. hyper discards its unwritten
    /// frames when it gets an error.
    failure: Option<BoxFuture<'static, <Body as http_body::Body>::Error>>,
    guard: RequestGuard,
    is_http2: bool,
    _open_stream: Option<GaugeGuard>,
    _trace: Option<Trace>,
}

impl http_body::Body for Reply {
    type Data = Bytes;
    type Error = <Body as http_body::Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if let Some(failure) = &mut self.failure {
            let error = std::task::ready!(failure.as_mut().poll(cx));
            self.failure = None;
            return Poll::Ready(Some(Err(error)));
        }
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        if let Poll::Ready(Some(Err(error))) = frame {
            self.body = Framed::new(Body::default());
            self.failure = Some(self.guard.flushed().map(|()| error).boxed());
            return self.poll_frame(cx);
        }
        if self.is_http2 {
            self.guard.count(frame.is_pending());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.failure.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.failure.is_some() {
            SizeHint::default()
        } else {
            self.body.size_hint()
        }
    }
}

/// Adds one to a gauge for as long as it lives.
struct GaugeGuard(Gauge);

impl GaugeGuard {
    fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::super::activity::TrackedSocket;
    use super::*;

    #[tokio::test]
    async fn refusals_never_keep_a_connection_from_being_closed_for_room() {
        let scheduler = Scheduler::default();
        let mut waited = [0, 0];
        for is_http2 in [false, true].repeat(50) {
            let activity = Activity::new([192, 0, 2, 1].into(), Default::default());
            let mut guard = activity.begin(is_http2);
            let mut refusal = Box::pin(pace_refusal(&scheduler, &mut guard, None, is_http2));
            if refusal.as_mut().now_or_never().is_none() {
                assert!(activity.evict());
                waited[usize::from(is_http2)] += 1;
            }
        }
        assert!(waited[0] > 0 && waited[1] == 0, "{waited:?}");
    }

    #[tokio::test]
    async fn refusals_in_http2_make_the_next_requests_wait_unread() {
        let activity = Activity::new([192, 0, 2, 2].into(), Default::default());
        let mut socket = TrackedSocket::new(&b"ab"[..], activity.clone());
        for _ in 0..8 {
            pace_refusal(&Scheduler::default(), &mut activity.begin(true), None, true).await;
        }
        socket.read_u8().await.unwrap();
        assert!(socket.read_u8().now_or_never().is_none());
        assert_eq!(socket.read_u8().await.unwrap(), b'b');
    }
}
