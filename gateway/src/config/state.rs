//! Where a gateway keeps the files that it makes for itself.

use std::path::{Path, PathBuf};

use super::Context;

/// The folder that the image sets aside, since its own file system lasts no longer than the container.
pub fn volume() -> Option<PathBuf> {
    std::env::var_os("SEATGATE_STATE_VOLUME")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
}

pub fn path(name: &str, cx: &Context) -> PathBuf {
    volume().map_or_else(|| cx.path(Path::new(name)), |folder| folder.join(name))
}
