//! Turns the messages of a call into an HTTP response: one JSON body, or an event stream.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use seatgate::util::{protocol, sse};
use seatgate::{Body, Refusal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::peer::PendingCall;
use super::rpc::Rpc;
use crate::upstream::timed_out;

/// A call that is silent for this long gets an event stream, on which keep-alives can be sent.
const JSON_PATIENCE: Duration = Duration::from_secs(2);

/// The messages of a call, and then its failure if it has one.
pub type Messages = BoxStream<'static, Result<Rpc, Refusal>>;

/// Sends a call's messages into its HTTP response.
pub struct ToClient(mpsc::Sender<Rpc>);

impl ToClient {
    /// Sends one message.
    ///
    /// # Errors
    ///
    /// Fails if the client has gone.
    pub async fn send(&self, message: Rpc) -> Result<(), Refusal> {
        self.0
            .send(message)
            .await
            .map_err(|_| Refusal::UpstreamUnavailable)
    }

    /// Sends the notifications and questions of `call` as they are, and returns its response without sending it.
    ///
    /// Returns `None` if the call was cancelled.
    ///
    /// # Errors
    ///
    /// Fails if the server ends first, or the client has gone.
    pub async fn relay_until_response(
        &self,
        call: &mut PendingCall,
    ) -> Result<Option<Rpc>, Refusal> {
        while let Some(message) = call.next().await? {
            if message.is_response() {
                return Ok(Some(message));
            }
            self.send(message).await?;
        }
        Ok(None)
    }
}

/// Returns what `produce` sends as a stream. `produce` runs only while that is polled, and ends when it is dropped.
pub fn messages<F>(produce: impl FnOnce(ToClient) -> F) -> Messages
where
    F: Future<Output = Result<(), Refusal>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    let sent = stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Ok);
    let failure = produce(ToClient(sender))
        .into_stream()
        .filter_map(|outcome| ready(outcome.err().map(Err)));
    stream::select(sent, failure).boxed()
}

/// Returns `messages`, or only a timeout if the first of them does not come within `time`.
pub fn beginning_within(time: Duration, mut messages: Messages) -> Messages {
    let begin = async move {
        match timeout(time, messages.next()).await {
            Ok(first) => stream::iter(first).chain(messages).boxed(),
            Err(_) => stream::iter([Err(timed_out("a bridged server"))]).boxed(),
        }
    };
    begin.flatten_stream().boxed()
}

/// Responds with JSON if the first message is the response and comes quickly, and otherwise with an event stream.
///
/// `envelope` has the id of the request. A client that does not take events gets only the response.
///
/// # Errors
///
/// Returns the call's failure, if that comes before the HTTP response begins.
pub async fn respond(
    mut messages: Messages,
    envelope: Rpc,
    takes_events: bool,
    is_modern: bool,
) -> Result<Response<Body>, Refusal> {
    if !takes_events {
        while let Some(message) = messages.next().await {
            let message = message?;
            if message.is_response() {
                return Ok(json(message, is_modern));
            }
        }
        return Err(Refusal::UpstreamUnavailable);
    }
    let Ok(Some(first)) = timeout(JSON_PATIENCE, messages.next()).await else {
        return Ok(events(messages, envelope));
    };
    let first = first?;
    if first.is_response() {
        return Ok(json(first, is_modern));
    }
    Ok(events(
        stream::iter([Ok(first)]).chain(messages).boxed(),
        envelope,
    ))
}

/// Responds with one message as JSON. From revision 2026-07-28 on, some errors have an HTTP status of their own.
pub fn json(message: Rpc, is_modern: bool) -> Response<Body> {
    let status = match message.get(&["error", "code"]) {
        Some(protocol::METHOD_NOT_FOUND) if is_modern => StatusCode::NOT_FOUND,
        Some(protocol::UNSUPPORTED_VERSION..=protocol::HEADER_MISMATCH) if is_modern => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    };
    let mut response = Response::new(Body::from(message.into_json()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Responds with an event stream. A failure becomes an error response under the id of `envelope`.
pub fn events(messages: Messages, envelope: Rpc) -> Response<Body> {
    let frames = messages.map(move |message| {
        let message = message.unwrap_or_else(|refusal| envelope.refusal(&refusal));
        Ok::<_, Infallible>(Frame::data(message.into_event()))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(sse::MEDIA_TYPE));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

/// Responds with `status` and no body.
pub fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
