//! `[[route]]` and its guard.

use std::collections::BTreeMap;
use std::path::PathBuf;

use seatgate::{AntiSpoofLayer, ConfigError, GateBuilder, GuardMode, Profile, Tenants};
use serde::Deserialize;

use super::{Config, Context, UsageError, authorize};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub path: String,
    pub upstream: String,
    profile: Option<ProfileName>,
    pub(super) map_names: Option<bool>,
    tenants: Option<TenantsName>,
    #[serde(default)]
    trust_tools: Vec<String>,
    pub accept: Option<Vec<String>>,
    pub audiences: Option<Vec<String>>,
    #[serde(default)]
    pub required_scopes: Vec<String>,
    pub advertised_scopes: Option<Vec<String>>,
    #[serde(default)]
    pub implied_scopes: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub assertion: bool,
    pub assertion_audience: Option<String>,
    pub upstream_bearer_file: Option<PathBuf>,
    pub upstream_bearer_env: Option<String>,
    pub upstream_ca_file: Option<PathBuf>,
    #[serde(default)]
    pub guard: Guard,
    #[serde(default)]
    pub rule: Vec<authorize::Rule>,
    #[serde(default)]
    pub limit: Vec<authorize::Limit>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ProfileName {
    MemoryCore,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum TenantsName {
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
    mode: GuardMode,
    keys: Option<Vec<String>>,
    nested: bool,
    allow: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
#[serde(remote = "GuardMode", rename_all = "lowercase")]
enum Mode {
    Enforce,
    Report,
    Off,
}

impl Guard {
    pub fn layer(&self) -> Result<AntiSpoofLayer, ConfigError> {
        let guard = self.keys.as_ref().map_or_else(|| Ok(AntiSpoofLayer::default()), AntiSpoofLayer::new)?;
        self.allow.iter().try_fold(guard.mode(self.mode).nested(self.nested), |guard, (tool, keys)| {
            guard.allow(tool, keys)
        })
    }
}

/// Adds these settings to the gate of `config.route[index]`.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    index: usize,
    _cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let route = &config.route[index];
    let gate = gate.trust_tools(&route.trust_tools);
    Ok(match route.tenants {
        Some(TenantsName::Private) => gate.tenants(Tenants::Private),
        Some(TenantsName::Shared) => gate.tenants(Tenants::Shared),
        None => gate,
    })
}
