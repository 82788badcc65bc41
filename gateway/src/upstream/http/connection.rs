//! One HTTP/1.1 connection to an upstream. Whoever waits for its reply drives it, so it has no task, and between two
//! reads no buffer.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::request::Outgoing;

const READ_SIZE: usize = 32 << 10;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

pub(super) struct Connection {
    socket: Box<dyn Socket>,
    /// The request that is going out, and how many of its bytes have.
    sending: Option<(Outgoing, usize)>,
    has_failed: bool,
    /// Kept from call to call, since putting a timer off costs far less than setting one.
    pub deadline: Pin<Box<Sleep>>,
    stirred_at: Arc<Stirring>,
}

/// Notes when something happens on a free connection.
#[derive(Default)]
struct Stirring(Mutex<Option<Instant>>);

impl Wake for Stirring {
    fn wake(self: Arc<Self>) {
        self.0.lock().get_or_insert_with(Instant::now);
    }
}

impl Connection {
    pub fn new(socket: impl Socket) -> Box<Self> {
        let socket = Box::new(socket);
        let deadline = Box::pin(sleep(Duration::ZERO));
        Box::new(Self {
            socket,
            sending: None,
            has_failed: false,
            deadline,
            stirred_at: Arc::default(),
        })
    }

    pub fn begin(&mut self, request: Outgoing) {
        self.sending = Some((request, 0));
    }

    /// The request, if none of it was written.
    pub fn take_unsent(&mut self) -> Option<Outgoing> {
        self.sending
            .take_if(|(_, sent)| *sent == 0)
            .map(|(request, _)| request)
    }

    pub fn is_sending(&self) -> bool {
        self.sending.is_some()
    }

    pub fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some((request, sent)) = &mut self.sending else {
            return Poll::Ready(Ok(()));
        };
        while let rest @ [_, ..] = request.after(*sent) {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => *sent += written,
            }
        }
        ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
        self.sending = None;
        Poll::Ready(Ok(()))
    }

    /// The next bytes of the reply, which are none at the end. It goes on sending meanwhile.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        if let Poll::Ready(Err(error)) = self.poll_send(cx) {
            // An upstream may answer and close before it has read the body, so reading tells how it ended.
            let is_closed = matches!(
                error.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            );
            if !is_closed || matches!(self.sending, Some((_, 0))) {
                return Poll::Ready(Err(error));
            }
            (self.sending, self.has_failed) = (None, true);
        }
        let mut scratch = [MaybeUninit::uninit(); READ_SIZE];
        let mut buffer = ReadBuf::uninit(&mut scratch);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(Bytes::copy_from_slice(buffer.filled())))
    }

    /// Whether it is open and silent, as far as the runtime knows. If so, it notes when that ends.
    pub fn watch(&mut self) -> bool {
        *self.stirred_at.0.lock() = None;
        let waker = Waker::from(Arc::clone(&self.stirred_at));
        let mut byte = [0];
        let read =
            poll_fn(|cx| Pin::new(&mut self.socket).poll_read(cx, &mut ReadBuf::new(&mut byte)));
        // A task that has used up its turn would be told that nothing has come.
        let read =
            Pin::new(&mut tokio::task::unconstrained(read)).poll(&mut Context::from_waker(&waker));
        read.is_pending() && !self.has_failed
    }

    /// For a watched connection: when the upstream closed it, or sent what nobody asked for.
    pub fn closed_at(&mut self) -> Option<Instant> {
        let stirred_at = *self.stirred_at.0.lock();
        stirred_at.filter(|_| !self.watch())
    }
}
