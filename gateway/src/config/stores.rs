//! The keys of `[seats]`, `[redis]`, `[graph]` and `[audit]`.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use seatgate::graph::Seed;
use serde::Deserialize;

use super::{Context, HumanDuration, Purpose, Secret};
use crate::error::UsageError;

/// The source that gives each agent a token of its own.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Seats {
    /// The name of this deployment.
    pub plane: String,
    /// Where the registry is kept: a file, or "redis".
    pub registry: Option<PathBuf>,
    /// Where token files are written.
    pub tokens_dir: PathBuf,
    /// Allows each seat one live session.
    pub single_session: bool,
    /// How long an idle session holds its seat.
    pub session_lease: Option<HumanDuration>,
    /// The text that is put before each seat's name to make its user id.
    pub user_prefix: String,
    /// How long the gateway's copy of the registry is trusted while the store does not answer.
    pub stale_grace: Option<HumanDuration>,
}

impl Default for Seats {
    fn default() -> Self {
        Self {
            plane: "local".into(),
            registry: None,
            tokens_dir: "tokens".into(),
            single_session: false,
            session_lease: None,
            user_prefix: String::new(),
            stale_grace: None,
        }
    }
}

/// The Redis in which replicas share state.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Redis {
    /// The server's `redis://` or `rediss://` URL.
    #[schemars(with = "Option<String>")]
    pub url: Option<Secret>,
    /// The file that holds the URL, for a URL with a password in it.
    pub url_file: Option<PathBuf>,
    /// The variable that stands in for `url_file`.
    pub url_env: Option<String>,
    /// The file that holds the password.
    pub password_file: Option<PathBuf>,
    /// The variable that stands in for `password_file`.
    pub password_env: Option<String>,
    /// The sentinels' URLs.
    #[schemars(with = "Option<Vec<String>>")]
    pub sentinels: Option<Vec<Secret>>,
    /// The primary's name at the sentinels.
    pub sentinel_name: Option<String>,
    /// The file that holds the sentinels' own password.
    pub sentinel_password_file: Option<PathBuf>,
    /// The variable that stands in for `sentinel_password_file`.
    pub sentinel_password_env: Option<String>,
    /// The authorities to trust, as PEM.
    pub ca_file: Option<PathBuf>,
    /// What every key begins with.
    pub key_prefix: Option<String>,
    /// How long to wait for one answer from Redis.
    pub timeout: Option<HumanDuration>,
}

/// The identity graph.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Graph {
    /// The graph's SQLite file.
    pub path: Option<PathBuf>,
    /// The sources whose callers get a node at their first request.
    #[serde(default)]
    pub auto_provision: Vec<String>,
}

/// The audit trail.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Audit {
    /// A file, or "-" for stdout.
    pub path: PathBuf,
    /// Globs for the top-level keys of the arguments to record.
    #[serde(default)]
    pub arguments: Vec<String>,
}

/// Reads the file of `identity seed` as a configuration is read, so that its errors have a line
/// too.
///
/// # Errors
///
/// Fails if the file cannot be read or parsed.
pub fn read_seed(file: &Path) -> Result<Seed, UsageError> {
    Context::of_file(file.to_owned(), Purpose::Check)?.parse()
}
