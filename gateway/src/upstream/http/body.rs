//! The body of an upstream's reply, which drives its connection and returns it to the pool at its
//! end.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use seatgate::Body;

use super::connection::Connection;
use super::owner::Owner;
use super::pool::Pool;

/// Chunks that have already arrived are joined until they make a frame of this size. Each frame
/// costs a write to the client, and stays in memory while the client does not read.
const JOINED_FRAME: usize = 24 << 10;

/// A reply's body. Dropping it before its end closes the connection.
pub(super) struct ReplyBody {
    incoming: Incoming,
    /// `None` once the body has ended or failed.
    connection: Option<Box<Connection>>,
    /// The pool that gets the connection back and the caller for whom it is kept, if it may be used
    /// again.
    reuse: Option<(Arc<Pool>, Owner)>,
    /// Data that has been read and not yet passed on.
    data: Bytes,
    /// An error that is passed on after `data`.
    error: Option<hyper::Error>,
}

impl ReplyBody {
    /// Creates the body of a reply whose head has arrived on `connection`.
    pub fn new(
        incoming: Incoming,
        connection: Box<Connection>,
        reuse: Option<(Arc<Pool>, Owner)>,
    ) -> Self {
        Self {
            incoming,
            connection: Some(connection),
            reuse,
            data: Bytes::new(),
            error: None,
        }
    }

    /// Returns plain bytes if the whole body came with the head, however it was framed, and
    /// otherwise a stream. It does not wait. The gate has to watch a stream until its end, and can
    /// pass bytes straight on.
    pub async fn into_body(mut self) -> Body {
        poll_fn(|cx| {
            self.read_available(cx);
            Poll::Ready(())
        })
        .await;
        if self.connection.is_none() && self.error.is_none() {
            return self.data.into();
        }
        Body::new(self)
    }

    /// Reads into `self.data` what has arrived, up to about one frame.
    ///
    /// The chunks are copied. Each is a slice of hyper's read buffer, and a short event that waits
    /// for a slow client would keep that whole buffer alive while hyper allocates the next.
    fn read_available(&mut self, cx: &mut Context<'_>) {
        let mut joined = Vec::new();
        while joined.len() < JOINED_FRAME {
            let Poll::Ready(Some(chunk)) = self.poll_chunk(cx) else {
                break;
            };
            if joined.is_empty() {
                joined = chunk.to_vec();
            } else {
                joined.extend_from_slice(&chunk);
            }
        }
        self.data = joined.into_boxed_slice().into();
    }

    /// Returns the next chunk, or `None` once the body has ended or failed. Trailers are dropped.
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        while let Some(connection) = &mut self.connection {
            // Only driving the connection can bring a frame, so `incoming` needs no waker.
            let mut no_waker = Context::from_waker(Waker::noop());
            let mut frame = Pin::new(&mut self.incoming).poll_frame(&mut no_waker);
            if frame.is_pending() {
                connection.drive(cx);
                frame = Pin::new(&mut self.incoming).poll_frame(&mut no_waker);
            }
            match ready!(frame) {
                Some(Ok(frame)) => {
                    if self.incoming.is_end_stream() {
                        self.release();
                    }
                    if let Ok(chunk) = frame.into_data() {
                        return Poll::Ready(Some(chunk));
                    }
                }
                Some(Err(error)) => {
                    self.error = Some(error);
                    self.connection = None;
                }
                None => self.release(),
            }
        }
        Poll::Ready(None)
    }

    /// Returns the connection to the pool, or closes it if it may not be used again.
    fn release(&mut self) {
        if let Some(connection) = self.connection.take()
            && let Some((pool, owner)) = self.reuse.take()
        {
            pool.keep(owner, connection);
        }
    }
}

impl http_body::Body for ReplyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        if self.data.is_empty() {
            self.read_available(cx);
        }
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        if self.connection.is_some() {
            return Poll::Pending;
        }
        Poll::Ready(self.error.take().map(Err))
    }

    fn is_end_stream(&self) -> bool {
        self.connection.is_none() && self.data.is_empty() && self.error.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.incoming.size_hint().exact() {
            Some(unread) => SizeHint::with_exact(unread.saturating_add(self.data.len() as u64)),
            None => SizeHint::default(),
        }
    }
}
