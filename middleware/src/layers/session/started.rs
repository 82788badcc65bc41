//! The tasks that each caller has started through this process, which are the ones that
//! `tasks/list` shows.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::key::{Handle, Owner};
use crate::base::digest::sha256_half;
use crate::policy::started_by::StartedBy;

const MOST_CALLERS: usize = 1024;
const MOST_TASKS_EACH: usize = 256;

/// The latest tasks of the callers who most recently started one.
#[derive(Default)]
pub(super) struct StartedTasks(ArcSwap<Mutex<Table>>);

/// The keys are digests of a route and a caller, so several routes can share a table.
#[derive(Default)]
struct Table(HashMap<u128, CallerTasks>);

struct CallerTasks {
    /// The digest of each task's id with the call that started it, newest first.
    ids: VecDeque<(u128, StartedBy)>,
    latest: Instant,
}

impl StartedTasks {
    /// Notes that `owner` has started the task that the service calls `task`.
    pub fn add(&self, owner: &Owner, task: &str, started_by: StartedBy) {
        let caller = caller_key(owner);
        let task = task_key(owner, task);
        self.0.load().lock().add(caller, task, started_by);
    }

    /// Returns the call with which `owner` started `task`, if they did.
    pub fn find(&self, owner: &Owner, task: &str) -> Option<StartedBy> {
        let caller = caller_key(owner);
        let task = task_key(owner, task);
        let table = self.0.load();
        let table = table.lock();
        let (_, started_by) = table
            .0
            .get(&caller)?
            .ids
            .iter()
            .find(|(id, _)| *id == task)?;
        Some(started_by.clone())
    }

    /// Shares the table of `earlier` from now on, so that a reload loses no task. Its own entries
    /// move there.
    pub fn take_over(&self, earlier: &Self) {
        let shared = earlier.0.load_full();
        let own = self.0.swap(Arc::clone(&shared));
        if Arc::ptr_eq(&own, &shared) {
            return;
        }
        let own = std::mem::take(&mut own.lock().0);
        let mut shared = shared.lock();
        for (caller, tasks) in own {
            for (task, started_by) in tasks.ids.into_iter().rev() {
                shared.add(caller, task, started_by);
            }
        }
    }
}

impl Table {
    fn add(&mut self, caller: u128, task: u128, started_by: StartedBy) {
        if self.0.len() >= MOST_CALLERS
            && !self.0.contains_key(&caller)
            && let Some((&idlest, _)) = self.0.iter().min_by_key(|(_, tasks)| tasks.latest)
        {
            self.0.remove(&idlest);
        }
        let tasks = self.0.entry(caller).or_insert_with(|| CallerTasks {
            ids: VecDeque::new(),
            latest: Instant::now(),
        });
        tasks.ids.truncate(MOST_TASKS_EACH - 1);
        tasks.ids.push_front((task, started_by));
        tasks.latest = Instant::now();
    }
}

/// Returns the key under which the tasks of `owner` on their route are kept. A user's agents share
/// it, so that making agents pushes no other user out of the table.
fn caller_key(owner: &Owner) -> u128 {
    sha256_half(owner.mac_input_of_user(Handle::Task, b""))
}

/// Returns a digest of `task` and its owner. It has a fixed size, however long the task's id is.
fn task_key(owner: &Owner, task: &str) -> u128 {
    sha256_half(owner.mac_input(Handle::Task, task.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::test_support::user;
    use crate::layers::session::SessionKey;

    #[test]
    fn after_a_take_over_both_know_the_tasks_of_either() {
        let key = SessionKey::random().unwrap();
        let [alice, bob] =
            ["alice", "bob"].map(|name| Owner::new(&key, &"/mcp".into(), &user(name)));
        let old = StartedTasks::default();
        let new = StartedTasks::default();
        old.add(&alice, "before", StartedBy::default());
        new.add(&alice, "between", StartedBy::default());
        assert!(new.find(&alice, "before").is_none());

        new.take_over(&old);
        new.take_over(&old);
        old.add(&alice, "after", StartedBy::default());
        for task in ["before", "between", "after"] {
            assert!(new.find(&alice, task).is_some(), "{task}");
            assert!(new.find(&bob, task).is_none(), "{task}");
        }
    }
}
