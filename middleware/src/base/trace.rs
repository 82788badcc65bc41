//! The events that the gateway's `explain` command follows.

/// Emits the trace event which says that a request has reached `step`.
pub(crate) fn step(step: &'static str) {
    tracing::trace!(target: "seatgate::step", step);
}
