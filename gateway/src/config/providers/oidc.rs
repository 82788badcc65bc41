//! `[[oidc]]`.

use schemars::JsonSchema;
use std::collections::BTreeMap;
use std::path::PathBuf;

use seatgate::{ClientAuth, Validation};
use serde::Deserialize;

use super::common::provider_table;
use crate::config::HumanDuration;

provider_table! {
    pub struct Oidc {
        /// What rules and `accept` call this source.
        #[serde(default = "default_name")]
        name: String,
        /// The `iss` of its tokens, to the letter.
        issuer: String,
        /// Takes the spelling from the discovery document.
        #[serde(default)]
        adopt_issuer: bool,
        /// How tokens are checked.
        #[serde(default)]
        #[schemars(with = "ValidationName")]
        validate: Validation,
        /// Where its metadata is.
        discovery_url: Option<String>,
        /// Where its keys are.
        jwks_url: Option<String>,
        /// Its keys, in a file.
        jwks_file: Option<PathBuf>,
        /// How often keys are fetched.
        jwks_refresh: Option<HumanDuration>,
        /// A token with which to fetch its documents.
        bearer_file: Option<PathBuf>,
        /// The variable that stands in for `bearer_file`.
        bearer_env: Option<String>,
        /// Its RFC 7662 endpoint.
        introspection_url: Option<String>,
        /// The client that introspects.
        client_id: Option<String>,
        /// Its secret.
        client_secret_file: Option<PathBuf>,
        /// The variable that stands in for `client_secret_file`.
        client_secret_env: Option<String>,
        /// How the secret is sent.
        #[schemars(with = "Option<ClientAuthName>")]
        client_auth: Option<ClientAuth>,
        /// The claim that holds the user id.
        user_claim: Option<ClaimNames>,
        /// The claim that holds the lasting id.
        subject_claim: Option<String>,
        /// The claim that holds the audience.
        audience_claim: Option<String>,
        /// The claims that hold groups.
        groups_claim: Option<ClaimNames>,
        /// The claims that hold scopes.
        scope_claim: Option<ClaimNames>,
        /// Each claim must equal, or list, its value.
        #[schemars(with = "Option<BTreeMap<String, serde_json::Value>>")]
        require_claims: Option<BTreeMap<String, toml::Value>>,
        /// Clients whose tokens stand for themselves.
        #[serde(default)]
        service_clients: Vec<String>,
        /// Trusts `email` without `email_verified`.
        #[serde(default)]
        assume_email_verified: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write a claim's name in quotes, or a list of them"
)]
pub enum ClaimNames {
    One(String),
    Several(Vec<String>),
}

impl ClaimNames {
    pub fn names(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Several(names) => names,
        }
    }
}

fn default_name() -> String {
    "oidc".to_owned()
}

/// The schema of [`Validation`].
#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase", description = "")]
#[expect(dead_code)]
enum ValidationName {
    Auto,
    Jwt,
    Introspect,
}

/// The schema of [`ClientAuth`].
#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase", description = "")]
#[expect(dead_code)]
enum ClientAuthName {
    Basic,
    Form,
}
