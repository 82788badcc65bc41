//! The places that servers can change, and resolving a path without following a link that one of them left there.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

/// The kernel follows no more links in one path.
const MOST_LINKS: usize = 40;

/// The files and folders that some server can change. No right is derived from a link or a file's content in them.
pub struct Writable(BTreeSet<PathBuf>);

/// Why a path leads to nothing that can be granted.
enum Unresolved {
    /// It does not exist, cannot be looked up, or has too many links.
    Missing,
    /// It leads through this link, which a server could have made.
    Link(PathBuf),
}

impl Writable {
    /// Looks up `paths`, which are absolute, as the disk has them now.
    pub fn new<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let paths: Vec<&PathBuf> = paths.into_iter().collect();
        // One path may lie inside another, where a server could replace it with a link to `/`. Every link on the
        // machine would then count as a server's.
        let mut without_links = Self(BTreeSet::new());
        for &path in &paths {
            if path.canonicalize().is_ok_and(|real| real == *path) {
                without_links.0.insert(path.clone());
            }
        }
        Self(without_links.resolve_all(paths))
    }

    /// Whether a server can change `path`, which has no links in it.
    pub fn contains(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.0.contains(above))
    }

    /// Returns `path` with its links resolved, unless it is missing or a server could have made one of those links.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        self.walk(PathBuf::new(), path, &mut 0).ok()
    }

    /// Returns what [`resolve`](Self::resolve) makes of each of `paths`.
    pub fn resolve_all<'a>(
        &self,
        paths: impl IntoIterator<Item = &'a PathBuf>,
    ) -> BTreeSet<PathBuf> {
        let resolved = paths.into_iter().map(|path| self.resolve(path));
        resolved.flatten().collect()
    }

    /// Returns the first link on the way to `path` that a server could have made.
    pub fn link_in(&self, path: &Path) -> Option<PathBuf> {
        match self.walk(PathBuf::new(), path, &mut 0) {
            Err(Unresolved::Link(link)) => Some(link),
            Err(Unresolved::Missing) | Ok(_) => None,
        }
    }

    /// Follows `path` from the folder `real`, one name at a time. `links` counts the links that were followed.
    fn walk(
        &self,
        mut real: PathBuf,
        path: &Path,
        links: &mut usize,
    ) -> Result<PathBuf, Unresolved> {
        for component in path.components() {
            if component == Component::ParentDir {
                real.pop();
                continue;
            }
            if component == Component::CurDir {
                continue;
            }
            let next = real.join(component);
            let metadata = next.symlink_metadata().map_err(|_| Unresolved::Missing)?;
            if !metadata.is_symlink() {
                real = next;
                continue;
            }
            if self.contains(&real) {
                return Err(Unresolved::Link(next));
            }
            *links += 1;
            if *links > MOST_LINKS {
                return Err(Unresolved::Missing);
            }
            let target = next.read_link().map_err(|_| Unresolved::Missing)?;
            real = self.walk(real, &target, links)?;
        }
        Ok(real)
    }
}
