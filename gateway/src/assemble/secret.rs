//! What keys sessions, tasks and assertions.

use std::io::Write;
use std::path::Path;

use secrecy::{ExposeSecret, SecretSlice, SecretString};

use crate::config::{Config, Context, Purpose, state};
use crate::error::UsageError;
use crate::secrets::{random_secret, read_secret};

pub const SECRET_FILE: &str = "seatgate.secret";

pub fn load(config: &Config, cx: &mut Context) -> Result<SecretSlice<u8>, UsageError> {
    match cx.key(
        "secret",
        config.secret_file.as_deref(),
        config.secret_env.as_deref(),
    )? {
        Some(key) => Ok(key),
        None => cx.reuse("default secret", |cx| {
            Ok(default_secret(config, cx)?
                .expose_secret()
                .as_bytes()
                .to_vec()
                .into())
        }),
    }
}

/// The secret that a rotation is leaving, or is about to take.
pub fn previous(config: &Config, cx: &mut Context) -> Result<Option<SecretSlice<u8>>, UsageError> {
    cx.key(
        "previous_secret",
        config.previous_secret_file.as_deref(),
        config.previous_secret_env.as_deref(),
    )
}

/// Made at the first start and kept, or a restart would cut every caller off from their running tasks.
fn default_secret(config: &Config, cx: &Context) -> Result<SecretString, UsageError> {
    let path = state::path(SECRET_FILE, cx);
    let fresh = random_secret()?;
    if cx.purpose == Purpose::Run
        && !path.exists()
        && let Err(error) = create(&path, &fresh)
        && !path.exists()
    {
        let path = path.display();
        if config.sign_in.is_some() {
            return Err(cx.error(
                "sign_in",
                format!("cannot write {path}: {error}. A restart would sign everyone out: set secret_file"),
            ));
        }
        tracing::warn!(
            "cannot write {path}: {error}. Sessions and tasks end with this process: set secret_file"
        );
    }
    if path.exists() {
        read_secret(&path).map_err(UsageError::new)
    } else {
        Ok(fresh.into())
    }
}

/// Whole or not at all, with mode 0600, and never over that of a gateway which started at the same time.
pub fn create(path: &Path, secret: &str) -> std::io::Result<()> {
    let mut file =
        tempfile::NamedTempFile::new_in(Path::new(".").join(path).parent().unwrap_or(path))?;
    writeln!(file, "{secret}")?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}
