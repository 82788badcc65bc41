//! Wall-clock time. In unit tests it follows tokio's clock, so pausing that one pauses both.

use std::time::SystemTime;

/// Returns the real time in the format of JavaScript's `toISOString`, for files that Memory Core
/// reads too.
pub(crate) fn timestamp() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

#[cfg(not(test))]
pub(crate) fn now() -> SystemTime {
    SystemTime::now()
}

#[cfg(test)]
pub(crate) fn now() -> SystemTime {
    let real = std::time::Instant::now();
    let paused = tokio::time::Instant::now().into_std();
    SystemTime::now() + paused.saturating_duration_since(real)
        - real.saturating_duration_since(paused)
}

/// Returns the Unix time in seconds.
pub(crate) fn unix() -> u64 {
    now()
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}
