//! A reply's body that counts what its client has not read, and keeps that small.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};

use super::Charge;

/// What backs up behind a reply while its client is slower than its upstream: the kernel's buffers
/// on both sides, and those of TLS and of the connection to the upstream.
const BACKLOG: usize = 400 << 10;
/// What a queue takes for one frame, beside its bytes.
const FRAME: usize = 256;
/// An HTTP/1.1 reply gets its next frame once fewer bytes than this wait to be written. hyper would
/// queue 64 KiB. HTTP/2 has a setting for the same purpose.
const MOST_UNWRITTEN: usize = 8 << 10;

/// A reply's body, with the memory that is counted for its request.
pub(in crate::server) struct MeteredReply<B> {
    body: B,
    charge: Charge,
    is_http2: bool,
    /// Whether `charge` includes [`BACKLOG`]. It does from each frame until the body has to wait
    /// for the upstream.
    has_backlog: bool,
}

impl<B> MeteredReply<B> {
    pub(super) fn new(body: B, charge: Charge, is_http2: bool) -> Self {
        Self {
            body,
            charge,
            is_http2,
            has_backlog: false,
        }
    }

    fn set_backlog(&mut self, has_backlog: bool) {
        match (self.has_backlog, has_backlog) {
            (false, true) => self.charge.grow(BACKLOG),
            (true, false) => self.charge.shrink(BACKLOG),
            _ => {}
        }
        self.has_backlog = has_backlog;
    }

    /// Waits until hyper has written most of what it holds.
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<()> {
        let meter = &self.charge.meter;
        if self.is_http2 || meter.unwritten() < MOST_UNWRITTEN {
            return Poll::Ready(());
        }
        meter.0.on_written.register(cx.waker());
        if meter.unwritten() < MOST_UNWRITTEN {
            return Poll::Ready(());
        }
        Poll::Pending
    }

    /// Counts `bytes` until hyper drops them.
    fn queue(&mut self, bytes: Bytes, is_last: bool) -> QueuedBytes {
        let charge = if is_last {
            // HTTP/2 drops a body that has ended, while its last frame may wait for the client
            // indefinitely.
            self.has_backlog = false;
            self.charge.grow(bytes.len() + FRAME);
            self.charge.take()
        } else {
            self.set_backlog(true);
            self.charge.meter.charge(bytes.len() + FRAME)
        };
        charge.meter.note_queued(bytes.len());
        QueuedBytes {
            length: bytes.len(),
            bytes,
            charge,
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for MeteredReply<B> {
    type Data = QueuedBytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<QueuedBytes>, B::Error>>> {
        std::task::ready!(self.poll_room(cx));
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        if frame.is_pending() {
            self.set_backlog(false);
        }
        let is_last = self.body.is_end_stream();
        frame.map_ok(|frame| frame.map_data(|bytes| self.queue(bytes, is_last)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// One frame of a reply, which counts against its connection until hyper has written it.
pub(in crate::server) struct QueuedBytes {
    bytes: Bytes,
    /// The length of `bytes` before any of them were written.
    length: usize,
    charge: Charge,
}

impl Buf for QueuedBytes {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for QueuedBytes {
    fn drop(&mut self) {
        self.charge.meter.note_written(self.length);
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Arc;

    use futures_util::{FutureExt, StreamExt, stream};
    use http::{Request, Version};
    use http_body_util::{BodyExt, Full, StreamBody};

    use super::super::{CONNECTION, HTTP2, Meter, REQUEST};
    use super::*;

    #[test]
    fn an_http1_reply_waits_for_its_last_frame_to_be_written_and_counts_a_backlog_meanwhile() {
        let meter = Meter::new(&Arc::default(), false);
        let frame = || Ok::<_, Infallible>(Frame::data(Bytes::from(vec![0; MOST_UNWRITTEN])));
        let frames = stream::iter([frame(), frame()]).chain(stream::pending());
        let mut reply = meter
            .begin(&Request::new(()))
            .reply(StreamBody::new(frames));

        let first = reply.frame().now_or_never().unwrap();
        assert!(reply.frame().now_or_never().is_none());
        let idle = CONNECTION + REQUEST;
        assert_eq!(meter.held(), idle + BACKLOG + MOST_UNWRITTEN + FRAME);
        drop(first);
        assert!(reply.frame().now_or_never().is_some());
        assert!(reply.frame().now_or_never().is_none());
        assert_eq!(meter.held(), idle);
    }

    #[test]
    fn a_last_frame_counts_for_its_request_after_the_body_is_gone() {
        let meter = Meter::new(&Arc::default(), false);
        let request = Request::builder().version(Version::HTTP_2).body(());
        let mut reply = meter.begin(&request.unwrap()).reply(Full::from("a"));
        let last = reply.frame().now_or_never().unwrap();
        drop(reply);
        assert_eq!(meter.held(), CONNECTION + HTTP2 + REQUEST + 1 + FRAME);
        drop(last);
        assert_eq!(meter.held(), CONNECTION + HTTP2);
    }
}
