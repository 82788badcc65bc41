//! The events that the gateway's `explain` command follows.

/// Marks the start of a step.
pub(crate) fn step(step: &'static str) {
    tracing::trace!(target: "seatgate::step", step);
}
