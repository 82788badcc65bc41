//! Answering `who`, `doctor` and the commands that leave an audit line.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use seatgate::AuditLog;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::Shared;
use crate::control::{self, Caller, Health, PATIENCE, Question};

/// One at a time, since only the operator gets an answer.
pub(super) async fn serve(listener: UnixListener, shared: Arc<Shared>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) if control::is_trusted(&stream) => {
                drop(timeout(PATIENCE, answer(stream, &shared)).await)
            }
            Ok(_) => {}
            Err(_) => sleep(PATIENCE / 50).await,
        }
    }
}

async fn answer(mut stream: UnixStream, shared: &Shared) -> io::Result<()> {
    let question = control::read(&mut stream).await?;
    let setup = shared.setup.load_full();
    match question {
        Question::Callers => {
            let callers = shared.presence.callers().into_iter().map(|present| Caller {
                last_seen: present.last_seen.try_into().unwrap_or_default(),
                user: present.user,
                source: present.source,
                url: present.url,
                calls: present.calls,
                streams: present.streams,
            });
            control::write(&mut stream, &callers.collect::<Vec<_>>()).await
        }
        Question::Health => {
            let unready = setup
                .routes
                .sources
                .iter()
                .filter(|source| !source.status().ready);
            let failures = setup.routes.all.iter().flat_map(|route| {
                route
                    .failures
                    .recent()
                    .into_iter()
                    .map(|(reason, count)| (route.path.clone(), reason.into(), count))
            });
            let health = Health {
                is_ready: !shared.leaving.load(Ordering::Relaxed) && setup.routes.is_ready(),
                unready_sources: unready.map(|source| source.name().to_owned()).collect(),
                reload_error: shared.reload_error.lock().clone(),
                audit_lines_lost: setup.audit.as_ref().map_or(0, AuditLog::lost),
                failures: failures.collect(),
            };
            control::write(&mut stream, &health).await
        }
        Question::Record(event, details) => {
            setup
                .audit
                .iter()
                .for_each(|audit| audit.record(&event, &details));
            control::write(&mut stream, &setup.audit.is_some()).await
        }
    }
}
