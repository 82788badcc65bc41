//! Builds sign-in from `[sign_in]`.

use seatgate::sign_in::{ClientKeys, GrantedBy, Provider, Scope, SignIn, SignInBuilder};
use seatgate::{OidcVerifier, Source};
use secrecy::ExposeSecret;

use super::grants::grants;
use super::{audit, secret};
use crate::config::{Config, Context, Purpose, sign_in};
use crate::error::UsageError;

/// Adds sign-in's tokens to `source`, if that is the source at which people sign in.
pub(super) fn extend(
    source: Source,
    provider: Provider,
    config: &Config,
    cx: &mut Context,
) -> Result<Source, UsageError> {
    let Some(table) = &config.sign_in else {
        return Ok(source);
    };
    if table.source(config, cx)? != source.name() {
        return Ok(source);
    }
    let builder = builder(table, provider, config, cx)?;
    let grants = grants(config, cx)?;
    if cx.purpose == Purpose::Run {
        grants.follow();
    }
    let secret = secret::load(config, cx)?;
    let sign_in = builder
        .build(grants, secret.expose_secret())
        .map_err(|error| cx.locate_error("sign_in", error))?;
    Ok(source.also(cx.once(sign_in)))
}

/// Has sign-in accept the assertions of each `[[oidc]]` with `identity_assertions`. `issuers` are the
/// verifiers of all those tables, in their order.
pub(super) fn accept_identity_assertions(
    issuers: &[OidcVerifier],
    config: &Config,
    cx: &Context,
) -> Result<(), UsageError> {
    for (index, (table, issuer)) in config.oidc.iter().zip(issuers).enumerate() {
        if !table.identity_assertions {
            continue;
        }
        let place = format!("oidc.{index}.identity_assertions");
        let Some(sign_in) = cx.first::<SignIn>() else {
            let message = "clients present identity assertions to the gateway's authorization server: add [sign_in]";
            return Err(cx.error(&place, message));
        };
        sign_in
            .accept_identity_assertions(&table.name, issuer)
            .map_err(|error| cx.error(&place, error))?;
    }
    Ok(())
}

fn builder(
    table: &sign_in::SignIn,
    provider: Provider,
    config: &Config,
    cx: &mut Context,
) -> Result<SignInBuilder, UsageError> {
    let mut builder = SignIn::builder(&config.public_url(), provider, table.client_id.trim())
        .allow_redirects(&table.allow_redirects)
        .client_document_hosts(&table.client_document_hosts);
    let file = table.client_secret_file.as_deref();
    let env = table.client_secret_env.as_deref();
    if let Some(secret) = cx.secret("sign_in.client_secret", file, env)? {
        builder = builder.client_secret(secret.expose_secret());
    }
    if let Some(secret) = secret::previous(config, cx)? {
        builder = builder.previous_secret(secret.expose_secret());
    }
    if let Some(scopes) = &table.scopes {
        builder = builder.scopes(scopes);
    }
    if let Some(time) = table.token_ttl {
        builder = builder.token_ttl(time.0);
    }
    if let Some(time) = table.grant_ttl {
        builder = builder.grant_ttl(time.0);
    }
    if let Some(time) = table.session_ttl {
        builder = builder.session_ttl(time.0);
    }
    if let Some(agents) = &config.agents {
        builder = builder.agent_tokens(agents.max_ttl());
    }
    if let Some(time) = table.refresh_grace {
        builder = builder.refresh_grace(time.0);
    }
    if let Some(log) = audit::audit_log(config, cx)? {
        builder = builder.audit(log);
    }
    for scope in &table.scope {
        builder = builder.scope(declared_scope(scope));
    }
    for (index, client) in table.client.iter().enumerate() {
        builder = with_client(builder, client, &format!("sign_in.client.{index}"), cx)?;
    }
    Ok(builder)
}

/// Adds the client of the `[[sign_in.client]]` at `place`, with its secret or its keys.
fn with_client(
    builder: SignInBuilder,
    client: &sign_in::Client,
    place: &str,
    cx: &mut Context,
) -> Result<SignInBuilder, UsageError> {
    let secret = cx.secret(
        &format!("{place}.secret"),
        client.secret_file.as_deref(),
        client.secret_env.as_deref(),
    )?;
    let secret = secret.as_ref().map(ExposeSecret::expose_secret);
    let jwks = cx.optional_text(&format!("{place}.jwks_file"), client.jwks_file.as_deref())?;
    let name = client.name.as_ref().unwrap_or(&client.id);
    let keys = match (secret, &client.jwks_url, jwks) {
        (_, None, None) => return Ok(builder.client(&client.id, name, &client.redirects, secret)),
        (None, Some(url), None) => ClientKeys::url(url),
        (None, None, Some(jwks)) => ClientKeys::jwks(&jwks),
        _ => {
            let message =
                "a client authenticates in one way: keep one of its secret, jwks_url and jwks_file";
            return Err(cx.error(place, message));
        }
    };
    let keys = keys.map_err(|error| cx.locate_error(place, error))?;
    Ok(builder.client_with_keys(&client.id, name, &client.redirects, keys))
}

fn declared_scope(table: &sign_in::Scope) -> Scope {
    let granted_by = match table.granted_by {
        sign_in::GrantedBy::Provider => GrantedBy::Provider,
        sign_in::GrantedBy::Person => GrantedBy::Person,
    };
    let scope = Scope::new(table.name.trim()).granted_by(granted_by);
    match &table.description {
        Some(text) => scope.description(text),
        None => scope,
    }
}
