//! Builds the source for an OIDC issuer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use seatgate::{ConfigError, OidcVerifier, Source};
use secrecy::ExposeSecret;

use super::common;
use crate::assemble::sign_in;
use crate::config::providers::Oidc;
use crate::config::{Config, Context, HumanDuration, Secret};
use crate::error::UsageError;
use crate::secrets::read_secret;

/// Builds the source of the `[[oidc]]` table at `place`, and also returns its verifier.
///
/// # Errors
///
/// Fails on a mistake in the table, or in `[sign_in]` if people sign in here.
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
    let settings = OidcSettings::read(table, audiences, place, cx)?;
    let verifier = cx.parts.reuse(settings, OidcSettings::build);
    let verifier = verifier.map_err(|error| cx.locate_error(place, error))?;
    let of_verdicts = table.without_admission_and_times();
    if let Some(earlier) = cx.parts.succeed(of_verdicts, verifier.clone())
        && earlier != verifier
    {
        verifier.take_over(&earlier);
    }
    let verifier = verifier.get();
    let mut admission = table.admission();
    if let Some(claims) = &table.require_claims {
        admission.claims = Some(required(claims, place, cx)?);
    }
    let provider = (&verifier).into();
    let source = common::source(&admission, &table.name, verifier.clone(), place, cx)?;
    Ok((sign_in::extend(source, provider, config, cx)?, verifier))
}

/// What a verifier is built from. A reload keeps it, with its keys and verdicts, while these stay the same.
#[derive(PartialEq)]
struct OidcSettings {
    /// The table, without the keys that say who may enter.
    table: Oidc,
    audiences: BTreeSet<String>,
    ca_pem: Option<String>,
    jwks: Option<String>,
    bearer: Option<Bearer>,
    client_secret: Option<Secret>,
}

/// The token with which the issuer's documents are fetched.
#[derive(PartialEq)]
enum Bearer {
    /// The verifier follows this file by itself, so a renewed token costs it neither keys nor cache.
    File(PathBuf),
    Fixed(Secret),
}

impl OidcSettings {
    fn read(
        table: &Oidc,
        audiences: BTreeSet<String>,
        place: &str,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        let jwks = cx.optional_text(&format!("{place}.jwks_file"), table.jwks_file.as_deref())?;
        let ca_pem = common::ca_pem(&table.http(), place, cx)?;
        let bearer = match (table.bearer_file.as_deref(), table.bearer_env.as_deref()) {
            (Some(file), None) => {
                let path = cx.path(file);
                read_secret(&path)
                    .map_err(|cause| cx.error(&format!("{place}.bearer_file"), cause))?;
                Some(Bearer::File(path))
            }
            (file, env) => cx
                .secret(&format!("{place}.bearer"), file, env)?
                .map(Bearer::Fixed),
        };
        let client_secret = cx.secret(
            &format!("{place}.client_secret"),
            table.client_secret_file.as_deref(),
            table.client_secret_env.as_deref(),
        )?;
        if client_secret.is_some() && table.client_id.is_none() {
            return Err(cx.error(
                place,
                "a client secret is of no use without its client: add client_id",
            ));
        }
        Ok(Self {
            table: table.without_admission(),
            audiences,
            ca_pem,
            jwks,
            bearer,
            client_secret,
        })
    }

    fn build(&self) -> Result<OidcVerifier, ConfigError> {
        let table = &self.table;
        let mut builder = OidcVerifier::builder(&table.issuer, &self.audiences)
            .adopt_issuer(table.adopt_issuer)
            .validate(table.validate)
            .service_clients(&table.service_clients)
            .assume_email_verified(table.assume_email_verified)
            .keep_claims(table.require_claims.iter().flat_map(BTreeMap::keys))
            .settings(common::settings(&table.http(), self.ca_pem.clone()));
        if let Some(url) = &table.discovery_url {
            builder = builder.discovery_url(url);
        }
        if let Some(url) = &table.jwks_url {
            builder = builder.jwks_url(url);
        }
        if let Some(jwks) = &self.jwks {
            builder = builder.jwks(jwks.clone());
        }
        if let Some(HumanDuration(interval)) = table.jwks_refresh {
            builder = builder.jwks_refresh(interval);
        }
        if let Some(url) = &table.introspection_url {
            builder = builder.introspection_url(url);
        }
        if let Some(method) = table.client_auth {
            builder = builder.client_auth(method);
        }
        if let Some(claims) = &table.user_claim {
            builder = builder.user_claim(claims.names());
        }
        if let Some(claim) = &table.subject_claim {
            builder = builder.subject_claim(claim);
        }
        if let Some(claim) = &table.audience_claim {
            builder = builder.audience_claim(claim);
        }
        if let Some(claims) = &table.groups_claim {
            builder = builder.groups_claim(claims.names());
        }
        if let Some(claims) = &table.scope_claim {
            builder = builder.scope_claim(claims.names());
        }
        match &self.bearer {
            Some(Bearer::File(path)) => builder = builder.bearer_file(path.clone()),
            Some(Bearer::Fixed(token)) => builder = builder.bearer(token.expose_secret()),
            None => {}
        }
        if let Some(id) = &table.client_id {
            let secret = self.client_secret.as_ref().map(ExposeSecret::expose_secret);
            builder = builder.client(id, secret);
        }
        builder.build()
    }
}

/// Returns each claim of `require_claims` with its accepted values as text.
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
        match values {
            Some(values) if !values.is_empty() => required.push((claim.as_str(), values)),
            _ => {
                let message = format!(
                    "no token could match {claim:?}: give a text, whole number or boolean, or a list \
                     of them; put a name with dots in quotes"
                );
                return Err(cx.error(&format!("{place}.require_claims"), message));
            }
        }
    }
    Ok(required)
}
