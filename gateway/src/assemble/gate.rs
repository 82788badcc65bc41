//! Builds a route's gate.

use std::num::NonZeroUsize;
use std::time::Duration;

use seatgate::{
    AntiSpoofLayer, AuditLayer, ConfigError, Gate, GateBuilder, Scheduler, SessionKey, Source,
    Sources, Tenants, ToolLockLayer, TrustedProxies,
};
use secrecy::ExposeSecret;

use super::{
    agents, approvals, assertion, audit, blocks, graph, pins, rate_limits, rules, seats, secret,
    upstream_token,
};
use crate::config::route::{Guard, TenantsName};
use crate::config::rule::Effect;
use crate::config::{ByteSize, Config, Context, HumanDuration, Limits};
use crate::error::UsageError;
use crate::upstream::bridge::KeepCredential;

/// Builds the gate of `config.route[index]`, which accepts tokens from `sources`.
pub(super) fn build(
    config: &Config,
    index: usize,
    sources: &[Source],
    tool_lock: Option<ToolLockLayer>,
    cx: &mut Context,
) -> Result<Gate, UsageError> {
    let mut gate = with_route_settings(config, index, sources, cx)?;
    gate = seats::extend(gate, config, index, cx)?;
    gate = graph::extend(gate, config, cx)?;
    if let Some(rules) = rules::rules(config, index, cx)? {
        gate = gate.policy(rules);
    }
    gate = approvals::extend(gate, config, index, cx)?;
    if let Some(tokens) = upstream_token::source(config, index, cx)? {
        gate = gate.step(tokens);
    }
    if let Some(connector) = super::connections::for_gate(config, index, cx)? {
        gate = gate.connection(connector);
    }
    if config.route[index].is_bridged() {
        gate = gate.step(KeepCredential);
    }
    if let Some(limits) = rate_limits::layer(config, index, cx)? {
        gate = gate.rate_limits(limits);
    }
    if let Some(assertion) = assertion::layer(config, index, cx)? {
        gate = gate.assertion(assertion);
    }
    if let Some(log) = audit::audit_log(config, cx)? {
        let arguments = config.audit.iter().flat_map(|table| &table.arguments);
        gate = gate.audit(AuditLayer::new(&config.route[index].path, log).arguments(arguments));
    }
    if let Some(layer) = tool_lock {
        gate = gate.tool_lock(layer);
    }
    if let Some(presence) = cx.first() {
        gate = gate.presence(presence);
    }
    gate.build()
        .map_err(|error| cx.locate_error(&format!("route.{index}"), error))
}

/// Builds the layer of a `[route.guard]` table.
///
/// # Errors
///
/// Fails if the table has a key or a tool that the layer refuses.
pub fn guard(table: &Guard) -> Result<AntiSpoofLayer, ConfigError> {
    let mut guard = match &table.keys {
        Some(keys) => AntiSpoofLayer::new(keys)?,
        None => AntiSpoofLayer::default(),
    };
    guard = guard.mode(table.mode).nested(table.nested);
    for (tool, keys) in &table.allow {
        guard = guard.allow(tool, keys)?;
    }
    Ok(guard)
}

/// Builds the bounds that the library enforces. All routes share one budget.
///
/// # Errors
///
/// Fails if a time is zero, or a size is out of range.
pub fn body_limits(table: &Limits, cx: &mut Context) -> Result<seatgate::Limits, UsageError> {
    let times = [
        ("body_timeout", table.body_timeout),
        ("connect_timeout", Some(table.connect_timeout)),
        ("header_timeout", Some(table.header_timeout)),
        ("idle_timeout", Some(table.idle_timeout)),
        ("response_timeout", Some(table.response_timeout)),
    ];
    for (key, time) in times {
        if time == Some(HumanDuration(Duration::ZERO)) {
            let message = format!("{key} would end every request: make it longer");
            return Err(cx.error(&format!("limits.{key}"), message));
        }
    }
    let settings = BudgetSettings {
        body: table.body,
        depth: table.depth,
        body_timeout: table.body_timeout,
        buffered: table.buffered,
        // Over HTTP/2 a connection carries many requests, and each needs a connection to the upstream.
        requests: table.on_connections().connections,
        requests_per_caller: table.requests_per_caller,
    };
    let limits = cx.parts.reuse(settings, BudgetSettings::build);
    let limits = limits.map_err(|error| cx.locate_error("limits", error))?;
    Ok(limits.get().scheduler(cx.once(Scheduler::default())))
}

/// What the library's limits are built from. A reload keeps their counts while these stay the same.
#[derive(PartialEq)]
struct BudgetSettings {
    body: Option<ByteSize>,
    depth: Option<usize>,
    body_timeout: Option<HumanDuration>,
    buffered: Option<ByteSize>,
    requests: usize,
    requests_per_caller: Option<NonZeroUsize>,
}

impl BudgetSettings {
    fn build(&self) -> Result<seatgate::Limits, ConfigError> {
        let mut limits = seatgate::Limits::default().requests(self.requests);
        if let Some(count) = self.requests_per_caller {
            limits = limits.requests_per_caller(count.get());
        }
        if let Some(ByteSize(bytes)) = self.body {
            limits = limits.body(bytes)?;
        }
        if let Some(levels) = self.depth {
            limits = limits.depth(levels)?;
        }
        if let Some(HumanDuration(timeout)) = self.body_timeout {
            limits = limits.body_timeout(timeout);
        }
        if let Some(ByteSize(bytes)) = self.buffered {
            limits = limits.buffered(bytes);
        }
        Ok(limits)
    }
}

/// Begins a gate with the settings that are plain keys of the route or of the top level.
fn with_route_settings(
    config: &Config,
    index: usize,
    all: &[Source],
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let route = &config.route[index];
    let mut sources = Sources::new(all.to_vec())
        .shared_names(config.shared_names)
        .deny_users(&config.deny_users);
    if let Some(pins) = pins::open(config, cx)? {
        sources = sources.user_pins(pins);
    }
    if let Some(blocks) = blocks::open(config, cx)? {
        sources = sources.user_blocks(blocks);
    }
    if let Some(agents) = agents::agents(config, cx)? {
        sources = sources.agents(agents);
    }
    if let Some(name) = &config.opaque_tokens {
        sources = sources.opaque_tokens(name);
    }
    if let Some(names) = &route.accept {
        sources = sources.accept(names);
    }

    let mut other_routes = Vec::new();
    for other in &config.route {
        if other.path != route.path {
            other_routes.push(config.resource_url(other));
        }
    }
    let mut optional_scopes = Vec::new();
    for rule in &route.rule {
        if rule.effect == Effect::Allow
            && let Some(scopes) = &rule.scopes
        {
            optional_scopes.extend(scopes.iter().map(|scope| scope.trim()));
        }
    }
    let advertised_scopes = route
        .advertised_scopes
        .as_ref()
        .unwrap_or(&route.required_scopes);
    let limits = body_limits(&config.limits, cx)?;
    let guard = guard(&route.guard)
        .map_err(|error| cx.locate_error(&format!("route.{index}.guard"), error))?;

    let mut gate = Gate::builder(&config.resource_url(route), sources)
        .path(&route.path)
        .other_routes(other_routes)
        .allowed_hosts(&config.allowed_hosts)
        .allowed_origins(&config.allowed_origins)
        .token_headers(&config.token_headers)
        .audiences(config.audiences(route))
        .required_scopes(&route.required_scopes)
        .optional_scopes(optional_scopes)
        .advertised_scopes(advertised_scopes)
        .limits(limits)
        .guard(guard)
        .trust_tools(&route.trust_tools)
        .session_key(session_key(config, cx)?);
    for (scope, implied) in &route.implied_scopes {
        gate = gate.scope_implies(scope, implied);
    }
    if let Some(profile) = route.profile() {
        gate = gate.profile(profile);
    }
    if let Some(HumanDuration(grace)) = config.limits.expiry_grace {
        gate = gate.expiry_grace(grace);
    }
    if let Some(HumanDuration(interval)) = config.limits.keep_alive {
        gate = gate.keep_alive(interval);
    }
    if let Some(globs) = &route.forward_groups {
        gate = gate.forward_groups(globs);
    }
    let proxies =
        TrustedProxies::new(&config.trusted_proxies).map_err(|error| cx.locate_error("", error))?;
    gate = gate.trusted_proxies(proxies.allowed_hosts(&config.allowed_hosts));
    Ok(match route.tenants {
        Some(TenantsName::Private) => gate.tenants(Tenants::Private),
        Some(TenantsName::Shared) => gate.tenants(Tenants::Shared),
        None => gate,
    })
}

fn session_key(config: &Config, cx: &mut Context) -> Result<SessionKey, UsageError> {
    let secret = secret::load(config, cx)?;
    let key =
        SessionKey::new(secret.expose_secret()).map_err(|error| cx.locate_error("", error))?;
    let Some(previous) = secret::previous(config, cx)? else {
        return Ok(key);
    };
    let previous = SessionKey::new(previous.expose_secret())
        .map_err(|error| cx.error("previous_secret_file", error))?;
    Ok(key.also_opening(&previous))
}
