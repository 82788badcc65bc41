//! A route's gate.

use std::num::NonZeroUsize;
use std::time::Duration;

use seatgate::{
    AntiSpoofLayer, AuditLayer, ConfigError, Gate, GateBuilder, Scheduler, SessionKey, Source,
    Sources, Tenants, TrustedProxies,
};
use secrecy::ExposeSecret;

use super::{
    assertion, audit, blocks, graph, pins, rate_limits, rules, seats, secret, upstream_token,
};
use crate::config::route::{Guard, TenantsName};
use crate::config::rule::Effect;
use crate::config::{ByteSize, Config, Context, HumanDuration, Limits};
use crate::error::UsageError;
use crate::upstream::bridge::KeepCredential;

pub(super) fn build(
    config: &Config,
    index: usize,
    sources: &[Source],
    cx: &mut Context,
) -> Result<Gate, UsageError> {
    let mut gate = with_route_settings(config, index, sources, cx)?;
    gate = seats::extend(gate, config, index, cx)?;
    gate = graph::extend(gate, config, cx)?;
    if let Some(rules) = rules::rules(config, index, cx)? {
        gate = gate.policy(rules);
    }
    gate = upstream_token::source(config, index, cx)?
        .into_iter()
        .fold(gate, GateBuilder::step);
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
    gate = cx.first().into_iter().fold(gate, GateBuilder::presence);
    gate.build()
        .map_err(|error| cx.locate_error(&format!("route.{index}"), error))
}

pub fn guard(table: &Guard) -> Result<AntiSpoofLayer, ConfigError> {
    let guard = table
        .keys
        .as_ref()
        .map_or_else(|| Ok(AntiSpoofLayer::default()), AntiSpoofLayer::new)?;
    table.allow.iter().try_fold(
        guard.mode(table.mode).nested(table.nested),
        |guard, (tool, keys)| guard.allow(tool, keys),
    )
}

/// The bounds that the library enforces. Every route draws on the same budget.
pub fn body_limits(table: &Limits, cx: &mut Context) -> Result<seatgate::Limits, UsageError> {
    let times = [
        ("body_timeout", table.body_timeout),
        ("connect_timeout", Some(table.connect_timeout)),
        ("header_timeout", Some(table.header_timeout)),
        ("idle_timeout", Some(table.idle_timeout)),
        ("response_timeout", Some(table.response_timeout)),
    ];
    if let Some((key, _)) = times
        .iter()
        .find(|(_, span)| *span == Some(HumanDuration(Duration::ZERO)))
    {
        return Err(cx.error(
            &format!("limits.{key}"),
            format!("{key} would end every request: make it longer"),
        ));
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
    sources = blocks::open(config, cx)?
        .into_iter()
        .fold(sources, Sources::user_blocks);
    if let Some(name) = &config.opaque_tokens {
        sources = sources.opaque_tokens(name);
    }
    if let Some(names) = &route.accept {
        sources = sources.accept(names);
    }
    let allowing = route
        .rule
        .iter()
        .filter(|rule| rule.effect == Effect::Allow);
    let mut gate = Gate::builder(&config.resource_url(route), sources)
        .path(&route.path)
        .other_routes(
            config
                .route
                .iter()
                .filter(|other| other.path != route.path)
                .map(|other| config.resource_url(other)),
        )
        .allowed_hosts(&config.allowed_hosts)
        .allowed_origins(&config.allowed_origins)
        .token_headers(&config.token_headers)
        .audiences(config.audiences(route))
        .required_scopes(&route.required_scopes)
        .optional_scopes(
            allowing
                .flat_map(|rule| rule.scopes.iter().flatten())
                .map(|scope| scope.trim()),
        )
        .advertised_scopes(
            route
                .advertised_scopes
                .as_ref()
                .unwrap_or(&route.required_scopes),
        )
        .limits(body_limits(&config.limits, cx)?)
        .guard(
            guard(&route.guard)
                .map_err(|error| cx.locate_error(&format!("route.{index}.guard"), error))?,
        )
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
    gate = config
        .limits
        .keep_alive
        .iter()
        .map(|interval| interval.0)
        .fold(gate, GateBuilder::keep_alive);
    gate = route
        .forward_groups
        .iter()
        .fold(gate, GateBuilder::forward_groups);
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
