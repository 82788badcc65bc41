//! How many connections the limit on open files leaves room for.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the usual soft limit of 1024. Failing to is no reason to stop.
pub fn raise_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// For connections that are only told to come back, and again for probes.
pub fn spare() -> usize {
    (limit() / 16).clamp(1, 256)
}

/// Each takes a second descriptor for its upstream. Twice the spare ones are left for files and providers.
pub fn most_connections() -> usize {
    (limit().saturating_sub(4 * spare()) / 2).max(1)
}

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}
