//! The CORS headers for an origin that has already been allowed.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::Duration;

use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderName, Method, Response, StatusCode};
use tower::{Layer, Service, service_fn};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::base::body::Body;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Next};

static CORS: LazyLock<CorsLayer> = LazyLock::new(|| {
    let ours = [
        "mcp-session-id",
        "mcp-protocol-version",
        "x-seatgate-reason",
        "x-request-id",
    ];
    let exposed = ours
        .map(HeaderName::from_static)
        .into_iter()
        .chain([WWW_AUTHENTICATE, RETRY_AFTER]);
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // Tools name their own `Mcp-Param-*` headers, so no fixed list would do.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(exposed.collect::<Vec<_>>())
        .max_age(Duration::from_secs(600))
});

/// Runs the rest of the stack inside tower-http's layer, which answers a preflight by itself.
pub(super) async fn serve(call: &mut Call, next: Next<'_>) -> Response<Body> {
    let request = std::mem::take(&mut call.request);
    let is_preflight = call.method == Method::OPTIONS;
    let mut once = Some((call, next));
    let rest = service_fn(move |request| {
        let once = once.take();
        async move {
            let Some((call, next)) = once else {
                return Ok(Refusal::Misconfigured.into_reply(None));
            };
            call.request = request;
            let outcome = next.run(call).await;
            Ok::<_, Infallible>(call.respond(outcome))
        }
    });
    let Ok(mut response) = CORS.layer(rest).call(request).await;
    if is_preflight {
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    response
}
