//! Trying a compare-and-set again after another writer came first.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{ErrorKind, StoreError};

/// How long a write that a client waits for is retried.
pub(crate) const REQUEST_PATIENCE: Duration = Duration::from_secs(10);
/// How long an operator's command is retried.
pub(crate) const COMMAND_PATIENCE: Duration = Duration::from_secs(60);

/// Paces the attempts at one write, and ends them at a deadline.
pub(crate) struct Retry {
    deadline: Instant,
}

impl Retry {
    pub fn within(patience: Duration) -> Self {
        Self {
            deadline: Instant::now() + patience,
        }
    }

    /// Pauses for a random few milliseconds, so that rival writers fall out of step. Fails after the deadline.
    pub async fn pause(&self) -> Result<(), StoreError> {
        if Instant::now() >= self.deadline {
            return Err(contended());
        }
        sleep(Duration::from_millis(getrandom::u64()? % 10)).await;
        Ok(())
    }
}

/// The error of a write that kept losing to other writers.
pub(crate) fn contended() -> StoreError {
    StoreError::new(
        ErrorKind::Unavailable,
        "other writers kept changing the same data; try again",
    )
}
