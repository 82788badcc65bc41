//! Ends the process when a shutdown is stuck, for example on a write to a pipe that nobody reads.

use std::sync::mpsc;
use std::time::Duration;

/// A thread that ends the process after a deadline, whatever the runtime is doing.
///
/// Its exit status is 0 only if the audit trail is known to be written, and otherwise 1.
pub(super) struct Watchdog {
    trail_is_written: mpsc::Sender<bool>,
}

impl Watchdog {
    /// Ends the process after `time`. If [`Self::report_trail`] has not been called by then, it
    /// waits up to `trail_grace` longer for that.
    pub fn start(time: Duration, trail_grace: Duration) -> Self {
        let (trail_is_written, report) = mpsc::channel();
        std::thread::spawn(move || {
            std::thread::sleep(time);
            let status = match report.recv_timeout(trail_grace) {
                Ok(true) => 0,
                Ok(false) | Err(_) => 1,
            };
            std::process::exit(status)
        });
        Self { trail_is_written }
    }

    /// Tells the watchdog whether every audit line has left the queue. Only the first report
    /// counts.
    pub fn report_trail(&self, is_written: bool) {
        // The thread is gone only if the process is already exiting.
        let _ = self.trail_is_written.send(is_written);
    }
}
