//! Decides which connections are closed when there are too many, or when their buffers hold too
//! much memory.
//!
//! To make room for a new connection, only idle ones are closed. To free memory, busy ones are too.
//! Either way, those of whoever has the most go first. Requests have their own shares, in the gate.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::activity::Activity;
use super::memory::Meter;

/// The most idle connections of one caller, or of one address before it has sent a valid token.
const MOST_IDLE_OF_ONE: usize = 1024;
/// Idle connections are looked for after this many new connections, or after this fraction of the
/// open ones if that is more. A sweep blocks a worker, so it must not run for every connection.
const SWEEP_EVERY: usize = 64;
/// After a sweep has found every connection busy, no other sweep runs for this long.
const BUSY_FOR: Duration = Duration::from_millis(50);

/// The connections that a listener has let in.
pub(super) struct Admitted {
    open: Vec<OpenConnection>,
    since_sweep: usize,
    busy_until: Instant,
}

/// One connection, as its listener sees it.
pub(super) struct OpenConnection {
    pub activity: Activity,
    pub meter: Meter,
    /// Aborting this task closes the connection.
    pub task: AbortHandle,
}

impl Admitted {
    pub fn new() -> Self {
        Self {
            open: Vec::new(),
            since_sweep: 0,
            busy_until: Instant::now(),
        }
    }

    /// Starts tracking a connection for which [`make_room`](Self::make_room) found room.
    pub fn add(&mut self, connection: OpenConnection) {
        self.open.push(connection);
        self.since_sweep += 1;
    }

    /// Returns whether one more connection fits within `most`, and closes idle ones if that is
    /// necessary. `running` is an upper bound on how many are still open.
    pub fn make_room(&mut self, most: usize, running: usize) -> bool {
        if self.open.len().min(running) < most
            && self.since_sweep < SWEEP_EVERY.max(self.open.len() / SWEEP_EVERY)
        {
            return true;
        }
        if Instant::now() < self.busy_until && running >= most {
            return false;
        }
        self.since_sweep = 0;
        self.open.retain(|open| !open.task.is_finished());
        let mut needed = (self.open.len() + 1).saturating_sub(most);
        if needed > 0 {
            // Closing some more spares a flood of connections from causing a sweep for each.
            needed += most / 32;
        }
        self.close_idle(needed);
        let has_room = self.open.len() < most;
        if !has_room {
            self.busy_until = Instant::now() + BUSY_FOR;
        }
        has_room
    }

    /// Closes connections until the rest hold a little less than `limit` bytes, and returns how
    /// many it closed.
    ///
    /// It always closes the largest connection of whoever then holds the most.
    pub fn free_memory(&mut self, limit: usize) -> usize {
        self.open.retain(|open| !open.task.is_finished());
        let mut by_size = Vec::with_capacity(self.open.len());
        for (index, open) in self.open.iter().enumerate() {
            by_size.push((open.meter.held(), index));
        }
        by_size.sort_unstable();

        // A connection's rank is what its holder has in it and in all of their smaller ones.
        let mut held_by = HashMap::new();
        let mut ranked = Vec::with_capacity(by_size.len());
        let mut total = 0;
        for (bytes, index) in by_size {
            let held = held_by
                .entry(self.open[index].activity.holder())
                .or_insert(0);
            *held += bytes;
            total += bytes;
            ranked.push((*held, bytes, index));
        }
        ranked.sort_unstable();

        // Some room is left, so that the next reply does not cause another pass.
        let target = limit - limit / 32;
        let mut closing = Vec::new();
        while total > target
            && let Some((_, bytes, index)) = ranked.pop()
        {
            total -= bytes;
            closing.push(index);
        }
        closing.sort_unstable();
        for &index in closing.iter().rev() {
            self.open.swap_remove(index).task.abort();
        }
        closing.len()
    }

    /// Closes `needed` idle connections, and any beyond [`MOST_IDLE_OF_ONE`] of one owner. It
    /// starts with the oldest of whoever has the most.
    fn close_idle(&mut self, needed: usize) {
        let mut idle = Vec::new();
        for (index, open) in self.open.iter().enumerate() {
            if let Some((owner, since)) = open.activity.idle() {
                idle.push((owner, since, index));
            }
        }
        idle.sort_unstable_by_key(|(_, since, _)| Reverse(*since));

        // A connection's rank is how many of its owner's connections became idle after it.
        let mut counts = HashMap::new();
        let mut ranked = Vec::with_capacity(idle.len());
        for (owner, since, index) in idle {
            let count = counts.entry(owner).or_insert(0);
            ranked.push((Reverse(*count), since, index));
            *count += 1;
        }
        ranked.sort_unstable();
        for (closed, (Reverse(rank), _, index)) in ranked.into_iter().enumerate() {
            let OpenConnection { activity, task, .. } = &self.open[index];
            if (closed < needed || rank >= MOST_IDLE_OF_ONE) && activity.evict() {
                task.abort();
            }
        }
        self.open.retain(|open| !open.activity.is_evicted());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn room_is_made_among_the_idle_connections_of_whoever_has_most() {
        let mut admitted = Admitted::new();
        let mut connect = async |address: u8, most| {
            let activity = Activity::new([10, 0, 0, address].into(), Default::default());
            assert!(admitted.make_room(most, usize::MAX));
            admitted.add(OpenConnection {
                activity: activity.clone(),
                meter: Meter::new(&Default::default(), false),
                task: tokio::spawn(std::future::pending::<()>()).abort_handle(),
            });
            tokio::time::advance(Duration::from_millis(1)).await;
            activity
        };
        let quiet = connect(1, 8).await;
        let busy = connect(2, 8).await;
        let _request = busy.begin(false);
        for (count, most, kept) in [
            (100, 8, 6..=6),
            (
                3000,
                16_384,
                MOST_IDLE_OF_ONE..=MOST_IDLE_OF_ONE + SWEEP_EVERY,
            ),
        ] {
            let mut flood = Vec::new();
            for _ in 0..count {
                flood.push(connect(2, most).await);
            }
            assert!(
                kept.contains(
                    &flood
                        .iter()
                        .filter(|activity| !activity.is_evicted())
                        .count()
                )
            );
            assert!(flood[0].is_evicted() && !quiet.is_evicted() && !busy.is_evicted());
        }
    }
}
