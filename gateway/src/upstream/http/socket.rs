//! The socket below hyper's client, which keeps a reply readable when its request cannot be written
//! in full.
//!
//! An upstream may answer before it has read a request's body, and then close the connection or
//! never read the rest. hyper would report the failed write and lose the answer, or hold on to the
//! body for as long as the reply lasts.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::client::TlsStream;

/// The most that one read returns. hyper doubles its read buffer whenever a read fills it, so this
/// keeps it at 16 KiB.
const LARGEST_READ: usize = (16 << 10) - 1;

/// A TCP or Unix stream, with or without TLS.
pub(super) trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Makes closing this stream send a TCP reset, which frees its local port at once.
    fn reset_on_close(&self) {}
}

impl ByteStream for TcpStream {
    fn reset_on_close(&self) {
        // If this fails, the stream is closed in the usual way.
        let _ = SockRef::from(self).set_linger(Some(Duration::ZERO));
    }
}

impl ByteStream for UnixStream {}

impl<S: ByteStream> ByteStream for TlsStream<S> {
    fn reset_on_close(&self) {
        self.get_ref().0.reset_on_close();
    }
}

#[cfg(test)]
impl ByteStream for tokio::io::DuplexStream {}

/// The state of a [`Socket`]'s sending side. It is shared, because hyper owns the socket.
#[derive(Default)]
pub(super) struct WriteState {
    is_unflushed: AtomicBool,
    is_abandoned: AtomicBool,
}

impl WriteState {
    /// Whether part of a request is still waiting to be sent.
    pub fn is_unflushed(&self) -> bool {
        self.is_unflushed.load(Relaxed)
    }

    /// Discards the rest of the request, and whatever else is written to the socket.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// Whether writes are being discarded. Such a connection cannot carry another request.
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}

/// A stream that discards writes once the upstream has closed it, so that reading tells how the
/// request ended.
pub(super) struct Socket {
    pub stream: Box<dyn ByteStream>,
    pub writes: Arc<WriteState>,
}

impl Socket {
    /// Runs `write` on the stream. If writes are abandoned, before or by this one, it returns
    /// `discarded` instead.
    fn write_or_discard<T>(
        &mut self,
        discarded: T,
        write: impl FnOnce(Pin<&mut dyn ByteStream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.writes.is_abandoned() {
            return Poll::Ready(Ok(discarded));
        }
        match ready!(write(Pin::new(&mut *self.stream))) {
            Err(error) if is_closed_by_peer(&error) => {
                self.writes.abandon();
                Poll::Ready(Ok(discarded))
            }
            outcome => Poll::Ready(outcome),
        }
    }
}

fn is_closed_by_peer(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut stream = (&mut self.stream).take(LARGEST_READ as u64);
        match ready!(Pin::new(&mut stream).poll_read(cx, buffer)) {
            // Many servers close TLS without a `close_notify`. HTTP's framing tells whether
            // something is missing.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            outcome => Poll::Ready(outcome),
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writes.is_unflushed.store(true, Relaxed);
        let length = slices.iter().map(|slice| slice.len()).sum();
        self.write_or_discard(length, |stream| stream.poll_write_vectored(cx, slices))
    }

    /// hyper then queues a request's body behind its head, and does not copy it.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.write_or_discard((), |stream| stream.poll_flush(cx)))?;
        self.writes.is_unflushed.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write_or_discard((), |stream| stream.poll_shutdown(cx))
    }
}
