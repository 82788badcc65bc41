//! What the fuzz targets share: a second reading of JSON, and a way to call a layer.

mod tree;

use std::convert::Infallible;
use std::sync::LazyLock;

use http::{Request, Response};
use seatgate::{Body, Principal, Token, Verdict, Verifier};
use tokio::runtime::{Builder, Runtime};
use tower::{Service, ServiceExt};

pub use tree::{Tree, fold};

/// Its clock is paused, so that a wait costs no time.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("a runtime")
});

/// Takes any token for the name of its holder.
pub struct Anyone;

impl Verifier for Anyone {
    fn kind(&self) -> &'static str {
        "anyone"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        Verdict::Valid(Principal::new("urn:fuzz", token.expose(), token.expose()))
    }
}

/// Sends one request, and waits for the head of the response.
pub fn call(
    service: impl Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
    request: Request<Body>,
) -> Response<Body> {
    let Ok(response) = RUNTIME.block_on(service.oneshot(request));
    response
}

/// Why the response is a refusal, if it is one.
pub fn reason(response: &Response<Body>) -> Option<&str> {
    response
        .headers()
        .get("x-seatgate-reason")
        .map(|reason| reason.to_str().expect("an ASCII reason"))
}

/// The service behind the layers: it hands the request's head back in the response's extensions.
pub async fn reflect(request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let mut response = Response::new(Body::default());
    response.extensions_mut().insert(request.into_parts().0);
    Ok(response)
}
