//! The keys of `[sign_in]`, `[[sign_in.scope]]` and `[[sign_in.client]]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Config, Context, HumanDuration};
use crate::error::UsageError;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    /// The source that people sign in at, if there are several.
    source: Option<String>,
    /// The client id of the gateway's application at the provider.
    pub client_id: String,
    /// The file that holds the application's secret.
    pub client_secret_file: Option<PathBuf>,
    /// The environment variable that holds the application's secret.
    pub client_secret_env: Option<String>,
    /// The scopes that the gateway asks of the provider at every sign-in.
    pub scopes: Option<Vec<String>>,
    /// Where grants are kept: a file, or "redis".
    pub store: Option<PathBuf>,
    /// How long tokens are still judged from memory while the store does not answer.
    pub stale_grace: Option<HumanDuration>,
    /// How long an access token lasts.
    pub token_ttl: Option<HumanDuration>,
    /// How long a client stays connected.
    pub grant_ttl: Option<HumanDuration>,
    /// How long a browser's session lasts.
    pub session_ttl: Option<HumanDuration>,
    /// How long a refresh token still works after it has been replaced.
    pub refresh_grace: Option<HumanDuration>,
    /// Redirect URIs beside loopback and the well-known clients'. A path may end in `*`.
    #[serde(default)]
    pub allow_redirects: Vec<String>,
    /// Further hosts whose client ID metadata documents are fetched.
    #[serde(default)]
    pub client_document_hosts: Vec<String>,
    /// A scope that clients may ask for, and who grants it.
    #[serde(default)]
    pub scope: Vec<Scope>,
    /// A client that cannot register.
    #[serde(default)]
    pub client: Vec<Client>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// The scope's name, as rules and `required_scopes` spell it.
    pub name: String,
    /// The text that explains the scope on the consent page.
    pub description: Option<String>,
    /// Who decides whether a client gets the scope.
    #[serde(default)]
    pub granted_by: GrantedBy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GrantedBy {
    /// The provider must give the scope to the person.
    #[default]
    Provider,
    /// Anyone who is admitted may consent to the scope.
    Person,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Client {
    /// The client's id.
    pub id: String,
    /// The client's name on the consent page.
    pub name: Option<String>,
    /// The client's redirect URIs.
    #[serde(default)]
    pub redirects: Vec<String>,
    /// The file that holds the client's secret, if it has one.
    pub secret_file: Option<PathBuf>,
    /// The environment variable that holds the client's secret.
    pub secret_env: Option<String>,
    /// The URL of the client's public keys, with which it authenticates by `private_key_jwt`.
    pub jwks_url: Option<String>,
    /// The file that holds those keys.
    pub jwks_file: Option<PathBuf>,
}

impl SignIn {
    /// Returns whether anyone who is admitted may consent to the scope `name`.
    pub fn is_granted_by_person(&self, name: &str) -> bool {
        self.scope
            .iter()
            .any(|scope| scope.name.trim() == name && scope.granted_by == GrantedBy::Person)
    }

    /// Returns the name of the source that people sign in at. It fails if there is no provider, or
    /// if `source` does not choose among several.
    pub fn source<'a>(&self, config: &'a Config, cx: &Context) -> Result<&'a str, UsageError> {
        let mut all: Vec<&str> = config
            .oidc
            .iter()
            .map(|table| table.name.as_str())
            .collect();
        if config.gitlab.is_some() {
            all.push("gitlab");
        }
        if config.github.is_some() {
            all.push("github");
        }
        if all.is_empty() {
            let message = "there is no provider to sign in at: add [[oidc]], [gitlab] or [github]";
            return Err(cx.error("sign_in", message));
        }
        let chosen = match &self.source {
            Some(wanted) => all.iter().find(|name| *name == wanted),
            None if all.len() == 1 => all.first(),
            None => None,
        };
        chosen.copied().ok_or_else(|| {
            let message = format!("say where people sign in: set `source` to one of {all:?}");
            cx.error("sign_in.source", message)
        })
    }
}
