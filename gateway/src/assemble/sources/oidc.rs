//! An issuer's source.

use std::collections::{BTreeMap, BTreeSet};

use seatgate::{OidcBuilder, OidcVerifier, Source};
use secrecy::ExposeSecret;

use super::common;
use crate::assemble::sign_in;
use crate::config::providers::{AdmissionSettings, ClaimNames, Oidc};
use crate::config::{Config, Context};
use crate::error::UsageError;
use crate::secrets::read_secret;

pub fn source(
    table: &Oidc,
    place: &str,
    config: &Config,
    cx: &mut Context,
) -> Result<(Source, OidcVerifier), UsageError> {
    if table.name.is_empty() || table.name == "seats" {
        let message = r#"this name cannot be an issuer's: choose another, such as "company""#;
        return Err(cx.error(&format!("{place}.name"), message));
    }
    // One verifier serves all routes, and each route narrows the audiences to its own.
    let routes = config
        .route
        .iter()
        .filter(|route| route.accepts(&table.name));
    let mut audiences: BTreeSet<String> =
        routes.flat_map(|route| config.audiences(route)).collect();
    audiences.retain(|audience| !audience.trim().is_empty());
    if audiences.is_empty() {
        // No route will ask it, or the route's own check is about to report the line.
        audiences.insert(config.public_url());
    }
    let mut is_new = false;
    let verifier = cx.reuse((table.verifier_key(), &audiences), |cx| {
        is_new = true;
        let builder = credentials(table, builder(table, &audiences, place, cx)?, place, cx)?;
        builder
            .build()
            .map_err(|error| cx.locate_error(place, error))
    })?;
    if let Some(earlier) = cx
        .succeed(table.verdict_key(), &verifier)
        .filter(|_| is_new)
    {
        verifier.take_over(&earlier);
    }
    let claims = table
        .require_claims
        .as_ref()
        .map(|claims| required(claims, place, cx))
        .transpose()?;
    let provider = (&verifier).into();
    let source = common::source(
        &AdmissionSettings {
            claims,
            ..table.admission()
        },
        &table.name,
        verifier.clone(),
        place,
        cx,
    )?;
    Ok((sign_in::extend(source, provider, config, cx)?, verifier))
}

fn builder(
    table: &Oidc,
    audiences: &BTreeSet<String>,
    place: &str,
    cx: &mut Context,
) -> Result<OidcBuilder, UsageError> {
    let jwks = table
        .jwks_file
        .as_ref()
        .map(|path| cx.text(&format!("{place}.jwks_file"), path))
        .transpose()?;
    let mut builder = OidcVerifier::builder(&table.issuer, audiences)
        .adopt_issuer(table.adopt_issuer)
        .validate(table.validate)
        .service_clients(&table.service_clients)
        .assume_email_verified(table.assume_email_verified)
        .keep_claims(table.require_claims.iter().flat_map(BTreeMap::keys))
        .settings(common::settings(&table.http(), place, cx)?);
    builder = table
        .discovery_url
        .iter()
        .fold(builder, OidcBuilder::discovery_url);
    builder = table.jwks_url.iter().fold(builder, OidcBuilder::jwks_url);
    builder = jwks.into_iter().fold(builder, OidcBuilder::jwks);
    builder = table
        .jwks_refresh
        .iter()
        .map(|span| span.0)
        .fold(builder, OidcBuilder::jwks_refresh);
    builder = table
        .introspection_url
        .iter()
        .fold(builder, OidcBuilder::introspection_url);
    builder = table
        .client_auth
        .into_iter()
        .fold(builder, OidcBuilder::client_auth);
    builder = table
        .user_claim
        .iter()
        .map(ClaimNames::names)
        .fold(builder, OidcBuilder::user_claim);
    builder = table
        .subject_claim
        .iter()
        .fold(builder, OidcBuilder::subject_claim);
    builder = table
        .audience_claim
        .iter()
        .fold(builder, OidcBuilder::audience_claim);
    builder = table
        .groups_claim
        .iter()
        .map(ClaimNames::names)
        .fold(builder, OidcBuilder::groups_claim);
    Ok(table
        .scope_claim
        .iter()
        .map(ClaimNames::names)
        .fold(builder, OidcBuilder::scope_claim))
}

fn credentials(
    table: &Oidc,
    mut builder: OidcBuilder,
    place: &str,
    cx: &mut Context,
) -> Result<OidcBuilder, UsageError> {
    let file = table.bearer_file.as_deref();
    let env = table.bearer_env.as_deref();
    if let (Some(file), None) = (file, env) {
        // The verifier follows this file by itself, so a renewed token costs it neither keys nor cache.
        let path = cx.path(file);
        read_secret(&path).map_err(|cause| cx.error(&format!("{place}.bearer_file"), cause))?;
        builder = builder.bearer_file(path);
    } else if let Some(token) = cx.secret(&format!("{place}.bearer"), file, env)? {
        builder = builder.bearer(token.expose_secret());
    }
    let file = table.client_secret_file.as_deref();
    let env = table.client_secret_env.as_deref();
    match (
        &table.client_id,
        cx.secret(&format!("{place}.client_secret"), file, env)?,
    ) {
        (Some(id), secret) => {
            Ok(builder.client(id, secret.as_ref().map(ExposeSecret::expose_secret)))
        }
        (None, None) => Ok(builder),
        (None, Some(_)) => Err(cx.error(
            place,
            "a client secret is of no use without its client: add client_id",
        )),
    }
}

/// Each claim of `require_claims` with the values that will do, as text.
fn required<'a>(
    claims: &'a BTreeMap<String, toml::Value>,
    place: &str,
    cx: &Context,
) -> Result<Vec<(&'a str, Vec<String>)>, UsageError> {
    let text = |value: &toml::Value| match value {
        toml::Value::String(text) if !text.trim().is_empty() => Some(text.clone()),
        toml::Value::Integer(0..) | toml::Value::Boolean(_) => Some(value.to_string()),
        _ => None,
    };
    let mut required = Vec::new();
    for (claim, value) in claims {
        let values = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        let values: Option<Vec<String>> = values.iter().map(text).collect();
        let values = values.filter(|values| !values.is_empty()).ok_or_else(|| {
            let fix =
                "give a text, whole number or boolean, or a list of them; put a name with dots in quotes";
            cx.error(&format!("{place}.require_claims"), format!("no token could match {claim:?}: {fix}"))
        })?;
        required.push((claim.as_str(), values));
    }
    Ok(required)
}
