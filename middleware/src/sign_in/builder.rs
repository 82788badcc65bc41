//! Builds a [`SignIn`], and validates its settings.

use std::sync::{Arc, Once};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretSlice, SecretString};

use super::client_keys::ClientKeys;
use super::clients::{Clients, ListedClient};
use super::keys::Keys;
use super::owners::OwnerVerdicts;
use super::provider::{Application, Provider};
use super::redirects::Redirects;
use super::scopes::{Scope, ScopeRules};
use super::{Grants, Server, SignIn};
use crate::base::error::ConfigError;
use crate::base::resource::Resource;
use crate::base::scopes;
use crate::layers::audit::AuditLog;
use crate::outbound::credentials::ClientCredentials;

const DAY: u64 = 24 * 60 * 60;
/// The least default for `refresh_grace`, in seconds.
const LEAST_USUAL_GRACE: u64 = 120;

/// The settings of a [`SignIn`].
#[must_use]
pub struct SignInBuilder {
    url: String,
    provider: Provider,
    credentials: ClientCredentials,
    scopes: Option<Vec<String>>,
    declared: Vec<Scope>,
    token_ttl: u64,
    grant_ttl: u64,
    session_ttl: u64,
    refresh_grace: Option<u64>,
    agent_ttl: Option<u64>,
    redirects: Vec<String>,
    document_hosts: Vec<String>,
    listed: Vec<ListedClient>,
    audit: Option<AuditLog>,
    previous_secret: Option<SecretSlice<u8>>,
}

impl SignInBuilder {
    /// Sets the secret of the gateway's application at the provider.
    pub fn client_secret(mut self, secret: &str) -> Self {
        self.credentials.secret = Some(secret.into());
        self
    }

    /// Sets the scopes that the gateway asks of the provider at every sign-in, in place of the
    /// usual ones for its kind.
    pub fn scopes(self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            scopes: Some(scopes.into_iter().map(Into::into).collect()),
            ..self
        }
    }

    /// Declares a scope that clients may ask for on every route, and who grants it. A scope that
    /// is not declared comes from the provider.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.declared.push(scope);
        self
    }

    /// Sets how long an access token lasts, and so how soon the provider is asked about the person
    /// again. The default is an hour.
    pub fn token_ttl(self, time: Duration) -> Self {
        Self {
            token_ttl: time.as_secs(),
            ..self
        }
    }

    /// Sets how long a client stays connected before the person must consent again. The default is
    /// 30 days.
    pub fn grant_ttl(self, time: Duration) -> Self {
        Self {
            grant_ttl: time.as_secs(),
            ..self
        }
    }

    /// Sets how long a browser's session lasts. Until it ends, the person connects further clients
    /// without logging in again. The default is 12 hours.
    pub fn session_ttl(self, time: Duration) -> Self {
        Self {
            session_ttl: time.as_secs(),
            ..self
        }
    }

    /// Sets how long a refresh token still works after it has been replaced. The default is the
    /// [`token_ttl`](Self::token_ttl), and at least two minutes.
    pub fn refresh_grace(self, time: Duration) -> Self {
        Self {
            refresh_grace: Some(time.as_secs()),
            ..self
        }
    }

    /// Lets people make tokens for their agents on the account page, which last at most `max_ttl`.
    /// The gates' sources need [`Agents`](crate::Agents) too.
    pub fn agent_tokens(self, max_ttl: Duration) -> Self {
        Self {
            agent_ttl: Some(max_ttl.as_secs()),
            ..self
        }
    }

    /// Adds redirect URIs that any client may use, beside loopback addresses and the well-known
    /// clients' callbacks. A final `*` after a path allows every URI that begins that way.
    pub fn allow_redirects(mut self, uris: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.redirects.extend(uris.into_iter().map(Into::into));
        self
    }

    /// Adds hosts from which client ID metadata documents are fetched, beside the well-known
    /// clients' hosts.
    pub fn client_document_hosts(
        mut self,
        hosts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.document_hosts
            .extend(hosts.into_iter().map(Into::into));
        self
    }

    /// Adds a client that cannot register itself. One with a secret needs no `redirects` if it only
    /// presents identity assertions.
    pub fn client(
        mut self,
        id: &str,
        name: &str,
        redirects: &[String],
        secret: Option<&str>,
    ) -> Self {
        let id = id.to_owned();
        let name = name.to_owned();
        let redirects = redirects.to_vec();
        self.listed.push(ListedClient {
            id,
            name,
            redirects,
            secret: secret.map(SecretString::from),
            keys: None,
        });
        self
    }

    /// Adds a client that authenticates by `private_key_jwt`. With client credentials it acts as
    /// the seat whose name is `id`, if there is one. It needs `redirects` only to sign people in.
    pub fn client_with_keys(
        mut self,
        id: &str,
        name: &str,
        redirects: &[String],
        keys: ClientKeys,
    ) -> Self {
        self.listed.push(ListedClient {
            id: id.to_owned(),
            name: name.to_owned(),
            redirects: redirects.to_vec(),
            secret: None,
            keys: Some(keys),
        });
        self
    }

    /// Records sign-ins, refreshes and revocations in `log`.
    pub fn audit(self, log: AuditLog) -> Self {
        Self {
            audit: Some(log),
            ..self
        }
    }

    /// Sets the secret that is being rotated out. Its tokens and client ids stay valid, and what it
    /// encrypted can still be read.
    pub fn previous_secret(self, secret: &[u8]) -> Self {
        Self {
            previous_secret: Some(secret.to_vec().into()),
            ..self
        }
    }

    /// Builds the server, without using the network. `secret` is at least 32 random bytes, and must
    /// be kept as long as `grants` are. Replicas share both.
    ///
    /// # Errors
    ///
    /// Fails if the public URL is plain http off loopback, if the secret is too short, or if
    /// another setting is invalid. The error names the setting.
    pub fn build(self, grants: Grants, secret: &[u8]) -> Result<SignIn, ConfigError> {
        let url = Resource::parse(&self.url)?;
        if !url.is_confidential() {
            let message = "signing in over plain http off loopback would expose every token: make public_url https";
            return Err(ConfigError::new("public_url", message));
        }
        if self.credentials.id.trim().is_empty() {
            return Err(ConfigError::new(
                "client_id",
                "give the id of the application at the provider",
            ));
        }
        if !(1..=DAY).contains(&self.token_ttl) {
            return Err(ConfigError::new(
                "token_ttl",
                "token_ttl must be between 1s and 24h",
            ));
        }
        let usual_grace = self.token_ttl.max(LEAST_USUAL_GRACE);
        let refresh_grace = self.refresh_grace.unwrap_or(usual_grace);
        for (setting, seconds) in [
            ("grant_ttl", self.grant_ttl),
            ("session_ttl", self.session_ttl),
            ("refresh_grace", refresh_grace),
            ("max_ttl", self.agent_ttl.unwrap_or(DAY)),
        ] {
            if !(1..=366 * DAY).contains(&seconds) {
                let message = format!("{setting} must be between 1s and a year");
                return Err(ConfigError::new(setting, message));
            }
        }
        if let Some(list) = &self.scopes {
            scopes::check("scopes", list)?;
        }
        let mut keys = Keys::new(secret)?;
        if let Some(previous) = &self.previous_secret {
            keys.previous = Some(Box::new(Keys::new(previous.expose_secret())?));
        }
        let callback = format!("{}/oauth/callback", url.url());
        let scopes = ScopeRules::new(self.declared)?;
        let declared = scopes
            .names()
            .filter(|name| !scopes.is_granted_by_person(name))
            .cloned()
            .collect();
        Ok(SignIn(Arc::new(Server {
            application: Application::new(
                self.provider,
                self.credentials,
                self.scopes,
                declared,
                callback,
            )?,
            scopes,
            clients: Clients::new(
                self.listed,
                Redirects::new(self.redirects)?,
                self.document_hosts,
            )?,
            keys_fingerprint: keys.fingerprint(),
            keys,
            token_ttl: self.token_ttl,
            grant_ttl: self.grant_ttl,
            session_ttl: self.session_ttl,
            agent_ttl: self.agent_ttl,
            refresh_grace,
            audit: self.audit,
            owners: OwnerVerdicts::new(),
            asserting_issuers: Default::default(),
            reviews: Once::new(),
            grants,
            url,
        })))
    }

    pub(super) fn new(url: &str, provider: Provider, client_id: &str) -> Self {
        Self {
            url: url.to_owned(),
            provider,
            credentials: ClientCredentials {
                id: client_id.to_owned(),
                secret: None,
            },
            scopes: None,
            declared: Vec::new(),
            token_ttl: 60 * 60,
            grant_ttl: 30 * DAY,
            session_ttl: DAY / 2,
            refresh_grace: None,
            agent_ttl: None,
            redirects: Vec::new(),
            document_hosts: Vec::new(),
            listed: Vec::new(),
            audit: None,
            previous_secret: None,
        }
    }
}
