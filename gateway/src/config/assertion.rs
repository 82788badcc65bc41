//! The keys of `[assertion]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::HumanDuration;

/// The signed identity, for routes with `assertion = true`.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Assertion {
    /// How long an assertion is valid.
    pub lifetime: Option<HumanDuration>,
    /// The file of a secret for assertions alone, in place of the gateway's.
    pub secret_file: Option<PathBuf>,
    /// The variable that stands in for `secret_file`.
    pub secret_env: Option<String>,
    /// A secret whose key is published too, during a rotation.
    pub overlap_secret_file: Option<PathBuf>,
    /// The variable that stands in for `overlap_secret_file`.
    pub overlap_secret_env: Option<String>,
}
