//! Files that survive a kill at any point, and the locks that order their writers.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::store::StoreError;

pub(crate) const LARGEST: usize = 64 << 20;
const LOCK_WAIT: Duration = Duration::from_secs(60);

/// Runs file work off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| StoreError::Storage(error.to_string()))?
}

pub(crate) fn failed(action: &str, path: &Path, error: &io::Error) -> StoreError {
    StoreError::Storage(format!(
        "cannot {action} {}: {error}; check the path and its permissions",
        path.display()
    ))
}

/// At most one byte more than a document may have, or `None` if there is no such file.
pub(crate) fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    let most = LARGEST as u64 + 1;
    let read = |file: File| {
        // Sized at once, since growing would leave as much again behind in the allocator.
        let mut bytes = Vec::with_capacity(file.metadata()?.len().min(most) as usize);
        file.take(most).read_to_end(&mut bytes).map(|_| bytes)
    };
    match File::open(path).and_then(read) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed("read", path, &error)),
    }
}

/// Takes the lock that lasts until the file is dropped, or the process dies.
pub(crate) fn lock(path: &Path) -> Result<File, StoreError> {
    let folder = folder_of(path);
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    folders.mode(0o700);
    folders
        .recursive(true)
        .create(folder)
        .map_err(|error| failed("create", folder, &error))?;
    let file = private()
        .create(true)
        .open(path)
        .map_err(|error| failed("open", path, &error))?;
    // A lock that root has made must still open for the folder's owner.
    #[cfg(unix)]
    if let (Ok(folder), Ok(lock)) = (fs::metadata(folder), fs::symlink_metadata(path))
        && lock.is_file()
        && lock.nlink() == 1
    {
        drop(std::os::unix::fs::lchown(path, Some(folder.uid()), None));
    }

    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(failed("lock", path, &error)),
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_WAIT => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                let message = format!(
                    "another command has held {} for a minute: end it first",
                    path.display()
                );
                return Err(StoreError::Storage(message));
            }
        }
    }
}

/// The next content of a file, written beside it. The caller holds the lock that guards `staged`.
pub(crate) struct StagedFile<'a> {
    pub file: File,
    staged: &'a Path,
    path: &'a Path,
}

impl<'a> StagedFile<'a> {
    /// It has mode 0600, and the owner of the file that it replaces, or else of its folder, where the system allows that.
    pub fn write(staged: &'a Path, path: &'a Path, bytes: &[u8]) -> io::Result<Self> {
        remove(staged)?;
        let mut file = private().create_new(true).open(staged)?;
        file.write_all(bytes)?;
        #[cfg(unix)]
        if let Ok(old) = fs::symlink_metadata(path).or_else(|_| fs::metadata(folder_of(path))) {
            drop(
                fchown(&file, Some(old.uid()), Some(old.gid()))
                    .or_else(|_| fchown(&file, None, Some(old.gid()))),
            );
        }
        Ok(Self { file, staged, path })
    }

    /// Takes the file's place in one step.
    pub fn publish(self) -> io::Result<()> {
        fs::rename(self.staged, self.path)
    }

    /// The same, and returns once a power cut could not undo it.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let folder = folder_of(self.path);
        self.publish()?;
        if cfg!(unix) {
            File::open(folder)?.sync_all()
        } else {
            Ok(())
        }
    }
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// The permission bits, on systems that have them.
pub(crate) fn mode(path: &Path) -> Option<u32> {
    #[cfg(unix)]
    return fs::metadata(path).ok().map(|file| file.mode() & 0o777);
    #[cfg(not(unix))]
    path.exists().then_some(0o600)
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true);
    #[cfg(unix)]
    options.mode(0o600);
    options
}

fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}
