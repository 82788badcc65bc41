//! Reaps the processes that a server leaves behind, so that none stays a zombie.
//!
//! The kernel gives an orphan to process 1, which in a container is the gateway. Elsewhere the gateway asks for its
//! servers' orphans as a subreaper. It then behaves alike everywhere, and a process group is empty as soon as it dies.

use std::sync::Once;

use rustix::process::{WaitOptions, getpid, waitpid};
use tokio::signal::unix::{SignalKind, signal};

use super::{group, procfs};

/// Starts reaping orphans, unless that has been done. It must be called within the runtime.
pub fn adopt() {
    static STARTED: Once = Once::new();
    // Other systems have neither subreapers nor `/proc`.
    if !cfg!(target_os = "linux") {
        return;
    }
    STARTED.call_once(|| {
        let mut exits = match signal(SignalKind::child()) {
            Ok(exits) => exits,
            Err(error) => return tracing::warn!(%error, "cannot watch for SIGCHLD, so orphans are not reaped"),
        };
        #[cfg(target_os = "linux")]
        if let Err(error) = rustix::process::set_child_subreaper(Some(getpid())) {
            tracing::debug!(%error, "cannot become a subreaper, so orphans go to process 1");
        }
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                // It cannot panic, and is cancelled only at shutdown.
                let _ = tokio::task::spawn_blocking(reap).await;
            }
        });
    });
}

/// Reaps every child that has exited and that no other code waits for.
///
/// Waiting for any child at all would take the exit status from tokio. The gateway's own children either lead a
/// known process group, or are in the gateway's group.
fn reap() {
    let own_id = getpid().as_raw_pid();
    let Some(own) = procfs::stat(own_id) else {
        return;
    };
    for id in procfs::process_ids() {
        let is_orphan = procfs::stat(id)
            .is_some_and(|stat| stat.is_zombie && stat.parent == own_id && stat.group != own.group);
        if let Some(pid) = rustix::process::Pid::from_raw(id)
            && is_orphan
            && !group::is_leader(pid)
        {
            // Whatever the outcome, there is nothing more to do for it.
            let _ = waitpid(Some(pid), WaitOptions::NOHANG);
        }
    }
}
