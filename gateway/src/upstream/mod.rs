//! The MCP servers behind the routes, as one tower `Service`.

pub mod bridge;
pub mod http;
pub mod metered;
pub mod sse;
pub mod stdio;

use futures_util::FutureExt;
use serde_json::Value;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use ::http::{Request, Response};
use futures_util::future::BoxFuture;
use seatgate::{Body, Finding, Message, Refusal};
use tower::Service;

use self::bridge::Bridged;
use crate::telemetry::Trace;

/// Stands for an upstream token wherever a server repeats it.
const REDACTED: &str = "[redacted]";
/// Of a list that a command reads.
pub const MOST_PAGES: usize = 100;

#[derive(Clone)]
pub enum Upstream {
    StreamableHttp(http::Upstream),
    /// A process, or a server of revision 2024-11-05.
    Bridged(Arc<Bridged>),
}

impl Upstream {
    /// With its tools, where trying it lists them.
    pub async fn diagnose(
        &self,
        is_memory_core: bool,
        acts_as_caller: bool,
    ) -> (Finding, Option<Vec<Value>>) {
        match self {
            Self::StreamableHttp(upstream) => (
                upstream.diagnose(is_memory_core, acts_as_caller).await,
                None,
            ),
            Self::Bridged(upstream) => upstream.diagnose(acts_as_caller).await,
        }
    }
}

/// The result or error in a reply of JSON, or among the whole events of a stream.
pub fn answer_in(reply: &[u8]) -> Option<Value> {
    let text = String::from_utf8_lossy(reply).replace("\r\n", "\n");
    let data = |event: &str| {
        event
            .lines()
            .filter_map(|line| line.strip_prefix("data:"))
            .collect::<String>()
    };
    let messages = text.split("\n\n").map(data).chain([text.clone()]);
    let mut messages = messages.filter_map(|message| serde_json::from_str::<Value>(&message).ok());
    messages.find(|message| message.get("result").or(message.get("error")).is_some())
}

impl Service<Request<Body>> for Upstream {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let message = request.extensions_mut().remove::<Message>();
        trace(&mut request, message.as_ref());
        let reply = |outcome: Result<_, Refusal>, message: Option<Message>| {
            Ok(outcome.unwrap_or_else(|refusal| refusal.into_reply(message.as_ref())))
        };
        match self {
            Self::StreamableHttp(upstream) => Box::pin(
                upstream
                    .send(request)
                    .map(move |outcome| reply(outcome, message)),
            ),
            Self::Bridged(upstream) => {
                let upstream = Arc::clone(upstream);
                Box::pin(async move {
                    reply(
                        upstream
                            .send(request.into_parts().0, message.as_ref())
                            .await,
                        message,
                    )
                })
            }
        }
    }
}

fn trace(request: &mut Request<Body>, message: Option<&Message>) {
    if let Some(trace) = request.extensions_mut().remove::<Trace>() {
        trace.forward(message, request.headers_mut());
    }
}

fn timed_out(upstream: &str) -> Refusal {
    let fix = "raise limits.response_timeout if calls really take this long";
    tracing::warn!(
        upstream,
        fix,
        "the upstream did not begin its reply in time"
    );
    Refusal::UpstreamTimeout
}
