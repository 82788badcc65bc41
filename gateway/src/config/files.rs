//! The files that a configuration was built from, and whether they have changed since.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use crate::secrets::read_file;

/// Contents are compared, not times, so a Kubernetes volume's symlink swap counts and a `touch` does not.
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
    /// The same files as they are now.
    pub fn reread(&self) -> Self {
        self.0.iter().map(Read::again).collect()
    }

    /// Also holds those of `other`'s files that this lacks.
    pub fn including(mut self, other: Self) -> Self {
        let known: BTreeSet<PathBuf> = self.0.iter().map(|read| read.path.clone()).collect();
        self.0.extend(
            other
                .0
                .into_iter()
                .filter(|read| !known.contains(&read.path)),
        );
        self
    }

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
    pub(super) fn new(path: &Path, content: &Result<Vec<u8>, String>) -> Self {
        let mut hasher = DefaultHasher::new();
        content.hash(&mut hasher);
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
