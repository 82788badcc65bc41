//! Serves Streamable HTTP to clients in front of a server that knows only one client: a stdio or SSE server.
//!
//! No server ever serves two callers. By default one process serves all of a caller's sessions and requests. A
//! session belongs to the bridge, so an idle server can be stopped, and the next request starts another.
//!
//! | Modules | Job |
//! |---|---|
//! | `request`, `sanitize`, `reply` | An HTTP request in, and its response out |
//! | `sessions`, `session`, `parked` | What outlives a server |
//! | `table`, `instance`, `credentials`, `room`, `scheduler` | Which server a request gets, and when one stops |
//! | `peer`, `calls`, `inbound`, `intake`, `redact` | JSON-RPC with one server |
//! | `handshake`, `legacy_client`, `modern_client`, `translate` | The two eras of MCP |
//! | `pipes`, `server_log` | The [`Transport`] of a process |

mod caller;
mod calls;
mod credentials;
mod ending;
mod handshake;
mod inbound;
mod instance;
mod intake;
mod legacy_client;
mod modern_client;
mod parked;
mod peer;
mod pipes;
mod probe;
mod redact;
mod reply;
mod request;
mod requester;
mod room;
mod rpc;
mod sanitize;
mod scheduler;
mod server_log;
mod session;
mod sessions;
mod subscriptions;
mod table;
mod translate;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix::process::Pid;
use seatgate::Gate;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::caller::{Caller, KeepCredential};
pub use self::ending::{Ending, StopCause};
pub use self::intake::{Intake, LARGEST_MESSAGE, too_large};
pub use self::peer::{Outgoing, Peer};
pub use self::redact::{SHORTEST_REDACTED, redact};
pub use self::table::Servers;
#[cfg(test)]
pub use self::{
    caller::LARGEST_KEPT_HEADERS, sessions::TOTAL_BYTES as SESSION_BYTES, table::TOTAL_OPEN_CALLS,
};
use crate::process::memory::MemoryLimit;
use crate::telemetry::ProcessMetrics;

/// A way to run a server for one caller.
pub trait Transport: Send + Sync + 'static {
    /// Returns the server's name for the log.
    fn name(&self) -> &str;

    /// Returns the folder that a process of `user` writes to, or `None` if the server is no process.
    fn home(&self, user: &str) -> Option<PathBuf>;

    /// Starts the server and carries messages both ways.
    ///
    /// When the server ends, this ends the peer. When the peer ends, this stops the server. It returns once the
    /// server is gone.
    fn run(&self, channel: Channel) -> BoxFuture<'_, ()>;
}

/// What a [`Transport`] needs to run one server.
pub struct Channel {
    /// The route's path, for the log.
    pub route: String,
    /// The caller of the request for which the server is started.
    pub first_caller: Arc<Caller>,
    /// The caller of the latest request.
    pub caller: watch::Receiver<Arc<Caller>>,
    pub outgoing: mpsc::Receiver<Outgoing>,
    pub peer: Arc<Peer>,
    /// Where the transport puts the id of the process that it starts, so that its memory can be measured.
    pub process_id: Arc<OnceLock<Pid>>,
}

/// The settings of one bridged route.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteSettings {
    pub path: String,
    /// The route's `command`, or `None` for an SSE server.
    pub command: Option<Vec<String>>,
    pub idle: Duration,
    pub max: usize,
    pub max_per_caller: usize,
    /// Whether each session has a server to itself.
    pub per_session: bool,
    /// Whether servers are offered their clients' roots.
    pub client_roots: bool,
}

/// A route's way to start servers. Once the last clone is dropped, each of them stops when its calls have ended.
#[derive(Clone)]
pub struct Bridge {
    launcher: Arc<Launcher>,
    _retire_on_drop: Arc<DropGuard>,
}

/// The part of a [`Bridge`] that its servers keep alive.
struct Launcher {
    /// Tells this launcher from those of the same route before and after a reload.
    id: u64,
    transport: Box<dyn Transport>,
    settings: RouteSettings,
    /// Cancelled when the route has changed or is gone.
    retired: CancellationToken,
    /// Whether a server is first asked `server/discover`. False once one has exited on that request.
    probes: AtomicBool,
    /// The memory in bytes that the latest process took once it had started, or 0 before there was one.
    start_memory: AtomicUsize,
}

/// A bridge under one version of the configuration.
#[derive(Clone)]
pub struct Bridged {
    pub bridge: Bridge,
    /// The servers and sessions of all routes.
    pub servers: Arc<Servers>,
    pub gate: Gate,
    pub response_timeout: Duration,
    pub memory_limit: MemoryLimit,
    /// `None` for an SSE route, and if nobody can read the metrics.
    pub metrics: Option<Arc<ProcessMetrics>>,
}

impl Bridge {
    pub fn new(transport: impl Transport, settings: RouteSettings) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let retired = CancellationToken::new();
        let launcher = Launcher {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            transport: Box::new(transport),
            // An SSE server is always of an earlier revision.
            probes: AtomicBool::new(settings.is_process()),
            settings,
            retired: retired.clone(),
            start_memory: AtomicUsize::new(0),
        };
        Self {
            launcher: Arc::new(launcher),
            _retire_on_drop: Arc::new(retired.drop_guard()),
        }
    }
}

impl RouteSettings {
    fn is_process(&self) -> bool {
        self.command.is_some()
    }

    /// Whether each caller has one process for all their sessions and tokens.
    fn shares_process(&self) -> bool {
        self.is_process() && !self.per_session
    }
}
