//! Loads the secret that protects sessions, tasks, grants and assertions.

use std::io::Write;
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretSlice, SecretString};

use crate::config::{Config, Context, Purpose, state};
use crate::error::UsageError;
use crate::secrets::{random_secret, read_secret};

/// What the self-made secret is built from. A reload keeps it while these stay the same, even if it could not be
/// saved.
#[derive(PartialEq)]
struct SelfMadeSettings {
    path: PathBuf,
    purpose: Purpose,
}

/// The secret that the gateway made for itself.
struct SelfMade {
    secret: SecretString,
    /// Why it lasts only as long as the process, if it does.
    unsaved: Option<String>,
}

/// Returns the configured secret, or else the one that the gateway makes for itself.
///
/// # Errors
///
/// Fails if the secret cannot be read, or if there is a `[sign_in]` and a self-made secret cannot
/// be saved.
pub fn load(config: &Config, cx: &mut Context) -> Result<SecretSlice<u8>, UsageError> {
    match cx.key(
        "secret",
        config.secret_file.as_deref(),
        config.secret_env.as_deref(),
    )? {
        Some(key) => Ok(key),
        None => self_made(config, cx),
    }
}

/// Returns the second secret of a rotation, if one is configured.
///
/// # Errors
///
/// Fails if the secret cannot be read.
pub fn previous(config: &Config, cx: &mut Context) -> Result<Option<SecretSlice<u8>>, UsageError> {
    cx.key(
        "previous_secret",
        config.previous_secret_file.as_deref(),
        config.previous_secret_env.as_deref(),
    )
}

fn self_made(config: &Config, cx: &mut Context) -> Result<SecretSlice<u8>, UsageError> {
    let settings = SelfMadeSettings {
        path: state::secret_file(config, cx),
        purpose: cx.purpose,
    };
    let made = cx.parts.reuse(settings, SelfMadeSettings::build)?;
    if let Some(cause) = &made.unsaved
        && config.sign_in.is_some()
    {
        let message = format!("{cause}. A restart would sign everyone out: set secret_file");
        return Err(cx.error("sign_in", message));
    }
    Ok(made.secret.expose_secret().as_bytes().to_vec().into())
}

impl SelfMadeSettings {
    /// Reads the secret, and makes it at the first start. Without the file, a restart would cut every caller off
    /// from their running tasks.
    fn build(&self) -> Result<SelfMade, UsageError> {
        let fresh = random_secret()?;
        let mut unsaved = None;
        if self.purpose == Purpose::Run
            && !self.path.exists()
            && let Err(error) = create(&self.path, &fresh)
            && !self.path.exists()
        {
            let cause = format!("cannot write {}: {error}", self.path.display());
            tracing::warn!("{cause}. Sessions and tasks end with this process: set secret_file");
            unsaved = Some(cause);
        }
        let secret = if self.path.exists() {
            read_secret(&self.path).map_err(UsageError::new)?
        } else {
            fresh.into()
        };
        Ok(SelfMade { secret, unsaved })
    }
}

/// Writes `secret` to a new file with mode 0600, whole or not at all.
///
/// # Errors
///
/// Fails if the file cannot be written or exists already, as when another gateway has started at
/// the same time.
pub fn create(path: &Path, secret: &str) -> std::io::Result<()> {
    let mut file =
        tempfile::NamedTempFile::new_in(Path::new(".").join(path).parent().unwrap_or(path))?;
    writeln!(file, "{secret}")?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}
