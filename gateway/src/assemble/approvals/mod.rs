//! Opens the store of approvals, and adds it to the gates that need it.

mod webhook;

use seatgate::{Approvals, GateBuilder};
use secrecy::ExposeSecret;

use self::webhook::Webhook;
use super::{audit, records};
use crate::config::route::RulesMode;
use crate::config::rule::Effect;
use crate::config::state::{self, Place};
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Lets calls wait for approval, if `config.route[index]` enforces an approve rule. Only a gateway
/// that serves does so, since `explain` must neither ask for an approval nor use one.
pub(super) fn extend(
    gate: GateBuilder,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let route = &config.route[index];
    let holding = route
        .rule
        .iter()
        .position(|rule| rule.effect == Effect::Approve && rule.mode == RulesMode::Enforce);
    let webhook = webhook(config, cx)?;
    let (Some(number), RulesMode::Enforce) = (holding, route.rules_mode) else {
        return Ok(gate);
    };
    if state::records(config, cx) == Place::Redis && !config.has_secret() {
        return Err(cx.error(
            &format!("route.{index}.rule.{number}.effect"),
            "replicas must share the secret behind their approvals: set secret_file",
        ));
    }
    let mut approvals = open(config, cx)?;
    if cx.purpose != Purpose::Run {
        return Ok(gate);
    }
    if let Some(log) = audit::audit_log(config, cx)? {
        approvals = approvals.audit(log);
    }
    if let Some(webhook) = webhook {
        approvals = approvals.on_request(move |approval| webhook.announce(approval));
    }
    Ok(gate.approvals(approvals))
}

/// Opens the approvals, with no audit trail and no webhook.
///
/// # Errors
///
/// Fails if the store cannot be opened, or `ttl` is out of range.
pub fn open(config: &Config, cx: &mut Context) -> Result<Approvals, UsageError> {
    let mut approvals = Approvals::new(&records::open(config, cx)?);
    if let Some(ttl) = config.approvals.as_ref().and_then(|table| table.ttl) {
        approvals = approvals
            .ttl(ttl.0)
            .map_err(|error| cx.locate_error("approvals", error))?;
    }
    if config.sign_in.is_some() {
        approvals = approvals.page(&format!("{}/oauth/account", config.public_url()));
    }
    Ok(approvals)
}

/// Returns the one webhook that all routes share, if there is one.
fn webhook(config: &Config, cx: &mut Context) -> Result<Option<Webhook>, UsageError> {
    let Some(table) = &config.approvals else {
        return Ok(None);
    };
    if let Some(webhook) = cx.first() {
        return Ok(Some(webhook));
    }
    let file = table.webhook_url_file.as_deref();
    let env = table.webhook_url_env.as_deref();
    let Some(url) = cx.secret("approvals.webhook_url", file, env)? else {
        return Ok(None);
    };
    let place = match file {
        Some(_) => "approvals.webhook_url_file",
        None => "approvals.webhook_url_env",
    };
    let webhook = Webhook::new(url.expose_secret()).map_err(|cause| cx.error(place, cause))?;
    Ok(Some(cx.once(webhook)))
}
