//! What has gone wrong on a route since its last good call, for `doctor`.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Response;
use parking_lot::Mutex;
use seatgate::Refusal;
use tokio::time::Instant;

/// On a quiet route, no good call comes to show that a fault has been mended.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Failures {
    is_failing: AtomicBool,
    by_reason: Mutex<BTreeMap<&'static str, (u64, Instant)>>,
}

impl Failures {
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

    pub fn recent(&self) -> Vec<(&'static str, u64)> {
        let by_reason = self.by_reason.lock();
        let recent = by_reason
            .iter()
            .filter(|(_, (_, latest))| latest.elapsed() < MEMORY);
        recent
            .map(|(reason, (count, _))| (*reason, *count))
            .collect()
    }
}
