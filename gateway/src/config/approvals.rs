//! The keys of `[approvals]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::HumanDuration;

/// How calls wait for approval.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Approvals {
    /// The time from a call's first attempt within which it must be allowed and repeated.
    pub ttl: Option<HumanDuration>,
    /// The file of a URL that is told of each new request.
    pub webhook_url_file: Option<PathBuf>,
    /// The variable that stands in for `webhook_url_file`.
    pub webhook_url_env: Option<String>,
}
