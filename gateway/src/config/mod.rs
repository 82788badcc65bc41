//! The configuration file: its keys, where it is found, and its mistakes. `assemble` builds what it describes.

pub mod assertion;
mod context;
mod files;
mod limits;
mod mistakes;
pub mod pins;
pub mod providers;
pub mod route;
pub mod rule;
pub mod sign_in;
pub mod state;
pub mod stores;
mod tls;
pub mod upstream;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::UsageError;
pub use context::{Context, Purpose};
pub use files::Files;
pub use limits::{ConnectionLimits, Limits};
pub use route::Route;
pub use tls::Tls;
pub use values::{ByteSize, HumanDuration};

/// Where `seatgate dev` keeps its files.
pub const DEV_DIR: &str = ".seatgate";
pub const FILE_NAME: &str = "seatgate.toml";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default = "default_listen", deserialize_with = "values::address")]
    pub listen: SocketAddr,
    pub public_url: Option<String>,
    #[serde(default, deserialize_with = "values::some_address")]
    pub admin_listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
    #[serde(default)]
    pub allowed_hosts: Vec<String>,
    #[serde(default)]
    pub allowed_origins: Vec<String>,
    #[serde(default)]
    pub trusted_proxies: Vec<String>,
    #[serde(default)]
    pub token_headers: Vec<String>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    #[serde(default)]
    pub shared_names: bool,
    #[serde(default)]
    pub deny_users: Vec<String>,
    pub user_pins: Option<String>,
    pub opaque_tokens: Option<String>,
    #[serde(default)]
    pub route: Vec<Route>,
    #[serde(default)]
    pub oidc: Vec<providers::Oidc>,
    pub gitlab: Option<providers::Forge>,
    pub github: Option<providers::Forge>,
    pub local_bearer: Option<providers::LocalBearer>,
    pub sign_in: Option<sign_in::SignIn>,
    pub seats: Option<stores::Seats>,
    pub redis: Option<stores::Redis>,
    pub graph: Option<stores::Graph>,
    pub assertion: Option<assertion::Assertion>,
    pub audit: Option<stores::Audit>,
    #[serde(default)]
    pub limits: Limits,
}

impl Config {
    /// The URL at which clients reach the gateway, without a final slash.
    pub fn public_url(&self) -> String {
        let default = || format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.listen);
        self.public_url.as_ref().map_or_else(default, |url| url.trim().trim_end_matches('/').to_owned())
    }

    pub fn resource_url(&self, route: &Route) -> String {
        self.public_url() + route.path.trim_end_matches('/')
    }

    pub fn audiences(&self, route: &Route) -> Vec<String> {
        route.audiences.clone().unwrap_or_else(|| vec![self.resource_url(route)])
    }
}

/// The `--config` flag that most commands take.
#[derive(Clone, Debug, clap::Args)]
pub struct ConfigFlag {
    /// The configuration [default: seatgate.toml, else .seatgate/seatgate.toml, else Memory Core's NEO_* variables]
    #[arg(long, short, global = true, env = "SEATGATE_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl ConfigFlag {
    /// Finds the configuration and parses it. The context resolves its paths and secrets, and places errors.
    pub fn load(&self, purpose: Purpose) -> Result<(Config, Context), UsageError> {
        let usual = [PathBuf::from(FILE_NAME), Path::new(DEV_DIR).join(FILE_NAME)];
        let cx = match self.config.clone().or_else(|| usual.into_iter().find(|path| path.exists())) {
            Some(path) => Context::of_file(path, purpose)?,
            None => {
                let text = providers::from_environment()?.ok_or_else(|| {
                    UsageError::new(
                        "no configuration was found: pass --config FILE, write seatgate.toml, set \
                         SEATGATE_UPSTREAM beside Memory Core's NEO_* variables, or try `seatgate dev`",
                    )
                })?;
                Context::of_environment(text, purpose)
            }
        };
        Ok((cx.parse()?, cx))
    }
}

fn default_listen() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], 8080))
}
