//! `seatgate drain`: moves clients off a gateway that is about to stop, as a `preStop` hook does.
//!
//! Kubernetes signals a sidecar only after the backend has exited. Until then, clients would keep their connections
//! to a pod that has left its Service, and their last calls would find no backend.

use std::process::ExitCode;

use anyhow::bail;

use crate::config::{ConfigFlag, Purpose};
use crate::control::{self, Question};

/// Drains every gateway that runs here with this configuration. The file on disk need not be valid.
///
/// # Errors
///
/// Fails if none runs.
pub async fn run(flag: ConfigFlag) -> anyhow::Result<ExitCode> {
    let drained: Vec<()> = control::ask(&flag.identity()?, &Question::Drain).await?;
    if drained.is_empty() {
        let (_, cx) = flag.load(Purpose::Check)?;
        bail!("no gateway runs here with {}", cx.name());
    }
    say!("Draining: each connection closes after its next reply, until the gateway restarts.");
    Ok(ExitCode::SUCCESS)
}
