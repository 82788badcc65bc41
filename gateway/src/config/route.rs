//! The keys of `[[route]]` and `[route.guard]`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use seatgate::{GuardMode, Profile};
use serde::Deserialize;

use super::rule::{Effect, Limit, Rule};
use super::upstream::{Header, Process, Token, Transport};
use crate::error::UsageError;

/// An MCP endpoint, and the server behind it.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// The path at which clients call the route, such as `/mcp`.
    pub path: String,
    /// Its name on the pages that people see. By default the path.
    pub title: Option<String>,
    /// What it is for, shown to the people who may use it.
    pub description: Option<String>,
    /// The MCP server's URL. A route with `command` has none.
    #[serde(default)]
    pub upstream: String,
    /// The upstream's MCP transport.
    pub transport: Option<Transport>,
    /// A stdio server and its arguments, run for each caller.
    pub command: Option<Vec<String>>,
    /// How `command` is run.
    pub process: Option<Process>,
    /// Follows a backend's naming rules, and keeps its tenants apart.
    profile: Option<ProfileName>,
    /// With a profile: maps user ids that the backend cannot take.
    pub map_names: Option<bool>,
    /// With a profile: whether callers are kept apart.
    pub tenants: Option<TenantsName>,
    /// With a profile: tools to let through as they are called.
    #[serde(default)]
    pub trust_tools: Vec<String>,
    /// The sources whose tokens the route accepts. By default it accepts all.
    pub accept: Option<Vec<String>>,
    /// The audiences of which an OAuth token must name one. The default is the route's URL.
    pub audiences: Option<Vec<String>>,
    /// The scopes that an OAuth token must hold.
    #[serde(default)]
    pub required_scopes: Vec<String>,
    /// The scopes that clients are told to request.
    pub advertised_scopes: Option<Vec<String>>,
    /// For each scope, the other scopes that it includes.
    #[serde(default)]
    pub implied_scopes: BTreeMap<String, Vec<String>>,
    /// Globs for the groups that the upstream is told.
    pub forward_groups: Option<Vec<String>>,
    /// Sends the identity as a signed JWT too.
    #[serde(default)]
    pub assertion: bool,
    /// The assertion's `aud`. By default the upstream's URL.
    pub assertion_audience: Option<String>,
    /// The file of the bearer token that the gateway sends to the upstream.
    pub upstream_bearer_file: Option<PathBuf>,
    /// The variable that stands in for `upstream_bearer_file`.
    pub upstream_bearer_env: Option<String>,
    /// The authorities to trust for the upstream, as PEM.
    pub upstream_ca_file: Option<PathBuf>,
    /// A client certificate, as PEM.
    pub upstream_cert_file: Option<PathBuf>,
    /// The client certificate's key, as PEM.
    pub upstream_key_file: Option<PathBuf>,
    /// A Unix socket to connect to.
    pub upstream_socket: Option<PathBuf>,
    /// An HTTP proxy's URL.
    pub upstream_proxy: Option<String>,
    /// `user:password` for the proxy.
    pub upstream_proxy_credentials_file: Option<PathBuf>,
    /// The variable that stands in for `upstream_proxy_credentials_file`.
    pub upstream_proxy_credentials_env: Option<String>,
    /// Lets a connection to the upstream serve one caller after another.
    #[serde(default)]
    pub share_connections: bool,
    /// A header that the upstream always gets.
    #[serde(default)]
    pub upstream_header: Vec<Header>,
    /// The token with which the upstream acts as the caller.
    pub upstream_token: Option<Token>,
    /// The file of reviewed tools, from `seatgate tools lock`. A tool that it lacks, or that has changed, is withheld.
    pub tools_lock: Option<PathBuf>,
    /// Refuses arguments that claim an identity.
    #[serde(default)]
    pub guard: Guard,
    /// With any rule, a call needs one that allows it, and none that denies it.
    #[serde(default)]
    pub rule: Vec<Rule>,
    /// "report" forwards every call, and records what would have been denied.
    #[serde(default)]
    pub rules_mode: RulesMode,
    /// How often each caller may call.
    #[serde(default)]
    pub limit: Vec<Limit>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum ProfileName {
    MemoryCore,
    KnowledgeBase,
}

/// Whether a profile keeps its callers' data apart.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TenantsName {
    Private,
    Shared,
}

/// Whether a route's rules deny calls, or only record what they would deny.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RulesMode {
    #[default]
    Enforce,
    Report,
}

impl Route {
    /// Returns the route's rules, each with the name that the audit trail has for it.
    pub fn named_rules(&self) -> impl Iterator<Item = (String, &Rule)> {
        self.rule
            .iter()
            .zip(1..)
            .map(|(rule, place)| (rule.name.clone().unwrap_or(format!("#{place}")), rule))
    }

    /// Says why the route refuses every call, if it enforces rules and none of them is an allow rule.
    pub fn why_nothing_is_allowed(&self) -> Option<&'static str> {
        let has = |effect| self.rule.iter().any(|rule| rule.effect == effect);
        if self.rule.is_empty() || self.rules_mode == RulesMode::Report || has(Effect::Allow) {
            None
        } else if has(Effect::Approve) {
            Some(
                "an approve rule allows nothing by itself, so every call is refused and every list is empty",
            )
        } else {
            Some("its rules only deny, so every call is refused and every list is empty")
        }
    }

    /// Whether `path` is the route's path, ignoring final slashes.
    pub fn is_at(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.path.trim_end_matches('/')
    }

    /// Returns the library's profile for `profile` and `map_names`.
    pub fn profile(&self) -> Option<Profile> {
        match self.profile? {
            ProfileName::MemoryCore if self.map_names == Some(false) => {
                Some(Profile::MemoryCoreUnmapped)
            }
            ProfileName::MemoryCore => Some(Profile::MemoryCore),
            ProfileName::KnowledgeBase if self.map_names == Some(false) => {
                Some(Profile::KnowledgeBaseUnmapped)
            }
            ProfileName::KnowledgeBase => Some(Profile::KnowledgeBase),
        }
    }

    /// Whether the route accepts tokens from the source `name`.
    pub fn accepts(&self, name: &str) -> bool {
        self.accept
            .as_ref()
            .is_none_or(|names| names.iter().any(|accepted| accepted == name))
    }
}

/// The guard against arguments that claim an identity.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Guard {
    /// What happens to a call that has a guarded key.
    #[serde(deserialize_with = "Mode::deserialize")]
    #[schemars(with = "Mode")]
    pub mode: GuardMode,
    /// The guarded keys, in place of the usual ones.
    pub keys: Option<Vec<String>>,
    /// Whether keys in nested arguments are guarded too.
    pub nested: bool,
    /// For a tool, the guarded keys that it may take.
    pub allow: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(remote = "GuardMode", rename_all = "lowercase")]
enum Mode {
    Enforce,
    Report,
    Off,
}

/// Returns the one of `routes` that is at `path`, or without a path all of them. Each keeps its
/// index.
///
/// # Errors
///
/// Fails if that leaves no route.
pub fn choose_routes<'a>(
    routes: impl Iterator<Item = (usize, &'a Route)>,
    path: Option<&str>,
) -> Result<Vec<(usize, &'a Route)>, UsageError> {
    let mut routes: Vec<_> = routes.collect();
    let paths: Vec<&str> = routes
        .iter()
        .map(|(_, route)| route.path.as_str())
        .collect();
    routes.retain(|(_, route)| path.is_none_or(|path| route.is_at(path)));
    if paths.is_empty() {
        return Err(UsageError::new(
            "no [[route]] fits: add one, or check its `accept`",
        ));
    } else if routes.is_empty() {
        return Err(UsageError::new(format!(
            "there is no such route: pass --route with one of: {}",
            paths.join(", ")
        )));
    }
    Ok(routes)
}
