//! A server of revision 2024-11-05: one event stream brings its messages, and names the URL that takes ours.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Uri};
use http_body_util::BodyExt;
use seatgate::util::is_event_stream;
use seatgate::{Body, Refusal};
use sse_stream::SseStream;
use url::Url;

use super::bridge::{Caller, Channel, LARGEST_MESSAGE, Peer, Transport};
use super::http::Upstream;

/// Messages go out in order. But some servers answer a POST only when its call is over, which may take another.
const ORDER_PATIENCE: Duration = Duration::from_millis(100);
const MOST_POSTS: usize = 64;

pub struct Sse(pub Upstream);

/// What the calls are told, and the cause for the log.
type Ending = (Refusal, String);

impl Transport for Sse {
    fn name(&self) -> &str {
        self.0
            .uri()
            .authority()
            .map_or("", |authority| authority.as_str())
    }

    fn is_process(&self) -> bool {
        false
    }

    fn run(&self, channel: Channel) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let peer = Arc::clone(&channel.peer);
            tokio::select! {
                () = peer.ended() => {}
                outcome = self.converse(channel) => {
                    let (refusal, cause) = outcome.err().unwrap_or((Refusal::UpstreamUnavailable, "its stream ended".into()));
                    peer.end(refusal, cause);
                }
            }
        })
    }
}

impl Sse {
    async fn converse(
        &self,
        Channel {
            caller,
            mut outgoing,
            peer,
        }: Channel,
    ) -> Result<(), Ending> {
        let opener = caller.borrow().clone();
        let response = self.0.send(request(&opener, None)).await.map_err(failed)?;
        if !response.status().is_success() || !is_event_stream(response.headers()) {
            return Err(invalid(format!(
                "it answered {} and no event stream",
                response.status()
            )));
        }
        // Since the last event.
        let pending = Arc::new(AtomicUsize::new(0));
        let counted = Arc::clone(&pending);
        let bytes = response
            .into_body()
            .into_data_stream()
            .map_err(std::io::Error::other)
            .and_then(move |bytes| {
                let fits = counted.fetch_add(bytes.len(), Relaxed) <= LARGEST_MESSAGE;
                std::future::ready(if fits {
                    Ok(bytes)
                } else {
                    Err(std::io::Error::other("an event of over 16 MiB"))
                })
            });
        let events = SseStream::from_bytes_stream(bytes).inspect(|_| pending.store(0, Relaxed));
        let mut events = events
            .map_err(|error| {
                (
                    Refusal::UpstreamUnavailable,
                    format!("its stream broke: {error}"),
                )
            })
            .boxed();
        let endpoint = loop {
            let Some(event) = events.try_next().await? else {
                return Ok(());
            };
            if event.event.as_deref() == Some("endpoint") {
                let named = endpoint(self.0.uri(), &event.data.unwrap_or_default());
                break named
                    .ok_or_else(|| invalid("its endpoint event leads to another origin".into()))?;
            }
        };

        let read = async {
            while let Some(event) = events.try_next().await? {
                if event.event.as_deref().is_none_or(|kind| kind == "message") {
                    let data = event.data.unwrap_or_default();
                    let data = caller
                        .borrow()
                        .redact(opener.redact(data.as_bytes()).as_bytes())
                        .into_owned();
                    peer.receive(&data).await;
                }
            }
            Ok(())
        };
        let write = async {
            let mut posts = FuturesUnordered::new();
            let mut is_ready = true;
            loop {
                tokio::select! {
                    Some(line) = outgoing.recv(), if is_ready && posts.len() < MOST_POSTS => {
                        posts.push(self.post(request(&caller.borrow(), Some(line.clone().into())), line, &endpoint, &peer));
                        is_ready = false;
                    }
                    Some(outcome) = posts.next() => is_ready = outcome.map(|()| true)?,
                    () = tokio::time::sleep(ORDER_PATIENCE), if !is_ready => is_ready = true,
                    else => return Ok(()),
                }
            }
        };
        tokio::select! { outcome = read => outcome, outcome = write => outcome }
    }

    async fn post(
        &self,
        request: Request<Body>,
        line: Bytes,
        endpoint: &Uri,
        peer: &Peer,
    ) -> Result<(), Ending> {
        let response = self
            .0
            .post_message(endpoint, request)
            .await
            .map_err(failed)?;
        let status = response.status();
        // So that the connection can be used again.
        drop(
            tokio::time::timeout(
                ORDER_PATIENCE,
                http_body_util::Limited::new(response.into_body(), 4096).collect(),
            )
            .await,
        );
        match status.as_u16() {
            200..300 => {}
            404 | 410 => return Err((Refusal::UnknownSession, "it has lost the session".into())),
            status => {
                tracing::warn!(
                    upstream = self.name(),
                    status,
                    "an SSE upstream refused a message"
                );
                peer.fail(&line, &Refusal::UpstreamInvalid);
            }
        }
        Ok(())
    }
}

/// A POST of `body`, or else a GET, with the headers of the caller's latest request.
fn request(caller: &Caller, body: Option<Body>) -> Request<Body> {
    let (method, name, value) = if body.is_some() {
        (Method::POST, CONTENT_TYPE, "application/json")
    } else {
        (Method::GET, ACCEPT, "text/event-stream")
    };
    let mut request = Request::new(body.unwrap_or_default());
    let is_kept = |name: &http::HeaderName| {
        ![CONTENT_LENGTH, CONTENT_TYPE].contains(name)
            && !name.as_str().starts_with("mcp-")
            && name != "last-event-id"
    };
    *request.method_mut() = method;
    *request.headers_mut() = caller
        .headers
        .iter()
        .filter(|(name, _)| is_kept(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    request
        .headers_mut()
        .insert(name, HeaderValue::from_static(value));
    if let Some(token) = &caller.upstream_token {
        request.extensions_mut().insert(token.clone());
    }
    request
}

/// `None` unless it is on the stream's own origin, since identities and tokens go there.
fn endpoint(stream: &Uri, data: &str) -> Option<Uri> {
    let stream = Url::parse(&stream.to_string()).ok()?;
    let url = stream.join(data.trim()).ok()?;
    let is_own = url.scheme() == stream.scheme() && url.authority() == stream.authority();
    url[..url::Position::AfterQuery]
        .parse()
        .ok()
        .filter(|_| is_own)
}

fn failed(refusal: Refusal) -> Ending {
    let cause = refusal.reason().to_owned();
    (refusal, cause)
}

fn invalid(cause: String) -> Ending {
    tracing::warn!(
        cause,
        fix = "set `upstream` to the server's event stream, by the name that it uses itself",
        "an SSE upstream cannot be used"
    );
    (Refusal::UpstreamInvalid, cause)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_endpoint_is_never_on_another_origin(data in "(https?:|blob:http:)?[/\\\\\t]{0,3}(mcp|other|mcp@other|:1|/|\\?a|#|\\.\\.){0,4}") {
            let stream = Uri::from_static("http://mcp/a/sse");
            prop_assert!(endpoint(&stream, &data).is_none_or(|uri| uri.to_string().starts_with("http://mcp/")));
            prop_assert_eq!(endpoint(&stream, "m?id=1").unwrap(), "http://mcp/a/m?id=1");
        }
    }
}
