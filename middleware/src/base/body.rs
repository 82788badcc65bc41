//! The body type that the layers use for requests and responses, and wrappers around it.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The largest body that is expected to fit into a connection's buffers at once.
const SMALL_BODY: usize = 64 << 10;

/// A request or response body. It holds either bytes that are already in memory, or a stream that
/// is passed on frame by frame.
pub struct Body(Kind);

enum Kind {
    Read(Bytes),
    Stream(UnsyncBoxBody<Bytes, BoxError>),
}

impl Body {
    /// Wraps any body. Wrapping a `Body` again costs nothing.
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        // The `Option` lets the body be moved out through the `&mut` that a downcast gives.
        let mut slot = Some(body);
        if let Some(ours) = (&mut slot as &mut dyn Any).downcast_mut::<Option<Self>>() {
            return ours.take().unwrap_or_default();
        }
        match slot {
            Some(body) if !body.is_end_stream() => {
                Self(Kind::Stream(body.map_err(Into::into).boxed_unsync()))
            }
            _ => Self::default(),
        }
    }

    /// Returns all of the body's bytes if they are in memory, and `None` for a stream.
    pub fn whole(&self) -> Option<&Bytes> {
        match &self.0 {
            Kind::Read(bytes) => Some(bytes),
            Kind::Stream(_) => None,
        }
    }

    /// Returns whether the body is in memory and small enough to be written out in one go.
    ///
    /// A known length is not enough for that: the bytes behind a `Content-Length` can arrive at any
    /// later time.
    pub(crate) fn is_small_and_whole(&self) -> bool {
        self.whole().is_some_and(|bytes| bytes.len() <= SMALL_BODY)
    }

    /// Turns a stream into bytes if it is small and all of it is ready in one frame. It never
    /// waits.
    ///
    /// Most handlers answer with such a body, which then needs none of the work that a real stream
    /// does.
    pub(crate) fn buffer_if_ready(mut self) -> Self {
        let Kind::Stream(stream) = &mut self.0 else {
            return self;
        };
        let length = stream.size_hint().exact();
        if length.is_none_or(|length| length > SMALL_BODY as u64) {
            return self;
        }
        // No waker is needed, since whoever reads the body polls it again with their own.
        let mut cx = Context::from_waker(Waker::noop());
        let first = match Pin::new(&mut *stream).poll_frame(&mut cx) {
            Poll::Pending => return self,
            Poll::Ready(None) => return Self::default(),
            Poll::Ready(Some(first)) => first,
        };
        if let Ok(frame) = &first
            && let Some(bytes) = frame.data_ref()
            && stream.is_end_stream()
        {
            return bytes.clone().into();
        }
        Self::new(Peeked {
            first: Some(first),
            rest: self,
        })
    }
}

impl Default for Body {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self(Kind::Read(bytes))
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.get_mut().0 {
            Kind::Read(bytes) if bytes.is_empty() => Poll::Ready(None),
            Kind::Read(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Kind::Stream(stream) => Pin::new(stream).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Read(bytes) => bytes.is_empty(),
            Kind::Stream(stream) => stream.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Read(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Stream(stream) => stream.size_hint(),
        }
    }
}

/// A body whose frames are at most 32 KiB long.
///
/// hyper copies each frame into a buffer that never shrinks, so one large frame would cost its
/// connection that much memory for good.
#[derive(Debug)]
pub struct Framed {
    body: Body,
    /// The part of the current frame that has not been handed out yet.
    rest: Bytes,
}

impl Framed {
    const LARGEST: usize = 32 << 10;

    /// Wraps `body`, and splits its larger frames without copying them.
    pub fn new(body: Body) -> Self {
        Self {
            body,
            rest: Bytes::new(),
        }
    }
}

impl http_body::Body for Framed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.rest.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)?) else {
                return Poll::Ready(None);
            };
            match frame.into_data() {
                Ok(data) => self.rest = data,
                Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
            }
        }
        let length = self.rest.len().min(Self::LARGEST);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        length_after(self.rest.len(), &self.body)
    }
}

/// A body whose first frame has already been taken out of it.
struct Peeked {
    first: Option<Result<Frame<Bytes>, BoxError>>,
    rest: Body,
}

impl http_body::Body for Peeked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.first.take() {
            Some(first) => Poll::Ready(Some(first)),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match &self.first {
            Some(Ok(frame)) => length_after(frame.data_ref().map_or(0, Bytes::len), &self.rest),
            Some(Err(_)) => SizeHint::default(),
            None => self.rest.size_hint(),
        }
    }
}

/// Returns the size of `held` bytes followed by `rest`. It is unknown unless the exact length of
/// `rest` is known.
fn length_after(held: usize, rest: &Body) -> SizeHint {
    match rest.size_hint().exact() {
        Some(length) => SizeHint::with_exact(length.saturating_add(held as u64)),
        None => SizeHint::default(),
    }
}

/// Returns a 200 response with `json` as its body.
pub(crate) fn json_response(json: String) -> Response<Body> {
    let mut response = Response::new(json.into());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Returns whether the `Content-Type` in `headers` is that of server-sent events,
/// `text/event-stream`.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let Some(value) = headers.get(CONTENT_TYPE) else {
        return false;
    };
    let mut parts = value.as_bytes().split(|&byte| byte == b';');
    let media_type = parts.next().unwrap_or_default().trim_ascii();
    media_type.eq_ignore_ascii_case(b"text/event-stream")
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    #[test]
    fn a_small_body_that_is_ready_becomes_bytes_and_a_large_one_stays_a_stream() {
        for (length, is_buffered) in [(1, true), (SMALL_BODY, true), (SMALL_BODY + 1, false)] {
            let body = Body::new(Full::new(Bytes::from(vec![b'x'; length]))).buffer_if_ready();
            assert_eq!(body.is_small_and_whole(), is_buffered, "{length}");
            assert_eq!(body.size_hint().exact(), Some(length as u64));
        }
    }

    #[tokio::test]
    async fn a_body_that_is_only_partly_ready_keeps_its_frames_and_its_length() {
        let two_frames = Peeked {
            first: Some(Ok(Frame::data("ab".into()))),
            rest: String::from("cd").into(),
        };
        let body = Body::new(two_frames).buffer_if_ready();
        assert_eq!(body.whole(), None);
        assert_eq!(body.size_hint().exact(), Some(4));
        assert_eq!(body.collect().await.unwrap().to_bytes(), "abcd");
    }
}
