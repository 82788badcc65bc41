//! `[[route.limit]]`.

use seatgate::{ConfigError, RateLimit, RateLimitLayer};
use serde::Deserialize;

use crate::config::{Config, Context, HumanDuration, Purpose, UsageError, seats};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    tools: Option<Vec<String>>,
    requests: u32,
    per: HumanDuration,
    #[serde(default)]
    per_tool: bool,
}

/// The limits of `config.route[index]`, if it has any. A reload keeps the counts of those that stay the same.
pub(super) fn layer(
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<Option<RateLimitLayer>, UsageError> {
    let route = &config.route[index];
    if route.limit.is_empty() {
        return Ok(None);
    }
    let path = route.path.trim_end_matches('/');
    let mut limits = Vec::new();
    for (number, limit) in route.limit.iter().enumerate() {
        let place = format!("route.{index}.limit.{number}");
        limits.push(
            cx.reuse((path, limit), |cx| limit.build().map_err(|error| cx.locate_error(&place, error)))?,
        );
    }
    let layer = RateLimitLayer::new(path, limits);
    // `explain` must not spend the caller's real allowance.
    Ok(Some(match seats::redis(config, cx)?.filter(|_| cx.purpose == Purpose::Run) {
        Some(redis) => layer.shared(redis),
        None => layer,
    }))
}

impl Limit {
    fn build(&self) -> Result<RateLimit, ConfigError> {
        let limit = RateLimit::new(self.requests, self.per.0)?.per_tool(self.per_tool);
        self.tools.iter().try_fold(limit, RateLimit::tools)
    }
}
