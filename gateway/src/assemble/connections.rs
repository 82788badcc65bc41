//! Builds the connector of a route whose callers each bring their own account at a third party.

use http::HeaderName;
use seatgate::connections::{Connector, ConnectorBuilder, OAuthSettings};
use seatgate::oauth::ClientCredentials;
use secrecy::ExposeSecret;

use super::{records, tools_lock};
use crate::config::state::{self, Place};
use crate::config::upstream::{Token, TokenKind};
use crate::config::{Config, Context, Purpose, Route};
use crate::error::UsageError;
use crate::upstream::http::{is_settable, parse_url};

/// Builds the connector of `config.route[index]`, if its `upstream_token` is a key or OAuth. Under
/// [`Purpose::Check`] it refreshes no token.
///
/// # Errors
///
/// Fails on a mistake in the table, or if the store cannot be opened.
pub fn connector(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<Connector>, UsageError> {
    match builder(config, index, cx)? {
        Some(builder) => build(builder, config, index, cx).map(Some),
        None => Ok(None),
    }
}

/// Builds the same connector for the route's gate, where it also lists the tools of the lock file.
pub(super) fn for_gate(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<Connector>, UsageError> {
    let Some(mut builder) = builder(config, index, cx)? else {
        return Ok(None);
    };
    if let Some(lock) = tools_lock::read(config, index, cx)? {
        builder = builder.tools(lock.tools().cloned().collect());
    }
    build(builder, config, index, cx).map(Some)
}

fn build(
    builder: ConnectorBuilder,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Connector, UsageError> {
    let store = records::open(config, cx)?;
    let place = format!("route.{index}.upstream_token");
    builder
        .build(&store)
        .map_err(|error| cx.locate_error(&place, error))
}

fn builder(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<ConnectorBuilder>, UsageError> {
    let route = &config.route[index];
    let table = match &route.upstream_token {
        Some(table) if table.is_connection() => table,
        _ => return Ok(None),
    };
    let place = format!("route.{index}.upstream_token");
    if state::records(config, cx) == Place::Redis && !config.has_secret() {
        let message = "replicas must share the secret that encrypts connections: set secret_file";
        return Err(cx.error(&place, message));
    }
    let target = target(route, index, cx)?;
    let mut builder = if table.kind == TokenKind::Oauth {
        Connector::oauth(&route.path, &target, oauth(route, table, index, cx)?)
    } else {
        Connector::key(&route.path, &target)
    };
    if let Some(sign_in) = &config.sign_in
        && route.accepts(sign_in.source(config, cx)?)
    {
        builder = builder.public_url(&config.public_url());
    }
    if let Some(title) = &route.title {
        builder = builder.title(title.trim());
    }
    if let Some(label) = &table.label {
        builder = builder.label(label.trim());
    }
    if let Some(url) = &table.help_url {
        builder = builder.help_url(url.trim());
    }
    if let Some(name) = &table.header {
        builder = builder.header(header(name.trim(), route, &place, cx)?);
    }
    if cx.purpose == Purpose::Check {
        builder = builder.read_only();
    }
    Ok(Some(builder))
}

/// Names where the route's credentials go: its command, or its upstream's origin.
fn target(route: &Route, index: usize, cx: &Context) -> Result<String, UsageError> {
    if let Some(words) = &route.command {
        return Ok(words.join("\0"));
    }
    let uri = parse_url(&route.upstream)
        .map_err(|cause| cx.error(&format!("route.{index}.upstream"), cause))?;
    let scheme = uri.scheme_str().unwrap_or_default();
    let authority = uri.authority().map_or("", |it| it.as_str());
    Ok(format!("{scheme}://{authority}"))
}

fn header(name: &str, route: &Route, place: &str, cx: &Context) -> Result<HeaderName, UsageError> {
    let mut fixed = route.upstream_header.iter();
    let is_taken = fixed.any(|other| other.name.trim().eq_ignore_ascii_case(name));
    match name.parse::<HeaderName>() {
        Ok(name) if is_settable(&name) && !is_taken => Ok(name),
        _ => {
            let why = "it is no header's name, is in upstream_header too, or is the gateway's or MCP's own";
            let message = format!("{name:?} cannot carry the credential: {why}");
            Err(cx.error(&format!("{place}.header"), message))
        }
    }
}

fn oauth(
    route: &Route,
    table: &Token,
    index: usize,
    cx: &mut Context,
) -> Result<OAuthSettings, UsageError> {
    let trimmed = |text: &Option<String>| text.as_deref().map(|text| text.trim().to_owned());
    let mut settings = OAuthSettings::default();
    // Discovery makes its own connections, which can go through neither of these.
    if route.command.is_none() && route.upstream_socket.is_none() && route.upstream_proxy.is_none()
    {
        settings.upstream = Some(route.upstream.trim().to_owned());
        let place = format!("route.{index}.upstream_ca_file");
        settings.upstream_ca_pem = cx.optional_text(&place, route.upstream_ca_file.as_deref())?;
    }
    settings.issuer = trimmed(&table.issuer);
    settings.authorization_endpoint = trimmed(&table.authorization_endpoint);
    settings.token_endpoint = trimmed(&table.token_endpoint);
    settings.scopes.clone_from(&table.scopes);
    let stem = format!("route.{index}.upstream_token.client_secret");
    let file = table.client_secret_file.as_deref();
    let secret = cx.secret(&stem, file, table.client_secret_env.as_deref())?;
    settings.client = trimmed(&table.client_id).map(|id| ClientCredentials {
        id,
        secret: secret.map(|secret| secret.expose_secret().into()),
    });
    Ok(settings)
}
