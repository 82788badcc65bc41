//! Serves one client's connection, in HTTP/1.1 or HTTP/2, with or without TLS.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use seatgate::PeerAddress;
use seatgate::util::{ClientConnection, client_network};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::InspectReader;

use super::activity::{Activity, TrackedSocket};
use super::admission::{Admitted, OpenConnection};
use super::exchange::LARGEST_HEAD;
use super::memory::{HTTP2_WINDOW, Meter};
use super::{Shared, exchange};

/// At shutdown, how long a connection stays open for a request that may already be on its way.
const LAST_CALL: Duration = Duration::from_secs(1);
/// During a drain, how long an idle connection stays open. Closing it races with the client's next
/// request, so a client that is still calling gets the time to be told in a reply.
const DRAIN_IDLE: Duration = Duration::from_secs(3);
/// The work that the scheduler counts for a new connection, and again for its TLS handshake, in
/// bytes.
const OPENING: usize = 8 << 10;

/// How much of a reply HTTP/2 queues for one stream, and how much TLS encrypts ahead of the socket.
const SEND_BUFFER: usize = 16 << 10;

static PROTOCOLS: LazyLock<auto::Builder<TokioExecutor>> = LazyLock::new(|| {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // `Activity` enforces the header timeout. `writev` queues frames without copying them, which
    // would grow a buffer that never shrinks.
    builder
        .http1()
        .header_read_timeout(None)
        .max_buf_size(LARGEST_HEAD)
        .writev(true);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(Duration::from_secs(60))
        .max_header_list_size(LARGEST_HEAD as u32)
        .max_send_buf_size(SEND_BUFFER)
        .initial_connection_window_size(HTTP2_WINDOW as u32)
        .initial_stream_window_size(HTTP2_WINDOW as u32)
        .max_concurrent_streams(200);
    builder
});

/// How far the gateway is on its way out, as one connection has noticed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// Since this time, clients are asked to connect anew. The listener is still open.
    Closing(Instant),
    /// The listener is closed, and only running requests are waited for.
    Draining,
}

/// Starts the task for a connection that has just been accepted. `waiting` is released once the
/// scheduler lets the connection start.
///
/// If there is no room, up to `shared.spare` connections are answered with 503, and any more are
/// closed at once.
pub(super) fn spawn(
    (stream, peer): (TcpStream, SocketAddr),
    waiting: Option<OwnedSemaphorePermit>,
    admitted: &mut Admitted,
    shared: &Arc<Shared>,
) {
    let peer = PeerAddress(peer.ip());
    let activity = Activity::new(peer.0, shared.scheduler.clone());
    let setup = shared.setup.load();
    let running = shared.connections.len();
    let turned_away = !admitted.make_room(setup.limits.connections, running);
    if turned_away && running >= setup.limits.connections + shared.spare {
        return;
    }
    shared.memory.set_limit(setup.limits.memory);
    let meter = Meter::new(&shared.memory, setup.tls.is_some());
    let metered = meter.clone();
    let reads = meter.clone();
    let stream = InspectReader::new(stream, move |bytes| reads.note_received(bytes.len()));
    let connections = &shared.connections;
    let tracked = activity.clone();
    let shared = Arc::clone(shared);
    let scheduler = shared.scheduler.clone();
    let turn = move || scheduler.wait_for_turn(client_network(peer.0), OPENING);
    let opening = turn().map(|()| drop(waiting));
    let task = match setup.tls.clone() {
        None => connections.spawn(
            opening.then(move |()| serve(stream, peer, tracked, metered, turned_away, shared)),
        ),
        Some(tls) => {
            let handshake = Box::pin(timeout(setup.limits.header_timeout, async move {
                opening.await;
                stream.get_ref().readable().await?;
                turn().await;
                tls.accept_with(stream, |tls| tls.set_buffer_limit(Some(SEND_BUFFER)))
                    .await
            }));
            connections.spawn(async move {
                if let Ok(Ok(stream)) = handshake.await {
                    serve(
                        Box::new(stream),
                        peer,
                        tracked,
                        metered,
                        turned_away,
                        shared,
                    )
                    .await;
                }
            })
        }
    };
    if !turned_away {
        admitted.add(OpenConnection {
            activity,
            meter,
            task: task.abort_handle(),
        });
    }
}

/// Answers requests until the connection closes, times out, or is cut by a shutdown. With
/// `turned_away`, every request gets 503.
async fn serve(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: PeerAddress,
    activity: Activity,
    meter: Meter,
    turned_away: bool,
    shared: Arc<Shared>,
) {
    let client = ClientConnection::new(peer.0);
    let service = service_fn(|request| {
        let metered = meter.begin(&request);
        exchange::answer(request, &client, turned_away, &activity, &shared)
            .map_ok(|response| response.map(|body| metered.reply(body)))
    });
    let socket = TokioIo::new(TrackedSocket::new(socket, activity.clone()));
    let mut connection = pin!(PROTOCOLS.serve_connection(socket, service));
    let mut timer = pin!(sleep(Duration::ZERO));
    let mut shutdown = pin!(shared.closing.cancelled());
    let mut phase = Phase::Serving;
    loop {
        let limits = shared.setup.load().limits;
        // HTTP/2 closes by itself once its streams end, and until then a slow reader looks idle.
        let between_requests = match phase {
            _ if turned_away => LAST_CALL,
            Phase::Closing(_) if !activity.is_http2() => DRAIN_IDLE.min(limits.idle_timeout),
            Phase::Draining if !activity.is_http2() => LAST_CALL,
            _ => limits.idle_timeout,
        };
        // HTTP/1.1 can close safely only with a response, so `exchange` sets `Connection: close`.
        if activity.is_http2() && (phase != Phase::Serving || turned_away) {
            connection.as_mut().graceful_shutdown();
        }
        let now = Instant::now();
        let mut deadline = activity.deadline(&limits, between_requests);
        if let Phase::Closing(since) = phase {
            deadline = deadline.map(|deadline| deadline.max(since + DRAIN_IDLE));
        }
        if deadline.is_some_and(|deadline| deadline <= now) {
            // GOAWAY lets an HTTP/2 client repeat a request that it sent just before the close.
            connection.as_mut().graceful_shutdown();
            let _ = timeout(LAST_CALL, connection).await;
            return;
        }
        // Any deadline that is set while the timer runs is later than this time.
        let soonest = now + limits.header_timeout.min(between_requests);
        timer
            .as_mut()
            .reset(deadline.map_or(soonest, |deadline| deadline.min(soonest)));
        // Polling the timer or the shutdown token takes a lock that all connections share. Both
        // keep this task's waker, so after the first poll they are polled only when they may be
        // ready.
        let mut is_first = true;
        let interruption = poll_fn(|cx| {
            let is_first = std::mem::take(&mut is_first);
            if (is_first || timer.is_elapsed()) && timer.as_mut().poll(cx).is_ready() {
                Poll::Ready(false)
            } else if is_first || shared.leaving.load(Ordering::Acquire) {
                shutdown.as_mut().poll(cx).map(|()| true)
            } else {
                Poll::Pending
            }
        });
        // Without `unconstrained`, tokio's budget could make that first poll return early, before
        // the waker is registered.
        let is_shutdown = tokio::select! {
            biased;
            _ = &mut connection => return,
            is_shutdown = tokio::task::unconstrained(interruption) => is_shutdown,
        };
        if !is_shutdown {
            continue;
        }
        match phase {
            Phase::Serving => {
                phase = Phase::Closing(Instant::now());
                shutdown.set(shared.draining.cancelled());
            }
            Phase::Closing(_) => {
                phase = Phase::Draining;
                shutdown.set(shared.cut.cancelled());
            }
            Phase::Draining => return,
        }
    }
}
