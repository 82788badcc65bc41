//! How many connections the limit on open files leaves room for.

use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

static IDLE: OnceLock<Semaphore> = OnceLock::new();

/// Raises the usual soft limit of 1024. Failing to is no reason to stop.
pub fn raise_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    IDLE.get_or_init(|| Semaphore::new((limit() / 16).clamp(1, Semaphore::MAX_PERMITS)));
}

/// Room for one connection to an upstream that no call uses, among those of all routes.
pub fn for_idle() -> Option<SemaphorePermit<'static>> {
    IDLE.get_or_init(|| Semaphore::new(Semaphore::MAX_PERMITS)).try_acquire().ok()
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
