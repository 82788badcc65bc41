//! Calling a gate with a closure in place of a service, for a proxy that writes HTTP/1.1 itself.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderName, Request, Response};
use parking_lot::Mutex;
use tower::{Layer, ServiceExt, service_fn};

use super::Gate;
use crate::base::body::Body;
use crate::layers::stamp::is_stamp;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;
use crate::stage::connection::ClientConnection;

/// A request that has passed a gate, as [`Gate::forward`] hands it over.
#[derive(Debug)]
#[non_exhaustive]
pub struct Admitted {
    /// The request with its whole body, and without any header that could pass for the stamp.
    pub request: Request<Body>,
    /// The stamp (the caller's identity and address) as HTTP/1.1 header lines, each ending in CRLF.
    pub stamp: String,
    /// The request's message, or `None` for a GET or DELETE.
    pub message: Option<Message>,
    /// The policy's decision, or `None` if no policy was asked.
    pub decision: Option<Decision>,
}

impl Gate {
    /// Runs `request` through the gate, and calls `send` if it is admitted. It returns the response
    /// of `send`, or the gate's own.
    ///
    /// This is the same as using the gate as a layer, except that `send` gets the stamp as header
    /// lines. A [tool lock](crate::GateBuilder::tool_lock) sends requests of its own, and `send` can
    /// be called only once. So a gate with a lock never calls `send`, and answers 500.
    pub fn forward<F>(
        &self,
        mut request: Request<Body>,
        connection: &Arc<ClientConnection>,
        send: impl FnOnce(Admitted) -> F + Send + 'static,
    ) -> BoxFuture<'static, Response<Body>>
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        request.extensions_mut().insert(Arc::clone(connection));
        // A service must be `Clone` and callable many times. Only a tool lock calls it twice.
        let send = if self.has_tool_lock { None } else { Some(send) };
        let send = Arc::new(Mutex::new(send));
        let service = service_fn(move |request: Request<Body>| {
            let send = send.lock().take();
            async move {
                let response = match send {
                    Some(send) => send(Admitted::new(request)).await,
                    None => {
                        tracing::error!(
                            "Gate::forward cannot enforce a tool lock: mount the gate as a layer"
                        );
                        Refusal::Misconfigured.into_reply(request.extensions().get())
                    }
                };
                Ok::<_, Infallible>(response)
            }
        });
        let response = self.layer(service).oneshot(request);
        response.map(|Ok(response)| response).boxed()
    }
}

impl Admitted {
    /// Moves the stamp out of the headers of `request`. The gate has removed all such headers of
    /// the client's.
    fn new(mut request: Request<Body>) -> Self {
        let headers = request.headers_mut();
        let names: Vec<HeaderName> = headers
            .keys()
            .filter(|name| is_stamp(name))
            .cloned()
            .collect();
        let mut stamp = String::new();
        for name in names {
            if let Some(value) = headers.remove(&name) {
                let value = String::from_utf8_lossy(value.as_bytes());
                stamp.extend([name.as_str(), ": ", &value, "\r\n"]);
            }
        }
        Self {
            stamp,
            message: request.extensions().get().cloned(),
            decision: request.extensions().get().cloned(),
            request,
        }
    }
}
