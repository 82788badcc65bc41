//! The admin listener: `/healthz`, `/readyz` and `/metrics`.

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

/// A connection serves one request, so this bounds everything about it.
const LIFETIME: Duration = Duration::from_secs(5);

/// A probe is answered at once, so where connections run out it is the oldest that goes.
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
        open.push_back(AbortOnDropHandle::new(tokio::spawn(tokio::time::timeout(
            LIFETIME, connection,
        ))));
        // Or a burst would push out probes that have not been looked at yet.
        tokio::task::yield_now().await;
    }
}

fn answer<B>(request: &Request<B>, shared: &Shared) -> Response<Body> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return Refusal::MethodNotAllowed("GET, HEAD").into_reply(None);
    }
    let setup = shared.setup.load();
    let sources = &setup.routes.sources;
    let (ok, kind, text) = match request.uri().path() {
        "/healthz" => (true, "text/plain", "ok\n".to_owned()),
        "/readyz" => {
            let states: serde_json::Map<_, _> = sources
                .iter()
                .map(|source| (source.name().to_owned(), source.status().ready.into()))
                .collect();
            let leaving = shared.leaving.load(Ordering::Relaxed);
            let ready = !leaving && setup.routes.is_ready();
            let blocks = setup.routes.knows_blocks();
            let body = json!({"ready": ready, "shuttingDown": leaving, "sources": states, "userBlocks": blocks});
            (ready, "application/json", format!("{body}\n"))
        }
        "/metrics" => {
            shared
                .metrics
                .connections
                .set(shared.connections.len() as i64);
            (
                true,
                prometheus_text::CONTENT_TYPE,
                shared.metrics.render(
                    sources,
                    setup.routes.sign_in.as_ref().map(|(_, grants)| grants),
                    setup.audit.as_ref().map_or(0, AuditLog::lost),
                ),
            )
        }
        _ => return Refusal::NotFound.into_reply(None),
    };
    let mut response = Response::new(text.into());
    *response.status_mut() = if ok {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
