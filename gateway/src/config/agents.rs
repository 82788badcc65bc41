//! The keys of `[agents]`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::HumanDuration;

/// Lets callers make delegated tokens, and people make tokens for their agents.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Agents {
    /// The longest lifetime of a token that a person makes for an agent.
    max_ttl: Option<HumanDuration>,
}

impl Agents {
    /// Returns `max_ttl`, or its default of 90 days.
    pub fn max_ttl(&self) -> Duration {
        let default = Duration::from_secs(90 * 24 * 60 * 60);
        self.max_ttl.map_or(default, |time| time.0)
    }
}
