//! `[assertion]`.

use std::path::PathBuf;

use serde::Deserialize;

use super::HumanDuration;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assertion {
    pub lifetime: Option<HumanDuration>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    pub overlap_secret_file: Option<PathBuf>,
    pub overlap_secret_env: Option<String>,
}
