//! Logs, traces and metrics.

mod calls;
mod failures;
mod metrics;
mod processes;
mod traces;

use std::io::{IsTerminal, stderr};

use tracing::{Level, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

pub use calls::CallMetrics;
pub use failures::Failures;
pub use metrics::{Metrics, RouteMetrics};
pub use processes::ProcessMetrics;
pub use traces::{Trace, Tracing};

const QUEUED_LINES: usize = 4096;
/// What a server logs unless `SEATGATE_LOG` is set.
const SERVER_FILTER: &str = "seatgate=info";
/// The same for any other command, whose output has no use for a server's progress.
const COMMAND_FILTER: &str = "seatgate=info,seatgate::progress=warn";

/// Sends logs straight to stderr, for a command that is not a server.
pub fn init_logs() {
    tracing_subscriber::registry()
        .with(logs(stderr, COMMAND_FILTER))
        .init();
}

/// Returns the layer that logs to stderr, if `SEATGATE_LOG` is set.
pub fn logs_if_asked<S>() -> Option<impl Layer<S>>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    std::env::var_os("SEATGATE_LOG").map(|_| logs(stderr, SERVER_FILTER))
}

/// Sets up logs for a server, and the export of traces if the `OTEL_*` variables ask for it.
///
/// A server must not block when nobody reads its log. So lines are queued, dropped when the queue
/// is full, and flushed when the guard is dropped.
pub fn init_logs_and_traces() -> (LogGuard, Option<Tracing>) {
    let mut warnings = Vec::new();
    let tracing = Tracing::from_environment(&mut warnings);
    let (queue, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(QUEUED_LINES)
        .finish(stderr());
    let subscriber = tracing_subscriber::registry().with(logs(queue, SERVER_FILTER));
    match &tracing {
        Some(tracing) => subscriber.with(tracing.layer()).init(),
        None => subscriber.init(),
    }
    for warning in warnings {
        tracing::warn!("{warning}");
    }
    (LogGuard(Some(guard)), tracing)
}

/// Flushes the log when it is dropped, for at most a second.
pub struct LogGuard(Option<WorkerGuard>);

impl Drop for LogGuard {
    fn drop(&mut self) {
        // If the flush times out, the guard prints to stdout, which may be the same full pipe. So
        // it is dropped on a thread that can be left behind.
        let guard = self.0.take();
        let (done, finished) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || {
            drop(guard);
            drop(done);
        });
        let _ = finished.recv_timeout(std::time::Duration::from_secs(1));
    }
}

/// Returns the layer that writes log lines: as text on a terminal, and otherwise as JSON.
fn logs<S, W>(writer: W, default_filter: &'static str) -> impl Layer<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let asked = std::env::var("SEATGATE_LOG")
        .ok()
        .filter(|filter| !filter.trim().is_empty());
    // A misspelt level is read as a target's name. Without `warn,` it would silence even errors.
    let wanted = EnvFilter::new(format!(
        "warn,{}",
        asked.as_deref().unwrap_or(default_filter)
    ));
    // Dependencies log headers and messages below the warn level, so that output is always off.
    let safe =
        filter_fn(|event| event.target().starts_with("seatgate") || *event.level() <= Level::WARN);
    let lines = fmt::layer().with_writer(writer);
    let lines = if stderr().is_terminal() {
        lines.with_target(false).boxed()
    } else {
        lines.json().flatten_event(true).boxed()
    };
    lines.with_filter(wanted.and(safe))
}
