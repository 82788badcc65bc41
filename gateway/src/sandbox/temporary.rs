//! The temporary folder of each server process.
//!
//! A gateway that is killed cannot delete these. So each is locked while its process runs, and the next gateway
//! deletes those that nobody has locked.

use std::fs::{DirEntry, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use tempfile::TempDir;

/// How the name of each process's temporary folder begins.
pub const TEMPORARY_PREFIX: &str = "seatgate-tmp-";
/// A younger folder without a lock may be one that another gateway is about to lock.
const YOUNGEST_ABANDONED: Duration = Duration::from_secs(60);

/// A folder with mode 0700 in the system's temporary folder. Dropping the value deletes it.
pub struct TemporaryFolder {
    folder: TempDir,
    _lock: File,
}

impl TemporaryFolder {
    /// Makes a folder. The first call also starts deleting those that earlier gateways left behind.
    ///
    /// # Errors
    ///
    /// Fails if the system's temporary folder is not writable.
    pub fn create() -> io::Result<Self> {
        static CLEAN_UP: Once = Once::new();
        CLEAN_UP.call_once(|| {
            tokio::task::spawn_blocking(|| delete_abandoned(&std::env::temp_dir()));
        });
        Self::create_in(&std::env::temp_dir())
    }

    /// Returns the folder's absolute path.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    fn create_in(parent: &Path) -> io::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(std::path::absolute(parent)?)?;
        let lock = File::open(folder.path())?;
        // Where the file system has no locks, no gateway gets one, and so none deletes the folder.
        let _ = lock.try_lock_shared();
        Ok(Self {
            folder,
            _lock: lock,
        })
    }
}

fn delete_abandoned(parent: &Path) -> io::Result<()> {
    for entry in parent.read_dir()?.flatten() {
        let name = entry.file_name();
        if name.to_string_lossy().starts_with(TEMPORARY_PREFIX)
            && is_abandoned(&entry).unwrap_or(false)
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
    Ok(())
}

/// Whether `entry` is a folder of this user's that no running gateway has locked.
fn is_abandoned(entry: &DirEntry) -> io::Result<bool> {
    let metadata = entry.metadata()?;
    let age = metadata.modified()?.elapsed().unwrap_or_default();
    let is_ours = metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw();
    Ok(is_ours && age > YOUNGEST_ABANDONED && File::open(entry.path())?.try_lock().is_ok())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_old_folders_of_ours_that_nobody_has_locked_are_deleted() {
        let parent = tempfile::tempdir().unwrap();
        let in_use = TemporaryFolder::create_in(parent.path()).unwrap();
        let [abandoned, new, other] =
            ["seatgate-tmp-old", "seatgate-tmp-new", "other"].map(|name| parent.path().join(name));
        for folder in [&abandoned, &new, &other] {
            std::fs::create_dir_all(folder.join("inner")).unwrap();
        }
        for folder in [in_use.path(), &abandoned, &other] {
            let folder = File::open(folder).unwrap();
            folder.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        delete_abandoned(parent.path()).unwrap();
        assert!(!abandoned.exists());
        assert!(in_use.path().exists() && new.exists() && other.exists());
    }
}
