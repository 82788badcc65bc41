//! The MCP servers behind the routes, as one tower `Service`.

pub mod bridge;
pub mod http;
pub mod metered;
mod offer;
pub mod sse;
pub mod stdio;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use ::http::{Request, Response};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use seatgate::util::sse::Decoder;
use seatgate::{Body, Finding, Message, Refusal};
use serde_json::Value;
use tower::Service;

use self::bridge::Bridged;
pub use self::offer::{Offer, Visit};
use crate::telemetry::Trace;

/// Stands for an upstream token wherever a server repeats it.
const REDACTED: &str = "[redacted]";
/// The most pages of a list that a command reads.
pub const MOST_PAGES: usize = 100;

/// The MCP server behind one route.
#[derive(Clone)]
pub enum Upstream {
    StreamableHttp(http::Upstream),
    /// A process, or a server of revision 2024-11-05.
    Bridged(Arc<Bridged>),
}

impl Upstream {
    /// Tries the server for `seatgate doctor`. Returns the finding, and the tools if trying it has listed them.
    pub async fn diagnose(
        &self,
        is_memory_core: bool,
        acts_as_caller: bool,
        visit: &Visit,
    ) -> (Finding, Option<Offer>) {
        match self {
            Self::StreamableHttp(upstream) => (
                upstream.diagnose(is_memory_core, acts_as_caller).await,
                None,
            ),
            Self::Bridged(upstream) => upstream.diagnose(acts_as_caller, visit).await,
        }
    }
}

/// Returns the JSON-RPC response in `reply`, which is a JSON body or the start of an event stream.
pub fn answer_in(mut reply: &[u8]) -> Option<Value> {
    if let Some(answer) = parse_answer(reply) {
        return Some(answer);
    }
    let mut decoder = Decoder::new(reply.len());
    while let Some(event) = decoder.next_event(&mut reply).ok()? {
        if let Some(message) = event.message()
            && let Some(answer) = parse_answer(message.as_bytes())
        {
            return Some(answer);
        }
    }
    None
}

/// Parses `json` if it is a message with a result or an error.
pub fn parse_answer(json: &[u8]) -> Option<Value> {
    let message: Value = serde_json::from_slice(json).ok()?;
    if message.get("result").is_none() && message.get("error").is_none() {
        return None;
    }
    Some(message)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answer_is_found_in_json_and_in_a_stream_with_any_line_ending() {
        let answer = r#"{"id":1,"result":{"tools":[]}}"#;
        let mut replies = vec![answer.to_owned(), format!("\u{feff}data: {answer}\n\n")];
        for ending in ["\n", "\r\n", "\r"] {
            let stream = format!("data: {{\"method\":\"m\"}}\n\nid: 1\ndata: {answer}\n\n");
            replies.push(stream.replace('\n', ending));
        }
        for reply in replies {
            let found = answer_in(reply.as_bytes()).map(|found| found.to_string());
            assert_eq!(found.as_deref(), Some(answer), "{reply:?}");
        }
    }
}
