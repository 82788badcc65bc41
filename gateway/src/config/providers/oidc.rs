//! The keys of `[[oidc]]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use seatgate::{ClientAuth, Validation};
use serde::Deserialize;

use super::common::provider_table;
use crate::config::HumanDuration;

provider_table! {
    pub struct Oidc {
        /// What rules and `accept` call this source.
        #[serde(default = "default_name")]
        name: String,
        /// The exact `iss` of the issuer's tokens.
        issuer: String,
        /// Takes the issuer's spelling from its discovery document.
        #[serde(default)]
        adopt_issuer: bool,
        /// How tokens are checked.
        #[serde(default)]
        #[schemars(with = "ValidationName")]
        validate: Validation,
        /// The URL of the issuer's discovery document.
        discovery_url: Option<String>,
        /// The URL of the issuer's keys.
        jwks_url: Option<String>,
        /// The file that holds the issuer's keys.
        jwks_file: Option<PathBuf>,
        /// How often keys are fetched.
        jwks_refresh: Option<HumanDuration>,
        /// The file of a token with which to fetch the issuer's documents.
        bearer_file: Option<PathBuf>,
        /// The variable that stands in for `bearer_file`.
        bearer_env: Option<String>,
        /// The issuer's RFC 7662 introspection endpoint.
        introspection_url: Option<String>,
        /// The client id with which the gateway introspects tokens.
        client_id: Option<String>,
        /// The file that holds that client's secret.
        client_secret_file: Option<PathBuf>,
        /// The variable that stands in for `client_secret_file`.
        client_secret_env: Option<String>,
        /// How the client's secret is sent.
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
        /// Accepts the issuer's ID-JAG assertions at the token endpoint.
        #[serde(default)]
        identity_assertions: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "write a claim's name in quotes, or a list of them"
)]
/// One claim's name, or a list of them.
pub enum ClaimNames {
    One(String),
    Several(Vec<String>),
}

impl ClaimNames {
    /// Returns the names in the order in which they were written.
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
