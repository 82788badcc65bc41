//! Callers' lasting homes.
//!
//! The names of homes are part of what users store, so they must never change.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::Access;

const LONGEST_ROUTE_NAME: usize = 40;

/// Returns the home of `user` in the folder `homes`. Its name is the first half of the user id's SHA-256.
pub fn home_of(homes: &Path, user: &str) -> PathBuf {
    homes.join(short_hash(user, 16))
}

/// Returns the name of the folder that holds a route's homes by default, such as `mcp-1a2b3c4d`.
///
/// The hash keeps paths such as `/a/b` and `/a-b` apart.
pub fn folder_of_route(route_path: &str) -> String {
    let path = route_path.trim_end_matches('/');
    let mut name = String::new();
    for character in path.chars().skip(1).take(LONGEST_ROUTE_NAME) {
        if character.is_ascii_alphanumeric() {
            name.push(character);
        } else {
            name.push('_');
        }
    }
    if name.is_empty() {
        name.push_str("root");
    }
    format!("{name}-{}", short_hash(path, 4))
}

/// Makes `home` and any missing folder above it, with mode 0700.
///
/// # Errors
///
/// Fails if the folder cannot be made. The message names it.
pub fn create(home: &Path) -> io::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(home);
    made.map_err(|error| {
        let message = format!("cannot make the home {}: {error}", home.display());
        io::Error::new(error.kind(), message)
    })
}

/// Checks that this user could make a folder inside `folder`, without making anything.
///
/// # Errors
///
/// Fails if the nearest part of the path that exists is a file, is on a read-only mount or belongs to someone else.
pub fn check_writable(folder: &Path) -> io::Result<()> {
    let existing = folder.ancestors().find(|path| path.exists());
    let existing = existing.unwrap_or(folder);
    if !existing.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(rustix::fs::access(
        existing,
        Access::WRITE_OK | Access::EXEC_OK,
    )?)
}

/// Returns the first `bytes` bytes of the SHA-256 of `text`, in hex.
fn short_hash(text: &str, bytes: usize) -> String {
    let hash = digest(&SHA256, text.as_bytes());
    let prefix = &hash.as_ref()[..bytes];
    prefix.iter().map(|byte| format!("{byte:02x}")).collect()
}
