//! `seatgate serve`.

use std::process::ExitCode;

use crate::config::ConfigFlag;
use crate::process::orphans;
use crate::server::Server;

pub async fn run(flag: ConfigFlag) -> anyhow::Result<ExitCode> {
    // As process 1 it also gets the orphans of whatever else runs in its container, such as probes.
    if rustix::process::getpid().is_init() {
        orphans::adopt();
    }
    Server::bind(flag).await?.run().await?;
    Ok(ExitCode::SUCCESS)
}
