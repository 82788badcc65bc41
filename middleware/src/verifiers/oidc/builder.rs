//! Builds an [`OidcVerifier`], and validates its settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::claims::ClaimRules;
use super::discovery::{DiscoveryToken, Locator};
use super::introspect::Introspection;
use super::issuer::{Issuer, KeySource, no_usable_key};
use super::keys::KeySet;
use super::names::{Naming, USUAL_USER_CLAIMS};
use super::values::ListClaim;
use super::well_known::IssuerUrl;
use super::{Inner, OidcVerifier};
use crate::base::error::ConfigError;
use crate::identity::audience::Audiences;
use crate::identity::unknown::ClaimKind;
use crate::outbound::ProviderSettings;
use crate::outbound::client::Client;
use crate::outbound::credentials::{ClientAuth, ClientCredentials};
use crate::outbound::discovery::{OPENID, well_known};
use crate::outbound::lookup::CachedLookup;

const USUAL_TTL: Duration = Duration::from_secs(30);
const USUAL_REFRESH: Duration = Duration::from_secs(5 * 60);

/// How an issuer's tokens are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// Checks JWTs by signature, and other tokens by introspection if a client is set.
    #[default]
    Auto,
    /// Checks JWTs by signature, and takes no other tokens.
    Jwt,
    /// Checks every token by introspection, so that a revoked JWT stops working too.
    Introspect,
}

/// The settings of an [`OidcVerifier`].
///
/// A claim's name may be a path such as `realm_access.roles` or `kubernetes.io.namespace`.
#[must_use]
#[derive(Default)]
pub struct OidcBuilder {
    issuer: String,
    audiences: Vec<String>,
    adopt_issuer: bool,
    validation: Validation,
    settings: ProviderSettings,
    discovery_url: Option<String>,
    jwks_url: Option<String>,
    jwks: Option<String>,
    jwks_refresh: Option<Duration>,
    bearer: Option<DiscoveryToken>,
    introspection_url: Option<String>,
    client: Option<(String, Option<secrecy::SecretString>)>,
    client_auth: Option<ClientAuth>,
    user_claim: Option<Vec<String>>,
    subject_claim: Option<String>,
    audience_claim: Option<String>,
    service_clients: Vec<String>,
    assume_email_verified: bool,
    kept_claims: Vec<String>,
    groups_claim: Option<Vec<String>>,
    scope_claim: Option<Vec<String>>,
}

impl OidcBuilder {
    /// Takes the issuer's spelling from discovery where only a final slash differs.
    pub fn adopt_issuer(self, adopt_issuer: bool) -> Self {
        Self {
            adopt_issuer,
            ..self
        }
    }

    /// Sets how tokens are checked.
    pub fn validate(self, validation: Validation) -> Self {
        Self { validation, ..self }
    }

    /// Sets how the issuer is reached, and how long an introspection answer is cached.
    pub fn settings(self, settings: ProviderSettings) -> Self {
        Self { settings, ..self }
    }

    /// Sets the URL of the discovery document, or the URL that replaces the issuer's on this
    /// network.
    pub fn discovery_url(self, url: impl Into<String>) -> Self {
        Self {
            discovery_url: Some(url.into()),
            ..self
        }
    }

    /// Sets the URL of the keys, in place of the one from discovery.
    pub fn jwks_url(self, url: impl Into<String>) -> Self {
        Self {
            jwks_url: Some(url.into()),
            ..self
        }
    }

    /// Sets the keys as the JSON of a key set. None are fetched then.
    pub fn jwks(self, json: impl Into<String>) -> Self {
        Self {
            jwks: Some(json.into()),
            ..self
        }
    }

    /// Sets how often the keys are fetched, and so how long a withdrawn key keeps working. The
    /// default is 5 minutes.
    pub fn jwks_refresh(self, period: Duration) -> Self {
        Self {
            jwks_refresh: Some(period),
            ..self
        }
    }

    /// Sets a bearer token to send when fetching the discovery document and the keys.
    pub fn bearer(self, token: &str) -> Self {
        Self {
            bearer: Some(DiscoveryToken::Text(token.into())),
            ..self
        }
    }

    /// Sets a file with the bearer token for fetching the discovery document and the keys. It is
    /// read before each fetch.
    pub fn bearer_file(self, path: impl Into<PathBuf>) -> Self {
        Self {
            bearer: Some(DiscoveryToken::File(path.into())),
            ..self
        }
    }

    /// Sets the OAuth client that authenticates introspection requests.
    pub fn client(self, id: impl Into<String>, secret: Option<&str>) -> Self {
        Self {
            client: Some((id.into(), secret.map(Into::into))),
            ..self
        }
    }

    /// Sets how the client authenticates, in place of what discovery says.
    pub fn client_auth(self, auth: ClientAuth) -> Self {
        Self {
            client_auth: Some(auth),
            ..self
        }
    }

    /// Sets the introspection endpoint, in place of the one from discovery.
    pub fn introspection_url(self, url: impl Into<String>) -> Self {
        Self {
            introspection_url: Some(url.into()),
            ..self
        }
    }

    /// Sets the claim that is a person's user id, followed by those to try for a client's own
    /// token. The default is `preferred_username`, or `sub` at an issuer that is not known to send
    /// that, and then `client_id`.
    pub fn user_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            user_claim: Some(strings(claims)),
            ..self
        }
    }

    /// Sets the claim that identifies a person permanently, where `sub` does not. A person's token
    /// must have it.
    pub fn subject_claim(self, claim: impl Into<String>) -> Self {
        Self {
            subject_claim: Some(claim.into()),
            ..self
        }
    }

    /// Sets the claim that must name an audience, where tokens have no `aud`. At Cognito it is
    /// `client_id`.
    pub fn audience_claim(self, claim: impl Into<String>) -> Self {
        Self {
            audience_claim: Some(claim.into()),
            ..self
        }
    }

    /// Lists OAuth clients that only act for themselves, so that their tokens need no claims about
    /// a person.
    pub fn service_clients(self, clients: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            service_clients: strings(clients),
            ..self
        }
    }

    /// Relies on the `email` of a token that does not say whether it is verified.
    pub fn assume_email_verified(self, assume_email_verified: bool) -> Self {
        Self {
            assume_email_verified,
            ..self
        }
    }

    /// Sets the claims to keep for [`Allowlist::claim`](crate::Allowlist::claim).
    pub fn keep_claims(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            kept_claims: strings(claims),
            ..self
        }
    }

    /// Sets the claims that hold groups. The default is `groups`. If a token lacks one of them, its
    /// groups are unknown. With an empty list, callers are known to have no groups.
    pub fn groups_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            groups_claim: Some(strings(claims)),
            ..self
        }
    }

    /// Sets the claims that hold scopes. The default is `scope` or `scp`.
    pub fn scope_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            scope_claim: Some(strings(claims)),
            ..self
        }
    }

    /// Builds the verifier, without using the network. The keys are fetched in the background: at
    /// once inside a Tokio runtime, and otherwise from the first token on.
    ///
    /// # Errors
    ///
    /// Fails if a setting is invalid or conflicts with another. The error names the setting.
    pub fn build(mut self) -> Result<OidcVerifier, ConfigError> {
        self.check()?;
        let rules = self.rules()?;
        let client = Arc::new(Client::new(&self.issuer, self.settings.clone())?);
        let url = self.url("introspection_url", self.introspection_url.as_deref())?;
        let mut introspection = None;
        if self.validation != Validation::Jwt
            && let Some((id, secret)) = self.client.take()
        {
            introspection = Some(Introspection {
                lookup: CachedLookup::new(Arc::clone(&client), USUAL_TTL),
                client: ClientCredentials { id, secret },
                auth: self.client_auth,
                url,
            });
        }
        let (key_source, keys) = self.keys()?;
        let discovers = matches!(key_source, KeySource::Discovered)
            || introspection
                .as_ref()
                .is_some_and(|introspection| introspection.url.is_none());
        let issuer = Issuer::new(
            self.locator(discovers)?,
            client,
            key_source,
            keys,
            discovers,
        );
        Ok(OidcVerifier::start(Inner {
            issuer: Arc::new(issuer),
            rules,
            introspection,
            #[cfg(feature = "sign-in")]
            client_auth: self.client_auth,
            checks_signatures: self.validation != Validation::Introspect,
            refresh: self.jwks_refresh.unwrap_or(USUAL_REFRESH),
            refresher: std::sync::OnceLock::new(),
        }))
    }

    pub(super) fn new(issuer: String, audiences: Vec<String>) -> Self {
        Self {
            issuer: issuer.trim().to_owned(),
            audiences,
            ..Self::default()
        }
    }

    /// Moves the settings about claims out of the builder.
    pub(super) fn rules(&mut self) -> Result<ClaimRules, ConfigError> {
        let mut subject = self.subject_claim.take();
        // Okta's `sub` is the login, which can pass to someone else.
        if subject.is_none() && IssuerUrl::of(&self.issuer).is_okta() {
            subject = Some("uid".to_owned());
        }
        let naming = Naming {
            is_chosen: self.user_claim.is_some(),
            user: self
                .user_claim
                .take()
                .unwrap_or_else(|| strings(USUAL_USER_CLAIMS)),
            subject,
            service_clients: std::mem::take(&mut self.service_clients),
            assume_email_verified: self.assume_email_verified,
        };
        let list = |fact, chosen: Option<Vec<String>>, usual: &[&str]| ListClaim {
            fact,
            are_synonyms: chosen.as_ref().is_none_or(|claims| claims == usual),
            claims: chosen.unwrap_or_else(|| strings(usual.iter().copied())),
        };
        let mut scopes = list(
            ClaimKind::Scopes,
            self.scope_claim.take(),
            &["scope", "scp"],
        );
        // Auth0's `permissions` are all that the person may do, whatever this client was granted.
        if ["scope", "permissions"]
            .iter()
            .all(|name| scopes.claims.iter().any(|claim| claim == name))
        {
            let fix = "move `permissions` from scope_claim to groups_claim";
            tracing::warn!(
                provider = self.issuer,
                fix,
                "`permissions` is not read beside `scope`"
            );
            scopes.claims.retain(|claim| claim != "permissions");
        }
        Ok(ClaimRules {
            audiences: Audiences::new(&self.audiences)?,
            audience_claim: self
                .audience_claim
                .take()
                .unwrap_or_else(|| "aud".to_owned()),
            naming,
            groups: list(ClaimKind::Groups, self.groups_claim.take(), &["groups"]),
            scopes,
            kept: std::mem::take(&mut self.kept_claims),
        })
    }

    fn check(&self) -> Result<(), ConfigError> {
        let fail = |setting, message: &'static str| Err(ConfigError::new(setting, message));
        if self.issuer.is_empty() {
            return fail(
                "issuer",
                "the issuer is empty: give the `iss` of the provider's tokens",
            );
        }
        if self.issuer.contains("/.well-known/") {
            return fail(
                "issuer",
                "this is the discovery URL: the issuer is the part before /.well-known/",
            );
        }
        if self.issuer.contains("{tenantid}") {
            return fail(
                "issuer",
                "this is a template: give each tenant a source of its own, with its id in the issuer",
            );
        }
        let lacks_client = match &self.client {
            Some((id, _)) => id.trim().is_empty(),
            None => self.validation == Validation::Introspect || self.introspection_url.is_some(),
        };
        if lacks_client {
            return fail(
                "client_id",
                "introspection needs a client: set client_id and client_secret_file",
            );
        }
        if self.jwks.is_some() && self.jwks_url.is_some() {
            return fail("jwks_url", "keep only one of jwks_file and jwks_url");
        }
        let periods = Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);
        if let Some(period) = &self.jwks_refresh
            && !periods.contains(period)
        {
            return fail("jwks_refresh", "jwks_refresh must be between 1s and 24h");
        }
        if self.user_claim.as_ref().is_some_and(Vec::is_empty) {
            return fail(
                "user_claim",
                r#"user_claim is empty: name at least one claim, such as "sub""#,
            );
        }
        if let Some(claim) = &self.subject_claim
            && claim.trim().is_empty()
        {
            return fail(
                "subject_claim",
                r#"subject_claim is empty: name a claim, such as "uid", or leave the key out"#,
            );
        }
        if let Some(claim) = &self.audience_claim
            && matches!(claim.trim(), "" | "iss")
        {
            return fail(
                "audience_claim",
                r#"audience_claim must tell one service's tokens from another's, as "client_id" does"#,
            );
        }
        Ok(())
    }

    /// Returns where the keys come from, and the keys themselves if they were given.
    fn keys(&self) -> Result<(KeySource, KeySet), ConfigError> {
        let url = self.url("jwks_url", self.jwks_url.as_deref())?;
        if self.validation == Validation::Introspect {
            return Ok((KeySource::Fixed, KeySet::default()));
        }
        let Some(json) = &self.jwks else {
            return Ok((
                url.map_or(KeySource::Discovered, KeySource::Url),
                KeySet::default(),
            ));
        };
        let keys = serde_json::from_str(json)
            .map(|published| KeySet::new(&published))
            .map_err(|error| {
                // The parser's own message may quote the file, and a wrong file may hold a secret.
                let line = error.line().max(1);
                let fix = r#"it must be plain JSON such as {"keys": [...]}"#;
                ConfigError::new(
                    "jwks_file",
                    format!("the key set is wrong at its line {line}: {fix}"),
                )
            })?;
        if keys.is_empty() {
            let problem = no_usable_key();
            return Err(ConfigError::new(
                "jwks_file",
                format!("{}: {}", problem.cause, problem.fix),
            ));
        }
        Ok((KeySource::Fixed, keys))
    }

    /// Works out where the discovery document may be. `discovers` says whether verifying tokens
    /// needs it.
    fn locator(&mut self, discovers: bool) -> Result<Locator, ConfigError> {
        let (documents, internal) =
            match self.url("discovery_url", self.discovery_url.as_deref())? {
                Some(url) if url.path().contains("/.well-known/") => {
                    let internal = url.as_str().strip_suffix(OPENID).map(str::to_owned);
                    (vec![url], internal)
                }
                Some(base) => (
                    well_known(&base),
                    Some(base.as_str().trim_end_matches('/').to_owned()),
                ),
                None if discovers => (
                    well_known(&self.settings.url("issuer", &self.issuer)?),
                    None,
                ),
                // Only sign-in reads it then.
                None => (
                    self.settings
                        .url("issuer", &self.issuer)
                        .iter()
                        .flat_map(well_known)
                        .collect(),
                    None,
                ),
            };
        let issuer = self.issuer.clone();
        let bearer = self.bearer.take();
        Ok(Locator {
            issuer,
            adopt_issuer: self.adopt_issuer,
            documents,
            internal,
            bearer,
        })
    }

    fn url(&self, setting: &'static str, text: Option<&str>) -> Result<Option<Url>, ConfigError> {
        text.map(|text| self.settings.url(setting, text))
            .transpose()
    }
}

pub(super) fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
