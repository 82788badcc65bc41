//! `[sign_in]`.

use std::path::PathBuf;

use serde::Deserialize;

use super::{Config, Context, HumanDuration};
use crate::error::UsageError;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    source: Option<String>,
    pub client_id: String,
    pub client_secret_file: Option<PathBuf>,
    pub client_secret_env: Option<String>,
    pub scopes: Option<Vec<String>>,
    pub store: Option<PathBuf>,
    pub token_ttl: Option<HumanDuration>,
    pub grant_ttl: Option<HumanDuration>,
    #[serde(default)]
    pub allow_redirects: Vec<String>,
    #[serde(default)]
    pub client_document_hosts: Vec<String>,
    #[serde(default)]
    pub client: Vec<Client>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    pub id: String,
    pub name: Option<String>,
    pub redirects: Vec<String>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
}

impl SignIn {
    /// The name of the source that people sign in at.
    pub fn source<'a>(&self, config: &'a Config, cx: &Context) -> Result<&'a str, UsageError> {
        let forges = [config.gitlab.as_ref().map(|_| "gitlab"), config.github.as_ref().map(|_| "github")];
        let all: Vec<&str> =
            config.oidc.iter().map(|table| table.name.as_str()).chain(forges.into_iter().flatten()).collect();
        match (self.source.as_deref(), all.as_slice()) {
            (_, []) => Err(
                cx.error("sign_in", "there is no provider to sign in at: add [[oidc]], [gitlab] or [github]")
            ),
            (None, [only]) => Ok(only),
            (wanted, _) => (all.iter().copied().find(|name| Some(*name) == wanted)).ok_or_else(|| {
                cx.error(
                    "sign_in.source",
                    format!("say where people sign in: set `source` to one of {all:?}"),
                )
            }),
        }
    }
}
