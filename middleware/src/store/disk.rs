//! Writing files so that a kill at any point loses nothing, and the locks that order their writers.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown, lchown};
use std::path::Path;
use std::time::{Duration, Instant};

use super::{ErrorKind, StoreError};

pub(crate) const LARGEST_FILE: usize = 64 << 20;
const LOCK_WAIT: Duration = Duration::from_secs(60);

/// Runs file work on a blocking thread. Once it has begun, it runs to its end even if the future is dropped.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work).await?
}

/// The error for a failed `action`, such as "read", on `path`.
pub(crate) fn io_error(action: &str, path: &Path, error: io::Error) -> StoreError {
    let message = format!(
        "cannot {action} {}: {error}; check the path and its permissions",
        path.display()
    );
    StoreError::new(ErrorKind::Io, message).caused_by(error)
}

/// Reads a file, or returns `None` if there is none. It stops one byte after [`LARGEST_FILE`], so that the caller can
/// tell a file that is too large.
pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match read_bounded(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(io_error("read", path, error)),
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let limit = LARGEST_FILE as u64 + 1;
    let file = File::open(path)?;
    // The buffer is allocated once, because a growing one would leave freed memory behind in the allocator.
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(limit) as usize);
    file.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Locks the file at `path`, which is created if need be, and waits up to a minute for another holder. The lock lasts
/// until the returned file is dropped or the process dies.
pub(crate) fn lock(path: &Path) -> Result<File, StoreError> {
    let folder = folder_of(path);
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    folders.mode(0o700);
    folders
        .recursive(true)
        .create(folder)
        .map_err(|error| io_error("create", folder, error))?;
    let file = private_file()
        .create(true)
        .open(path)
        .map_err(|error| io_error("open", path, error))?;
    // A lock file that root has made must still open for the folder's owner.
    #[cfg(unix)]
    if let Ok(folder) = fs::metadata(folder)
        && let Ok(lock) = fs::symlink_metadata(path)
        && lock.is_file()
        && lock.nlink() == 1
    {
        let _ = lchown(path, Some(folder.uid()), None);
    }

    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(io_error("lock", path, error)),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_WAIT => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                let message = format!(
                    "another command has held {} for a minute: end it first",
                    path.display()
                );
                return Err(StoreError::new(ErrorKind::Unavailable, message));
            }
        }
    }
}

/// The next content of a file, written to a draft beside it. The caller must hold a lock that guards the draft.
pub(crate) struct StagedFile<'a> {
    pub file: File,
    draft: &'a Path,
    path: &'a Path,
}

impl<'a> StagedFile<'a> {
    /// Writes `bytes` to `draft` with mode 0600. Where the system allows it, the draft gets the owner of the file at
    /// `path`, or of its folder if there is no such file.
    pub fn write(draft: &'a Path, path: &'a Path, bytes: &[u8]) -> io::Result<Self> {
        remove(draft)?;
        let mut file = private_file().create_new(true).open(draft)?;
        file.write_all(bytes)?;
        #[cfg(unix)]
        if let Ok(old) = fs::symlink_metadata(path).or_else(|_| fs::metadata(folder_of(path)))
            && fchown(&file, Some(old.uid()), Some(old.gid())).is_err()
        {
            // Only root may set the owner, but a member of the group may set that.
            let _ = fchown(&file, None, Some(old.gid()));
        }
        Ok(Self { file, draft, path })
    }

    /// Replaces the file with the draft atomically, without waiting for the disk.
    pub fn publish(self) -> io::Result<()> {
        fs::rename(self.draft, self.path)
    }

    /// Replaces the file with the draft atomically, and returns once a power cut could not undo that.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let folder = folder_of(self.path);
        self.publish()?;
        sync(folder)
    }
}

/// Waits until a file's content, or a folder's entries, are on the disk. Only Unix can do so through a path.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(path)?.sync_all()?;
    }
    Ok(())
}

/// Removes a file, if there is one.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Returns a file's permission bits, or `None` if there is no file. A system without such bits reports 0600.
pub(crate) fn mode(path: &Path) -> Option<u32> {
    #[cfg(unix)]
    return fs::metadata(path).ok().map(|file| file.mode() & 0o777);
    #[cfg(not(unix))]
    path.exists().then_some(0o600)
}

/// Options for writing a file that, if it is new, only its owner can read.
pub(super) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true);
    #[cfg(unix)]
    options.mode(0o600);
    options
}

fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}
