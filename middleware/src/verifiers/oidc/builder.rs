//! The settings of an [`OidcVerifier`].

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
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::discovery::{OPENID, well_known};
use crate::outbound::lookup::CachedLookup;

const USUAL_TTL: Duration = Duration::from_secs(30);
const USUAL_REFRESH: Duration = Duration::from_secs(5 * 60);

/// How an issuer's tokens are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// JWTs by signature, and other tokens by introspection if there is a client.
    #[default]
    Auto,
    /// JWTs by signature, and nothing else.
    Jwt,
    /// Every token by introspection, so that a revoked JWT stops too.
    Introspect,
}

/// How the client's secret goes to the introspection endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClientAuth {
    /// `client_secret_basic`.
    Basic,
    /// `client_secret_post`.
    Form,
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

    /// How tokens are checked.
    pub fn validate(self, validation: Validation) -> Self {
        Self { validation, ..self }
    }

    /// How the issuer is reached, and how long an introspection answer holds.
    pub fn settings(self, settings: ProviderSettings) -> Self {
        Self { settings, ..self }
    }

    /// Where the discovery document is, or the URL that stands in for the issuer's on this network.
    pub fn discovery_url(self, url: impl Into<String>) -> Self {
        Self {
            discovery_url: Some(url.into()),
            ..self
        }
    }

    /// Where the keys are, in place of what discovery says.
    pub fn jwks_url(self, url: impl Into<String>) -> Self {
        Self {
            jwks_url: Some(url.into()),
            ..self
        }
    }

    /// The keys themselves, as the JSON of a key set. None are fetched then.
    pub fn jwks(self, json: impl Into<String>) -> Self {
        Self {
            jwks: Some(json.into()),
            ..self
        }
    }

    /// How often the keys are fetched, and so how long a withdrawn one lives on: 5 minutes.
    pub fn jwks_refresh(self, period: Duration) -> Self {
        Self {
            jwks_refresh: Some(period),
            ..self
        }
    }

    /// A token to fetch the discovery document and the keys with.
    pub fn bearer(self, token: &str) -> Self {
        Self {
            bearer: Some(DiscoveryToken::Text(token.into())),
            ..self
        }
    }

    /// The same from a file, which is read before each fetch.
    pub fn bearer_file(self, path: impl Into<PathBuf>) -> Self {
        Self {
            bearer: Some(DiscoveryToken::File(path.into())),
            ..self
        }
    }

    /// The OAuth client to introspect as.
    pub fn client(self, id: impl Into<String>, secret: Option<&str>) -> Self {
        Self {
            client: Some((id.into(), secret.map(Into::into))),
            ..self
        }
    }

    /// How the client authenticates, in place of what discovery says.
    pub fn client_auth(self, auth: ClientAuth) -> Self {
        Self {
            client_auth: Some(auth),
            ..self
        }
    }

    /// Where to introspect, in place of what discovery says.
    pub fn introspection_url(self, url: impl Into<String>) -> Self {
        Self {
            introspection_url: Some(url.into()),
            ..self
        }
    }

    /// The claim that is a person's user id, then those to try for a client's own token. By default it is
    /// `preferred_username`, or `sub` at an issuer that is not known to send that, and then `client_id`.
    pub fn user_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            user_claim: Some(strings(claims)),
            ..self
        }
    }

    /// The claim that names a person for good, where `sub` does not. A person's token must have it.
    pub fn subject_claim(self, claim: impl Into<String>) -> Self {
        Self {
            subject_claim: Some(claim.into()),
            ..self
        }
    }

    /// The claim that must name an audience, where tokens have no `aud`: at Cognito, `client_id`.
    pub fn audience_claim(self, claim: impl Into<String>) -> Self {
        Self {
            audience_claim: Some(claim.into()),
            ..self
        }
    }

    /// OAuth clients that only ever act for themselves, so that their tokens need no person's claims.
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

    /// The claims to keep for [`Allowlist::claim`](crate::Allowlist::claim).
    pub fn keep_claims(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            kept_claims: strings(claims),
            ..self
        }
    }

    /// The claims that hold groups: `groups`. If a token lacks one, its groups are unknown. With none,
    /// callers are known to have no groups.
    pub fn groups_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            groups_claim: Some(strings(claims)),
            ..self
        }
    }

    /// The claims that hold scopes: `scope` and `scp`.
    pub fn scope_claim(self, claims: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            scope_claim: Some(strings(claims)),
            ..self
        }
    }

    /// Checks the settings, without the network. The keys are fetched in the background, from now on if
    /// this runs inside a tokio runtime, and otherwise from the first token on.
    pub fn build(mut self) -> Result<OidcVerifier, ConfigError> {
        self.check()?;
        let rules = self.rules()?;
        let client = Arc::new(Client::new(&self.issuer, self.settings.clone())?);
        let url = self.url("introspection_url", self.introspection_url.as_deref())?;
        let introspection = self
            .client
            .take()
            .filter(|_| self.validation != Validation::Jwt)
            .map(|(id, secret)| {
                let lookup = CachedLookup::new(Arc::clone(&client), USUAL_TTL);
                Introspection {
                    lookup,
                    client: ClientCredentials { id, secret },
                    auth: self.client_auth,
                    url,
                }
            });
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

    pub(super) fn rules(&mut self) -> Result<ClaimRules, ConfigError> {
        // Okta's `sub` is the login, which can pass to someone else.
        let usual_subject = || {
            IssuerUrl::of(&self.issuer)
                .is_okta()
                .then(|| "uid".to_owned())
        };
        let naming = Naming {
            is_chosen: self.user_claim.is_some(),
            user: self
                .user_claim
                .take()
                .unwrap_or_else(|| strings(USUAL_USER_CLAIMS)),
            subject: self.subject_claim.take().or_else(usual_subject),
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
        let needs_client =
            self.validation == Validation::Introspect || self.introspection_url.is_some();
        let periods = Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);
        let (setting, message) = if self.issuer.is_empty() {
            (
                "issuer",
                "the issuer is empty: give the `iss` of the provider's tokens",
            )
        } else if self.issuer.contains("/.well-known/") {
            (
                "issuer",
                "this is the discovery URL: the issuer is the part before /.well-known/",
            )
        } else if self.issuer.contains("{tenantid}") {
            (
                "issuer",
                "this is a template: give each tenant a source of its own, with its id in the issuer",
            )
        } else if self
            .client
            .as_ref()
            .map_or(needs_client, |(id, _)| id.trim().is_empty())
        {
            (
                "client_id",
                "introspection needs a client: set client_id and client_secret_file",
            )
        } else if self.jwks.is_some() && self.jwks_url.is_some() {
            ("jwks_url", "keep only one of jwks_file and jwks_url")
        } else if self
            .jwks_refresh
            .is_some_and(|period| !periods.contains(&period))
        {
            ("jwks_refresh", "jwks_refresh must be between 1s and 24h")
        } else if self.user_claim.as_ref().is_some_and(Vec::is_empty) {
            (
                "user_claim",
                r#"user_claim is empty: name at least one claim, such as "sub""#,
            )
        } else if self
            .subject_claim
            .as_ref()
            .is_some_and(|claim| claim.trim().is_empty())
        {
            (
                "subject_claim",
                r#"subject_claim is empty: name a claim, such as "uid", or leave the key out"#,
            )
        } else if self
            .audience_claim
            .as_ref()
            .is_some_and(|claim| matches!(claim.trim(), "" | "iss"))
        {
            (
                "audience_claim",
                r#"audience_claim must tell one service's tokens from another's, as "client_id" does"#,
            )
        } else {
            return Ok(());
        };
        Err(ConfigError::new(setting, message))
    }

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
