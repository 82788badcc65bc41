//! `seatgate ready`: a health check for a container, which has no other program to ask `/readyz` with.

use std::process::ExitCode;

use anyhow::{bail, ensure};

use crate::config::{ConfigFlag, Purpose};
use crate::control::{self, Health, Question};

/// Succeeds if every gateway that runs here with this configuration is ready. The file on disk need not be valid.
///
/// # Errors
///
/// Fails if none runs, or one is not ready.
pub async fn run(flag: ConfigFlag) -> anyhow::Result<ExitCode> {
    let all: Vec<Health> = control::ask(&flag.identity()?, &Question::Health).await?;
    if all.is_empty() {
        let (_, cx) = flag.load(Purpose::Check)?;
        bail!("no gateway runs here with {}", cx.name());
    }
    ensure!(
        all.iter().all(|health| health.is_ready),
        "the gateway is not ready: run `seatgate doctor`"
    );
    Ok(ExitCode::SUCCESS)
}
