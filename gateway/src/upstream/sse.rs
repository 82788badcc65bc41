//! The transport of an HTTP+SSE server, of revision 2024-11-05.
//!
//! One event stream brings the server's messages. Its first event names the URL to which ours are posted.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::{is_event_stream, protocol, sse};
use seatgate::{Body, Refusal};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use url::{Host, Position, Url};

use super::bridge::{
    Caller, Channel, Ending, Intake, LARGEST_MESSAGE, Outgoing, Peer, StopCause, Transport, redact,
    too_large,
};
use super::http::Upstream;

/// How long a message waits for the POST before it, to keep their order. Some servers answer a POST only when its
/// call is over, which may need a later message.
const ORDER_PATIENCE: Duration = Duration::from_millis(100);
/// The most POSTs that are open at once on one connection.
const MOST_POSTS: usize = 64;
/// The most bytes that are read of the reply to a POST.
const LARGEST_POST_REPLY: usize = 4096;
/// How many of the upstream tokens that a server has been sent are redacted from its messages, beside the first.
const REDACTED_TOKENS: usize = 8;

/// An HTTP+SSE server.
pub struct Sse(pub Upstream);

/// One open event stream, and the URL that goes with it.
struct Conversation<'a> {
    upstream: &'a Upstream,
    peer: &'a Arc<Peer>,
    endpoint: Uri,
    /// The upstream tokens that the server has been sent. The first is the stream's own.
    tokens: Mutex<VecDeque<UpstreamToken>>,
}

/// Reads events from a stream, as fast as `intake` finds room for them.
struct EventReader {
    body: Body,
    chunk: Bytes,
    decoder: sse::Decoder,
    intake: Intake,
}

impl Transport for Sse {
    fn name(&self) -> &str {
        self.0
            .uri()
            .authority()
            .map_or("", |authority| authority.as_str())
    }

    fn home(&self, _user: &str) -> Option<PathBuf> {
        None
    }

    fn run(&self, channel: Channel) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let peer = Arc::clone(&channel.peer);
            tokio::select! {
                () = peer.ended() => {}
                Err(mut ending) = self.converse(channel) => {
                    if !peer.is_greeted() {
                        ending.cause = StopCause::StartFailed;
                    }
                    peer.end(ending);
                }
            }
        })
    }
}

impl Sse {
    /// Opens the event stream and carries messages both ways, until that fails or the server ends the stream.
    async fn converse(&self, channel: Channel) -> Result<(), Ending> {
        let Channel {
            first_caller,
            caller,
            outgoing,
            peer,
            ..
        } = channel;
        let response = self
            .0
            .send(request(&first_caller, None))
            .await
            .map_err(failed)?;
        if !response.status().is_success() || !is_event_stream(response.headers()) {
            return Err(unusable(format!(
                "it answered {} and no event stream",
                response.status()
            )));
        }
        let mut events = EventReader {
            body: response.into_body(),
            chunk: Bytes::new(),
            decoder: sse::Decoder::new(LARGEST_MESSAGE),
            intake: Intake::new(caller.clone()),
        };
        let named = loop {
            let event = events.next().await?;
            events.intake.reset();
            if event.kind.as_deref() == Some("endpoint") {
                break event.data.unwrap_or_default();
            }
        };
        let Some(endpoint) = endpoint(self.0.uri(), &named) else {
            return Err(unusable(
                "its endpoint event leads to another server".to_owned(),
            ));
        };
        let conversation = Conversation {
            upstream: &self.0,
            peer: &peer,
            endpoint,
            tokens: Mutex::new(first_caller.upstream_token.iter().cloned().collect()),
        };
        // Only the latest request's headers are kept.
        drop(first_caller);
        tokio::select! {
            outcome = conversation.read(events) => outcome,
            outcome = conversation.write(outgoing, &caller) => outcome,
        }
    }
}

impl Conversation<'_> {
    async fn read(&self, mut events: EventReader) -> Result<(), Ending> {
        loop {
            let event = events.next().await?;
            let Some(message) = event.message() else {
                events.intake.reset();
                continue;
            };
            let text = redact(
                redact(message.into(), self.upstream.message_secrets()),
                self.tokens.lock().iter().map(UpstreamToken::expose),
            )
            .into_owned();
            drop(event);
            if self.peer.receive(text, &mut events.intake).await.is_err() {
                tracing::debug!("an SSE server sent an event that is not JSON-RPC");
            }
        }
    }

    /// Posts each message with the headers of the request that brought it, or else with those of the `latest`.
    async fn write(
        &self,
        mut outgoing: mpsc::Receiver<Outgoing>,
        latest: &watch::Receiver<Arc<Caller>>,
    ) -> Result<(), Ending> {
        let mut posts = FuturesUnordered::new();
        let mut may_post = true;
        loop {
            tokio::select! {
                Some(message) = outgoing.recv(), if may_post && posts.len() < MOST_POSTS => {
                    let caller = message.caller.unwrap_or_else(|| Arc::clone(&latest.borrow()));
                    self.note_token(&caller);
                    let request = request(&caller, Some(message.line.into()));
                    posts.push(self.post(request, message.call, message.receipt));
                    may_post = false;
                }
                Some(outcome) = posts.next() => {
                    outcome?;
                    may_post = true;
                }
                () = sleep(ORDER_PATIENCE), if !may_post => may_post = true,
                else => return Ok(()),
            }
        }
    }

    /// Posts one message. `call` is the id of its call, if it is a request.
    async fn post(
        &self,
        request: Request<Body>,
        call: Option<u64>,
        receipt: Option<TaskTrackerToken>,
    ) -> Result<(), Ending> {
        let response = self
            .upstream
            .post_message(&self.endpoint, request)
            .await
            .map_err(failed)?;
        drop(receipt);
        let status = response.status();
        // The reply says nothing, but its connection is reused only if it is read to its end.
        let _ = timeout(
            ORDER_PATIENCE,
            Limited::new(response.into_body(), LARGEST_POST_REPLY).collect(),
        )
        .await;
        if matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE) {
            return Err(
                Ending::from(StopCause::Crashed).because("it has lost the connection's session")
            );
        }
        if !status.is_success() {
            tracing::warn!(
                upstream = self.endpoint.host(),
                status = status.as_u16(),
                "an SSE upstream refused a message"
            );
            if let Some(call) = call {
                self.peer.fail(call, &Refusal::UpstreamInvalid);
            }
        }
        Ok(())
    }

    /// Remembers the upstream token of `caller`, so that it is redacted if the server repeats it.
    fn note_token(&self, caller: &Caller) {
        let Some(token) = &caller.upstream_token else {
            return;
        };
        let mut tokens = self.tokens.lock();
        if tokens.iter().any(|known| known.expose() == token.expose()) {
            return;
        }
        if tokens.len() > REDACTED_TOKENS {
            tokens.remove(1);
        }
        tokens.push_back(token.clone());
    }
}

impl EventReader {
    /// Returns the next event. The end of the stream is an error, since the server has then closed the connection.
    async fn next(&mut self) -> Result<sse::Event, Ending> {
        loop {
            let mut unread = &self.chunk[..];
            let event = self
                .decoder
                .next_event(&mut unread)
                .map_err(|_| too_large())?;
            let consumed = self.chunk.len() - unread.len();
            self.chunk.advance(consumed);
            if let Some(event) = event {
                return Ok(event);
            }
            // An idle stream must not keep its last chunk in memory.
            self.chunk = Bytes::new();
            self.intake.grow(self.decoder.buffered()).await?;
            match self.intake.in_time(self.body.frame()).await? {
                Some(Ok(frame)) => self.chunk = frame.into_data().unwrap_or_default(),
                Some(Err(error)) => {
                    return Err(Ending::from(StopCause::Crashed)
                        .because(format!("its stream broke: {error}")));
                }
                None => return Err(Ending::from(StopCause::Crashed).because("its stream ended")),
            }
        }
    }
}

/// Builds a POST of `body`, or without one the GET of the stream, with the headers of `caller`.
fn request(caller: &Caller, body: Option<Body>) -> Request<Body> {
    let is_post = body.is_some();
    let mut request = Request::new(body.unwrap_or_default());
    for (name, value) in &caller.headers {
        let is_of_streamable_http =
            name.as_str().starts_with("mcp-") || name == protocol::LAST_EVENT_ID;
        if !is_of_streamable_http && name != CONTENT_LENGTH && name != CONTENT_TYPE {
            request.headers_mut().append(name, value.clone());
        }
    }
    if is_post {
        *request.method_mut() = Method::POST;
        request
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    } else {
        request
            .headers_mut()
            .insert(ACCEPT, HeaderValue::from_static(sse::MEDIA_TYPE));
    }
    if let Some(token) = &caller.upstream_token {
        request.extensions_mut().insert(token.clone());
    }
    // With this, the request may use a connection that the same caller has used.
    if let Some(identity) = caller.identity() {
        request.extensions_mut().insert(identity.clone());
    }
    request
}

/// Returns the URL for messages from the `data` of an `endpoint` event. It is always on the origin of `stream`,
/// since identities and tokens are sent there. Returns `None` if `data` names another server.
///
/// A server behind a proxy or in a container often names the address that it listens on, such as `0.0.0.0:8000`.
fn endpoint(stream: &Uri, data: &str) -> Option<Uri> {
    let stream = Url::parse(&stream.to_string()).ok()?;
    let named = stream.join(data.trim()).ok()?;
    let address = match named.host()? {
        Host::Ipv4(address) => Some(std::net::IpAddr::V4(address)),
        Host::Ipv6(address) => Some(std::net::IpAddr::V6(address)),
        Host::Domain(_) => None,
    };
    let means_itself = match address {
        // Another port of the stream's own loopback address is another server.
        Some(address) => {
            address.is_unspecified() || (address.is_loopback() && named.host() != stream.host())
        }
        None => named.host_str() == Some("localhost"),
    };
    if !matches!(named.scheme(), "http" | "https")
        || !(means_itself || named.origin() == stream.origin())
    {
        return None;
    }
    let origin = &stream[..Position::BeforePath];
    format!(
        "{origin}{}",
        &named[Position::BeforePath..Position::AfterQuery]
    )
    .parse()
    .ok()
}

/// Describes the end of a connection whose server could not be reached, or refused the gateway.
fn failed(refusal: Refusal) -> Ending {
    Ending::from(StopCause::Crashed)
        .because(refusal.reason())
        .refusing(refusal)
}

/// Describes the end of a connection to something that is no SSE server.
fn unusable(detail: String) -> Ending {
    Ending::from(StopCause::InvalidOutput).because(detail).fix(
        "set `upstream` to the server's event stream, often /sse, by the name that it uses itself",
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_endpoint_is_never_on_another_origin(data in "(https?:|blob:http:)?[/\\\\\t]{0,3}(mcp|other|localhost|0\\.0\\.0\\.0|mcp@other|:1|/|\\?a|#|\\.\\.){0,4}") {
            let stream = Uri::from_static("http://mcp/a/sse");
            prop_assert!(endpoint(&stream, &data).is_none_or(|uri| uri.to_string().starts_with("http://mcp/")));
            prop_assert_eq!(endpoint(&stream, "m?id=1").unwrap(), "http://mcp/a/m?id=1");
        }
    }
}
