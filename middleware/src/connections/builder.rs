//! Builds a [`Connector`], and validates its settings.

use std::sync::Arc;

use http::HeaderName;
use serde_json::{Value, json};
use url::Url;

use super::discovery::ThirdParty;
use super::record::digest;
use super::{Connector, Settings};
use crate::base::error::ConfigError;
use crate::outbound::credentials::ClientCredentials;
use crate::store::RecordStore;

/// Where people authorize the gateway. Start from `default()` and set fields.
///
/// Set `issuer`, or both endpoints, or only `upstream`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OAuthSettings {
    /// The URL of a remote MCP server, whose metadata names its authorization server and scopes.
    pub upstream: Option<String>,
    /// Certificates in PEM form, to trust at the upstream's host in place of the system's.
    pub upstream_ca_pem: Option<String>,
    /// The authorization server, whose metadata names its endpoints.
    pub issuer: Option<String>,
    /// The authorization endpoint of a third party that publishes no metadata.
    pub authorization_endpoint: Option<String>,
    /// The token endpoint of a third party that publishes no metadata.
    pub token_endpoint: Option<String>,
    /// The gateway's application at the third party. Without one, a client ID metadata document and
    /// then dynamic registration are tried.
    pub client: Option<ClientCredentials>,
    /// The scopes to ask for. If there are none, those that the upstream names are asked for.
    pub scopes: Vec<String>,
}

/// The settings of a [`Connector`].
#[must_use]
pub struct ConnectorBuilder {
    route: String,
    target: String,
    oauth: Option<OAuthSettings>,
    title: Option<String>,
    label: Option<String>,
    help_url: Option<String>,
    header: Option<HeaderName>,
    public_url: Option<String>,
    tools: Vec<Value>,
    is_read_only: bool,
}

impl ConnectorBuilder {
    /// Sets the route's name in messages. The default is its path.
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.title = Some(title.into());
        self
    }

    /// Sets what pages call the key or the account, such as "Tracker API key".
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }

    /// Sets the page at which people get their key, or learn about the account.
    pub fn help_url(mut self, url: impl Into<String>) -> Self {
        self.help_url = Some(url.into());
        self
    }

    /// Sets the header whose whole value is the credential. Without one it is a bearer token.
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = Some(name);
        self
    }

    /// Sets the public URL of the [`SignIn`](crate::sign_in::SignIn) whose pages let people connect.
    pub fn public_url(mut self, url: &str) -> Self {
        self.public_url = Some(url.trim_end_matches('/').to_owned());
        self
    }

    /// Sets the tool definitions that are listed to a caller who has not connected. The default is
    /// none.
    pub fn tools(mut self, definitions: Vec<Value>) -> Self {
        self.tools = definitions;
        self
    }

    /// Makes a connector that refreshes no token, for a program that only examines a gate.
    pub fn read_only(mut self) -> Self {
        self.is_read_only = true;
        self
    }

    /// Builds the connector, without using the network. `store` needs its
    /// [secret](RecordStore::secret).
    ///
    /// # Errors
    ///
    /// Fails if a URL, a scope or the label is invalid, or if OAuth lacks a public URL or a way to
    /// find its endpoints. The error names the setting.
    pub fn build(self, store: &RecordStore) -> Result<Connector, ConfigError> {
        if self.label.as_ref().is_some_and(|it| it.trim().is_empty()) {
            let message = "label is empty: write one, or leave the key out";
            return Err(ConfigError::new("label", message));
        }
        let help_url = self.help_url.as_deref().map(parse_help_url).transpose()?;
        let route = self.route.trim_end_matches('/').to_owned();
        let mut binding = json!([self.target]);
        let mut oauth = None;
        if let Some(settings) = self.oauth {
            let Some(public_url) = &self.public_url else {
                let message = "people authorize the gateway from its pages: add [sign_in], and let the route accept its source";
                return Err(ConfigError::new("kind", message));
            };
            let client_id = settings.client.as_ref().map(|client| &client.id);
            let issuer = settings.issuer.as_deref();
            binding = json!([
                self.target,
                issuer.map(|url| url.trim_end_matches('/')),
                settings.token_endpoint,
                client_id
            ]);
            oauth = Some(ThirdParty::new(settings, public_url, &route)?);
        }
        Ok(Connector(Arc::new(Settings {
            binding: digest(&binding.to_string()),
            title: self.title.unwrap_or(self.route),
            route,
            label: self.label,
            help_url,
            header: self.header,
            public_url: self.public_url,
            oauth,
            tools: self.tools,
            is_read_only: self.is_read_only,
            store: store.clone(),
            records: store.collection(),
        })))
    }

    pub(super) fn new(route: &str, target: &str, oauth: Option<OAuthSettings>) -> Self {
        Self {
            route: route.to_owned(),
            target: target.to_owned(),
            oauth,
            title: None,
            label: None,
            help_url: None,
            header: None,
            public_url: None,
            tools: Vec::new(),
            is_read_only: false,
        }
    }
}

fn parse_help_url(text: &str) -> Result<Url, ConfigError> {
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(ConfigError::new(
            "help_url",
            "help_url must look like https://tracker.example.com/settings/keys",
        )),
    }
}
