//! A response body that ends when a future says so.

use http::HeaderValue;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body::{Body as _, Frame};
use parking_lot::Mutex;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Sleep, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Call;
use crate::base::body::{Body, BoxError, is_event_stream};
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;

/// What the gateway puts between the events of a stream.
#[derive(Default)]
pub(crate) struct OwnEvents {
    pub events: Option<Receiver<String>>,
    /// A comment goes out after this much silence, unless it is zero.
    pub keep_alive: Duration,
}

/// Ends `response`, and drops the call behind it, when the future that `over` makes resolves.
///
/// That future gets a task of its own. A body is not polled while its client does not read, and such a
/// client must neither keep its call alive nor collect the backlog later.
pub(crate) fn abort_when<F>(
    over: impl FnOnce() -> F,
    response: Response<Body>,
    call: &Call,
    own: OwnEvents,
) -> Response<Body>
where
    F: Future<Output = ()> + Send + 'static,
{
    if is_complete(&response) {
        return response;
    }
    let ending = if is_event_stream(response.headers()) {
        let awaited = |message: &Message| message.method().is_some() && message.id().is_some();
        let request = call
            .message
            .as_ref()
            .filter(|message| awaited(message) && !call.is_listening());
        // The whole message would count against the budget for bodies as long as the stream is open.
        Ending::Events {
            request: request.map(|message| (message.stub(), call.request_id.clone())),
            line_ends: 2,
        }
    } else {
        Ending::Error
    };
    response.map(|body| {
        let body = Arc::new(Mutex::new(Some(body)));
        let over = over();
        let slot = Arc::downgrade(&body);
        let watcher = tokio::spawn(async move {
            over.await;
            drop(slot.upgrade().and_then(|slot| slot.lock().take()));
        });
        Body::new(AbortableBody {
            body,
            watcher: AbortOnDropHandle::new(watcher),
            ending,
            own,
            silence: None,
        })
    })
}

/// A reply of known length is already made, and only has to be delivered.
pub(crate) fn is_complete(response: &Response<Body>) -> bool {
    response.body().size_hint().exact().is_some()
}

struct AbortableBody {
    body: Arc<Mutex<Option<Body>>>,
    watcher: AbortOnDropHandle<()>,
    ending: Ending,
    own: OwnEvents,
    /// Runs while the stream waits between two events.
    silence: Option<Pin<Box<Sleep>>>,
}

enum Ending {
    /// An event stream may end anywhere. Between events, the `request` that it answers is told why, so
    /// that its client does not wait for a result.
    Events {
        request: Option<(Message, Option<HeaderValue>)>,
        line_ends: usize,
    },
    /// Anything else must not look complete.
    Error,
    Sent,
}

impl http_body::Body for AbortableBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self {
            body,
            watcher,
            ending,
            own,
            silence,
        } = self.get_mut();
        let mut body = body.lock();
        // A watcher that panicked has ended too, and nothing may flow unwatched.
        if body.is_some() && watcher.poll_unpin(cx).is_ready() {
            *body = None;
        }
        if let (Some(events), Ending::Events { line_ends: 2.., .. }) = (&mut own.events, &ending)
            && let Poll::Ready(Some(events)) = events.poll_recv(cx)
        {
            return Poll::Ready(Some(Ok(Frame::data(events.into()))));
        }
        let Some(body) = &mut *body else {
            return Poll::Ready(ending.last_frame());
        };
        let frame = Pin::new(body).poll_frame(cx);
        match &frame {
            Poll::Ready(Some(Ok(frame))) => {
                frame
                    .data_ref()
                    .into_iter()
                    .for_each(|data| ending.follow(data));
                *silence = None;
            }
            Poll::Ready(_) => *ending = Ending::Sent,
            Poll::Pending
                if matches!(ending, Ending::Events { line_ends: 2.., .. })
                    && !own.keep_alive.is_zero() =>
            {
                if silence
                    .get_or_insert_with(|| Box::pin(sleep(own.keep_alive)))
                    .poll_unpin(cx)
                    .is_ready()
                {
                    *silence = None;
                    return Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(
                        b": keep-alive\n\n",
                    )))));
                }
            }
            Poll::Pending => {}
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body
            .lock()
            .as_ref()
            .map_or(matches!(self.ending, Ending::Sent), Body::is_end_stream)
    }
}

impl Ending {
    /// Counts the line ends that the stream so far ends with. Two of them close an event.
    fn follow(&mut self, data: &[u8]) {
        let Self::Events { line_ends, .. } = self else {
            return;
        };
        let text = data.iter().rposition(|byte| !matches!(byte, b'\r' | b'\n'));
        let tail = &data[text.map_or(0, |last| last + 1)..];
        *line_ends = if text.is_some() { 0 } else { *line_ends }
            + memchr::memchr_iter(b'\n', tail).take(2).count();
    }

    fn last_frame(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        match std::mem::replace(self, Self::Sent) {
            Self::Events {
                request: Some((request, id)),
                line_ends: 2..,
            } => {
                let reply = Refusal::CallInterrupted.to_traceable_json(Some(&request), id.as_ref());
                Some(Ok(Frame::data(
                    format!("event: message\ndata: {reply}\n\n").into(),
                )))
            }
            Self::Error => Some(Err(Refusal::CallInterrupted.into())),
            Self::Events { .. } | Self::Sent => None,
        }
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
            std::future::pending,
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
