//! `[seats]`, `[redis]`, `[graph]` and `[audit]`.

use std::path::{Path, PathBuf};

use seatgate::graph::Seed;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::{Context, HumanDuration, Purpose};
use crate::error::UsageError;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Seats {
    pub plane: String,
    pub registry: PathBuf,
    pub tokens_dir: PathBuf,
    pub single_session: bool,
    pub session_lease: Option<HumanDuration>,
    pub user_prefix: String,
    pub stale_grace: Option<HumanDuration>,
}

impl Default for Seats {
    fn default() -> Self {
        Self {
            plane: "local".into(),
            registry: "registry.json".into(),
            tokens_dir: "tokens".into(),
            single_session: false,
            session_lease: None,
            user_prefix: String::new(),
            stale_grace: None,
        }
    }
}

impl Seats {
    pub fn in_redis(&self) -> bool {
        self.registry.as_os_str() == "redis"
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redis {
    pub url: Option<SecretString>,
    pub url_file: Option<PathBuf>,
    pub url_env: Option<String>,
    pub password_file: Option<PathBuf>,
    pub password_env: Option<String>,
    pub sentinels: Option<Vec<SecretString>>,
    pub sentinel_name: Option<String>,
    pub sentinel_password_file: Option<PathBuf>,
    pub sentinel_password_env: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub key_prefix: Option<String>,
    pub timeout: Option<HumanDuration>,
}

impl Redis {
    /// Differs whenever the settings do. It holds the URL, so it is never shown.
    pub fn key(&self) -> String {
        let urls = self.url.iter().chain(self.sentinels.iter().flatten());
        format!("{self:?} {:?}", urls.map(ExposeSecret::expose_secret).collect::<Vec<_>>())
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Graph {
    #[serde(default = "default_path")]
    pub path: PathBuf,
    #[serde(default)]
    pub auto_provision: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    pub path: PathBuf,
}

/// A seed file is read like a configuration, so that its errors have a line too.
pub fn read_seed(file: &Path) -> Result<Seed, UsageError> {
    Context::of_file(file.to_owned(), Purpose::Check)?.parse()
}

fn default_path() -> PathBuf {
    "graph.sqlite".into()
}
