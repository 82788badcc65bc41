//! Sharing the workers' time. Work that grows with its input waits for a [`turn`] first.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, MutexGuard, Semaphore, SemaphorePermit};
use tokio::task::{JoinHandle, spawn_blocking, yield_now};
use tokio_util::task::AbortOnDropHandle;

use super::share::Holder;

/// Reading fewer bytes costs no more than the rest of a request. Checking a signature costs about this much.
pub(crate) const SHORT: usize = 4 << 10;
/// Reading this many can take a millisecond.
const LONG: usize = 32 << 10;

/// Each holds the bytes that were let through since it last gave way.
static SHORT_QUEUES: [Mutex<usize>; 256] = [const { Mutex::const_new(0) }; 256];
static LONG_QUEUES: [Mutex<()>; 256] = [const { Mutex::const_new(()) }; 256];
/// Half the cores stay with the small calls.
static THREADS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

type LongTurn = (MutexGuard<'static, ()>, SemaphorePermit<'static>);

thread_local! {
    /// Whether an [`Offloadable`] is polling on this thread, which is a worker.
    static MAY_MOVE: Cell<bool> = const { Cell::new(false) };
    /// What its future asks it to move with.
    static GRANTED: Cell<Option<LongTurn>> = const { Cell::new(None) };
}

/// Lets others go first before `holder` has `bytes` read. A holder's turns come one at a time, and everyone's
/// small calls run between them. After a long turn, all that the [`Offloadable`] around this does until it next
/// has to wait runs on another thread.
pub(crate) async fn turn(holder: Holder, bytes: usize) {
    if bytes >= SHORT {
        // Boxed, so that small calls do not carry its state.
        Box::pin(queue(holder, bytes)).await;
    }
}

/// Lets others go first before work for `holder` that stays on this thread, and costs as much as reading `bytes`.
/// A signature is about 4 KiB.
pub fn wait_for_turn(holder: impl Hash, bytes: usize) -> BoxFuture<'static, ()> {
    short_turn(Holder::of(holder), bytes).boxed()
}

/// A holder gets [`LONG`] bytes for each time that the worker looks for others' requests.
pub(crate) async fn short_turn(holder: Holder, bytes: usize) {
    let queue = holder.slot(&SHORT_QUEUES);
    if let Ok(mut spent) = queue.try_lock()
        && *spent + bytes <= LONG
    {
        *spent += bytes;
        return;
    }
    // A task of its own: any other wake of the caller's would end the yield, and a caller that is not polled
    // would keep the queue.
    let turn = tokio::spawn(async move {
        let mut spent = queue.lock().await;
        if *spent + bytes > LONG {
            yield_now().await;
            *spent = 0;
        }
        *spent += bytes;
    });
    let _ = AbortOnDropHandle::new(turn).await;
}

async fn queue(holder: Holder, bytes: usize) {
    if bytes < LONG {
        return short_turn(holder, bytes).await;
    }
    if !MAY_MOVE.get() {
        return;
    }
    let own = holder.slot(&LONG_QUEUES).lock().await;
    let mut granted = THREADS.acquire().await.ok().map(|thread| (own, thread));
    poll_fn(|cx| match granted.take().filter(|_| MAY_MOVE.get()) {
        Some(turn) => {
            GRANTED.set(Some(turn));
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await;
}

/// A boxed future that leaves the runtime's worker for its long stretches of work.
pub struct Offloadable<T> {
    future: Option<BoxFuture<'static, T>>,
    away: Option<JoinHandle<(BoxFuture<'static, T>, Poll<T>)>>,
}

impl<T> Offloadable<T> {
    pub(crate) fn new(future: impl Future<Output = T> + Send + 'static) -> Self {
        Self {
            future: Some(Box::pin(future)),
            away: None,
        }
    }
}

impl<T: Send + 'static> Future for Offloadable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        loop {
            if let Some(away) = &mut self.away {
                let returned = ready!(away.poll_unpin(cx));
                self.away = None;
                match returned.map_err(|error| error.try_into_panic()) {
                    Ok((_, Poll::Ready(output))) => return Poll::Ready(output),
                    Ok((future, Poll::Pending)) => self.future = Some(future),
                    Err(Ok(panic)) => std::panic::resume_unwind(panic),
                    // The runtime is shutting down.
                    Err(Err(_)) => {}
                }
            }
            let Some(future) = &mut self.future else {
                return Poll::Pending;
            };
            let polled = {
                let _polling = Polling(MAY_MOVE.replace(true));
                future.poll_unpin(cx)
            };
            let Some(turn) = GRANTED.take().filter(|_| polled.is_pending()) else {
                return polled;
            };
            let waker = cx.waker().clone();
            self.away = self.future.take().map(|mut future| {
                spawn_blocking(move || {
                    let polled = future.poll_unpin(&mut Context::from_waker(&waker));
                    drop(turn);
                    (future, polled)
                })
            });
        }
    }
}

impl<T> fmt::Debug for Offloadable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offloadable").finish_non_exhaustive()
    }
}

/// Puts back what [`MAY_MOVE`] was, after a panic too.
struct Polling(bool);

impl Drop for Polling {
    fn drop(&mut self) {
        MAY_MOVE.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    #[tokio::test]
    async fn on_one_thread_long_work_ends_only_after_a_small_call_that_it_waits_for() {
        let ((began, has_begun), (answer, answered)) =
            (tokio::sync::oneshot::channel(), mpsc::channel());
        let long = tokio::spawn(Offloadable::new(async move {
            turn(Holder::of("noisy"), LONG).await;
            began.send(()).unwrap();
            answered.recv_timeout(std::time::Duration::from_secs(30))
        }));
        has_begun.await.unwrap();
        answer.send("small").unwrap();
        assert_eq!(long.await.unwrap(), Ok("small"));
    }

    #[tokio::test]
    async fn a_burst_of_one_holder_does_not_go_before_anothers_single_piece() {
        let order = Arc::new(parking_lot::Mutex::new(Vec::new()));
        let pieces = [1; 50].into_iter().chain([2]).map(|number| {
            let order = Arc::clone(&order);
            let is_apart =
                |holder: &Holder| std::ptr::eq(holder.slot(&SHORT_QUEUES), &SHORT_QUEUES[number]);
            let holder = (0..).map(Holder::of).find(is_apart).unwrap();
            tokio::spawn(async move {
                turn(holder, SHORT).await;
                order.lock().push(number);
            })
        });
        futures_util::future::join_all(pieces.collect::<Vec<_>>()).await;
        assert!(order.lock().iter().position(|number| *number == 2).unwrap() < 25);
    }

    #[tokio::test]
    async fn a_turn_that_nobody_polls_does_not_stop_the_holders_next() {
        let mut forgotten = wait_for_turn("stalled", 2 * LONG);
        assert!((&mut forgotten).now_or_never().is_none());
        let next = tokio::time::timeout(
            std::time::Duration::from_secs(30),
            wait_for_turn("stalled", SHORT),
        );
        assert!(next.await.is_ok());
    }
}
