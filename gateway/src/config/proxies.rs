//! `trusted_proxies`.

use seatgate::GateBuilder;

use super::{Config, Context, Invalid};

/// Adds these settings to the gate of `config.route[index]`.
pub fn extend(
    gate: GateBuilder,
    _config: &Config,
    _index: usize,
    _cx: &mut Context,
) -> Result<GateBuilder, Invalid> {
    Ok(gate)
}
