//! `seatgate serve`.

use std::process::ExitCode;

use crate::config::ConfigFlag;
use crate::server::Server;

pub async fn run(flag: ConfigFlag) -> anyhow::Result<ExitCode> {
    Server::bind(flag).await?.run().await?;
    Ok(ExitCode::SUCCESS)
}
