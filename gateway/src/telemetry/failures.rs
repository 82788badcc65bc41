//! Remembers a route's failures since its last successful call, for `doctor`.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;
use parking_lot::Mutex;
use seatgate::Refusal;
use tokio::time::Instant;

/// How long a failure is reported. On a quiet route, no successful call may come to clear it.
const MEMORY: Duration = Duration::from_secs(120);

/// The 5xx responses of one route since its last successful call.
#[derive(Default)]
pub struct Failures {
    is_failing: AtomicBool,
    by_reason: Mutex<BTreeMap<&'static str, (u64, Instant)>>,
}

impl Failures {
    /// Counts `response` if it is a server error, or clears all counts if it is a success. A caller
    /// who is over their own share is not a failure of the route.
    pub fn note<B>(&self, response: &Response<B>) {
        let refusal = || response.extensions().get::<Refusal>();
        if response.status().is_server_error() && !matches!(refusal(), Some(Refusal::OverShare(_)))
        {
            let mut by_reason = self.by_reason.lock();
            let reason = refusal().map_or("the upstream's own 5xx", Refusal::reason);
            let count = by_reason.get(reason).map_or(0, |(count, _)| *count);
            by_reason.insert(reason, (count + 1, Instant::now()));
            self.is_failing.store(true, Relaxed);
        } else if self.is_failing.load(Relaxed)
            && response.status().is_success()
            && refusal().is_none()
        {
            self.is_failing.store(false, Relaxed);
            self.by_reason.lock().clear();
        }
    }

    /// Returns each reason that occurred in the last two minutes, with its count.
    pub fn recent(&self) -> Vec<(&'static str, u64)> {
        let mut recent = Vec::new();
        for (reason, (count, latest)) in self.by_reason.lock().iter() {
            if latest.elapsed() < MEMORY {
                recent.push((*reason, *count));
            }
        }
        recent
    }
}
