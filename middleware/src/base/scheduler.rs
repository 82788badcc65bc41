//! Shares processor time between callers, so that one caller's heavy work does not delay another's
//! small calls.

use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::{spawn_blocking, yield_now};
use tokio_util::task::AbortOnDropHandle;

use super::share::Holder;

/// Work on fewer bytes costs no more than the rest of a request, and needs no turn. Checking a
/// signature costs about as much as parsing this many.
pub(crate) const SHORT: usize = 4 << 10;
/// Parsing this many bytes can take a millisecond, which repays the move to another thread.
pub(crate) const LONG: usize = 32 << 10;
/// The most work that one turn counts for, which bounds its wait.
const LONGEST_TURN: usize = 64 * LONG;
/// Callers are spread over this many queues by a keyed hash.
const QUEUES: usize = 256;

/// Makes callers take turns at work that grows with its input, such as parsing a message or
/// evaluating rules.
///
/// Work is measured in bytes. After 32 KiB of a caller's work, the runtime serves its other tasks
/// before that caller goes on. A single piece of 32 KiB or more runs on one of tokio's blocking
/// threads: one piece at a time for each caller, and on at most half of the cores. Only the work
/// itself moves there, never a request's handler.
///
/// Clones share their queues. Each [`Limits`](crate::Limits) has a scheduler, so gates with the
/// same limits already share one. Make your own to share it more widely:
///
/// ```
/// use seatgate::{Limits, Scheduler};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let scheduler = Scheduler::default();
/// let limits = Limits::default().scheduler(scheduler.clone());
///
/// let text = "word ".repeat(100_000);
/// let words = scheduler.run("alice", text.len(), move || text.split_whitespace().count());
/// assert_eq!(words.await, 100_000);
/// # }
/// ```
#[derive(Clone)]
pub struct Scheduler(Arc<LazyLock<Box<Queues>>>);

/// The queues are made on first use, so that a `Limits` which only parses messages stays cheap.
struct Queues {
    /// The queues for work on the runtime's workers. Each counts the bytes that it has let through
    /// since it last yielded.
    on_worker: [Mutex<usize>; QUEUES],
    /// The queues for work on blocking threads.
    off_worker: [Arc<Mutex<()>>; QUEUES],
    /// One permit for each blocking thread that may be at work.
    threads: Arc<Semaphore>,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self(Arc::new(LazyLock::new(|| Box::new(Queues::new()))))
    }
}

impl Scheduler {
    /// Waits until `caller` may do work on the current thread that costs as much as parsing `bytes`
    /// bytes.
    ///
    /// `caller` is any value that identifies whom the work is for, such as a user id or an address.
    pub fn wait_for_turn(&self, caller: impl Hash, bytes: usize) -> BoxFuture<'static, ()> {
        let scheduler = self.clone();
        let caller = Holder::of(caller);
        async move { scheduler.turn(caller, bytes).await }.boxed()
    }

    /// Runs `work` for `caller`, whose cost is that of parsing `bytes` bytes, and returns its
    /// result. Short work runs at once, longer work waits for the caller's turn, and long work runs
    /// on a blocking thread.
    ///
    /// # Panics
    ///
    /// A panic in `work` is passed on to the task that awaits it.
    pub async fn run<T: Send + 'static>(
        &self,
        caller: impl Hash,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.run_for(Holder::of(caller), bytes, work).await
    }

    /// Does what [`run`](Self::run) does, for a caller whose key is already known.
    pub(crate) async fn run_for<T: Send + 'static>(
        &self,
        caller: Holder,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        // The waits are boxed, so that small calls do not carry their state.
        if bytes >= LONG {
            return Box::pin(self.offload(caller, work)).await;
        }
        if bytes >= SHORT {
            Box::pin(self.turn(caller, bytes)).await;
        }
        work()
    }

    /// Counts `bytes` of work against `caller` if they may do it now, and returns whether they may.
    pub(crate) fn try_turn(&self, caller: Holder, bytes: usize) -> bool {
        let Ok(mut spent) = caller.slot(&self.0.on_worker).try_lock() else {
            return false;
        };
        let has_room = *spent + bytes <= LONG;
        if has_room {
            *spent += bytes;
        }
        has_room
    }

    /// Counts `bytes` of work against `caller`, and first lets other tasks run if that makes more
    /// than [`LONG`]. They run once for each [`LONG`] in `bytes`, and at most 64 times.
    pub(crate) async fn turn(&self, caller: Holder, bytes: usize) {
        let bytes = bytes.min(LONGEST_TURN);
        if self.try_turn(caller, bytes) {
            return;
        }
        // The wait is a task of its own. Otherwise any other wake of the caller's task would end
        // the yield, and a future that is no longer polled would keep the queue locked.
        let queues = Arc::clone(&self.0);
        let turn = tokio::spawn(async move {
            let mut spent = caller.slot(&queues.on_worker).lock().await;
            if *spent + bytes > LONG {
                for _ in 0..(bytes / LONG).max(1) {
                    yield_now().await;
                }
                *spent = 0;
            }
            *spent += bytes;
        });
        let _ = AbortOnDropHandle::new(turn).await;
    }

    /// Runs `work` on a blocking thread, after the earlier work of `caller` and once a thread is
    /// free.
    pub(crate) async fn offload<T: Send + 'static>(
        &self,
        caller: Holder,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let place = Arc::clone(caller.slot(&self.0.off_worker))
            .lock_owned()
            .await;
        let thread = Arc::clone(&self.0.threads).acquire_owned().await;
        let running = spawn_blocking(move || {
            // The work keeps both even if its request is dropped, or hanging up would be a way past
            // the limits.
            let _place = place;
            let _thread = thread;
            work()
        });
        match running.await {
            Ok(output) => output,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        }
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}

impl Queues {
    fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            on_worker: std::array::from_fn(|_| Mutex::default()),
            off_worker: std::array::from_fn(|_| Arc::default()),
            // The other half of the cores stays with the small calls.
            threads: Arc::new(Semaphore::new(cores.div_ceil(2))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use tokio::sync::oneshot;
    use tokio::time::timeout;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[tokio::test]
    async fn only_long_work_changes_thread() {
        let scheduler = Scheduler::default();
        let here = thread::current().id();
        for (bytes, moves) in [(0, false), (SHORT, false), (LONG - 1, false), (LONG, true)] {
            let there = scheduler.run("a", bytes, || thread::current().id()).await;
            assert_eq!(there != here, moves, "{bytes}");
        }
    }

    #[tokio::test]
    async fn long_work_holds_up_its_callers_next_even_when_dropped_and_nothing_else() {
        let scheduler = Scheduler::default();
        let (began, has_begun) = oneshot::channel();
        let (finish, may_finish) = mpsc::channel::<()>();
        let long = scheduler.run("noisy", LONG, move || {
            began.send(()).unwrap();
            may_finish.recv_timeout(PATIENCE)
        });
        tokio::select! {
            _ = long => panic!("the work kept the runtime's only thread"),
            _ = has_begun => {}
        }

        scheduler.run("quiet", SHORT, || ()).await;
        Scheduler::default().run("noisy", LONG, || ()).await;
        let mut next = Box::pin(scheduler.run("noisy", LONG, || ()));
        assert!(timeout(Duration::from_millis(50), &mut next).await.is_err());
        finish.send(()).unwrap();
        timeout(PATIENCE, next).await.unwrap();
    }

    #[tokio::test]
    async fn a_burst_of_one_caller_does_not_go_before_anothers_single_piece() {
        let scheduler = Scheduler::default();
        let queues: [usize; QUEUES] = std::array::from_fn(|index| index);
        let order = Arc::new(parking_lot::Mutex::new(Vec::new()));
        let mut pieces = Vec::new();
        for queue in [1; 50].into_iter().chain([2]) {
            let mut callers = (0..).map(Holder::of);
            let caller = callers
                .find(|caller| *caller.slot(&queues) == queue)
                .unwrap();
            let scheduler = scheduler.clone();
            let order = Arc::clone(&order);
            pieces.push(tokio::spawn(async move {
                scheduler.turn(caller, SHORT).await;
                order.lock().push(queue);
            }));
        }
        futures_util::future::join_all(pieces).await;
        assert!(order.lock().iter().position(|queue| *queue == 2).unwrap() < 25);
    }

    #[tokio::test]
    async fn others_run_more_often_before_a_longer_turn_but_not_without_end() {
        let mut waits = Vec::new();
        for bytes in [LONG + 1, 16 * LONG, usize::MAX] {
            let mut turn = Scheduler::default().wait_for_turn("a", bytes);
            let mut rounds = 0;
            while (&mut turn).now_or_never().is_none() {
                yield_now().await;
                rounds += 1;
            }
            waits.push(rounds);
        }
        assert!(waits[0] < 8 && waits[1] >= 8 && waits[2] < 200, "{waits:?}");
    }

    #[tokio::test]
    async fn a_turn_that_nobody_polls_does_not_stop_the_callers_next() {
        let scheduler = Scheduler::default();
        let mut forgotten = scheduler.wait_for_turn("stalled", 2 * LONG);
        assert!((&mut forgotten).now_or_never().is_none());
        let next = scheduler.wait_for_turn("stalled", SHORT);
        assert!(timeout(PATIENCE, next).await.is_ok());
    }
}
