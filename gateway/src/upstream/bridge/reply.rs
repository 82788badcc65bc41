//! A call's messages as an HTTP response.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use seatgate::{Body, Refusal};
use tokio::sync::mpsc;

use super::json::Object;
use super::peer::Call;
use super::protocol::METHOD_NOT_FOUND;

/// A call that is silent for this long gets a stream, on which keep-alives can go.
const JSON_PATIENCE: Duration = Duration::from_secs(2);

pub type Messages = BoxStream<'static, Result<Object, Refusal>>;

/// Where a call's messages go.
pub struct ToClient(mpsc::Sender<Object>);

impl ToClient {
    pub async fn send(&self, message: Object) -> Result<(), Refusal> {
        self.0
            .send(message)
            .await
            .map_err(|_| Refusal::UpstreamUnavailable)
    }

    /// All of `call`, unchanged.
    pub async fn relay(&self, mut call: Call) -> Result<(), Refusal> {
        while let Some(message) = call.next().await? {
            let is_last = message.is_response();
            self.send(message).await?;
            if is_last {
                break;
            }
        }
        Ok(())
    }
}

/// What `produce` sends, and then its failure. It runs only while the stream is read.
pub fn messages<F>(produce: impl FnOnce(ToClient) -> F) -> Messages
where
    F: Future<Output = Result<(), Refusal>> + Send + 'static,
{
    let (sender, mut receiver) = mpsc::channel(1);
    let failure = produce(ToClient(sender))
        .into_stream()
        .filter_map(|outcome| ready(outcome.err().map(Err)));
    stream::select(
        stream::poll_fn(move |cx| receiver.poll_recv(cx)).map(Ok),
        failure,
    )
    .boxed()
}

/// `messages`, or a failure if the first does not come in time.
pub fn beginning_within(time: Duration, messages: Messages) -> Messages {
    let begun = tokio::time::timeout(time, messages.into_future()).map(|begun| match begun {
        Ok((first, rest)) => stream::iter(first).chain(rest).boxed(),
        Err(_) => stream::iter([Err(crate::upstream::timed_out("a bridged server"))]).boxed(),
    });
    begun.flatten_stream().boxed()
}

/// `envelope` has the id of the request.
pub async fn respond(
    mut messages: Messages,
    envelope: Object,
    takes_events: bool,
    is_modern: bool,
) -> Result<Response<Body>, Refusal> {
    let first = if takes_events {
        tokio::time::timeout(JSON_PATIENCE, messages.next())
            .await
            .ok()
            .flatten()
            .transpose()?
    } else {
        let mut last = (&mut messages)
            .filter(|message| ready(message.as_ref().map_or(true, Object::is_response)));
        Some(last.next().await.ok_or(Refusal::UpstreamUnavailable)??)
    };
    Ok(match first {
        Some(response) if response.is_response() => json(response, is_modern),
        first => events(
            stream::iter(first.map(Ok)).chain(messages).boxed(),
            envelope,
        ),
    })
}

/// From revision 2026-07-28 on, some errors have a status of their own.
pub fn json(message: Object, is_modern: bool) -> Response<Body> {
    let status = match message.get(&["error", "code"]).filter(|_| is_modern) {
        Some(METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(-32022..=-32020) => StatusCode::BAD_REQUEST,
        _ => StatusCode::OK,
    };
    let mut response = empty(status).map(|_| message.framed("", "").into());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

pub fn events(messages: Messages, envelope: Object) -> Response<Body> {
    let frames = messages.map(move |message| {
        let message = message.unwrap_or_else(|refusal| envelope.refusal(&refusal));
        Ok::<_, Infallible>(Frame::data(
            message.framed("event: message\ndata: ", "\n\n"),
        ))
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

pub fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
