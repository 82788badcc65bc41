//! Estimates how long an upstream keeps an idle connection open.
//!
//! A request that is sent just as the upstream closes its connection fails, and cannot be repeated,
//! since it may have arrived. So the pool stops using a connection well before the upstream is
//! expected to close it.

use std::time::Duration;

use tokio::time::Instant;

/// The longest that a connection is left idle and then used. Node and uvicorn close one after 5 s.
pub(super) const LONGEST_IDLE: Duration = Duration::from_secs(4);
/// A connection that has been idle for less than this is used, whatever the estimate.
const SHORTEST_IDLE: Duration = Duration::from_millis(50);
/// How long an estimate lasts without being confirmed.
const ESTIMATE_LIFETIME: Duration = Duration::from_secs(60);
/// How many separate closes show that the upstream has a timeout. Fewer may be restarts or
/// accidents.
const CLOSES_NEEDED: u32 = 3;
/// Closes that are nearer to each other than this count as one, since a restart closes all
/// connections at once.
const SAME_CLOSE: Duration = Duration::from_millis(250);

/// What is known of an upstream's timeout for idle connections.
#[derive(Default)]
pub(super) struct IdleTimeout {
    /// The timeout of the latest `Keep-Alive` header, and when that came.
    announced: Option<(Duration, Instant)>,
    closes: Option<Closes>,
}

/// A series of idle connections that the upstream closed, and that no other idle connection has
/// outlasted.
struct Closes {
    count: u32,
    /// The longest that one of them had been idle.
    longest_idle: Duration,
    latest: Instant,
}

impl IdleTimeout {
    /// Returns how long a connection may have been idle and still be used.
    pub fn usable_for(&self) -> Duration {
        let mut timeout = Duration::MAX;
        if let Some((announced, at)) = self.announced
            && at.elapsed() < ESTIMATE_LIFETIME
        {
            timeout = announced;
        }
        if let Some(closes) = &self.closes
            && closes.count >= CLOSES_NEEDED
            && closes.latest.elapsed() < ESTIMATE_LIFETIME
        {
            timeout = timeout.min(closes.longest_idle);
        }
        (timeout - margin(timeout)).clamp(SHORTEST_IDLE, LONGEST_IDLE)
    }

    /// Records the timeout that a reply's `Keep-Alive` header names.
    pub fn note_announced(&mut self, timeout: Duration) {
        self.announced = Some((timeout, Instant::now()));
    }

    /// Records that the upstream closed a connection at `closed_at`, which had then been idle for
    /// `idle`.
    pub fn note_closed(&mut self, idle: Duration, closed_at: Instant) {
        match &mut self.closes {
            Some(closes) if closes.latest.elapsed() < ESTIMATE_LIFETIME => {
                if closed_at >= closes.latest + SAME_CLOSE {
                    closes.count = closes.count.saturating_add(1);
                    closes.latest = closed_at;
                }
                closes.longest_idle = closes.longest_idle.max(idle);
            }
            _ => {
                self.closes = Some(Closes {
                    count: 1,
                    longest_idle: idle,
                    latest: closed_at,
                });
            }
        }
    }

    /// Records that a connection is still open after `idle`. If others were closed much sooner,
    /// that was no timeout.
    pub fn note_open(&mut self, idle: Duration) {
        if let Some(closes) = &self.closes
            && idle > closes.longest_idle + margin(closes.longest_idle).max(SHORTEST_IDLE)
        {
            self.closes = None;
        }
    }
}

/// How far an upstream may be from its `timeout` when it closes a connection, with the network's
/// delay.
fn margin(timeout: Duration) -> Duration {
    (timeout / 2).min(Duration::from_secs(1))
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn an_announced_timeout_is_heeded_for_a_minute() {
        let mut timeout = IdleTimeout::default();
        timeout.note_announced(2 * SECOND);
        assert_eq!(timeout.usable_for(), SECOND);
        sleep(ESTIMATE_LIFETIME).await;
        assert_eq!(timeout.usable_for(), LONGEST_IDLE);
    }

    #[tokio::test(start_paused = true)]
    async fn only_repeated_closes_shorten_the_time_and_one_that_stays_open_undoes_that() {
        let mut timeout = IdleTimeout::default();
        for _ in 0..CLOSES_NEEDED {
            assert_eq!(timeout.usable_for(), LONGEST_IDLE);
            sleep(3 * SECOND).await;
            for _ in 0..100 {
                timeout.note_closed(2 * SECOND, Instant::now());
            }
        }
        timeout.note_open(2 * SECOND + SHORTEST_IDLE);
        assert_eq!(timeout.usable_for(), SECOND);
        timeout.note_open(4 * SECOND);
        assert_eq!(timeout.usable_for(), LONGEST_IDLE);
    }
}
