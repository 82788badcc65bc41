//! `[local_bearer]`.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LocalBearer {
    pub token_file: Option<PathBuf>,
    pub token_env: Option<String>,
    pub user: Option<String>,
    #[serde(default)]
    pub user_prefix: String,
}
