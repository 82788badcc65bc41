//! Keeps the servers of all routes within their limits: measures their memory, and starts and stops them.
//!
//! The `room` module makes the decisions. One task carries them out, and runs for as long as there is any server.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use seatgate::Refusal;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::ending::{Ending, StopCause};
use super::instance::Instance;
use super::room::{self, Entry, Idle, Limit, State, Step};
use crate::process::memory::{self, MemoryLimit, Meter};

/// How often room is looked for while a server waits for it. Nothing signals that a call has ended.
const WAITING_POLL: Duration = Duration::from_millis(25);
/// How often memory is measured while a process runs a call, and while none does.
const BUSY_MEASURE: Duration = Duration::from_millis(100);
const IDLE_MEASURE: Duration = Duration::from_secs(1);
/// How long a server waits for room while all others run calls. Most calls are over by then.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
/// The memory that a process is expected to take until one of its route has been measured.
const FIRST_ESTIMATE: usize = 128 << 20;
/// The most waiting servers that one plan looks at, which bounds its cost.
const MOST_PLANNED: usize = 256;

/// Admits servers, and stops those that have to make room.
#[derive(Default)]
pub struct ProcessScheduler {
    inner: Mutex<Inner>,
    changed: Notify,
}

#[derive(Default)]
struct Inner {
    /// In the order of their arrival.
    servers: Vec<Scheduled>,
    memory_limit: MemoryLimit,
    /// The gateway's own memory at the last measurement.
    own_memory: usize,
    is_running: bool,
}

struct Scheduled {
    instance: Arc<Instance>,
    /// Since when it could not start because all others ran calls.
    blocked_since: Option<Instant>,
    /// Whether it has been measured since it finished starting. Until then it counts as at least the estimate.
    is_settled: bool,
}

impl ProcessScheduler {
    /// Sets the value of `limits.process_memory`.
    pub fn set_memory_limit(&self, limit: MemoryLimit) {
        self.inner.lock().memory_limit = limit;
    }

    /// Queues `instance`. Its `admitted` is cancelled once there is room, and it is ended if there is none.
    pub fn add(self: &Arc<Self>, instance: &Arc<Instance>) {
        let mut inner = self.inner.lock();
        inner.servers.push(Scheduled {
            instance: Arc::clone(instance),
            blocked_since: None,
            is_settled: false,
        });
        if !inner.is_running {
            inner.is_running = true;
            tokio::spawn(Arc::clone(self).run());
        }
        self.changed.notify_one();
    }

    /// Frees the room of `instance`, which is gone.
    pub fn remove(&self, instance: &Arc<Instance>) {
        let mut inner = self.inner.lock();
        inner
            .servers
            .retain(|server| !Arc::ptr_eq(&server.instance, instance));
        instance.set_memory(None);
        self.changed.notify_one();
    }

    async fn run(self: Arc<Self>) {
        tokio::select! {
            () = self.plan_until_empty() => {}
            () = self.measure_forever() => {}
        }
    }

    async fn plan_until_empty(&self) {
        loop {
            let is_anyone_waiting = {
                let mut inner = self.inner.lock();
                if inner.servers.is_empty() {
                    inner.is_running = false;
                    return;
                }
                inner.carry_out_plan()
            };
            if is_anyone_waiting {
                // Either is a reason to plan again.
                let _ = timeout(WAITING_POLL, self.changed.notified()).await;
            } else {
                self.changed.notified().await;
            }
        }
    }

    async fn measure_forever(&self) {
        let meter = Arc::new(Mutex::new(Meter::default()));
        let mut last = Instant::now();
        loop {
            sleep(BUSY_MEASURE).await;
            let mut processes = Vec::new();
            let mut leaders = Vec::new();
            for server in &self.inner.lock().servers {
                if let Some(pid) = server.instance.process_id.get() {
                    processes.push((
                        Arc::clone(&server.instance),
                        server.instance.greeting().is_some(),
                    ));
                    leaders.push(*pid);
                }
            }
            let was_used =
                |instance: &Instance| instance.idle_since().is_none_or(|since| since >= last);
            let is_due = last.elapsed() >= IDLE_MEASURE
                || processes.iter().any(|(instance, _)| was_used(instance));
            if processes.is_empty() || !is_due {
                continue;
            }

            last = Instant::now();
            let meter = Arc::clone(&meter);
            let measure = move || (meter.lock().measure(&leaders), memory::own_memory());
            let Ok((footprints, own_memory)) = tokio::task::spawn_blocking(measure).await else {
                continue;
            };
            let mut inner = self.inner.lock();
            inner.own_memory = own_memory;
            inner.record(&processes, &footprints);
            let used: usize = inner
                .servers
                .iter()
                .filter_map(|server| server.instance.memory())
                .sum();
            if used > inner.available_memory() {
                self.changed.notify_one();
            }
        }
    }
}

impl Inner {
    /// Starts and stops servers as planned. Returns whether any is still waiting.
    fn carry_out_plan(&mut self) -> bool {
        let (indices, entries) = self.snapshot();
        let mut still_blocked = Vec::new();
        for step in room::plan(entries, self.available_memory()) {
            let instance = |index: usize| &self.servers[indices[index]].instance;
            match step {
                Step::Start(index) => instance(index).admitted.cancel(),
                Step::Stop(index, cause) => {
                    instance(index).stop_if_idle(cause);
                }
                Step::Kill(index) => {
                    let ending =
                        Ending::from(StopCause::OutOfMemory).fix("raise limits.process_memory");
                    instance(index).peer.end(ending);
                }
                Step::NoRoom { may_ease: true, .. } => {}
                Step::NoRoom { index, limit, .. } => still_blocked.push((indices[index], limit)),
            }
        }
        for (index, server) in self.servers.iter_mut().enumerate() {
            let Some((_, limit)) = still_blocked.iter().find(|(blocked, _)| *blocked == index)
            else {
                server.blocked_since = None;
                continue;
            };
            if server
                .blocked_since
                .get_or_insert_with(Instant::now)
                .elapsed()
                >= BUSY_PATIENCE
            {
                refuse(&server.instance, *limit);
            }
        }
        self.servers
            .iter()
            .any(|server| !server.instance.admitted.is_cancelled())
    }

    /// Describes the servers for the planner, and returns each entry's index in `self.servers` with the entries.
    fn snapshot(&self) -> (Vec<usize>, Vec<Entry>) {
        let mut routes = HashMap::new();
        let mut owners = HashMap::new();
        let mut waiting = 0;
        let mut indices = Vec::new();
        let mut entries = Vec::new();
        for (index, server) in self.servers.iter().enumerate() {
            let instance = &server.instance;
            let Some(state) = state_of(instance) else {
                continue;
            };
            waiting += usize::from(state == State::Waiting);
            if state == State::Waiting && waiting > MOST_PLANNED {
                continue;
            }
            let settings = &instance.launcher.settings;
            let number = entries.len();
            indices.push(index);
            entries.push(Entry {
                route: *routes.entry(settings.path.as_str()).or_insert(number),
                owner: *owners
                    .entry(Arc::as_ptr(&instance.peer.audience.owner))
                    .or_insert(number),
                state,
                memory: self.charge(server),
                measured: instance.memory().unwrap_or(0),
                max: settings.max,
                max_per_caller: settings.max_per_caller,
            });
        }
        (indices, entries)
    }

    /// Stores a measurement of `processes`, each of which comes with whether it had finished starting by then.
    fn record(
        &mut self,
        processes: &[(Arc<Instance>, bool)],
        footprints: &[Option<memory::Footprint>],
    ) {
        let mut running: HashMap<u64, usize> = HashMap::new();
        for (instance, _) in processes {
            *running.entry(instance.launcher.id).or_default() += 1;
        }
        let available = self.available_memory();
        for ((instance, has_started), footprint) in processes.iter().zip(footprints) {
            let server = self
                .servers
                .iter_mut()
                .find(|server| Arc::ptr_eq(&server.instance, instance));
            let Some(server) = server else {
                continue;
            };
            let Some(footprint) = footprint else {
                continue;
            };
            // A route's processes share the pages of their program.
            let bytes = footprint.private + footprint.mapped / running[&instance.launcher.id];
            instance.set_memory(Some(bytes));
            if *has_started && !server.is_settled && !instance.is_ending() {
                server.is_settled = true;
                instance
                    .launcher
                    .start_memory
                    .store(footprint.private, Ordering::Relaxed);
            }
            if let Some(metrics) = &instance.metrics {
                metrics.set_memory_limit(available);
            }
        }
    }

    /// Returns the bytes that `server` counts with against the limit.
    fn charge(&self, server: &Scheduled) -> usize {
        let instance = &server.instance;
        if !instance.launcher.settings.is_process() {
            return 0;
        }
        let measured = instance.memory().unwrap_or(0).max(1);
        if server.is_settled {
            return measured;
        }
        let estimate = match instance.launcher.start_memory.load(Ordering::Relaxed) {
            0 => FIRST_ESTIMATE.min(self.available_memory() / 4),
            bytes => bytes,
        };
        measured.max(estimate)
    }

    fn available_memory(&self) -> usize {
        self.memory_limit.bytes(self.own_memory)
    }
}

/// Returns `None` for a server that has ended without starting.
fn state_of(instance: &Instance) -> Option<State> {
    if !instance.admitted.is_cancelled() {
        // Its requests may all have gone meanwhile.
        if instance.is_ending() || instance.stop_if_idle(StopCause::Idle) {
            return None;
        }
        return Some(State::Waiting);
    }
    if instance.is_ending() {
        return Some(State::Stopping);
    }
    let Some(since) = instance.idle_since() else {
        let has_started = instance.greeting().is_some();
        return Some(if has_started {
            State::Busy
        } else {
            State::Starting
        });
    };
    Some(State::Idle(Idle {
        is_awaited: instance.is_awaited(),
        has_stream: instance
            .peer
            .audience
            .sessions()
            .iter()
            .any(|session| session.has_stream()),
        since,
    }))
}

/// Fails the requests that wait for `instance`, for which `limit` leaves no room.
fn refuse(instance: &Instance, limit: Limit) {
    let (refusal, fix) = match limit {
        Limit::PerCaller => (
            Refusal::OverShare("running servers"),
            "raise max_per_caller",
        ),
        Limit::PerRoute => (Refusal::Overloaded, "raise max"),
        Limit::Memory => (Refusal::Overloaded, "raise limits.process_memory"),
    };
    let route = &instance.launcher.settings.path;
    tracing::warn!(
        route,
        user = instance.user(),
        fix,
        "no server can be started, because all are busy"
    );
    instance
        .peer
        .end(Ending::from(StopCause::ProcessLimit).refusing(refusal));
}
