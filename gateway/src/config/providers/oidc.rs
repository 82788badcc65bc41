//! `[[oidc]]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use seatgate::{ClientAuth, Validation};
use serde::Deserialize;

use super::common::provider_table;
use crate::config::HumanDuration;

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
        user_claim: Option<ClaimNames>,
        subject_claim: Option<String>,
        audience_claim: Option<String>,
        groups_claim: Option<ClaimNames>,
        scope_claim: Option<ClaimNames>,
        require_claims: Option<BTreeMap<String, toml::Value>>,
        #[serde(default)]
        service_clients: Vec<String>,
        #[serde(default)]
        assume_email_verified: bool,
    }
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "write a claim's name in quotes, or a list of them")]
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
