//! `[[route]]` and its guard.

use std::collections::BTreeMap;
use std::path::PathBuf;

use seatgate::{GuardMode, Profile};
use serde::Deserialize;

use super::rule::{Limit, Rule};
use super::upstream::{Header, Process, Token, Transport};
use crate::error::UsageError;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub path: String,
    /// Empty with `command`.
    #[serde(default)]
    pub upstream: String,
    pub transport: Option<Transport>,
    pub command: Option<Vec<String>>,
    pub process: Option<Process>,
    profile: Option<ProfileName>,
    pub map_names: Option<bool>,
    pub tenants: Option<TenantsName>,
    #[serde(default)]
    pub trust_tools: Vec<String>,
    pub accept: Option<Vec<String>>,
    pub audiences: Option<Vec<String>>,
    #[serde(default)]
    pub required_scopes: Vec<String>,
    pub advertised_scopes: Option<Vec<String>>,
    #[serde(default)]
    pub implied_scopes: BTreeMap<String, Vec<String>>,
    pub forward_groups: Option<Vec<String>>,
    #[serde(default)]
    pub assertion: bool,
    pub assertion_audience: Option<String>,
    pub upstream_bearer_file: Option<PathBuf>,
    pub upstream_bearer_env: Option<String>,
    pub upstream_ca_file: Option<PathBuf>,
    pub upstream_cert_file: Option<PathBuf>,
    pub upstream_key_file: Option<PathBuf>,
    pub upstream_socket: Option<PathBuf>,
    pub upstream_proxy: Option<String>,
    pub upstream_proxy_credentials_file: Option<PathBuf>,
    pub upstream_proxy_credentials_env: Option<String>,
    #[serde(default)]
    pub upstream_header: Vec<Header>,
    pub upstream_token: Option<Token>,
    #[serde(default)]
    pub guard: Guard,
    #[serde(default)]
    pub rule: Vec<Rule>,
    #[serde(default)]
    pub limit: Vec<Limit>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ProfileName {
    MemoryCore,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TenantsName {
    Private,
    Shared,
}

impl Route {
    pub fn profile(&self) -> Option<Profile> {
        self.profile.map(|ProfileName::MemoryCore| match self.map_names {
            Some(false) => Profile::MemoryCoreUnmapped,
            Some(true) | None => Profile::MemoryCore,
        })
    }

    /// Whether the route asks the source `name`.
    pub fn accepts(&self, name: &str) -> bool {
        self.accept.as_ref().is_none_or(|names| names.iter().any(|accepted| accepted == name))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    #[serde(with = "Mode")]
    pub mode: GuardMode,
    pub keys: Option<Vec<String>>,
    pub nested: bool,
    pub allow: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(remote = "GuardMode", rename_all = "lowercase")]
enum Mode {
    Enforce,
    Report,
    Off,
}

/// The route that `--route` names, or else the only one, with its index.
pub fn choose_route<'a>(
    routes: impl Iterator<Item = (usize, &'a Route)>,
    path: Option<&str>,
) -> Result<(usize, &'a Route), UsageError> {
    let routes: Vec<_> = routes.collect();
    let is_named = |route: &Route| {
        path.is_none_or(|path| path.trim_end_matches('/') == route.path.trim_end_matches('/'))
    };
    let mut named = routes.iter().filter(|(_, route)| is_named(route));
    match (named.next(), named.next()) {
        (Some(&only), None) => Ok(only),
        _ if routes.is_empty() => Err(UsageError::new("no [[route]] fits: add one, or check its `accept`")),
        _ => {
            let paths: Vec<&str> = routes.iter().map(|(_, route)| route.path.as_str()).collect();
            Err(UsageError::new(format!("pass --route with one of: {}", paths.join(", "))))
        }
    }
}
