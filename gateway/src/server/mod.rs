//! Runs a gateway: binds its listeners, accepts connections, and shuts down.

mod activity;
mod admin;
mod admission;
mod connection;
mod control;
mod exchange;
mod memory;
mod reload;
mod rule_changes;
#[cfg(test)]
mod tests;
mod watchdog;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context as _;
use arc_swap::ArcSwap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use seatgate::{Presence, Scheduler};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::admission::Admitted;
use self::memory::MemoryBudget;
use self::reload::Reloader;
use self::watchdog::Watchdog;
use crate::assemble::left_behind;
use crate::assemble::setup::Setup;
use crate::config::{ConfigFlag, Purpose};
use crate::process::descriptors;
use crate::telemetry::{self, LogGuard, Metrics, Tracing};

const BACKLOG: u32 = 4096;
/// How much of a reply the kernel takes before it can send it. Otherwise it takes megabytes for a
/// client that does not read.
#[cfg(target_os = "linux")]
const UNSENT_IN_KERNEL: u32 = 32 << 10;
/// The least time between two passes over all connections to free memory.
const BETWEEN_PASSES: Duration = Duration::from_millis(5);
/// How long after `shutdown_timeout` the process is gone, once the audit trail is written.
const LAST_WRITES: Duration = Duration::from_secs(1);
/// How long calls that are cut at `shutdown_timeout` get to queue their audit lines.
const CUTTING: Duration = Duration::from_secs(2);
/// How much longer the process waits for the audit trail. It covers [`CUTTING`] and the 5 s that a
/// flush may take.
const TRAIL_GRACE: Duration = Duration::from_secs(7);

/// What all connections share.
struct Shared {
    setup: ArcSwap<Setup>,
    metrics: Metrics,
    presence: Presence,
    /// The one scheduler of the listener and of every route, across reloads.
    scheduler: Scheduler,
    /// Why the latest reload was refused.
    reload_error: Mutex<Option<String>>,
    /// Whether spans are exported.
    traces: bool,
    /// See [`descriptors::spare`].
    spare: usize,
    /// Set as soon as a drain or a shutdown is asked for.
    leaving: AtomicBool,
    /// Cancelled together with `leaving`, to wake the connections.
    closing: CancellationToken,
    /// Cancelled once the listener is closed, when connections should end with their running requests.
    draining: CancellationToken,
    /// Cancelled when `shutdown_timeout` is over, which closes the remaining connections.
    cut: CancellationToken,
    connections: TaskTracker,
    memory: Arc<MemoryBudget>,
}

impl Shared {
    /// Turns readiness off, and closes each connection after its next reply. The listener stays open.
    fn leave(&self) {
        self.leaving.store(true, Ordering::Release);
        self.closing.cancel();
    }

    /// Whether a load balancer should send requests here.
    fn is_ready(&self) -> bool {
        !self.leaving.load(Ordering::Relaxed) && self.setup.load().routes.is_ready()
    }
}

/// A gateway that has bound its ports and is ready to run.
pub struct Server {
    shared: Arc<Shared>,
    listener: TcpListener,
    admin: Option<TcpListener>,
    reloader: Reloader,
    tracing: Option<Tracing>,
    stop: StopSignals,
    _log: LogGuard,
}

impl Server {
    /// Loads the configuration, binds the ports and builds the routes.
    ///
    /// # Errors
    ///
    /// Fails if the configuration is invalid, or a port or store cannot be opened.
    pub async fn bind(flag: ConfigFlag) -> anyhow::Result<Self> {
        let (log, tracing) = telemetry::init_logs_and_traces();
        let stop = StopSignals([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]);
        let (mut config, mut cx) = flag.load(Purpose::Run)?;
        left_behind::check(&config, &cx).await?;
        descriptors::raise_limit();

        let asked = (config.listen, config.admin_listen);
        let listener = listen(config.listen, "listen")?;
        let admin = config
            .admin_listen
            .map(|address| listen(address, "admin_listen"))
            .transpose()?;
        // The default public URL needs the real port, if the configuration has port 0.
        config.listen = listener.local_addr()?;
        let metrics = Metrics::new();
        let presence = cx.once(Presence::default());
        let scheduler = cx.once(Scheduler::default());
        // Routes keep metrics only if there is an admin port to read them from.
        if admin.is_some() {
            cx.once(metrics.clone());
        }
        let setup = Setup::build(&config, &mut cx)?;
        let shared = Arc::new(Shared {
            setup: ArcSwap::from_pointee(setup),
            metrics,
            presence,
            scheduler,
            reload_error: Mutex::default(),
            traces: tracing.is_some(),
            spare: descriptors::spare(),
            leaving: AtomicBool::new(false),
            closing: CancellationToken::new(),
            draining: CancellationToken::new(),
            cut: CancellationToken::new(),
            connections: TaskTracker::new(),
            memory: Arc::default(),
        });
        match crate::control::listen(&cx.identity()) {
            Ok(listener) => drop(tokio::spawn(control::serve(listener, Arc::clone(&shared)))),
            Err(error) => {
                tracing::warn!(%error, "`seatgate who` and `doctor` cannot ask this gateway")
            }
        }
        let reloader = Reloader::new(flag, cx, asked, config.listen, Arc::clone(&shared))?;
        Ok(Self {
            shared,
            listener,
            admin,
            reloader,
            tracing,
            stop,
            _log: log,
        })
    }

    /// Returns the address that clients connect to.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot report the socket's address.
    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Serves until SIGTERM or SIGINT, then lets calls in flight finish.
    ///
    /// # Errors
    ///
    /// Fails if audit lines are still unwritten at the end.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let shared = self.shared;
        let admin = self
            .admin
            .as_ref()
            .map(TcpListener::local_addr)
            .transpose()?;
        tracing::info!(
            address = %self.listener.local_addr()?,
            admin = admin.map(tracing::field::display),
            "listening"
        );
        if let Some(listener) = self.admin {
            tokio::spawn(admin::serve(listener, Arc::clone(&shared)));
        }
        let reloads = tokio::spawn(self.reloader.run());

        let mut admitted = Admitted::new();
        let leave = async {
            self.stop.next().await;
            tracing::info!("shutting down");
            shared.leave();
            // Load balancers go on sending for a moment after they are told to stop.
            let limits = shared.setup.load().limits;
            let time = limits.shutdown_delay + limits.shutdown_timeout + LAST_WRITES;
            let watchdog = Watchdog::start(time, TRAIL_GRACE);
            if shared.setup.load().audit.is_none() {
                watchdog.report_trail(true);
            }
            let _ = timeout(limits.shutdown_delay, self.stop.next()).await;
            watchdog
        };
        let watchdog = tokio::select! {
            watchdog = leave => watchdog,
            never = serve(&self.listener, &mut admitted, &shared) => match never {},
        };
        reloads.abort();
        // Connections in the kernel's backlog already look open to their clients, so they are
        // served.
        for _ in 0..BACKLOG {
            let Some(Ok(accepted)) =
                tokio::task::unconstrained(self.listener.accept()).now_or_never()
            else {
                break;
            };
            connection::spawn(accepted, None, &mut admitted, &shared);
        }
        drop(self.listener);

        let setup = shared.setup.load_full();
        shared.draining.cancel();
        for route in &setup.routes.all {
            route.gate.drain();
        }
        shared.connections.close();
        tokio::select! {
            _ = timeout(setup.limits.shutdown_timeout, shared.connections.wait()) => {}
            () = self.stop.next() => {}
        }
        if !shared.connections.is_empty() {
            tracing::warn!(
                connections = shared.connections.len(),
                "cutting calls that are still running"
            );
            // A call writes its audit line when it is dropped, which has to come before the flush.
            shared.cut.cancel();
            let _ = timeout(CUTTING, shared.connections.wait()).await;
        }
        let mut unwritten = 0;
        if let Some(audit) = &setup.audit {
            audit.flush().await;
            unwritten = audit.unwritten();
        }
        watchdog.report_trail(unwritten == 0);
        if let Some(tracing) = self.tracing {
            tracing.finish().await;
        }
        anyhow::ensure!(
            unwritten == 0,
            "{unwritten} audit lines were not written before the shutdown: check what the audit log writes to"
        );
        Ok(())
    }
}

/// Accepts connections, and closes some whenever their buffers hold more than their total memory.
async fn serve(
    listener: &TcpListener,
    admitted: &mut Admitted,
    shared: &Arc<Shared>,
) -> Infallible {
    // During a flood, accepted connections wait in the scheduler, which is fair between addresses,
    // unlike the kernel's backlog. They look idle meanwhile, so their number is kept too low for
    // them to be evicted.
    let most_waiting = shared
        .spare
        .min(shared.setup.load().limits.connections / 32);
    let waiting = Arc::new(Semaphore::new(most_waiting.max(1)));
    let mut next_pass = Instant::now();
    loop {
        let next_connection = async {
            let place = Arc::clone(&waiting).acquire_owned().await.ok();
            (accept(listener).await, place)
        };
        let too_much_memory = async {
            let limit = shared.memory.exceeded().await;
            sleep_until(next_pass).await;
            limit
        };
        tokio::select! {
            biased;
            limit = too_much_memory => {
                let closed = admitted.free_memory(limit);
                if closed > 0 {
                    let fix = "raise limits.connections if the gateway has memory to spare";
                    tracing::warn!(closed, limit, fix, "closed connections: their buffers reached the memory limit");
                }
                next_pass = Instant::now() + BETWEEN_PASSES;
            }
            (accepted, place) = next_connection => connection::spawn(accepted, place, admitted, shared),
        }
    }
}

/// The handlers for SIGTERM and SIGINT.
struct StopSignals([Signal; 2]);

impl StopSignals {
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

/// Binds `address`. `key` is its name in the configuration, for the error.
fn listen(address: SocketAddr, key: &str) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()?
        } else {
            TcpSocket::new_v6()?
        };
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit these options. A silent stream has no deadline, so only TCP
        // keep-alive notices a client that has vanished.
        socket.set_nodelay(true)?;
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(30))
            .with_interval(Duration::from_secs(10));
        SockRef::from(&socket).set_tcp_keepalive(&probes.with_retries(3))?;
        #[cfg(target_os = "linux")]
        SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_IN_KERNEL)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| {
        format!("cannot listen on {address}; stop what uses it, or change `{key}`")
    })
}

/// Returns the next connection, and retries for as long as accepting fails.
async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                let fix = "raise the limit on open files, or lower limits.connections";
                tracing::warn!(%error, fix, "cannot accept");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}
