//! One request and its response: to the route's gate, with the accounts kept.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::Either;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Response, Version};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use prometheus_client::metrics::gauge::Gauge;
use seatgate::{Body, PeerAddress, Refusal};

use super::Shared;
use super::activity::{Activity, RequestGuard};
use crate::telemetry::Trace;

pub(super) fn answer(
    request: Request<Incoming>,
    peer: PeerAddress,
    turned_away: bool,
    activity: &Activity,
    shared: &Arc<Shared>,
) -> impl Future<Output = Result<Response<Reply>, Infallible>> + Send + use<> {
    let is_http2 = request.version() == Version::HTTP_2;
    let mut guard = activity.begin(is_http2);
    let setup = shared.setup.load();
    let index = setup.routes.find(request.uri().path());
    let route = &setup.routes.all[index];
    let measured = setup.metrics.get(index).map(|metrics| (Arc::clone(metrics), Instant::now()));

    let mut request = request.map(Body::new);
    request.extensions_mut().insert(peer);
    let trace = shared.traces.then(|| Trace::start(&request, &route.path));
    if let Some(trace) = &trace {
        request.extensions_mut().insert(trace.clone());
    }
    let response = if turned_away {
        Either::Left(async { Refusal::Overloaded.into_reply(None) })
    } else {
        Either::Right(route.call(request))
    };

    let shared = Arc::clone(shared);
    async move {
        let mut response = response.await;
        if !is_http2 && (turned_away || shared.leaving.load(Ordering::Relaxed)) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        trace.iter().for_each(|trace| trace.answer(&response));
        let mut open_stream = None;
        if let Some((metrics, start)) = measured {
            metrics.answered(&response, start.elapsed());
            open_stream =
                response.body().size_hint().exact().is_none().then(|| GaugeGuard::new(&metrics.streams));
        }
        if is_http2 {
            guard.count(false);
        }
        Ok(response.map(|body| Reply { body, guard, is_http2, _open_stream: open_stream, _trace: trace }))
    }
}

/// A response's body, and what lasts as long as it does.
pub(super) struct Reply {
    body: Body,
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
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        if self.is_http2 {
            self.guard.count(frame.is_pending());
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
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
