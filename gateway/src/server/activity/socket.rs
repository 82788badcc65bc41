//! A socket wrapper that records a connection's activity, and makes large transfers yield.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::Activity;

/// How long the client's remaining bytes are discarded before the connection is closed.
const LINGER: Duration = Duration::from_secs(2);
/// A read or write of this many bytes is part of a large transfer.
const BULK: usize = 8 << 10;
/// After this many bytes of a large transfer, a connection lets other connections run.
const BULK_PER_TURN: usize = 32 << 10;

/// Makes one direction of a connection yield to others during a large transfer.
#[derive(Default)]
struct Pace {
    since_turn: usize,
    turn: Option<BoxFuture<'static, ()>>,
}

impl Pace {
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(turn) = &mut self.turn {
            ready!(turn.as_mut().poll(cx));
            self.turn = None;
        }
        Poll::Ready(())
    }

    /// Counts `bytes` that were read or written, and queues for a turn once there are enough.
    fn moved(&mut self, bytes: usize, activity: &Activity) {
        if bytes < BULK {
            return;
        }
        self.since_turn += bytes;
        if self.since_turn >= BULK_PER_TURN {
            let state = activity.state();
            let bytes = std::mem::take(&mut self.since_turn);
            self.turn = Some(state.scheduler.wait_for_turn(state.holder, bytes));
        }
    }
}

/// A socket that reports to an [`Activity`], and whose large transfers take turns.
pub(in crate::server) struct TrackedSocket<T> {
    socket: T,
    activity: Activity,
    blocked: bool,
    is_unflushed: bool,
    /// The end of [`LINGER`], once the gateway has closed its side.
    linger: Option<Pin<Box<Sleep>>>,
    reads: Pace,
    writes: Pace,
}

impl<T> TrackedSocket<T> {
    pub fn new(socket: T, activity: Activity) -> Self {
        Self {
            socket,
            activity,
            blocked: false,
            is_unflushed: false,
            linger: None,
            reads: Pace::default(),
            writes: Pace::default(),
        }
    }

    fn set_unflushed(&mut self, is_unflushed: bool) {
        if self.is_unflushed != is_unflushed {
            self.is_unflushed = is_unflushed;
            self.activity.state().is_unflushed = is_unflushed;
        }
    }

    fn poll_write_with(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(&mut T, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.writes.poll_turn(cx).is_pending() {
            self.set_unflushed(true);
            return Poll::Pending;
        }
        let result = write(&mut self.socket, cx);
        match result {
            Poll::Ready(Ok(bytes)) => self.writes.moved(bytes, &self.activity),
            _ => self.set_unflushed(true),
        }
        if self.blocked != result.is_pending() {
            self.blocked = result.is_pending();
            self.activity.state().blocked_since = self.blocked.then(Instant::now);
        }
        result
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for TrackedSocket<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            socket,
            activity,
            reads,
            ..
        } = self.get_mut();
        ready!(reads.poll_turn(cx));
        let before = buffer.filled().len();
        let result = Pin::new(socket).poll_read(cx, buffer);
        if result.is_ready() {
            let mut state = activity.state();
            if state.requests == 0 && !state.is_http2 {
                state.head_since.get_or_insert_with(Instant::now);
            }
            let charged = std::mem::take(&mut state.charged);
            drop(state);
            reads.moved(buffer.filled().len() - before + charged, activity);
        }
        result
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TrackedSocket<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket, cx| Pin::new(socket).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket, cx| {
            Pin::new(socket).poll_write_vectored(cx, slices)
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.socket).poll_flush(cx);
        self.set_unflushed(result.is_pending());
        result
    }

    /// Closes the gateway's side, and then discards what the client sends for up to [`LINGER`].
    ///
    /// Closing a socket with unread bytes resets the connection. A client that is still sending a
    /// refused body would then never see the refusal.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, linger, .. } = &mut *self;
        if linger.is_none() {
            ready!(Pin::new(&mut *socket).poll_shutdown(cx))?;
        }
        let linger = linger.get_or_insert_with(|| Box::pin(sleep(LINGER)));
        let mut scratch = [MaybeUninit::uninit(); 16 * 1024];
        while linger.as_mut().poll(cx).is_pending() {
            let mut unwanted = ReadBuf::uninit(&mut scratch);
            if ready!(Pin::new(&mut *socket).poll_read(cx, &mut unwanted)).is_err()
                || unwanted.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::advance;

    use super::super::{FLUSH_POLL, STUCK};
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn seconds_left(activity: &Activity) -> Option<u64> {
        let limits = crate::config::Limits::default().on_connections();
        activity
            .deadline(&limits, limits.idle_timeout)
            .map(|deadline| (deadline - Instant::now()).as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn each_phase_has_its_own_deadline_and_a_trickle_extends_none() {
        let (mut client, socket) = tokio::io::duplex(4);
        let activity = Activity::new([127, 0, 0, 1].into(), Default::default());
        let mut socket = TrackedSocket::new(socket, activity.clone());
        assert_eq!(seconds_left(&activity), Some(10));

        let guard = activity.begin(false);
        assert_eq!(seconds_left(&activity), None);
        assert!(socket.write_all(b"too much").now_or_never().is_none());
        advance(SECOND).await;
        assert_eq!(seconds_left(&activity), Some(119));
        client.read_u32().await.unwrap();
        socket.write_all(b"more").await.unwrap();
        assert_eq!(seconds_left(&activity), None);

        drop(guard);
        assert_eq!(seconds_left(&activity), Some(120));
        for left in [10, 9, 8] {
            client.write_u8(b'P').await.unwrap();
            socket.read_u8().await.unwrap();
            assert_eq!(seconds_left(&activity), Some(left));
            advance(SECOND).await;
        }
    }

    #[tokio::test]
    async fn a_large_transfer_gives_way_without_counting_as_blocked_and_loses_nothing() {
        let (mut client, socket) = tokio::io::duplex(4 * BULK_PER_TURN);
        let activity = Activity::new([127, 0, 0, 1].into(), Default::default());
        let mut socket = TrackedSocket::new(socket, activity.clone());
        let _guard = activity.begin(false);
        socket.write_all(&[1; 2 * BULK_PER_TURN]).await.unwrap();
        assert!(socket.write_u8(2).now_or_never().is_none());
        assert_eq!(seconds_left(&activity), None);
        socket.write_u8(2).await.unwrap();
        drop(socket);
        let mut received = Vec::new();
        client.read_to_end(&mut received).await.unwrap();
        assert_eq!(
            (received.len(), received.last()),
            (2 * BULK_PER_TURN + 1, Some(&2))
        );
    }

    #[tokio::test]
    async fn a_charged_connection_is_read_later_and_can_be_evicted_meanwhile() {
        let (mut client, socket) = tokio::io::duplex(8);
        let activity = Activity::new([127, 0, 0, 2].into(), Default::default());
        let mut socket = TrackedSocket::new(socket, activity.clone());
        activity.begin(true).charge(2 * BULK_PER_TURN);
        client.write_all(b"ab").await.unwrap();
        socket.read_u8().await.unwrap();
        assert!(socket.read_u8().now_or_never().is_none() && activity.idle().is_some());
        assert!(socket.write_u8(1).now_or_never().is_some());
        assert_eq!(socket.read_u8().await.unwrap(), b'b');
    }

    #[tokio::test(start_paused = true)]
    async fn a_flush_is_waited_for_but_not_for_ever() {
        let (mut client, socket) = tokio::io::duplex(4);
        let activity = Activity::new([127, 0, 0, 1].into(), Default::default());
        let mut socket = TrackedSocket::new(socket, activity.clone());
        let guard = activity.begin(false);
        assert!(socket.write_all(b"too much").now_or_never().is_none());
        let start = Instant::now();
        guard.flushed().await;
        assert_eq!(start.elapsed(), STUCK);
        client.read_u32().await.unwrap();
        socket.write_all(b"much").await.unwrap();
        socket.flush().await.unwrap();
        guard.flushed().await;
        assert_eq!(start.elapsed(), STUCK + FLUSH_POLL);
    }
}
