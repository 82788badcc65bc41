//! `seatgate backup` and `restore`: all that the gateway keeps, in one file.

mod archive;
mod history;
mod restore;

use crate::trail;
use std::path::PathBuf;
use std::process::ExitCode;

use jiff::Timestamp;
use secrecy::ExposeSecret;
use serde_json::json;

use self::archive::{FORMAT_VERSION, Manifest};
pub use self::restore::{RestoreArgs, restore};
use crate::assemble::{blocks, graph, pins, seats, sign_in};
use crate::config::state::SECRET_FILE;
use crate::config::{ConfigFlag, Purpose, state};
use crate::operator::{in_force, journal};
use crate::secrets::read_secret;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// Where to write it, or - for stdout. It holds secrets
    file: PathBuf,
    #[command(flatten)]
    config: ConfigFlag,
}

pub async fn backup(args: BackupArgs) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    // Before anything is read, so that a restore takes whatever happens meanwhile for later.
    let mut manifest = Manifest {
        format_version: FORMAT_VERSION,
        made_at: Timestamp::now(),
        ..Manifest::default()
    };
    if let Some(blocks) = blocks::open(&config, &mut cx)? {
        manifest.blocks = blocks.list().await?;
    }
    if config.seats.is_some() {
        manifest.seats = seats::registry(&config, &mut cx)?.backup().await?;
    }
    if let Some(pins) = pins::open(&config, &mut cx)? {
        manifest.pins = pins.accounts().await?;
    }
    if config.sign_in.is_some() {
        manifest.grants = Some(sign_in::grants(&config, &mut cx)?.backup().await?);
    }
    let secret = state::secret_file(&config, &cx);
    if config.secret_file.is_none() && config.secret_env.is_none() && secret.exists() {
        manifest.secret = Some(
            read_secret(&secret)
                .map_err(anyhow::Error::msg)?
                .expose_secret()
                .to_owned(),
        );
    }
    let graph = graph::path(&config, &cx).ok().filter(|path| path.exists());
    manifest.has_graph = graph.is_some();
    archive::write(
        &args.file,
        &manifest,
        graph.as_deref(),
        &state::folder(&config, &cx),
    )?;
    journal::record(
        &config,
        &cx,
        "backup",
        json!({"backup_of": trail::written(manifest.made_at)}),
    )
    .await;

    let parts = [
        (
            manifest.seats.is_some(),
            "the seat registry and its token files",
        ),
        (!manifest.pins.is_empty(), "user pins"),
        (!manifest.blocks.is_empty(), "user blocks"),
        (
            manifest
                .grants
                .as_ref()
                .is_some_and(|grants| !grants.is_empty()),
            "grants",
        ),
        (manifest.has_graph, "the identity graph"),
        (manifest.secret.is_some(), SECRET_FILE),
    ];
    let parts: Vec<&str> = parts
        .into_iter()
        .filter(|(is_there, _)| *is_there)
        .map(|(_, name)| name)
        .collect();
    let parts = if parts.is_empty() {
        "nothing, since nothing is stored yet".to_owned()
    } else {
        parts.join(", ")
    };
    eprintln!(
        "Backed up {parts}. Keep {} as you would a secret.",
        args.file.display()
    );
    Ok(ExitCode::SUCCESS)
}
