//! `[[route.rule]]`, `[[route.limit]]`, `[assertion]` and `[audit]`.

mod assertion;
mod audit;
mod limit;
mod rule;

use seatgate::{AuditLayer, GateBuilder};

pub use assertion::Assertion;
pub use audit::{Audit, audit_log};
pub use limit::Limit;
pub use rule::Rule;

use super::{Config, Context, UsageError};

/// Adds these settings to the gate of `config.route[index]`.
pub fn extend(
    mut gate: GateBuilder,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    if let Some(rules) = rule::rules(config, index, cx)? {
        gate = gate.policy(rules);
    }
    if let Some(limits) = limit::layer(config, index, cx)? {
        gate = gate.rate_limits(limits);
    }
    if let Some(assertion) = assertion::layer(config, index, cx)? {
        gate = gate.assertion(assertion);
    }
    if let Some(log) = audit_log(config, cx)? {
        gate = gate.audit(AuditLayer::new(&config.route[index].path, log));
    }
    Ok(gate)
}
