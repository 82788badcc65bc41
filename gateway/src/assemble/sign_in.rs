//! Builds sign-in from `[sign_in]`.

use seatgate::Source;
use seatgate::sign_in::{GrantedBy, Provider, Scope, SignIn, SignInBuilder};
use secrecy::ExposeSecret;

pub use super::grants::grants;
use super::{audit, secret};
use crate::config::{Config, Context, sign_in};
use crate::error::UsageError;

/// `source`, also with the tokens from signing in if it is the one that people sign in at.
pub(super) fn extend(
    source: Source,
    provider: Provider,
    config: &Config,
    cx: &mut Context,
) -> Result<Source, UsageError> {
    match &config.sign_in {
        Some(table) if table.source(config, cx)? == source.name() => {
            let builder = builder(table, provider, config, cx)?;
            let grants = grants(config, cx)?;
            let secret = secret::load(config, cx)?;
            let sign_in = builder
                .build(grants, secret.expose_secret())
                .map_err(|error| cx.locate_error("sign_in", error))?;
            Ok(source.also(cx.once(sign_in)))
        }
        _ => Ok(source),
    }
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
    let secret = cx.secret("sign_in.client_secret", file, env)?;
    builder = secret
        .iter()
        .map(ExposeSecret::expose_secret)
        .fold(builder, SignInBuilder::client_secret);
    builder = secret::previous(config, cx)?
        .iter()
        .map(ExposeSecret::expose_secret)
        .fold(builder, SignInBuilder::previous_secret);
    builder = table.scopes.iter().fold(builder, SignInBuilder::scopes);
    builder = table
        .token_ttl
        .iter()
        .map(|time| time.0)
        .fold(builder, SignInBuilder::token_ttl);
    builder = table
        .grant_ttl
        .iter()
        .map(|time| time.0)
        .fold(builder, SignInBuilder::grant_ttl);
    builder = audit::audit_log(config, cx)?
        .into_iter()
        .fold(builder, SignInBuilder::audit);
    for scope in &table.scope {
        builder = builder.scope(declared_scope(scope));
    }
    for (index, client) in table.client.iter().enumerate() {
        let stem = format!("sign_in.client.{index}.secret");
        let secret = cx.secret(
            &stem,
            client.secret_file.as_deref(),
            client.secret_env.as_deref(),
        )?;
        let name = client.name.as_ref().unwrap_or(&client.id);
        builder = builder.client(
            &client.id,
            name,
            &client.redirects,
            secret.as_ref().map(ExposeSecret::expose_secret),
        );
    }
    Ok(builder)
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
