//! One HTTP/1.1 connection to an upstream, on hyper's client.
//!
//! hyper expects its connection future to run in a task of its own. Here the task that waits for
//! the reply polls it, which saves two hand-overs between tasks for each request and one for each
//! chunk. It also means that dropping a call closes its connection.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::task::unconstrained;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::error::SendError;
use super::socket::{ByteStream, Socket, WriteState};

/// The size to which the read buffer may grow. A reply's head has to fit into it.
const LARGEST_BUFFER: usize = 64 << 10;

/// A request as it is written to the upstream.
pub(super) type Outgoing = Request<Full<Bytes>>;

/// An open connection, which carries one request at a time.
pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// The future that reads and writes the socket. It is `None` once the connection has closed.
    driver: Option<http1::Connection<TokioIo<Socket>, Full<Bytes>>>,
    writes: Arc<WriteState>,
    /// The timer for a reply's head. Moving one timer forward costs far less than setting one for
    /// each request.
    deadline: Pin<Box<Sleep>>,
    idle_waker: Arc<IdleWaker>,
}

/// A request that got no reply.
pub(super) struct Unanswered {
    pub error: SendError,
    /// The request, if none of it was written. Only then can it be sent again.
    pub unsent: Option<Box<Outgoing>>,
}

/// The waker of an idle connection, which no task polls. It records when it was first woken.
#[derive(Default)]
struct IdleWaker {
    woken_at: Mutex<Option<Instant>>,
}

impl Wake for IdleWaker {
    fn wake(self: Arc<Self>) {
        self.woken_at.lock().get_or_insert_with(Instant::now);
    }
}

impl Connection {
    /// Starts HTTP/1.1 on `stream`, without sending anything.
    ///
    /// # Errors
    ///
    /// Fails if hyper cannot set the connection up.
    pub async fn new(stream: Box<dyn ByteStream>) -> Result<Box<Self>, SendError> {
        let writes = Arc::<WriteState>::default();
        let socket = Socket {
            stream,
            writes: Arc::clone(&writes),
        };
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(LARGEST_BUFFER)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(SendError::Http)?;
        Ok(Box::new(Self {
            sender,
            driver: Some(driver),
            writes,
            deadline: Box::pin(sleep(Duration::ZERO)),
            idle_waker: Arc::default(),
        }))
    }

    /// Sends `request`, and waits for the reply's head. Its body arrives only while [`Self::drive`]
    /// is called.
    ///
    /// # Errors
    ///
    /// Fails if the connection breaks, if the reply is not HTTP/1.1, or at `deadline`.
    pub async fn send(
        &mut self,
        request: Outgoing,
        deadline: Instant,
    ) -> Result<Response<Incoming>, Unanswered> {
        self.deadline.as_mut().reset(deadline);
        let mut response = pin!(self.sender.try_send_request(request));
        poll_fn(|cx| {
            self.drive(cx);
            // Only `drive` can complete the response, so it needs no waker. With ours, this task
            // would wake itself.
            if let Poll::Ready(outcome) = poll_unconstrained(response.as_mut(), Waker::noop()) {
                return Poll::Ready(outcome.map_err(|mut error| Unanswered {
                    unsent: error.take_message().map(Box::new),
                    error: SendError::Http(error.into_error()),
                }));
            }
            poll_unconstrained(self.deadline.as_mut(), cx.waker()).map(|()| {
                Err(Unanswered {
                    error: SendError::ResponseTimeout,
                    unsent: None,
                })
            })
        })
        .await
    }

    /// Reads and writes as far as the socket allows. hyper passes any error on to the response or
    /// its body.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        if let Some(driver) = &mut self.driver
            && Pin::new(driver).poll(cx).is_ready()
        {
            self.driver = None;
        }
    }

    /// Whether part of the request has yet to be sent.
    pub fn is_sending(&self) -> bool {
        self.driver.is_some() && self.writes.is_unflushed()
    }

    /// Goes on sending the request for up to `patience`, and then discards the rest of it.
    pub async fn finish_sending(&mut self, patience: Duration) {
        let sent = poll_fn(|cx| {
            self.drive(cx);
            if self.is_sending() {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        });
        if patience.is_zero() || timeout(patience, sent).await.is_err() {
            self.writes.abandon();
        }
    }

    /// Whether the connection can carry another request: it is open, and nothing has followed the
    /// last reply. If it can, [`Self::closed_at`] will tell when that ended.
    pub fn check_idle(&mut self) -> bool {
        *self.idle_waker.woken_at.lock() = None;
        let waker = Waker::from(Arc::clone(&self.idle_waker));
        if let Some(driver) = &mut self.driver
            && poll_unconstrained(Pin::new(driver), &waker).is_ready()
        {
            self.driver = None;
        }
        self.driver.is_some() && self.sender.is_ready() && !self.writes.is_abandoned()
    }

    /// Returns when the upstream closed this idle connection or sent bytes that nobody asked for,
    /// if it has.
    pub fn closed_at(&mut self) -> Option<Instant> {
        let woken_at = (*self.idle_waker.woken_at.lock())?;
        if self.check_idle() {
            return None;
        }
        Some(woken_at)
    }

    /// Closes the connection with a TCP reset.
    ///
    /// After an ordinary close its local port stays in `TIME_WAIT` for a minute. At some 500 new
    /// connections a second to one address, the ports would run out.
    pub fn reset(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.into_parts().io.inner().stream.reset_on_close();
        }
    }
}

/// Polls `future` regardless of tokio's budget, which would make a busy task take a ready future
/// for a pending one.
fn poll_unconstrained<F: Future>(future: Pin<&mut F>, waker: &Waker) -> Poll<F::Output> {
    pin!(unconstrained(future)).poll(&mut Context::from_waker(waker))
}
