//! The files that a configuration was built from, and whether they have changed since.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::secrets::{FileError, read_file};

/// The files that a configuration was built from, as they were at one time.
///
/// Equality compares contents and not times, so the symlink swap of a Kubernetes volume counts as a
/// change and a `touch` does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Files(BTreeSet<Read>);

/// A file, and a digest of what it held.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    path: PathBuf,
    digest: u64,
    pub(super) is_secret: bool,
}

impl Files {
    /// Reads the same files again.
    pub fn reread(&self) -> Self {
        self.0.iter().map(Read::again).collect()
    }

    /// Adds those of `other`'s files whose paths are not here yet.
    pub fn including(mut self, other: Self) -> Self {
        let known: BTreeSet<PathBuf> = self.0.iter().map(|read| read.path.clone()).collect();
        for read in other.0 {
            if !known.contains(&read.path) {
                self.0.insert(read);
            }
        }
        self
    }

    /// Returns the paths of the files that hold secrets.
    pub fn secrets(&self) -> impl Iterator<Item = &Path> {
        self.0
            .iter()
            .filter(|read| read.is_secret)
            .map(|read| read.path.as_path())
    }
}

impl FromIterator<Read> for Files {
    fn from_iter<I: IntoIterator<Item = Read>>(reads: I) -> Self {
        Self(reads.into_iter().collect())
    }
}

impl Read {
    /// Notes what reading `path` gave. An error counts as content, so that a file which appears is
    /// a change.
    pub(super) fn new(path: &Path, content: &Result<Vec<u8>, FileError>) -> Self {
        let mut hasher = DefaultHasher::new();
        match content {
            Ok(bytes) => bytes.hash(&mut hasher),
            Err(error) => error.to_string().hash(&mut hasher),
        }
        Self {
            path: path.to_owned(),
            digest: hasher.finish(),
            is_secret: false,
        }
    }

    fn again(&self) -> Self {
        Self {
            is_secret: self.is_secret,
            ..Self::new(&self.path, &read_file(&self.path))
        }
    }
}
