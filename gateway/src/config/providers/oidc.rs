//! `[[oidc]]`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use seatgate::{ClientAuth, OidcBuilder, OidcVerifier, Source, Validation};
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::common::{AdmissionSettings, provider_table};
use crate::config::{Config, Context, HumanDuration, UsageError};
use crate::secrets::read_secret;

provider_table! {
    pub struct Oidc {
        #[serde(default = "default_name")]
        name: String,
        issuer: String,
        #[serde(default)]
        adopt_issuer: bool,
        #[serde(default)]
        validate: Validation,
        discovery_url: Option<String>,
        jwks_url: Option<String>,
        jwks_file: Option<PathBuf>,
        jwks_refresh: Option<HumanDuration>,
        bearer_file: Option<PathBuf>,
        bearer_env: Option<String>,
        introspection_url: Option<String>,
        client_id: Option<String>,
        client_secret_file: Option<PathBuf>,
        client_secret_env: Option<String>,
        client_auth: Option<ClientAuth>,
        user_claim: Option<Claims>,
        subject_claim: Option<String>,
        groups_claim: Option<Claims>,
        scope_claim: Option<Claims>,
        require_claims: Option<BTreeMap<String, toml::Value>>,
        #[serde(default)]
        service_clients: Vec<String>,
        #[serde(default)]
        assume_email_verified: bool,
    }
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "write a claim's name in quotes, or a list of them")]
pub(super) enum Claims {
    One(String),
    Several(Vec<String>),
}

impl Oidc {
    pub(super) fn source(
        &self,
        place: &str,
        config: &Config,
        cx: &mut Context,
    ) -> Result<Source, UsageError> {
        if self.name.is_empty() || self.name == "seats" {
            let message = r#"this name cannot be an issuer's: choose another, such as "company""#;
            return Err(cx.error(&format!("{place}.name"), message));
        }
        // One verifier serves all routes, and each route narrows the audiences to its own.
        let routes = config.route.iter().filter(|route| route.accepts(&self.name));
        let mut audiences: BTreeSet<String> = routes.flat_map(|route| config.audiences(route)).collect();
        audiences.retain(|audience| !audience.trim().is_empty());
        if audiences.is_empty() {
            // No route will ask it, or the route's own check is about to report the line.
            audiences.insert(config.public_url());
        }
        let verifier = cx.reuse((self.verifier_key(), &audiences), |cx| {
            let builder = self.credentials(self.builder(&audiences, place, cx)?, place, cx)?;
            builder.build().map_err(|error| cx.locate_error(place, error))
        })?;
        let claims = self.require_claims.as_ref().map(|claims| required(claims, place, cx)).transpose()?;
        AdmissionSettings { claims, ..self.admission() }.apply(&self.name, verifier, place, cx)
    }

    fn builder(
        &self,
        audiences: &BTreeSet<String>,
        place: &str,
        cx: &mut Context,
    ) -> Result<OidcBuilder, UsageError> {
        let jwks =
            self.jwks_file.as_ref().map(|path| cx.text(&format!("{place}.jwks_file"), path)).transpose()?;
        let mut builder = OidcVerifier::builder(&self.issuer, audiences)
            .adopt_issuer(self.adopt_issuer)
            .validate(self.validate)
            .service_clients(&self.service_clients)
            .assume_email_verified(self.assume_email_verified)
            .keep_claims(self.require_claims.iter().flat_map(BTreeMap::keys))
            .settings(self.http().settings(place, cx)?);
        builder = self.discovery_url.iter().fold(builder, OidcBuilder::discovery_url);
        builder = self.jwks_url.iter().fold(builder, OidcBuilder::jwks_url);
        builder = jwks.into_iter().fold(builder, OidcBuilder::jwks);
        builder = self.jwks_refresh.iter().map(|span| span.0).fold(builder, OidcBuilder::jwks_refresh);
        builder = self.introspection_url.iter().fold(builder, OidcBuilder::introspection_url);
        builder = self.client_auth.into_iter().fold(builder, OidcBuilder::client_auth);
        builder = self.user_claim.iter().map(Claims::names).fold(builder, OidcBuilder::user_claim);
        builder = self.subject_claim.iter().fold(builder, OidcBuilder::subject_claim);
        builder = self.groups_claim.iter().map(Claims::names).fold(builder, OidcBuilder::groups_claim);
        Ok(self.scope_claim.iter().map(Claims::names).fold(builder, OidcBuilder::scope_claim))
    }

    fn credentials(
        &self,
        mut builder: OidcBuilder,
        place: &str,
        cx: &mut Context,
    ) -> Result<OidcBuilder, UsageError> {
        let (file, env) = (self.bearer_file.as_deref(), self.bearer_env.as_deref());
        if let (Some(file), None) = (file, env) {
            // The verifier follows this file by itself, so a renewed token costs it neither keys nor cache.
            let path = cx.path(file);
            read_secret(&path).map_err(|cause| cx.error(&format!("{place}.bearer_file"), cause))?;
            builder = builder.bearer_file(path);
        } else if let Some(token) = cx.secret(&format!("{place}.bearer"), file, env)? {
            builder = builder.bearer(token.expose_secret());
        }
        let (file, env) = (self.client_secret_file.as_deref(), self.client_secret_env.as_deref());
        match (&self.client_id, cx.secret(&format!("{place}.client_secret"), file, env)?) {
            (Some(id), secret) => Ok(builder.client(id, secret.as_ref().map(ExposeSecret::expose_secret))),
            (None, None) => Ok(builder),
            (None, Some(_)) => {
                Err(cx.error(place, "a client secret is of no use without its client: add client_id"))
            }
        }
    }
}

impl Claims {
    pub(super) fn names(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Several(names) => names,
        }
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
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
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

fn default_name() -> String {
    "oidc".to_owned()
}
