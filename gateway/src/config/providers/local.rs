//! The keys of `[local_bearer]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// One fixed token, which is accepted on loopback only.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LocalBearer {
    /// The file that holds the token.
    pub token_file: Option<PathBuf>,
    /// The variable that stands in for `token_file`.
    pub token_env: Option<String>,
    /// The user id of the token's holder.
    pub user: Option<String>,
    /// The text that is put before the user id.
    #[serde(default)]
    pub user_prefix: String,
}
