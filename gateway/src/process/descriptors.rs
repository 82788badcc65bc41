//! How many connections the limit on open files leaves room for.

use std::os::fd::RawFd;
use std::sync::OnceLock;

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

/// The size that the table of descriptors gets at start. It costs the kernel eight bytes for each.
const RESERVED: usize = 1 << 16;

/// The most idle connections to upstreams, of all routes. Each holds some 30 KiB of buffers.
const MOST_IDLE: usize = 1024;

static IDLE: OnceLock<Semaphore> = OnceLock::new();

/// Raises the usual soft limit of 1024, and makes room for that many. Failing to is no reason to stop.
pub fn raise_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    );
    // Linux doubles the table as it fills, and each time stops every thread that opens a socket for 10 ms or more.
    let _ = fcntl_dupfd_cloexec(std::io::stderr(), limit().min(RESERVED) as RawFd - 1);
    IDLE.get_or_init(|| Semaphore::new((limit() / 16).clamp(1, MOST_IDLE)));
}

/// Room for one connection to an upstream that no call uses, among those of all routes.
pub fn for_idle() -> Option<SemaphorePermit<'static>> {
    IDLE.get_or_init(|| Semaphore::new(Semaphore::MAX_PERMITS))
        .try_acquire()
        .ok()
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
    getrlimit(Resource::Nofile)
        .current
        .map_or(usize::MAX, |limit| limit as usize)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_table_does_not_have_to_grow_under_load() {
        raise_limit();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let size = status
            .lines()
            .find_map(|line| line.strip_prefix("FDSize:"))
            .unwrap();
        assert!(size.trim().parse::<usize>().unwrap() >= limit().min(RESERVED));
    }
}
