//! One HTTP/1.1 connection to an upstream, which does not outlive its owner.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::rt::{Read, ReadBufCursor, Write};
use seatgate::Body;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// What a reply that its client does not read can keep in memory here, and the largest head.
const BUFFER: usize = 64 << 10;

pub(super) struct Connection {
    pub sender: SendRequest<Body>,
    pub closed_at: Arc<OnceLock<Instant>>,
    driver: AbortHandle,
}

impl Connection {
    pub async fn over(socket: impl Read + Write + Send + Unpin + 'static) -> hyper::Result<Self> {
        let (sender, driver) = Builder::new().max_buf_size(BUFFER).handshake(ReadToTheEnd(socket)).await?;
        let closed_at = Arc::<OnceLock<_>>::default();
        let noted = Arc::clone(&closed_at);
        // Its errors reach whoever waits for the reply, or reads it.
        let driver = tokio::spawn(async move {
            drop(driver.await);
            noted.get_or_init(Instant::now);
        });
        let mut connection = Self { sender, closed_at, driver: driver.abort_handle() };
        // A request that overtook the driver's start could leave a busy connection looking free.
        connection.sender.ready().await?;
        Ok(connection)
    }
}

/// hyper closes a free connection in good order. On a busy one it would first finish writing, and so keep
/// the socket and the request's body for as long as the upstream does not read.
impl Drop for Connection {
    fn drop(&mut self) {
        if !self.sender.is_ready() {
            self.driver.abort();
        }
    }
}

/// An upstream may answer and close before it has read the body. hyper would report the failed write and never
/// look at the answer, so such writes count as done, and reading tells how it ended.
struct ReadToTheEnd<T>(T);

fn unless_closed<T>(written: Poll<io::Result<T>>, all: impl FnOnce() -> T) -> Poll<io::Result<T>> {
    match written {
        Poll::Ready(Err(error))
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            Poll::Ready(Ok(all()))
        }
        written => written,
    }
}

impl<T: Read + Unpin> Read for ReadToTheEnd<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl<T: Write + Unpin> Write for ReadToTheEnd<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write(cx, bytes), || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.0).poll_write_vectored(cx, slices), || {
            slices.iter().map(|slice| slice.len()).sum()
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.0).poll_flush(cx), || ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
