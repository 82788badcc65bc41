//! The admin listener, with `/healthz`, `/readyz` and `/metrics`, and the probes on the traffic port.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use seatgate::{AuditLog, Body, Refusal};
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{Shared, accept};

/// How long a connection may stay open. It serves only one request, so it needs no other timeout.
const LIFETIME: Duration = Duration::from_secs(5);

/// Serves the admin port. When too many connections are open the oldest is closed, since a real
/// probe is answered at once.
pub(super) async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let mut open = VecDeque::<AbortOnDropHandle<_>>::new();
    loop {
        let stream = accept(&listener).await.0;
        let shared = Arc::clone(&shared);
        open.retain(|task| !task.is_finished());
        if open.len() >= shared.spare {
            open.pop_front();
        }
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&request, &shared)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(tokio::time::timeout(LIFETIME, connection));
        open.push_back(AbortOnDropHandle::new(task));
        // Without this, a burst of connections could close probes before they are answered.
        tokio::task::yield_now().await;
    }
}

fn answer<B>(request: &Request<B>, shared: &Shared) -> Response<Body> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return Refusal::MethodNotAllowed("GET, HEAD").into_reply(None);
    }
    match request.uri().path() {
        "/healthz" => text_response("text/plain", "ok\n".to_owned()),
        "/readyz" => readiness(shared),
        "/metrics" => metrics(shared),
        _ => Refusal::NotFound.into_reply(None),
    }
}

/// Returns the status for a probe on the traffic port, or `None` if `request` is not one.
///
/// Load balancers probe by address, so any `Host` is answered. Anyone may ask, so the answer has no body.
pub(super) fn probe_status<B>(request: &Request<B>, shared: &Shared) -> Option<StatusCode> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return None;
    }
    match request.uri().path() {
        "/healthz" => Some(StatusCode::OK),
        "/readyz" if shared.is_ready() => Some(StatusCode::OK),
        "/readyz" => Some(StatusCode::SERVICE_UNAVAILABLE),
        _ => None,
    }
}

/// Returns the state of each source, with the status 503 unless the gateway is ready.
fn readiness(shared: &Shared) -> Response<Body> {
    let setup = shared.setup.load();
    let mut sources = serde_json::Map::new();
    for source in &setup.routes.sources {
        sources.insert(source.name().to_owned(), source.status().ready.into());
    }
    let is_leaving = shared.leaving.load(Ordering::Relaxed);
    let is_ready = shared.is_ready();
    let body = json!({
        "ready": is_ready,
        "shuttingDown": is_leaving,
        "sources": sources,
        "userBlocks": setup.routes.knows_blocks(),
    });
    let mut response = text_response("application/json", format!("{body}\n"));
    if !is_ready {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}

fn metrics(shared: &Shared) -> Response<Body> {
    let setup = shared.setup.load();
    let metrics = &shared.metrics;
    metrics.connections.set(shared.connections.len() as i64);
    metrics.set_tool_changes(setup.routes.all.iter().map(|route| {
        let lock = route.tool_lock.as_ref();
        let count = lock.map_or(0, |lock| lock.changes().len());
        (route.path.as_str(), count)
    }));
    let text = metrics.render(
        &setup.routes.sources,
        setup.routes.sign_in.as_ref().map(|(_, grants)| grants),
        setup.audit.as_ref().map_or(0, AuditLog::lost),
    );
    text_response(prometheus_text::CONTENT_TYPE, text)
}

fn text_response(kind: &'static str, text: String) -> Response<Body> {
    let mut response = Response::new(text.into());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
