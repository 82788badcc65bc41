//! Backs up and restores the secret that a gateway made for itself, also once it has become the previous one.
//!
//! A secret that the operator made is theirs to keep. A self-made one is known by its name, `seatgate.secret`.

use std::path::{Path, PathBuf};

use secrecy::ExposeSecret;

use super::archive::Manifest;
use crate::assemble::secret;
use crate::config::state::{self, SECRET_FILE};
use crate::config::{Config, Context};
use crate::secrets::read_secret;

/// Adds the self-made secrets that `config` uses to `manifest`.
pub(super) fn back_up(
    manifest: &mut Manifest,
    config: &Config,
    cx: &Context,
) -> anyhow::Result<()> {
    manifest.secret = read_existing(current_file(config, cx))?;
    manifest.previous_secret = read_existing(previous_file(config, cx))?;
    Ok(())
}

/// Writes the backup's secrets to those of the configured files that are missing.
///
/// A secret that is in use stays, since it may have replaced one that leaked. The backup's is then written beside it.
pub(super) fn restore(manifest: &Manifest, config: &Config, cx: &Context) -> anyhow::Result<()> {
    let current = current_file(config, cx);
    let previous = previous_file(config, cx);
    if let Some(saved) = &manifest.previous_secret
        && let Some(path) = &previous
        && !path.exists()
    {
        create(path, saved)?;
    }
    let Some(saved) = &manifest.secret else {
        return Ok(());
    };
    let files: Vec<PathBuf> = current.into_iter().chain(previous).collect();
    let default = state::secret_file(config, cx);
    if files
        .iter()
        .chain([&default])
        .any(|path| holds(path, saved))
    {
        return Ok(());
    }
    if let Some(path) = files.iter().find(|path| !path.exists()) {
        return create(path, saved);
    }
    let aside = default.with_added_extension("restored");
    if !holds(&aside, saved) {
        _ = std::fs::remove_file(&aside);
        secret::create(&aside, saved)?;
    }
    say!(
        "{SECRET_FILE}: another is in use; for the backup's grants, set previous_secret_file = {aside:?}"
    );
    Ok(())
}

/// Returns the file of the current secret, if that is a self-made one.
fn current_file(config: &Config, cx: &Context) -> Option<PathBuf> {
    if config.has_secret() {
        self_made(config.secret_file.as_deref()?, cx)
    } else {
        Some(state::secret_file(config, cx))
    }
}

/// Returns the file of the previous secret, if that is a self-made one.
fn previous_file(config: &Config, cx: &Context) -> Option<PathBuf> {
    self_made(config.previous_secret_file.as_deref()?, cx)
}

/// Resolves `path` if it names a self-made secret, or a copy of one that a restore has written.
fn self_made(path: &Path, cx: &Context) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    if name.strip_suffix(".restored").unwrap_or(name) != SECRET_FILE {
        return None;
    }
    Some(cx.path(path))
}

fn read_existing(path: Option<PathBuf>) -> anyhow::Result<Option<String>> {
    let Some(path) = path.filter(|path| path.exists()) else {
        return Ok(None);
    };
    let secret = read_secret(&path).map_err(anyhow::Error::msg)?;
    Ok(Some(secret.expose_secret().to_owned()))
}

fn holds(path: &Path, secret: &str) -> bool {
    read_secret(path).is_ok_and(|found| found.expose_secret() == secret)
}

fn create(path: &Path, saved: &str) -> anyhow::Result<()> {
    secret::create(path, saved)
        .map_err(|error| anyhow::anyhow!("cannot write {}: {error}", path.display()))?;
    say!("{SECRET_FILE}: restored");
    Ok(())
}
