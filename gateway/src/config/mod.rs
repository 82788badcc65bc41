//! The configuration file: its keys, where it is found, and its mistakes. `assemble` builds what it describes.

pub mod agents;
pub mod approvals;
pub mod assertion;
mod context;
mod files;
mod limits;
mod mistakes;
pub mod pins;
pub mod providers;
mod reuse;
pub mod route;
pub mod rule;
pub mod sensitive;
pub mod sign_in;
pub mod state;
pub mod stores;
mod suggestions;
mod tls;
pub mod upstream;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::UsageError;

pub use crate::secrets::Secret;
pub use context::{Context, Purpose};
pub use files::Files;
pub use limits::{ConnectionLimits, Limits};
pub use reuse::Reused;
pub use route::Route;
pub use tls::Tls;
pub use values::{ByteSize, HumanDuration};

/// Where `seatgate dev` keeps its files.
pub const DEV_DIR: &str = ".seatgate";
/// The usual name of the configuration's file.
pub const FILE_NAME: &str = "seatgate.toml";

/// The gateway's configuration.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The address and port to serve on.
    #[serde(default = "default_listen", deserialize_with = "values::address")]
    #[schemars(with = "String")]
    pub listen: SocketAddr,
    /// The URL at which clients reach the gateway, without a route's path.
    pub public_url: Option<String>,
    /// The address and port for probes and metrics.
    #[serde(default, deserialize_with = "values::some_address")]
    #[schemars(with = "Option<String>")]
    pub admin_listen: Option<SocketAddr>,
    /// The certificate with which the gateway serves HTTPS.
    pub tls: Option<Tls>,
    /// Host names to serve, beside that of `public_url`.
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    /// Origins whose pages may call.
    #[serde(default)]
    pub allowed_origins: Vec<String>,
    /// Peers whose `Forwarded` and `X-Forwarded-*` headers are believed.
    #[serde(default)]
    pub trusted_proxies: Vec<String>,
    /// Headers that may carry the token in place of `Authorization`.
    #[serde(default)]
    pub token_headers: Vec<String>,
    /// The file of the secret that protects sessions, tasks, grants and assertions. Replicas share it.
    pub secret_file: Option<PathBuf>,
    /// The variable that stands in for `secret_file`.
    pub secret_env: Option<String>,
    /// Whether equal names at different sources are the same person.
    #[serde(default)]
    pub shared_names: bool,
    /// The file of a second secret, which is still accepted during a rotation.
    pub previous_secret_file: Option<PathBuf>,
    /// The variable that stands in for `previous_secret_file`.
    pub previous_secret_env: Option<String>,
    /// User ids that are always refused.
    #[serde(default)]
    pub deny_users: Vec<String>,
    /// Where all state is kept: a folder, or "redis". A store's own key overrides it.
    pub state: Option<String>,
    /// Where the first holder of each user id is recorded: a file, "graph", "redis" or "off".
    pub user_pins: Option<String>,
    /// Where `seatgate user block` keeps its list: a file, "redis" or "off".
    pub user_blocks: Option<String>,
    /// The source that gets tokens of no known shape.
    pub opaque_tokens: Option<String>,
    /// An MCP endpoint, and the server behind it.
    #[serde(default)]
    pub route: Vec<Route>,
    /// An OAuth or OpenID Connect issuer.
    #[serde(default)]
    pub oidc: Vec<providers::Oidc>,
    /// The source that accepts GitLab tokens.
    pub gitlab: Option<providers::Forge>,
    /// The source that accepts GitHub tokens.
    pub github: Option<providers::Forge>,
    /// One fixed token, on loopback only.
    pub local_bearer: Option<providers::LocalBearer>,
    /// Lets people sign in from any client with only the URL.
    pub sign_in: Option<sign_in::SignIn>,
    /// The source that gives each agent a token of its own.
    pub seats: Option<stores::Seats>,
    /// Lets callers make delegated tokens, and people make tokens for their agents.
    pub agents: Option<agents::Agents>,
    /// The Redis in which replicas share state.
    pub redis: Option<stores::Redis>,
    /// The identity graph.
    pub graph: Option<stores::Graph>,
    /// The signed identity, for routes with `assertion = true`.
    pub assertion: Option<assertion::Assertion>,
    /// How calls wait for approval.
    pub approvals: Option<approvals::Approvals>,
    /// The audit trail, which has one line for each decision.
    pub audit: Option<stores::Audit>,
    /// Bounds on requests and connections.
    #[serde(default)]
    pub limits: Limits,
}

impl Config {
    /// Returns the URL at which clients reach the gateway, without a final slash.
    pub fn public_url(&self) -> String {
        if let Some(url) = &self.public_url {
            return url.trim().trim_end_matches('/').to_owned();
        }
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.listen)
    }

    /// Whether the configuration names a secret. If not, the gateway makes its own.
    pub fn has_secret(&self) -> bool {
        self.secret_file.is_some() || self.secret_env.is_some()
    }

    /// Returns the URL at which clients call `route`.
    pub fn resource_url(&self, route: &Route) -> String {
        self.public_url() + route.path.trim_end_matches('/')
    }

    /// Returns the audiences of which an OAuth token must name one to enter `route`.
    pub fn audiences(&self, route: &Route) -> Vec<String> {
        route
            .audiences
            .clone()
            .unwrap_or_else(|| vec![self.resource_url(route)])
    }
}

/// The `--config` flag that most commands take.
#[derive(Clone, Debug, clap::Args)]
pub struct ConfigFlag {
    /// The configuration [default: seatgate.toml, else .seatgate/seatgate.toml, else Memory Core's NEO_* variables]
    #[arg(
        long,
        short,
        global = true,
        env = "SEATGATE_CONFIG",
        value_name = "FILE"
    )]
    pub config: Option<PathBuf>,
}

impl ConfigFlag {
    /// Finds the configuration and parses it. The context resolves its paths and secrets, and places errors.
    ///
    /// # Errors
    ///
    /// Fails if there is none, if it cannot be read or parsed, or if its `state` is refused.
    pub fn load(&self, purpose: Purpose) -> Result<(Config, Context), UsageError> {
        let cx = match self.file() {
            Some(file) => Context::of_file(file, purpose)?,
            None => Context::of_environment(environment_text()?, purpose),
        };
        cx.into_config()
    }

    /// Returns the configuration's file, or `None` if it has to come from the environment.
    pub fn file(&self) -> Option<PathBuf> {
        if self.config.is_some() {
            return self.config.clone();
        }
        let usual = [PathBuf::from(FILE_NAME), Path::new(DEV_DIR).join(FILE_NAME)];
        usual.into_iter().find(|path| path.exists())
    }

    /// Returns the configuration's [identity](Context::identity) without reading its file.
    ///
    /// # Errors
    ///
    /// Fails if there is no configuration.
    pub fn identity(&self) -> Result<String, UsageError> {
        let cx = match self.file() {
            Some(file) => Context::of_text(file, String::new(), Purpose::Check),
            None => Context::of_environment(environment_text()?, Purpose::Check),
        };
        Ok(cx.identity())
    }
}

/// Writes the configuration that Memory Core's variables describe as TOML.
fn environment_text() -> Result<String, UsageError> {
    providers::from_environment()?.ok_or_else(|| {
        UsageError::new(
            "no configuration was found: pass --config FILE, write seatgate.toml, set \
             SEATGATE_UPSTREAM beside Memory Core's NEO_* variables, or try `seatgate dev`",
        )
    })
}

fn default_listen() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], 8080))
}
