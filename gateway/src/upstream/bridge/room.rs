//! Decides which servers may start and which must stop, by count and by memory.
//!
//! This is a pure function of a snapshot. The `scheduler` module takes the snapshot and carries out the steps.

use std::cmp::Reverse;

use tokio::time::Instant;

use super::ending::StopCause;

/// One server in a snapshot.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Numbers its route. Numbers are below the length of the snapshot.
    pub route: usize,
    /// Numbers its caller on that route, likewise.
    pub owner: usize,
    pub state: State,
    /// The bytes that it takes, or is expected to once it has started. An SSE connection has 0.
    pub memory: usize,
    /// The bytes that it has been seen to take. An estimate keeps others from starting, but never ends a call.
    pub measured: usize,
    pub max: usize,
    pub max_per_caller: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It waits for room to start.
    Waiting,
    /// It will start once those that are stopping are gone. Its room is kept from later ones.
    Promised,
    Starting,
    Busy,
    Idle(Idle),
    Stopping,
}

/// How much an idle server would be missed. Those that sort first are stopped first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Idle {
    /// Whether a client waits for changes to a resource, or for a task.
    pub is_awaited: bool,
    /// Whether a client has a stream open, and so is still there.
    pub has_stream: bool,
    pub since: Instant,
}

/// One of the three bounds on servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    PerCaller,
    PerRoute,
    Memory,
}

/// What to do with the server at an index of the snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start(usize),
    /// Stop it if it is still idle.
    Stop(usize, StopCause),
    /// Stop it although it runs a call.
    Kill(usize),
    /// It cannot start, because all servers under the limit run calls. `may_ease` tells that some of those are only
    /// starting or stopping, so that there will be room soon.
    NoRoom {
        index: usize,
        limit: Limit,
        may_ease: bool,
    },
}

/// Plans the next steps for `entries`, which are in the order of their arrival.
pub fn plan(mut entries: Vec<Entry>, memory_limit: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    relieve_memory(&mut entries, memory_limit, &mut steps);
    for index in 0..entries.len() {
        if entries[index].state == State::Waiting {
            make_room(&mut entries, index, memory_limit, &mut steps);
        }
    }
    steps
}

/// Stops processes until those that go on running fit into `memory_limit`: idle ones first, and then the largest.
fn relieve_memory(entries: &mut [Entry], memory_limit: usize, steps: &mut Vec<Step>) {
    loop {
        let running = entries.iter().filter(|entry| entry.is_running());
        if running.map(|entry| entry.measured).sum::<usize>() <= memory_limit {
            return;
        }
        let index = if let Some(index) = idlest(entries, |entry| entry.memory > 0, memory_limit) {
            steps.push(Step::Stop(index, StopCause::MemoryLimit));
            index
        } else if let Some(index) = largest(entries) {
            steps.push(Step::Kill(index));
            index
        } else {
            return;
        };
        entries[index].state = State::Stopping;
    }
}

/// Stops idle servers until the one at `index` fits under every limit, and starts it if it fits already.
fn make_room(entries: &mut [Entry], index: usize, memory_limit: usize, steps: &mut Vec<Step>) {
    let new = entries[index].clone();
    let mut fits_now = true;
    for limit in [Limit::PerCaller, Limit::PerRoute, Limit::Memory] {
        let is_rival = |entry: &Entry| limit.covers(&new, entry);
        let will_stay = |entry: &Entry| entry.is_running() || entry.state == State::Promised;
        while !limit.admits(
            &new,
            entries.iter().filter(|entry| will_stay(entry)),
            memory_limit,
        ) {
            let Some(victim) = idlest(entries, is_rival, memory_limit) else {
                let is_changing = |entry: &Entry| {
                    matches!(
                        entry.state,
                        State::Promised | State::Starting | State::Stopping
                    )
                };
                let may_ease = entries
                    .iter()
                    .any(|entry| is_rival(entry) && is_changing(entry));
                steps.push(Step::NoRoom {
                    index,
                    limit,
                    may_ease,
                });
                return;
            };
            entries[victim].state = State::Stopping;
            steps.push(Step::Stop(victim, limit.stop_cause()));
        }
        let present = entries.iter().filter(|entry| entry.state != State::Waiting);
        fits_now &= limit.admits(&new, present, memory_limit);
    }
    if fits_now {
        entries[index].state = State::Starting;
        steps.push(Step::Start(index));
    } else {
        entries[index].state = State::Promised;
    }
}

/// Returns the idle server, among those for which `is_rival` holds, that is to be stopped first.
///
/// First come those of a caller who takes over half of the memory. Then come spare ones, of whoever has most servers
/// on a route. Only then does anyone lose their only one.
fn idlest(
    entries: &[Entry],
    is_rival: impl Fn(&Entry) -> bool,
    memory_limit: usize,
) -> Option<usize> {
    let mut counts = vec![0_usize; entries.len()];
    for entry in entries {
        counts[entry.owner] += usize::from(entry.state != State::Stopping);
    }
    let memory = memory_by_owner(entries);
    let mut candidates = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        if let State::Idle(idle) = entry.state
            && is_rival(entry)
        {
            let is_within_share = memory[entry.owner] <= memory_limit / 2;
            candidates.push((is_within_share, Reverse(counts[entry.owner]), idle, index));
        }
    }
    candidates.into_iter().min().map(|(.., index)| index)
}

/// Returns the largest running process of the caller who takes most memory.
fn largest(entries: &[Entry]) -> Option<usize> {
    let memory = memory_by_owner(entries);
    let running = entries
        .iter()
        .enumerate()
        .filter(|(_, entry)| entry.is_running());
    let (index, _) = running.max_by_key(|(_, entry)| (memory[entry.owner], entry.measured))?;
    Some(index)
}

fn memory_by_owner(entries: &[Entry]) -> Vec<usize> {
    let mut memory = vec![0; entries.len()];
    for entry in entries {
        if entry.is_running() {
            memory[entry.owner] += entry.measured;
        }
    }
    memory
}

impl Entry {
    fn is_running(&self) -> bool {
        matches!(self.state, State::Starting | State::Busy | State::Idle(_))
    }
}

impl Limit {
    /// Whether `other` counts against this limit when `new` wants to start.
    fn covers(self, new: &Entry, other: &Entry) -> bool {
        match self {
            Self::PerCaller => other.owner == new.owner,
            Self::PerRoute => other.route == new.route,
            Self::Memory => new.memory > 0 && other.memory > 0,
        }
    }

    /// Whether `new` fits under this limit beside `others`. A process that would be the only one always does.
    fn admits<'a>(
        self,
        new: &Entry,
        others: impl Iterator<Item = &'a Entry>,
        memory_limit: usize,
    ) -> bool {
        let rivals = others.filter(|other| self.covers(new, other));
        match self {
            Self::PerCaller => rivals.count() < new.max_per_caller,
            Self::PerRoute => rivals.count() < new.max,
            Self::Memory => {
                let used: usize = rivals.map(|other| other.memory).sum();
                used == 0 || used.saturating_add(new.memory) <= memory_limit
            }
        }
    }

    fn stop_cause(self) -> StopCause {
        match self {
            Self::PerCaller | Self::PerRoute => StopCause::ProcessLimit,
            Self::Memory => StopCause::MemoryLimit,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn entry(owner: usize, state: State, memory: usize) -> Entry {
        Entry {
            route: 0,
            owner,
            state,
            memory,
            measured: memory,
            max: 4,
            max_per_caller: 3,
        }
    }

    fn idle(order: u64) -> State {
        let since = Instant::now() + Duration::from_secs(60 * order);
        State::Idle(Idle {
            is_awaited: false,
            has_stream: false,
            since,
        })
    }

    #[test]
    fn a_spare_server_goes_before_anyones_only_one_and_its_room_is_kept_for_the_first_in_line() {
        let entries = vec![
            entry(0, idle(0), 1),
            entry(1, idle(2), 1),
            entry(1, idle(1), 1),
            entry(2, State::Busy, 1),
            entry(3, State::Waiting, 1),
            entry(4, State::Waiting, 1),
        ];
        let stop = |index| Step::Stop(index, StopCause::ProcessLimit);
        assert_eq!(plan(entries, 100), [stop(2), stop(0)]);
    }

    #[test]
    fn over_the_memory_limit_the_one_who_takes_most_pays() {
        let small = [entry(0, idle(0), 10), entry(1, State::Busy, 10)];
        let with = |state| [&small[..], &[entry(2, state, 95)]].concat();
        let stop = |index| Step::Stop(index, StopCause::MemoryLimit);
        assert_eq!(plan(with(idle(1)), 100), [stop(2)]);
        assert_eq!(plan(with(State::Busy), 100), [stop(0), Step::Kill(2)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_start_never_passes_a_limit_and_only_an_overrun_ends_a_call(
            servers in prop::collection::vec((0..4_usize, 0..5_usize, 1..60_usize), 4..12),
        ) {
            let states = [State::Waiting, State::Starting, State::Busy, idle(0), State::Stopping];
            let mut entries: Vec<Entry> = servers.iter().map(|&(owner, state, memory)| entry(owner, states[state], memory)).collect();
            let in_calls = entries.iter().filter(|entry| matches!(entry.state, State::Starting | State::Busy));
            let is_overrun = in_calls.map(|entry| entry.memory).sum::<usize>() > 100;
            for step in plan(entries.clone(), 100) {
                match step {
                    Step::Start(index) => {
                        entries[index].state = State::Starting;
                        let present: Vec<&Entry> = entries.iter().filter(|entry| entry.state != State::Waiting).collect();
                        prop_assert!(present.len() <= 4);
                        prop_assert!(present.iter().filter(|entry| entry.owner == entries[index].owner).count() <= 3);
                        prop_assert!(present.iter().map(|entry| entry.memory).sum::<usize>() <= 100);
                    }
                    Step::Stop(index, _) => prop_assert!(matches!(entries[index].state, State::Idle(_))),
                    Step::Kill(_) => prop_assert!(is_overrun),
                    Step::NoRoom { .. } => {}
                }
            }
        }
    }
}
