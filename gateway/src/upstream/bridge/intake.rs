//! Counts a server's message against `limits.buffered` while it is still arriving.

use std::sync::Arc;
use std::time::Duration;

use seatgate::util::{BufferPermit, CallerBudget};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::caller::Caller;
use super::ending::{Ending, StopCause};

/// The most bytes in one message from a server.
pub const LARGEST_MESSAGE: usize = 16 << 20;
/// The start of a message that is read without a permit. It is no more than a pipe's own read buffer.
const UNCOUNTED_START: usize = 8 << 10;
/// How long a server may take to finish a message for which memory is set aside.
const LONGEST_MESSAGE_TIME: Duration = Duration::from_secs(60);

/// The permit for the message that a transport is reading.
///
/// A message's size is unknown until it ends. So it takes room first for the largest small message and then for
/// the largest of all, and gives back what it did not need. A reader never waits while it holds a large permit.
pub struct Intake {
    caller: watch::Receiver<Arc<Caller>>,
    permit: Option<BufferPermit>,
    /// The size up to which the message may grow under `permit`.
    capacity: usize,
    deadline: Option<Instant>,
}

impl Intake {
    /// `caller` is the sender of the latest request, whose budget is that of the current configuration.
    pub fn new(caller: watch::Receiver<Arc<Caller>>) -> Self {
        Self {
            caller,
            permit: None,
            capacity: 0,
            deadline: None,
        }
    }

    /// Waits until an unfinished message may hold `bytes`. The server waits meanwhile, since nothing is read from it.
    ///
    /// # Errors
    ///
    /// Returns why the server has to be stopped if the message is over [`LARGEST_MESSAGE`].
    pub async fn grow(&mut self, bytes: usize) -> Result<(), Ending> {
        if bytes > LARGEST_MESSAGE {
            return Err(too_large());
        }
        if bytes <= self.capacity.max(UNCOUNTED_START) {
            return Ok(());
        }
        let capacity = if bytes <= CallerBudget::LARGEST_SMALL {
            CallerBudget::LARGEST_SMALL
        } else {
            LARGEST_MESSAGE
        };
        self.permit = self.reserve(capacity).await;
        self.capacity = capacity;
        self.deadline = Some(Instant::now() + LONGEST_MESSAGE_TIME);
        Ok(())
    }

    /// Waits for `read`, which brings the next bytes from the server.
    ///
    /// # Errors
    ///
    /// Returns why the server has to be stopped if it stalls in a message, and so holds memory that others need.
    pub async fn in_time<T>(&self, read: impl Future<Output = T>) -> Result<T, Ending> {
        let Some(deadline) = self.deadline else {
            return Ok(read.await);
        };
        timeout_at(deadline, read).await.map_err(|_| {
            Ending::from(StopCause::InvalidOutput)
                .because("it did not finish a message within a minute")
        })
    }

    /// Returns the permit for a finished message that takes `bytes`, and gets ready for the next message.
    pub async fn finish(&mut self, bytes: usize) -> Option<BufferPermit> {
        let permit = self.permit.take();
        self.reset();
        let Some(mut permit) = permit else {
            return self.reserve(bytes).await;
        };
        permit.set(bytes);
        Some(permit)
    }

    /// Gives back the permit of a message that is not kept.
    pub fn reset(&mut self) {
        self.permit = None;
        self.capacity = 0;
        self.deadline = None;
    }

    /// Returns the caller of the latest request.
    pub(super) fn caller(&self) -> Arc<Caller> {
        Arc::clone(&self.caller.borrow())
    }

    async fn reserve(&self, bytes: usize) -> Option<BufferPermit> {
        let caller = self.caller();
        Some(caller.budget.as_ref()?.wait_for_reply(bytes).await)
    }
}

/// Describes the end of a server that sent a message of over [`LARGEST_MESSAGE`].
pub fn too_large() -> Ending {
    // Nothing tells which call the message answers, so all of them fail.
    Ending::from(StopCause::InvalidOutput).because("it sent a message of over 16 MiB")
}
