//! `[assertion]`.

use schemars::JsonSchema;
use std::path::PathBuf;

use serde::Deserialize;

use super::HumanDuration;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Assertion {
    /// How long one is valid.
    pub lifetime: Option<HumanDuration>,
    /// Its own secret, in place of the gateway's.
    pub secret_file: Option<PathBuf>,
    /// The variable that stands in for `secret_file`.
    pub secret_env: Option<String>,
    /// A secret whose key is published too, during a rotation.
    pub overlap_secret_file: Option<PathBuf>,
    /// The variable that stands in for `overlap_secret_file`.
    pub overlap_secret_env: Option<String>,
}
