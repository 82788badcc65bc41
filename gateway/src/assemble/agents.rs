//! Builds what `[agents]` turns on: delegated tokens, and their endpoints.

use seatgate::Agents;
use seatgate::sign_in::TokenExchangeLayer;
use secrecy::ExposeSecret;

use super::routes::Route;
use super::{audit, records, secret};
use crate::config::{Config, Context};
use crate::error::UsageError;

/// Returns what makes and verifies delegated tokens for all routes, if the configuration has a use
/// for it.
pub(super) fn agents(config: &Config, cx: &mut Context) -> Result<Option<Agents>, UsageError> {
    if config.agents.is_none() && config.sign_in.is_none() {
        return Ok(None);
    }
    if let Some(agents) = cx.first::<Agents>() {
        return Ok(Some(agents));
    }
    let secret = secret::load(config, cx)?;
    let mut agents = match &config.agents {
        Some(table) if table.max_ttl().as_secs() == 0 => {
            return Err(cx.error("agents.max_ttl", "max_ttl must be between 1s and a year"));
        }
        Some(_) => Agents::new(secret.expose_secret(), &records::open(config, cx)?),
        None => Agents::without_delegation(secret.expose_secret()),
    };
    if let Some(previous) = secret::previous(config, cx)? {
        agents = agents.and_then(|agents| agents.previous_secret(previous.expose_secret()));
    }
    let agents = agents.map_err(|error| cx.locate_error("", error))?;
    Ok(Some(cx.once(agents)))
}

/// Returns the token endpoint of a gateway that has `[agents]` and no `[sign_in]`.
pub(super) fn endpoints(
    config: &Config,
    routes: &[Route],
    cx: &mut Context,
) -> Result<Option<TokenExchangeLayer>, UsageError> {
    if config.agents.is_none() || config.sign_in.is_some() {
        return Ok(None);
    }
    let gates = routes.iter().map(|route| &route.gate);
    let endpoints = TokenExchangeLayer::new(gates, audit::audit_log(config, cx)?)
        .map_err(|error| cx.locate_error("", error))?;
    let is_taken = |route: &Route| endpoints.serves(route.path.trim_end_matches('/'));
    if let Some(index) = routes.iter().position(is_taken) {
        let message = "[agents] answers at this path: choose another";
        return Err(cx.error(&format!("route.{index}.path"), message));
    }
    Ok(Some(endpoints))
}
