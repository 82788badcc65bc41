//! `trusted_proxies`.

use seatgate::{GateBuilder, TrustedProxies};

use super::{Config, Context, UsageError};

/// Adds these settings to the gate of `config.route[index]`.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    _index: usize,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let proxies = TrustedProxies::new(&config.trusted_proxies).map_err(|error| cx.locate_error("", error))?;
    Ok(gate.trusted_proxies(proxies.allowed_hosts(&config.allowed_hosts)))
}
