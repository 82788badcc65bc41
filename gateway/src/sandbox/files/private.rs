//! The files and folders that no server may have: the configuration, secrets, stores, the audit trail and homes.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::runtime::is_source_file;
use super::system::KERNEL_READ;
use crate::sandbox::temporary::TEMPORARY_PREFIX;

/// Where Kubernetes and the clouds mount a pod's own credentials.
const SERVICE_ACCOUNT_FOLDERS: [&str; 5] = [
    "/var/run/secrets/kubernetes.io",
    "/var/run/secrets/eks.amazonaws.com",
    "/var/run/secrets/pods.eks.amazonaws.com",
    "/var/run/secrets/azure",
    "/var/run/secrets/tokens",
];
/// Variables of the gateway's that name such credentials.
const SERVICE_ACCOUNT_VARIABLES: [&str; 3] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
];
/// Folders that belong to no one program.
const COMMON_FOLDERS: [&str; 7] = ["/", "/etc", "/home", "/root", "/run", "/var", "/var/lib"];

/// The gateway's private paths. All are absolute, and need not exist yet.
#[derive(Clone, Default)]
pub struct Private {
    /// Each also covers the files beside it that share its stem, such as `audit.jsonl.1` and `pins.sqlite-wal`.
    pub files: Vec<PathBuf>,
    /// Each covers everything below it.
    pub folders: Vec<PathBuf>,
    /// The folders of the configuration and of the state. A server that lies in one sees only code there.
    pub gateway_folders: Vec<PathBuf>,
}

/// The private paths as the disk has them now, so that they can be compared with paths that have no links.
pub(super) struct Resolved {
    private: Private,
    /// The system's temporary folder, which holds that of every process.
    temporary: PathBuf,
    /// The home of the user who runs the gateway.
    user_home: Option<PathBuf>,
}

impl Private {
    /// Adds the credentials that a platform gives to the gateway's pod or machine.
    pub fn add_service_accounts(&mut self) {
        let folders = SERVICE_ACCOUNT_FOLDERS.map(PathBuf::from);
        self.folders.extend(folders);
        for name in SERVICE_ACCOUNT_VARIABLES {
            if let Some(path) = std::env::var_os(name)
                && let Ok(path) = std::path::absolute(path)
            {
                self.files.push(path);
            }
        }
    }

    /// Returns a private path that `path` holds or lies in, if there is one.
    pub fn overlap(&self, path: &Path) -> Option<PathBuf> {
        let resolved = self.resolve();
        resolved.overlap(&real_path(path)).map(Path::to_owned)
    }

    /// Returns the private paths, as they are written, that lead into one of `folders`.
    pub(super) fn inside(&self, folders: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
        let mut found = BTreeSet::new();
        let all = self.files.iter().chain(&self.folders);
        for path in all.chain(&self.gateway_folders) {
            let real = real_path(path);
            if real.ancestors().any(|above| folders.contains(above)) {
                found.insert(path.clone());
            }
        }
        found
    }

    pub(super) fn resolve(&self) -> Resolved {
        let mut files = real_paths(&self.files);
        // The copies of a file that is a link, as in a Kubernetes volume, lie beside the link.
        for file in &self.files {
            if let (Some(folder), Some(name)) = (file.parent(), file.file_name())
                && file.is_symlink()
            {
                files.push(real_path(folder).join(name));
            }
        }
        // A name such as /dev/stdout or /dev/fd/3 leads to no file that a server could open.
        files.retain(|path| !KERNEL_READ.iter().any(|open| path.starts_with(open)));
        let user_home = std::env::var_os("HOME").map(PathBuf::from);
        Resolved {
            private: Self {
                files,
                folders: real_paths(&self.folders),
                gateway_folders: real_paths(&self.gateway_folders),
            },
            temporary: real_path(&std::env::temp_dir()),
            user_home: user_home.map(|home| real_path(&home)),
        }
    }
}

impl Resolved {
    /// Whether `path` is private as a whole.
    pub fn contains(&self, path: &Path) -> bool {
        self.enclosing(path).is_some()
    }

    /// Returns a private path that `path` holds or lies in.
    pub fn overlap(&self, path: &Path) -> Option<&Path> {
        let private = &self.private;
        let mut all = (private.files.iter())
            .chain(&private.folders)
            .chain(&private.gateway_folders)
            .chain([&self.temporary]);
        match all.find(|held| held.starts_with(path)) {
            Some(held) => Some(held),
            None => self.enclosing(path),
        }
    }

    /// Whether `path` is a folder of the gateway's, the user's or the whole system's, and so not one program's.
    pub fn is_shared_folder(&self, path: &Path) -> bool {
        let is_gateways = self.private.gateway_folders.iter().any(|own| own == path);
        is_gateways || self.is_common_folder(path)
    }

    /// Whether the names below `path` may be seen: no home, token folder or other user's files lie there.
    pub fn may_be_listed(&self, path: &Path) -> bool {
        let mut folders = self.private.folders.iter().chain([&self.temporary]);
        !self.is_common_folder(path) && !folders.any(|folder| folder.starts_with(path))
    }

    fn is_common_folder(&self, path: &Path) -> bool {
        path == self.temporary
            || self.user_home.as_deref() == Some(path)
            || COMMON_FOLDERS.map(Path::new).contains(&path)
    }

    /// Returns the private folder that `path` lies in, or the private file that it is or is a copy of.
    fn enclosing(&self, path: &Path) -> Option<&Path> {
        if let Ok(below) = path.strip_prefix(&self.temporary)
            && below.to_string_lossy().starts_with(TEMPORARY_PREFIX)
        {
            return Some(&self.temporary);
        }
        let folders = &self.private.folders;
        if let Some(folder) = folders.iter().find(|folder| path.starts_with(folder)) {
            return Some(folder);
        }
        let mut files = self.private.files.iter().map(PathBuf::as_path);
        files.find(|file| path == *file || is_companion(path, file))
    }
}

/// Whether `path` looks like a journal, lock, backup or rotated copy of `file`.
///
/// `server.key.old` is a companion of `server.key`. The source file `server.py` and the program `server` are not.
fn is_companion(path: &Path, file: &Path) -> bool {
    let (Some(name), Some(stem)) = (path.file_name(), file.file_stem()) else {
        return false;
    };
    let Some(rest) = name.as_bytes().strip_prefix(stem.as_bytes()) else {
        return false;
    };
    let has_suffix = match (rest, file.extension()) {
        // `audit-2026.jsonl`, but not the program `audit-tool`.
        ([b'-' | b'_', ..], Some(_)) => rest.contains(&b'.'),
        ([b'.' | b'-' | b'_' | b'~', ..], _) => true,
        _ => false,
    };
    has_suffix && path.parent() == file.parent() && !is_source_file(path) && !path.is_dir()
}

fn real_paths(paths: &[PathBuf]) -> Vec<PathBuf> {
    paths.iter().map(|path| real_path(path)).collect()
}

/// Resolves the links in as much of `path` as exists.
fn real_path(path: &Path) -> PathBuf {
    if let Ok(real) = path.canonicalize() {
        return real;
    }
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(name)) => real_path(folder).join(name),
        _ => path.to_owned(),
    }
}
