//! `seatgate backup` and `restore`: all that the gateway keeps, in one file.

mod archive;
mod history;
mod restore;
mod seats;
mod secrets;

use std::path::PathBuf;
use std::process::ExitCode;

use jiff::Timestamp;
use serde_json::json;

use self::archive::Manifest;
pub use self::restore::{RestoreArgs, restore};
use crate::assemble::{self, blocks, grants, pins, records};
use crate::config::{Config, ConfigFlag, Context, Purpose, state};
use crate::operator::changes::Changes;
use crate::operator::in_force;
use crate::operator::journal::Event;
use crate::trail;

/// The arguments of `seatgate backup`.
#[derive(clap::Args)]
pub struct BackupArgs {
    /// Where to write it, or - for stdout. It holds secrets
    file: PathBuf,
    #[command(flatten)]
    config: ConfigFlag,
}

/// Runs `seatgate backup`.
///
/// # Errors
///
/// Fails if a store cannot be read, or the file cannot be written. It never writes part of a backup.
pub async fn backup(args: BackupArgs) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    let mut manifest = read_stores(&config, &mut cx).await?;
    let graph = state::graph(&config, &cx).filter(|path| path.exists());
    manifest.has_graph = graph.is_some();
    let state_folder = state::folder(&config, &cx);
    archive::write(&args.file, &manifest, graph.as_deref(), &state_folder)?;

    let mut changes = Changes::new(&config, &cx);
    let details = json!({"backup_of": trail::written(manifest.made_at)});
    changes.record(Event::new("backup", details)).await;

    let mut contents = manifest.contents().join(", ");
    if contents.is_empty() {
        contents = "nothing, since nothing is stored yet".to_owned();
    }
    eprintln!(
        "Backed up {contents}. Keep {} as you would a secret.",
        args.file.display()
    );
    Ok(changes.finish())
}

/// Copies every store but the graph.
async fn read_stores(config: &Config, cx: &mut Context) -> anyhow::Result<Manifest> {
    // The time is taken first, so that a restore counts whatever happens meanwhile as later than the backup.
    let mut manifest = Manifest::new(Timestamp::now());
    if let Some(blocks) = blocks::open(config, cx)? {
        manifest.blocks = blocks.list().await?;
    }
    if config.seats.is_some() {
        manifest.seats = assemble::seats::registry(config, cx)?.backup().await?;
    }
    if let Some(pins) = pins::open(config, cx)? {
        manifest.pins = pins.accounts().await?;
    }
    if config.sign_in.is_some() {
        manifest.grants = Some(grants::grants(config, cx)?.backup().await?);
    }
    if records::exist(config, cx) {
        manifest.set_records(records::open_without_secret(config, cx)?.backup().await?);
    }
    secrets::back_up(&mut manifest, config, cx)?;
    Ok(manifest)
}
