//! `seatgate ready`: a health check for a container, which has no other program to ask `/readyz` with.

use std::process::ExitCode;

use anyhow::ensure;

use crate::config::{ConfigFlag, Purpose};
use crate::control::{self, Health, Question};

pub async fn run(flag: ConfigFlag) -> anyhow::Result<ExitCode> {
    let (_, cx) = flag.load(Purpose::Check)?;
    let all: Vec<Health> = control::ask(&cx.identity(), &Question::Health).await?;
    ensure!(!all.is_empty(), "no gateway runs here with {}", cx.name());
    ensure!(
        all.iter().all(|health| health.is_ready),
        "the gateway is not ready: run `seatgate doctor`"
    );
    Ok(ExitCode::SUCCESS)
}
