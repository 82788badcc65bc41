//! The connections to one upstream that are open and free.
//!
//! hyper-util's pool serves any number of hosts, and finding a connection in it is a twentieth of a request's
//! cost. One host needs only a stack.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;

/// Node and uvicorn close an idle connection after 5 s. A request that crossed that close could not be
/// retried, so connections are given up sooner.
const IDLE: Duration = Duration::from_secs(4);
const MOST_IDLE: usize = 256;

#[derive(Default)]
pub(super) struct Pool(Mutex<IdleConnections>);

#[derive(Default)]
struct IdleConnections {
    /// With when each is given up, soonest first.
    connections: VecDeque<(Connection, Instant)>,
    is_swept: bool,
}

impl Pool {
    /// The connection that was used last, so that those which a burst left over can lapse.
    pub fn take(&self) -> Option<Connection> {
        let (connection, until) = self.free().connections.pop_back()?;
        (Instant::now() < until).then_some(connection)
    }

    /// Keeps `connection` for another request, from when `body` has been read to the end.
    pub fn keep_after(self: &Arc<Self>, connection: Connection, body: Incoming) -> ReplyBody {
        ReplyBody { body, busy: Some((connection, Arc::clone(self))) }
    }

    fn keep(self: &Arc<Self>, connection: Connection) {
        let mut free = self.free();
        if free.connections.len() == MOST_IDLE {
            free.connections.pop_front();
        }
        free.connections.push_back((connection, Instant::now() + IDLE));
        if !std::mem::replace(&mut free.is_swept, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(self)));
        }
    }

    /// Closes lapsed connections, until there are none to wait for.
    async fn sweep(pool: Weak<Self>) {
        loop {
            sleep(IDLE).await;
            let Some(pool) = pool.upgrade() else { return };
            let (mut free, now) = (pool.free(), Instant::now());
            free.connections.retain(|(_, until)| now < *until);
            if free.connections.is_empty() {
                free.is_swept = false;
                return;
            }
        }
    }

    fn free(&self) -> MutexGuard<'_, IdleConnections> {
        self.0.lock()
    }
}

/// Holds its connection for as long as the reply may still be coming.
pub(super) struct ReplyBody {
    body: Incoming,
    busy: Option<(Connection, Arc<Pool>)>,
}

impl http_body::Body for ReplyBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        let Some((mut connection, pool)) = self.busy.take() else { return };
        if connection.sender.is_ready() {
            return pool.keep(connection);
        }
        // An upstream may answer first and read the rest of the request later, or never.
        tokio::spawn(async move {
            if let Ok(Ok(())) = timeout(IDLE, connection.sender.ready()).await {
                pool.keep(connection);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http_body_util::BodyExt;
    use hyper_util::rt::TokioIo;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;

    const MOMENT: Duration = Duration::from_millis(10);

    /// A connection, and the upstream's end of it.
    async fn connect() -> (Connection, DuplexStream) {
        let (ours, theirs) = tokio::io::duplex(1024);
        (Connection::over(TokioIo::new(ours)).await.unwrap(), theirs)
    }

    fn is_closed(upstream: &mut DuplexStream) -> bool {
        tokio::task::unconstrained(upstream.read_to_end(&mut Vec::new())).now_or_never().is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_free_only_once_its_reply_has_ended() {
        let (pool, (mut connection, mut upstream)) = (Arc::<Pool>::default(), connect().await);
        let reply = connection.sender.send_request(http::Request::default());
        upstream.read_u8().await.unwrap();
        upstream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\na").await.unwrap();
        let body = tokio::spawn(pool.keep_after(connection, reply.await.unwrap().into_body()).collect());
        sleep(IDLE * 2).await;
        assert!(pool.take().is_none());

        upstream.write_all(b"b").await.unwrap();
        assert_eq!(body.await.unwrap().unwrap().to_bytes(), "ab");
        sleep(MOMENT).await;
        assert!(pool.take().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_whose_reply_was_abandoned_is_closed() {
        let (pool, (mut connection, mut upstream)) = (Arc::<Pool>::default(), connect().await);
        let reply = connection.sender.send_request(http::Request::default());
        upstream.read_u8().await.unwrap();
        upstream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n").await.unwrap();
        drop(pool.keep_after(connection, reply.await.unwrap().into_body()));
        sleep(MOMENT).await;
        assert!(pool.take().is_none() && is_closed(&mut upstream));
    }

    #[tokio::test(start_paused = true)]
    async fn an_upstream_that_answers_and_never_reads_the_request_loses_the_connection_and_the_body() {
        for head in ["content-length: 0", "content-length: 0\r\nconnection: close", "content-length: 9"] {
            let (pool, (mut connection, mut upstream)) = (Arc::<Pool>::default(), connect().await);
            let body = Bytes::from(vec![b' '; 1 << 16]);
            let reply = connection.sender.send_request(http::Request::new(body.clone().into()));
            upstream.read_u8().await.unwrap();
            upstream.write_all(format!("HTTP/1.1 200 OK\r\n{head}\r\n\r\n").as_bytes()).await.unwrap();
            drop(pool.keep_after(connection, reply.await.unwrap().into_body()));
            sleep(IDLE + MOMENT).await;
            assert!(body.is_unique() && pool.take().is_none() && is_closed(&mut upstream), "{head}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_not_used_late_and_is_closed_without_any_request() {
        let pool = Arc::<Pool>::default();
        for _ in 0..2 {
            let ((first, mut unasked), (second, _open)) = (connect().await, connect().await);
            pool.keep(first);
            sleep(IDLE / 2).await;
            pool.keep(second);
            sleep(IDLE + MOMENT).await;
            assert!(is_closed(&mut unasked));
            assert!(pool.take().is_none());
            sleep(IDLE).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_connection_makes_room() {
        let (pool, mut upstreams) = (Arc::<Pool>::default(), Vec::new());
        for _ in 0..=MOST_IDLE {
            let (connection, upstream) = connect().await;
            pool.keep(connection);
            upstreams.push(upstream);
            sleep(MOMENT).await;
        }
        assert_eq!(upstreams.iter_mut().map(is_closed).rposition(|closed| closed), Some(0));
    }
}
