//! Answers the commands that ask a running gateway over its [control socket](crate::control).

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use seatgate::{AuditLog, ToolLockLayer};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::Shared;
use crate::control::{self, ActiveCaller, Health, Question, RunningConfig};

/// The pause after `accept` has failed, as it does when file descriptors run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves the socket. It takes one connection at a time, which is enough since only the operator
/// gets an answer.
pub(super) async fn serve(listener: UnixListener, shared: Arc<Shared>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        if control::is_trusted(&stream) {
            _ = timeout(control::TIMEOUT, answer(stream, &shared)).await;
        }
    }
}

async fn answer(mut stream: UnixStream, shared: &Shared) -> io::Result<()> {
    match control::read(&mut stream).await? {
        Question::Callers => control::write(&mut stream, &callers(shared)).await,
        Question::Health => control::write(&mut stream, &health(shared)).await,
        Question::Config => {
            let config = RunningConfig {
                text: shared.setup.load().config_text.clone(),
                reload_error: shared.reload_error.lock().clone(),
            };
            control::write(&mut stream, &config).await
        }
        Question::Drain => {
            tracing::info!("draining: each connection closes after its next reply");
            shared.leave();
            control::write(&mut stream, &()).await
        }
        Question::Record(event, details) => {
            let audit = shared.setup.load().audit.clone();
            if let Some(audit) = &audit {
                audit.record(&event, &details);
            }
            control::write(&mut stream, &audit.is_some()).await
        }
    }
}

fn callers(shared: &Shared) -> Vec<ActiveCaller> {
    let mut callers = Vec::new();
    for caller in shared.presence.callers() {
        callers.push(ActiveCaller {
            last_seen: caller.last_seen.try_into().unwrap_or_default(),
            user: caller.user,
            actor: caller.actor,
            source: caller.source,
            url: caller.url,
            calls: caller.calls,
            streams: caller.streams,
        });
    }
    callers
}

fn health(shared: &Shared) -> Health {
    let setup = shared.setup.load();
    let mut unready_sources = Vec::new();
    for source in &setup.routes.sources {
        if !source.status().ready {
            unready_sources.push(source.name().to_owned());
        }
    }
    let mut failures = Vec::new();
    let mut tool_changes = Vec::new();
    for route in &setup.routes.all {
        let changes = route.tool_lock.iter().flat_map(ToolLockLayer::changes);
        let changes: Vec<String> = changes.map(|change| change.to_string()).collect();
        if !changes.is_empty() {
            tool_changes.push((route.path.clone(), changes));
        }
        for (reason, count) in route.failures.recent() {
            failures.push((route.path.clone(), reason.into(), count));
        }
    }
    Health {
        is_ready: shared.is_ready(),
        is_leaving: shared.leaving.load(Ordering::Relaxed),
        unready_sources,
        reload_error: shared.reload_error.lock().clone(),
        audit_lines_lost: setup.audit.as_ref().map_or(0, AuditLog::lost),
        failures,
        tool_changes,
    }
}
