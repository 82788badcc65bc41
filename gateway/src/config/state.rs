//! The files that a gateway makes for itself where the configuration names none.

use std::io::Write;
use std::path::{Path, PathBuf};

use secrecy::SecretString;

use super::{Context, Purpose, UsageError};
use crate::secrets::{random_secret, read_secret};

const SECRET_FILE: &str = "seatgate.secret";

/// The folder that the image sets aside, since its own file system lasts no longer than the container.
pub fn volume() -> Option<PathBuf> {
    std::env::var_os("SEATGATE_STATE_VOLUME").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

pub fn path(name: &str, cx: &Context) -> PathBuf {
    volume().map_or_else(|| cx.path(Path::new(name)), |folder| folder.join(name))
}

/// Made at the first start and kept, or a restart would cut every caller off from their running tasks.
pub fn secret(cx: &Context) -> Result<SecretString, UsageError> {
    let (path, fresh) = (path(SECRET_FILE, cx), random_secret()?);
    if cx.purpose == Purpose::Run
        && !path.exists()
        && let Err(error) = create(&path, &fresh)
        && !path.exists()
    {
        let path = path.display();
        tracing::warn!(
            "cannot write {path}: {error}. Sessions and tasks end with this process: set secret_file"
        );
    }
    if path.exists() { read_secret(&path).map_err(UsageError::new) } else { Ok(fresh.into()) }
}

/// Whole or not at all, with mode 0600, and never over that of a gateway which started at the same time.
fn create(path: &Path, secret: &str) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(Path::new(".").join(path).parent().unwrap_or(path))?;
    writeln!(file, "{secret}")?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(())
}
