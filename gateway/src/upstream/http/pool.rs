//! The connections to one upstream that are open and free.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use crate::process::descriptors;

/// Node and uvicorn close an idle connection after 5 s. A request that crossed that close could not be
/// retried, so connections are given up sooner.
pub(super) const IDLE: Duration = Duration::from_secs(4);
/// So that a restart, which closes connections at any age, does not end their reuse.
const SHORTEST_IDLE: Duration = Duration::from_millis(50);
const MEMORY: Duration = Duration::from_secs(60);
const MOST_IDLE: usize = 256;

#[derive(Default)]
pub(super) struct Pool(Mutex<IdleConnections>);

#[derive(Default)]
struct IdleConnections {
    /// With since when each is free, longest first.
    connections: VecDeque<(Box<Connection>, Instant, SemaphorePermit<'static>)>,
    /// The soonest that the upstream has closed a free connection, or said that it would, and when that was.
    upstreams_timeout: Option<(Duration, Instant)>,
    is_swept: bool,
}

impl IdleConnections {
    fn note_timeout(&mut self, timeout: Duration) {
        if self.known_timeout().is_none_or(|known| timeout <= known) {
            self.upstreams_timeout = Some((timeout, Instant::now()));
        }
    }

    fn known_timeout(&self) -> Option<Duration> {
        self.upstreams_timeout
            .filter(|(_, noted_at)| noted_at.elapsed() < MEMORY)
            .map(|(timeout, _)| timeout)
    }

    fn is_usable(&mut self, connection: &mut Connection, since: Instant) -> bool {
        if let Some(closed_at) = connection.closed_at() {
            self.note_timeout(closed_at.duration_since(since));
            return false;
        }
        let margin = |timeout: Duration| timeout - (timeout / 2).min(Duration::from_secs(1));
        since.elapsed()
            < self
                .known_timeout()
                .map_or(IDLE, |timeout| margin(timeout).clamp(SHORTEST_IDLE, IDLE))
    }
}

impl Pool {
    /// The connection that was used last, so that those which a burst left over can lapse.
    pub fn take(&self) -> Option<Box<Connection>> {
        let mut free = self.free();
        let (mut connection, since, _) = free.connections.pop_back()?;
        free.is_usable(&mut connection, since).then_some(connection)
    }

    /// The upstream has said after how long it closes a free connection.
    pub fn heed(&self, timeout: Duration) {
        if timeout <= IDLE {
            self.free().note_timeout(timeout);
        }
    }

    pub fn keep(self: &Arc<Self>, mut connection: Box<Connection>) {
        if !connection.watch() {
            return;
        }
        let mut free = self.free();
        if free.connections.len() == MOST_IDLE {
            free.connections.pop_front();
        }
        free.connections
            .extend(descriptors::for_idle().map(|room| (connection, Instant::now(), room)));
        if !std::mem::replace(&mut free.is_swept, true) {
            tokio::spawn(Self::sweep(Arc::downgrade(self)));
        }
    }

    /// Closes lapsed connections, until there are none to wait for.
    async fn sweep(pool: Weak<Self>) {
        loop {
            sleep(IDLE).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut free = pool.free();
            let mut connections = std::mem::take(&mut free.connections);
            connections.retain_mut(|(connection, since, _)| free.is_usable(connection, *since));
            free.connections = connections;
            if free.connections.is_empty() {
                free.is_swept = false;
                return;
            }
        }
    }

    fn free(&self) -> MutexGuard<'_, IdleConnections> {
        self.0.lock()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, DuplexStream};

    use super::*;

    const MOMENT: Duration = Duration::from_millis(10);

    /// A connection, and the upstream's end of it.
    fn connect() -> (Box<Connection>, DuplexStream) {
        let (ours, theirs) = tokio::io::duplex(1024);
        (Connection::new(ours), theirs)
    }

    fn is_closed(upstream: &mut DuplexStream) -> bool {
        tokio::task::unconstrained(upstream.read_to_end(&mut Vec::new()))
            .now_or_never()
            .is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_not_used_late_and_is_closed_without_any_request() {
        let pool = Arc::<Pool>::default();
        for _ in 0..2 {
            let ((first, mut unasked), (second, _open)) = (connect(), connect());
            pool.keep(first);
            sleep(IDLE / 2).await;
            pool.keep(second);
            sleep(IDLE + MOMENT).await;
            assert!(is_closed(&mut unasked));
            assert!(pool.take().is_none());
            sleep(IDLE).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_given_up_well_before_the_upstream_closes_it_whether_it_says_when_or_not()
     {
        for says_when in [true, false] {
            let pool = Arc::<Pool>::default();
            if says_when {
                pool.heed(Duration::from_secs(2));
            } else {
                let (connection, upstream) = connect();
                pool.keep(connection);
                sleep(Duration::from_secs(2)).await;
                drop(upstream);
                sleep(IDLE).await;
            }
            for (pause, idle, is_used) in [(0, 900, true), (0, 1100, false), (60, 1100, true)] {
                sleep(Duration::from_secs(pause)).await;
                let (connection, _upstream) = connect();
                pool.keep(connection);
                sleep(Duration::from_millis(idle)).await;
                assert_eq!(pool.take().is_some(), is_used);
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_connection_makes_room() {
        let pool = Arc::<Pool>::default();
        let mut upstreams = Vec::new();
        for _ in 0..=MOST_IDLE {
            let (connection, upstream) = connect();
            pool.keep(connection);
            upstreams.push(upstream);
            sleep(MOMENT).await;
        }
        assert_eq!(
            upstreams
                .iter_mut()
                .map(is_closed)
                .rposition(|closed| closed),
            Some(0)
        );
    }
}
