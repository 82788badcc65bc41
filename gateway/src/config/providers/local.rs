//! `[local_bearer]`.

use schemars::JsonSchema;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LocalBearer {
    /// The token.
    pub token_file: Option<PathBuf>,
    /// The variable that stands in for `token_file`.
    pub token_env: Option<String>,
    /// Its holder's user id.
    pub user: Option<String>,
    /// Stands before the user id.
    #[serde(default)]
    pub user_prefix: String,
}
