//! One request and its response: to the route's gate, with the accounts kept.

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
use seatgate::util::{ClientConnection, Framed, refused_sender};
use seatgate::{Body, PeerAddress, Refusal, Scheduler};

use super::Shared;
use super::activity::{Activity, ConnectionOwner, RequestGuard};
use crate::telemetry::Trace;

pub(super) const LARGEST_HEAD: usize = 64 << 10;
/// hyper's own limit for HTTP/1.1.
const MOST_FIELDS: usize = 100;
/// No upstream paces a client that repeats a refused request, so each refusal takes a turn of this size.
const REFUSAL: usize = 8 << 10;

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
    let measured = route
        .metrics
        .clone()
        .map(|metrics| (metrics, Instant::now()));
    let failures = Arc::clone(&route.failures);

    let turned_away = turned_away || guard.is_evicted;
    let sign_in = setup
        .routes
        .sign_in
        .as_ref()
        .filter(|(endpoints, _)| endpoints.serves(request.uri().path()));
    let is_post = request.method() == Method::POST && sign_in.is_none();
    let caller = guard.is_unknown.then(|| caller_of(request.headers(), peer));
    let mut request = request.map(Body::new);
    let trace = shared.traces.then(|| Trace::start(&request, &route.path));
    if let Some(trace) = &trace {
        request.extensions_mut().insert(trace.clone());
    }
    let response = if turned_away {
        Either::Left(ready(Refusal::Overloaded.into_reply(None)).boxed())
    } else if is_too_large(&request) {
        let mut response = Response::default();
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
        Either::Left(ready(response).boxed())
    } else if let Some((sign_in, _)) = sign_in {
        request.extensions_mut().insert(peer);
        Either::Left(sign_in.clone().answer(request).boxed())
    } else {
        Either::Right(route.call(request, connection))
    };

    let shared = Arc::clone(shared);
    async move {
        let mut response = response.await;
        // 502 and 504 were paced by the upstream, and the call may have arrived there.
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
        // Metadata and preflights are served to anyone, but not in answer to a POST.
        caller
            .filter(|_| is_post && response.status().is_success())
            .into_iter()
            .for_each(|caller| guard.served(caller));
        if is_post {
            failures.note(&response);
        }
        trace.iter().for_each(|trace| trace.answer(&response));
        let mut open_stream = None;
        if let Some((metrics, start)) = measured {
            metrics.answered(&response, start.elapsed());
            open_stream = response
                .body()
                .size_hint()
                .exact()
                .is_none()
                .then(|| GaugeGuard::new(&metrics.streams));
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

/// A waiting refusal never keeps its connection from being closed for room, and a connection holds only one.
/// So in HTTP/2, where there could be 200, they are sent at once and the next requests wait unread.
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

fn caller_of(headers: &HeaderMap, peer: PeerAddress) -> ConnectionOwner {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    ConnectionOwner::Caller(KEY.hash_one(headers.get(AUTHORIZATION).ok_or(peer.0)))
}

/// hyper's limit is on its buffer, which one read can overshoot.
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

/// A response's body, and what lasts as long as it does.
pub(super) struct Reply {
    body: Framed,
    /// The body's error. hyper drops what it has not yet written when it gets one, so it is held until then.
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
