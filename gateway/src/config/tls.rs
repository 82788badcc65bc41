//! `[tls]`.

use schemars::JsonSchema;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificate chain, as PEM.
    pub cert_file: PathBuf,
    /// Its key, as PEM.
    pub key_file: Option<PathBuf>,
    /// The variable that stands in for `key_file`.
    pub key_env: Option<String>,
}
