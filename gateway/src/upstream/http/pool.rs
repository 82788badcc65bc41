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
use http::{HeaderMap, HeaderName};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use crate::process::descriptors;

/// Node and uvicorn close an idle connection after 5 s. A request that crossed that close could not be
/// retried, so connections are given up sooner.
const IDLE: Duration = Duration::from_secs(4);
/// So that a restart, which closes connections at any age, does not end their reuse.
const SHORTEST_IDLE: Duration = Duration::from_millis(50);
const MEMORY: Duration = Duration::from_secs(60);
const MOST_IDLE: usize = 256;

#[derive(Default)]
pub(super) struct Pool(Mutex<IdleConnections>);

#[derive(Default)]
struct IdleConnections {
    /// With since when each is free, longest first.
    connections: VecDeque<(Connection, Instant, SemaphorePermit<'static>)>,
    /// The soonest that the upstream has closed a free connection, or said that it would, and when that was.
    upstreams_timeout: Option<(Duration, Instant)>,
    is_swept: bool,
}

impl IdleConnections {
    fn note_timeout(&mut self, timeout: Duration) {
        if self.known_timeout().is_none_or(|known| timeout <= known) {
            self.upstreams_timeout = Some((timeout, Instant::now()));
        }
    }

    fn known_timeout(&self) -> Option<Duration> {
        self.upstreams_timeout.filter(|(_, noted_at)| noted_at.elapsed() < MEMORY).map(|(timeout, _)| timeout)
    }

    fn is_usable(&mut self, connection: &Connection, since: Instant) -> bool {
        if let Some(closed_at) = connection.closed_at.get() {
            self.note_timeout(closed_at.duration_since(since));
            return false;
        }
        let margin = |timeout: Duration| timeout - (timeout / 2).min(Duration::from_secs(1));
        since.elapsed()
            < self.known_timeout().map_or(IDLE, |timeout| margin(timeout).clamp(SHORTEST_IDLE, IDLE))
    }
}

impl Pool {
    /// The connection that was used last, so that those which a burst left over can lapse.
    pub fn take(&self) -> Option<Connection> {
        let mut free = self.free();
        let (connection, since, _) = free.connections.pop_back()?;
        free.is_usable(&connection, since).then_some(connection)
    }

    /// Reads `Keep-Alive: timeout=N` from a reply.
    pub fn heed(&self, headers: &HeaderMap) {
        let line =
            headers.get(const { HeaderName::from_static("keep-alive") }).and_then(|line| line.to_str().ok());
        let seconds = line.and_then(|line| {
            line.split(',').find_map(|part| part.trim().strip_prefix("timeout=")?.parse().ok())
        });
        if let Some(timeout) = seconds.map(Duration::from_secs).filter(|timeout| *timeout <= IDLE) {
            self.free().note_timeout(timeout);
        }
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
        free.connections.extend(descriptors::for_idle().map(|room| (connection, Instant::now(), room)));
        if !std::mem::replace(&mut free.is_swept, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(self)));
        }
    }

    /// Closes lapsed connections, until there are none to wait for.
    async fn sweep(pool: Weak<Self>) {
        loop {
            sleep(IDLE).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut free = pool.free();
            let mut connections = std::mem::take(&mut free.connections);
            connections.retain(|(connection, since, _)| free.is_usable(connection, *since));
            free.connections = connections;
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
    async fn a_connection_is_given_up_well_before_the_upstream_closes_it_whether_it_says_when_or_not() {
        for says_when in [true, false] {
            let pool = Arc::<Pool>::default();
            if says_when {
                pool.heed(&HeaderMap::from_iter([(
                    "keep-alive".parse().unwrap(),
                    "max=9, timeout=2".parse().unwrap(),
                )]));
            } else {
                let (connection, upstream) = connect().await;
                pool.keep(connection);
                sleep(Duration::from_secs(2)).await;
                drop(upstream);
                sleep(IDLE).await;
            }
            for (pause, idle, is_used) in [(0, 900, true), (0, 1100, false), (60, 1100, true)] {
                sleep(Duration::from_secs(pause)).await;
                let (connection, _upstream) = connect().await;
                pool.keep(connection);
                sleep(Duration::from_millis(idle)).await;
                assert_eq!(pool.take().is_some(), is_used);
            }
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
