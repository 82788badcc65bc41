//! Which files a server may read and write.
//!
//! Landlock can only grant a whole folder, and cannot take a file back out of it. So where a folder holds
//! something [`Private`], its other entries are granted one by one.

mod private;
mod runtime;
mod system;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use self::private::Private;
use self::private::Resolved;
pub use self::runtime::{Invocation, is_source_file};
use super::Rights;

/// What the processes of one route may read and write, beside their own folders.
#[derive(Clone)]
pub struct FileAccess {
    invocation: Invocation,
    read: Vec<PathBuf>,
    write: Vec<PathBuf>,
    private: Private,
    /// The private paths that lay inside a granted folder when the configuration was loaded.
    withheld: BTreeSet<PathBuf>,
}

/// A reload keeps a route's processes while this holds. A new secret elsewhere is no reason to end them, but one
/// inside a folder that they can already read is.
impl PartialEq for FileAccess {
    fn eq(&self, other: &Self) -> bool {
        self.invocation == other.invocation
            && self.read == other.read
            && self.write == other.write
            && self.withheld == other.withheld
    }
}

impl FileAccess {
    /// Allows the system's folders, what `invocation` needs, `read` and `write`, but nothing that is `private`.
    pub fn new(
        invocation: Invocation,
        read: Vec<PathBuf>,
        write: Vec<PathBuf>,
        private: Private,
    ) -> Self {
        let mut access = Self {
            invocation,
            read,
            write,
            private,
            withheld: BTreeSet::new(),
        };
        let mut wanted = access.implied();
        wanted.extend(resolve(&access.read));
        wanted.extend(resolve(&access.write));
        access.withheld = access.private.inside(&wanted);
        access
    }

    /// Returns the file rights of a process that starts now and owns `own_folders`. It reads the disk.
    pub fn rights(&self, own_folders: &[PathBuf]) -> Rights {
        let private = self.private.resolve();
        let mut rights = Rights::default();
        for path in self.implied() {
            grant_reading(&path, &private, &mut rights);
        }
        rights.read.extend(system::KERNEL_READ.map(PathBuf::from));
        // `check` has refused a listed path that overlaps a private one, but a link in it may have changed since.
        let is_allowed = |path: &PathBuf| private.overlap(path).is_none();
        let read = resolve(&self.read).into_iter().filter(is_allowed);
        let write = resolve(&self.write).into_iter().filter(is_allowed);
        rights.read.extend(read);
        rights.write.extend(write);
        rights.write.extend(system::KERNEL_WRITE.map(PathBuf::from));
        rights.write.extend(resolve(own_folders));
        rights
    }

    /// Returns the entries of `read` and `write` that do not exist.
    pub fn missing(&self) -> Vec<&Path> {
        let listed = self.read.iter().chain(&self.write).map(PathBuf::as_path);
        listed.filter(|path| !path.exists()).collect()
    }

    /// Returns the paths that the command names, but that the server does not get because they are private.
    pub fn named_but_private(&self) -> Vec<PathBuf> {
        let private = self.private.resolve();
        let mut named = resolve(&self.invocation.named());
        named.retain(|path| private.contains(path));
        named.into_iter().collect()
    }

    /// Returns the folders of the program in which it sees only code, because they are not its alone.
    pub fn shared_folders(&self) -> Vec<PathBuf> {
        let private = self.private.resolve();
        let mut folders = resolve(&self.invocation.needs());
        let listed = resolve(&self.read);
        folders.retain(|path| private.is_shared_folder(path) && !listed.contains(path));
        folders.into_iter().collect()
    }

    /// Returns what every process of the route reads without being told: the system's files and its program's.
    fn implied(&self) -> BTreeSet<PathBuf> {
        let mut wanted = resolve(&system::readable());
        wanted.extend(resolve(&self.invocation.needs()));
        wanted
    }
}

/// Returns those of `paths` that exist, with every link in them resolved.
fn resolve(paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    let resolved = paths.iter().map(|path| path.canonicalize());
    resolved.filter_map(Result::ok).collect()
}

/// Grants reading `path`, which has no links in it, or as much of it as is not private.
fn grant_reading(path: &Path, private: &Resolved, rights: &mut Rights) {
    if private.contains(path) {
        return;
    }
    let is_shared = private.is_shared_folder(path);
    if !is_shared && private.overlap(path).is_none() {
        rights.read.push(path.to_owned());
        return;
    }
    // Python lists a folder to import from it. But this right also covers every folder below.
    if private.may_be_listed(path) {
        rights.list.push(path.to_owned());
    }
    let Ok(entries) = path.read_dir() else {
        return;
    };
    for entry in entries.flatten() {
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        let entry = entry.path();
        // A shared folder may hold secrets that the configuration does not name, such as `.env` or a backup.
        if !is_link && (!is_shared || runtime::is_code(&entry)) {
            grant_reading(&entry, private, rights);
        }
    }
}
