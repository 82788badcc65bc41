//! A document in a file.

use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::ReadResult;
use crate::store::StoreError;
use crate::store::disk::{self, StagedFile, failed};

/// The coarsest clock of a common file system. Two writes this close can leave the same metadata.
const TICK: Duration = Duration::from_secs(2);

/// Links are followed afresh each time, which is how a Kubernetes Secret's swap is seen.
pub(super) fn read(path: &Path, known_version: &str) -> Result<ReadResult, StoreError> {
    let version = match fs::metadata(path) {
        Ok(file) if file.is_file() => version(&file),
        Ok(_) => {
            return Err(StoreError::Storage(format!(
                "{} is not a file: correct the path",
                path.display()
            )));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ReadResult::Missing),
        Err(error) => return Err(failed("read", path, &error)),
    };
    if !version.is_empty() && version == known_version {
        return Ok(ReadResult::Unchanged);
    }
    Ok(
        disk::read(path)?.map_or(ReadResult::Missing, |bytes| ReadResult::Found {
            bytes,
            version,
        }),
    )
}

pub(super) fn lock(path: &Path) -> Result<File, StoreError> {
    disk::lock(&target(path).with_added_extension("lock"))
}

/// Keeps the file's mode, since the gateway may run as another user.
pub(super) fn replace(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    let path = target(path);
    let draft = path.with_added_extension("draft");
    let write = || {
        let draft = StagedFile::write(&draft, &path, bytes)?;
        if let Ok(old) = fs::metadata(&path) {
            draft.file.set_permissions(old.permissions())?;
        }
        draft.commit()
    };
    write().map_err(|error| failed("write", &path, &error))
}

/// Writing through a link keeps the link, and gives all its names one lock.
fn target(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

fn version(file: &Metadata) -> String {
    let Ok(modified) = file.modified() else {
        return String::new();
    };
    if SystemTime::now()
        .duration_since(modified)
        .unwrap_or_else(|ahead| ahead.duration())
        < TICK
    {
        return String::new();
    }
    #[cfg(unix)]
    let inode = {
        use std::os::unix::fs::MetadataExt;
        (file.dev(), file.ino(), file.ctime(), file.ctime_nsec())
    };
    #[cfg(not(unix))]
    let inode = file.created().ok();
    format!("{:?}", (modified, file.len(), inode))
}
