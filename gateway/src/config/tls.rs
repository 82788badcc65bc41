//! The keys of `[tls]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// The certificate with which the gateway serves HTTPS.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificate chain, as PEM.
    pub cert_file: PathBuf,
    /// The certificate's private key, as PEM.
    pub key_file: Option<PathBuf>,
    /// The variable that stands in for `key_file`.
    pub key_env: Option<String>,
}
