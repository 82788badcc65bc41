//! The CORS headers for an origin that has already been allowed.

use std::convert::Infallible;
use std::future::ready;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, ORIGIN, RETRY_AFTER, VARY, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, Method, Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::base::body::Body;

static CORS: LazyLock<CorsLayer> = LazyLock::new(|| {
    let ours = ["mcp-session-id", "mcp-protocol-version", "x-seatgate-reason", "x-request-id"];
    let exposed = ours.map(HeaderName::from_static).into_iter().chain([WWW_AUTHENTICATE, RETRY_AFTER]);
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // Tools name their own `Mcp-Param-*` headers, so no fixed list would do.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(exposed.collect::<Vec<_>>())
        .max_age(Duration::from_secs(600))
});

pub(super) struct CorsHeaders(HeaderMap);

impl CorsHeaders {
    /// Asks tower-http about a copy of the request's head, so that callers without an `Origin` pay nothing.
    pub fn new(request: &Request<Body>) -> Self {
        let mut head = Request::new(());
        *head.method_mut() = request.method().clone();
        for name in [ORIGIN, ACCESS_CONTROL_REQUEST_HEADERS] {
            head.headers_mut().extend(request.headers().get(&name).map(|value| (name, value.clone())));
        }
        let nothing = service_fn(|_| ready(Ok::<_, Infallible>(Response::new(()))));
        let answer = CORS.layer(nothing).oneshot(head).now_or_never().and_then(Result::ok);
        Self(answer.unwrap_or_default().into_parts().0.headers)
    }

    pub fn apply(&self, response: &mut HeaderMap) {
        for (name, value) in &self.0 {
            if name == VARY {
                response.append(name, value.clone());
            } else {
                response.insert(name, value.clone());
            }
        }
    }
}
