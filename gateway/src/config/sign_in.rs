//! `[sign_in]`.

use schemars::JsonSchema;
use std::path::PathBuf;

use serde::Deserialize;

use super::{Config, Context, HumanDuration};
use crate::error::UsageError;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    /// The source that people sign in at, if there are several.
    source: Option<String>,
    /// The application at the provider.
    pub client_id: String,
    /// Its secret.
    pub client_secret_file: Option<PathBuf>,
    /// The variable that stands in for `client_secret_file`.
    pub client_secret_env: Option<String>,
    /// What is asked of the provider.
    pub scopes: Option<Vec<String>>,
    /// Where grants are kept: a file, or "redis".
    pub store: Option<PathBuf>,
    /// How long an access token lasts.
    pub token_ttl: Option<HumanDuration>,
    /// How long a sign-in lasts.
    pub grant_ttl: Option<HumanDuration>,
    /// Redirect URIs beside loopback and the well-known clients'.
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
    /// Its client id.
    pub id: String,
    /// What the consent page calls it.
    pub name: Option<String>,
    /// Its redirect URIs.
    pub redirects: Vec<String>,
    /// Its secret, if it has one.
    pub secret_file: Option<PathBuf>,
    /// The variable that stands in for `secret_file`.
    pub secret_env: Option<String>,
}

impl SignIn {
    /// Returns whether anyone who is admitted may consent to the scope `name`.
    pub fn is_granted_by_person(&self, name: &str) -> bool {
        self.scope
            .iter()
            .any(|scope| scope.name.trim() == name && scope.granted_by == GrantedBy::Person)
    }

    /// The name of the source that people sign in at.
    pub fn source<'a>(&self, config: &'a Config, cx: &Context) -> Result<&'a str, UsageError> {
        let forges = [
            config.gitlab.as_ref().map(|_| "gitlab"),
            config.github.as_ref().map(|_| "github"),
        ];
        let all: Vec<&str> = config
            .oidc
            .iter()
            .map(|table| table.name.as_str())
            .chain(forges.into_iter().flatten())
            .collect();
        match (self.source.as_deref(), all.as_slice()) {
            (_, []) => Err(cx.error(
                "sign_in",
                "there is no provider to sign in at: add [[oidc]], [gitlab] or [github]",
            )),
            (None, [only]) => Ok(only),
            (wanted, _) => {
                (all.iter().copied().find(|name| Some(*name) == wanted)).ok_or_else(|| {
                    cx.error(
                        "sign_in.source",
                        format!("say where people sign in: set `source` to one of {all:?}"),
                    )
                })
            }
        }
    }
}
