//! The backend for a document in a plain file, which a person can edit and a Kubernetes Secret can hold.
//!
//! The document's stamp is made from the file's metadata, and there is no change log. A [mark](super::mark) is kept in
//! a second file, whose name ends in `.lost`.

use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::backend::{Backend, Outcome, Page, StoreFuture, Swap};
use super::disk::{self, StagedFile, blocking, io_error};
use super::document::{DOCUMENT_KEY, STAMP_KEY};
use super::mark::MARK_KEY;
use super::{ErrorKind, StoreError};

/// The coarsest clock of a common file system. Two writes this close can leave the same metadata.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_secs(2);

pub(super) struct DocumentFile {
    path: Arc<Path>,
}

impl DocumentFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into() }
    }
}

impl Backend for DocumentFile {
    fn place(&self) -> String {
        self.path.display().to_string()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>> {
        let path = Arc::clone(&self.path);
        Box::pin(blocking(move || {
            let mut values = Vec::new();
            for key in keys {
                values.push(match key.as_str() {
                    DOCUMENT_KEY => read_document(&path)?,
                    MARK_KEY => read_document(&mark_path(&path))?,
                    STAMP_KEY => read_stamp(&path)?,
                    _ => None,
                });
            }
            Ok(values)
        }))
    }

    /// A document is read by its key, so there is nothing to scan.
    fn scan(&self, _prefix: String, _cursor: Option<String>) -> StoreFuture<'_, Page> {
        Box::pin(async { Ok(Page::default()) })
    }

    /// The lock is taken and released on one blocking thread, so dropping the future cannot release it mid-write.
    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, Outcome> {
        let path = Arc::clone(&self.path);
        Box::pin(blocking(move || {
            let is_stored = |swap: &Swap| swap.key == DOCUMENT_KEY || swap.key == MARK_KEY;
            // No write changes both the document and the mark.
            let Some(swap) = swaps.into_iter().find(is_stored) else {
                return Ok(Outcome::Done(()));
            };
            // Writing through a symbolic link keeps the link, and gives all of the file's names one lock.
            let document = fs::canonicalize(&path).unwrap_or_else(|_| path.to_path_buf());
            // Only comparing needs no lock, so it works in a read-only folder.
            let _lock = if swap.is_change() {
                Some(disk::lock(&document.with_added_extension("lock"))?)
            } else {
                None
            };
            let is_mark = swap.key == MARK_KEY;
            let path = if is_mark { mark_path(&path) } else { document };
            if read_document(&path)? != swap.old {
                return Ok(Outcome::Conflict(swap.key));
            }
            if swap.is_change() {
                let written = match &swap.new {
                    Some(bytes) if is_mark => replace_mark(&path, bytes),
                    Some(bytes) => replace(&path, bytes),
                    None => disk::remove(&path),
                };
                written.map_err(|error| io_error("write", &path, error))?;
            }
            Ok(Outcome::Done(()))
        }))
    }
}

fn mark_path(document: &Path) -> PathBuf {
    document.with_added_extension("lost")
}

/// Follows symbolic links afresh each time, which is how the swap of a Kubernetes Secret is seen.
fn metadata(path: &Path) -> Result<Option<Metadata>, StoreError> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => Ok(Some(metadata)),
        Ok(_) => {
            let message = format!("{} is not a file: correct the path", path.display());
            Err(StoreError::new(ErrorKind::Io, message))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io_error("read", path, error)),
    }
}

fn read_document(path: &Path) -> Result<Option<Bytes>, StoreError> {
    // Opening a named pipe would block.
    if metadata(path)?.is_none() {
        return Ok(None);
    }
    Ok(disk::read(path)?.map(Bytes::from))
}

/// Makes a stamp that changes whenever the file does. A file that changed just now gets a new one at every call,
/// because it could change again without a change to its metadata.
fn read_stamp(path: &Path) -> Result<Option<Bytes>, StoreError> {
    let Some(metadata) = metadata(path)? else {
        return Ok(None);
    };
    let stamp = match metadata.modified() {
        Ok(modified) if distance_from_now(modified) >= TIMESTAMP_RESOLUTION => {
            #[cfg(unix)]
            let inode = {
                use std::os::unix::fs::MetadataExt;
                let changed = (metadata.ctime(), metadata.ctime_nsec());
                (metadata.dev(), metadata.ino(), changed)
            };
            #[cfg(not(unix))]
            let inode = metadata.created().ok();
            format!("{modified:?} {} {inode:?}", metadata.len())
        }
        _ => getrandom::u64()?.to_string(),
    };
    Ok(Some(stamp.into()))
}

fn distance_from_now(time: SystemTime) -> Duration {
    SystemTime::now()
        .duration_since(time)
        .unwrap_or_else(|ahead| ahead.duration())
}

/// Replaces the file atomically. It keeps its mode, since the gateway may run as another user.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft_path = path.with_added_extension("draft");
    let draft = StagedFile::write(&draft_path, path, bytes)?;
    if let Ok(old) = fs::metadata(path) {
        draft.file.set_permissions(old.permissions())?;
    }
    draft.commit()
}

/// Replaces a mark atomically. Anyone may read it, since it holds no secret and commands may run as another user.
fn replace_mark(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft_path = path.with_added_extension("draft");
    let draft = StagedFile::write(&draft_path, path, bytes)?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        let mode = fs::Permissions::from_mode(0o644);
        draft.file.set_permissions(mode)?;
    }
    draft.commit()
}
