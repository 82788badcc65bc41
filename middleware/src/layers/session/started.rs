//! The tasks that each caller has started through this process, which are those that `tasks/list` shows.

use crate::base::digest::sha256_half;
use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::key::{Handle, Owner};
use crate::policy::started_by::StartedBy;

const MOST_CALLERS: usize = 1024;
const MOST_TASKS_EACH: usize = 256;

/// A digest stands for each caller and task, so one table serves every route and outlasts a reload.
static STARTED: LazyLock<Mutex<HashMap<u128, Tasks>>> = LazyLock::new(Mutex::default);

struct Tasks {
    ids: VecDeque<(u128, StartedBy)>,
    latest: Instant,
}

pub(super) fn add(owner: &Owner, task: &str, started_by: StartedBy) {
    let (caller, task) = keys(owner, task);
    let mut started = STARTED.lock();
    if started.len() >= MOST_CALLERS
        && !started.contains_key(&caller)
        && let Some((&idlest, _)) = started.iter().min_by_key(|(_, tasks)| tasks.latest)
    {
        started.remove(&idlest);
    }
    let tasks = started.entry(caller).or_insert_with(|| Tasks {
        ids: VecDeque::new(),
        latest: Instant::now(),
    });
    tasks.ids.truncate(MOST_TASKS_EACH - 1);
    tasks.ids.push_front((task, started_by));
    tasks.latest = Instant::now();
}

pub(super) fn find(owner: &Owner, task: &str) -> Option<StartedBy> {
    let (caller, task) = keys(owner, task);
    let started = STARTED.lock();
    started
        .get(&caller)?
        .ids
        .iter()
        .find(|(id, _)| *id == task)
        .map(|(_, started_by)| started_by.clone())
}

fn keys(owner: &Owner, task: &str) -> (u128, u128) {
    let key = |id: &str| sha256_half(owner.signed(Handle::Task, id.as_bytes()));
    (key(""), key(task))
}
