//! Ending a response from outside, for example when its caller's credential is revoked.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Response};
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Sleep, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Call;
use crate::base::body::{Body, BoxError, Framed, is_event_stream};
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::mcp::sse;

/// What the gateway itself adds to an event stream, between the service's events.
#[derive(Default)]
pub(crate) struct OwnEvents {
    /// Whole events, ready to be sent.
    pub events: Option<Receiver<String>>,
    /// How long the stream may be silent before it gets a comment. Zero means no comments.
    pub keep_alive: Duration,
}

/// Returns whether `response` has to be passed to [`abort_when`]. Only a small body that is already
/// in memory does not, since it goes out together with the response's head.
pub(crate) fn is_still_arriving(response: &Response<Body>) -> bool {
    !response.body().is_small_and_whole()
}

/// Ends `response` when `over` resolves, and drops its body, which cancels the call behind it.
/// `guard` is dropped together with that body, whichever way the response ends.
///
/// `over` runs in a task of its own. A body is not polled while its client does not read, and such
/// a client must neither keep its call alive nor collect the backlog later.
pub(crate) fn abort_when(
    over: impl Future<Output = ()> + Send + 'static,
    guard: impl Send + 'static,
    response: Response<Body>,
    call: &Call,
    own: OwnEvents,
) -> Response<Body> {
    let (mut head, body) = response.into_parts();
    let ending = if is_event_stream(&head.headers) {
        // Events and comments may be added, so a length that the service declared no longer holds.
        head.headers.remove(CONTENT_LENGTH);
        Ending::Events {
            waiting: WaitingRequest::of(call),
            position: sse::Position::default(),
        }
    } else {
        Ending::Error
    };
    let source = Arc::new(Mutex::new(Some(Source {
        // In small frames, so that an abort also withholds the rest of a large body that is in
        // memory.
        body: Framed::new(body),
        _guard: guard,
    })));
    let weak_source = Arc::downgrade(&source);
    let watcher = tokio::spawn(async move {
        over.await;
        if let Some(source) = weak_source.upgrade() {
            *source.lock() = None;
        }
    });
    let body = AbortableBody {
        source,
        watcher: AbortOnDropHandle::new(watcher),
        ending,
        own,
        silence: None,
    };
    Response::from_parts(head, Body::new(body))
}

struct AbortableBody<G> {
    /// `None` once the response has been aborted.
    source: Arc<Mutex<Option<Source<G>>>>,
    watcher: AbortOnDropHandle<()>,
    ending: Ending,
    own: OwnEvents,
    /// The keep-alive timer, which runs while the stream waits between two events.
    silence: Option<Pin<Box<Sleep>>>,
}

/// The service's body, and what must live exactly as long as it does.
struct Source<G> {
    body: Framed,
    _guard: G,
}

/// How the response ends if it is aborted now.
enum Ending {
    /// An event stream simply stops. If that is between two events, a waiting request first gets an
    /// error, so that its client does not wait for a result.
    Events {
        waiting: Option<WaitingRequest>,
        position: sse::Position,
    },
    /// Any other body fails, so that the client cannot take it for complete.
    Error,
    /// The response has already ended.
    Sent,
}

/// A request whose result the client expects on an event stream.
struct WaitingRequest {
    message: Message,
    request_id: Option<HeaderValue>,
}

impl<G> http_body::Body for AbortableBody<G> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut slot = this.source.lock();
        // This also covers a watcher that panicked: nothing may flow unwatched.
        if slot.is_some() && this.watcher.poll_unpin(cx).is_ready() {
            *slot = None;
        }
        if this.ending.is_between_events()
            && let Some(events) = &mut this.own.events
            && let Poll::Ready(Some(events)) = events.poll_recv(cx)
        {
            return Poll::Ready(Some(Ok(Frame::data(events.into()))));
        }
        let Some(source) = &mut *slot else {
            return Poll::Ready(this.ending.last_frame());
        };
        let polled = Pin::new(&mut source.body).poll_frame(cx);
        let is_last = source.body.is_end_stream();
        drop(slot);
        match &polled {
            Poll::Ready(Some(Ok(frame))) if !is_last => {
                if let Some(data) = frame.data_ref() {
                    this.ending.advance(data);
                }
                this.silence = None;
            }
            Poll::Ready(_) => this.ending = Ending::Sent,
            Poll::Pending => return this.poll_keep_alive(cx).map(|frame| Some(Ok(frame))),
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.ending, Ending::Sent)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.ending, &*self.source.lock()) {
            (Ending::Error, Some(source)) => source.body.size_hint(),
            _ => SizeHint::default(),
        }
    }
}

impl<G> AbortableBody<G> {
    /// Returns a comment once an event stream has been silent for long enough between two events.
    fn poll_keep_alive(&mut self, cx: &mut Context<'_>) -> Poll<Frame<Bytes>> {
        let interval = self.own.keep_alive;
        if interval.is_zero() || !self.ending.is_between_events() {
            return Poll::Pending;
        }
        let silence = self
            .silence
            .get_or_insert_with(|| Box::pin(sleep(interval)));
        std::task::ready!(silence.poll_unpin(cx));
        self.silence = None;
        Poll::Ready(Frame::data(sse::KEEP_ALIVE.into()))
    }
}

impl Ending {
    fn is_between_events(&self) -> bool {
        matches!(self, Self::Events { position, .. } if position.is_between_events())
    }

    /// Notes that `data` has gone to the client.
    fn advance(&mut self, data: &[u8]) {
        if let Self::Events { position, .. } = self {
            position.advance(data);
        }
    }

    /// Returns what the client gets in place of the rest of an aborted body.
    fn last_frame(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        let is_between_events = self.is_between_events();
        match std::mem::replace(self, Self::Sent) {
            Self::Events {
                waiting: Some(request),
                ..
            } if is_between_events => {
                let reply = Refusal::CallInterrupted
                    .to_traceable_json(Some(&request.message), request.request_id.as_ref());
                let event = sse::message(&reply);
                Some(Ok(Frame::data(event.into())))
            }
            Self::Error => Some(Err(Refusal::CallInterrupted.into())),
            Self::Events { .. } | Self::Sent => None,
        }
    }
}

impl WaitingRequest {
    /// Returns `None` for a notification, a response and a stream that only listens.
    fn of(call: &Call) -> Option<Self> {
        let message = call.message.as_ref()?;
        if message.method().is_none() || message.id().is_none() || call.is_listening() {
            return None;
        }
        Some(Self {
            // The whole message would count against the memory budget for as long as the stream is
            // open.
            message: message.stub(),
            request_id: call.request_id.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};
    use tokio::time::{Instant, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_gets_comments_between_events_and_never_inside_one() {
        let (upstream, mut chunks) = tokio::sync::mpsc::channel::<&str>(1);
        let frame = |text: &'static str| Ok::<_, BoxError>(Frame::data(Bytes::from(text)));
        let frames = futures_util::stream::poll_fn(move |cx| {
            chunks.poll_recv(cx).map(|text| text.map(frame))
        });
        let response = Response::builder().header("content-type", "text/event-stream");
        let response = response.body(Body::new(StreamBody::new(frames))).unwrap();
        let own = OwnEvents {
            events: None,
            keep_alive: Duration::from_secs(15),
        };
        let mut body = abort_when(
            std::future::pending(),
            (),
            response,
            &Call::new(Default::default()),
            own,
        )
        .into_body();
        let mut next = async || {
            let began = Instant::now();
            let frame = timeout(Duration::from_secs(60), body.frame()).await.ok()?;
            Some((
                frame?.unwrap().into_data().unwrap(),
                began.elapsed().as_secs(),
            ))
        };
        let comment = Some((Bytes::from(": keep-alive\n\n"), 15));
        assert_eq!(
            [next().await, next().await],
            [comment.clone(), comment.clone()]
        );
        for (text, then) in [("data: {", None), ("}\r\n", None), ("\r\n", comment)] {
            upstream.send(text).await.unwrap();
            assert_eq!([next().await, next().await], [Some((text.into(), 0)), then]);
        }
    }
}
