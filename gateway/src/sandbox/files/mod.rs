//! Which files a server may read and write.
//!
//! Landlock can only grant a whole folder, and cannot take a file back out of it. So where a folder holds
//! something [`Private`], its other entries are granted one by one.

mod private;
mod runtime;
mod system;
mod writable;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use self::private::Private;
use self::private::Resolved;
pub use self::runtime::{Invocation, is_source_file};
pub use self::writable::Writable;
use super::Rights;

/// What the processes of one route may read and write, beside their own folders.
#[derive(Clone)]
pub struct FileAccess {
    invocation: Invocation,
    read: Vec<PathBuf>,
    write: Vec<PathBuf>,
    /// The entries of `write` on all routes.
    write_of_all_routes: BTreeSet<PathBuf>,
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
            && self.write_of_all_routes == other.write_of_all_routes
            && self.withheld == other.withheld
    }
}

impl FileAccess {
    /// Allows the system's folders, what `invocation` needs, `read` and `write`, but nothing that is `private`.
    ///
    /// No link is followed that lies in a home or in `write_of_all_routes`.
    pub fn new(
        invocation: Invocation,
        read: Vec<PathBuf>,
        write: Vec<PathBuf>,
        write_of_all_routes: BTreeSet<PathBuf>,
        private: Private,
    ) -> Self {
        let mut access = Self {
            invocation,
            read,
            write,
            write_of_all_routes,
            private,
            withheld: BTreeSet::new(),
        };
        let writable = access.writable();
        let mut wanted = access.implied(&writable);
        wanted.extend(writable.resolve_all(&access.read));
        wanted.extend(writable.resolve_all(&access.write));
        access.withheld = access.private.inside(&wanted);
        access
    }

    /// Returns the file rights of a process that starts now and owns `own_folders`. It reads the disk.
    pub fn rights(&self, own_folders: &[PathBuf]) -> Rights {
        let private = self.private.resolve();
        let mut rights = Rights::default();
        let writable = self.writable();
        for path in self.implied(&writable) {
            grant_reading(&path, &private, &mut rights);
        }
        rights.read.extend(system::KERNEL_READ.map(PathBuf::from));
        // `check` has refused a listed path that overlaps a private one, but a link in it may have changed since.
        let is_allowed = |path: &PathBuf| private.overlap(path).is_none();
        let read = writable.resolve_all(&self.read);
        let write = writable.resolve_all(&self.write);
        rights.read.extend(read.into_iter().filter(is_allowed));
        rights.write.extend(write.into_iter().filter(is_allowed));
        rights.write.extend(system::KERNEL_WRITE.map(PathBuf::from));
        // A home itself may be a link, since only the operator can write to the folder above it.
        let shared = Writable::new(&self.write_of_all_routes);
        rights.write.extend(shared.resolve_all(own_folders));
        rights
    }

    /// Returns the entries of `read` and `write` that do not exist.
    pub fn missing(&self) -> Vec<&Path> {
        let listed = self.read.iter().chain(&self.write).map(PathBuf::as_path);
        listed.filter(|path| !path.exists()).collect()
    }

    /// Returns the links that a server could have made, and that `read`, `write` or the command leads through.
    pub fn unfollowed_links(&self) -> BTreeSet<PathBuf> {
        let writable = self.writable();
        let named = self.invocation.named();
        let paths = self.read.iter().chain(&self.write).chain(&named);
        paths.filter_map(|path| writable.link_in(path)).collect()
    }

    /// Returns the paths that the command names, but that the server does not get because they are private.
    pub fn named_but_private(&self) -> Vec<PathBuf> {
        let private = self.private.resolve();
        let mut named = self.writable().resolve_all(&self.invocation.named());
        named.retain(|path| private.contains(path));
        named.into_iter().collect()
    }

    /// Returns the folders of the program in which it sees only code, because they are not its alone.
    pub fn shared_folders(&self) -> Vec<PathBuf> {
        let private = self.private.resolve();
        let writable = self.writable();
        let mut folders = writable.resolve_all(&self.invocation.needs(&writable));
        let listed = writable.resolve_all(&self.read);
        folders.retain(|path| private.is_shared_folder(path) && !listed.contains(path));
        folders.into_iter().collect()
    }

    /// Returns what every process of the route reads without being told: the system's files and its program's.
    fn implied(&self, writable: &Writable) -> BTreeSet<PathBuf> {
        let mut wanted = writable.resolve_all(&system::readable());
        wanted.extend(writable.resolve_all(&self.invocation.needs(writable)));
        wanted
    }

    /// Returns what any route's servers can change. The homes are among the private folders.
    fn writable(&self) -> Writable {
        Writable::new(self.write_of_all_routes.iter().chain(&self.private.folders))
    }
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
