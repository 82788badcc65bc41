//! Builds a route's rate limits.

use seatgate::{ConfigError, RateLimit, RateLimitLayer};

use super::redis::redis;
use crate::config::rule::Limit;
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Builds the limits of `config.route[index]`, if it has any. A reload keeps the counts of those
/// that stay the same.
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
        let settings = (path.to_owned(), limit.clone());
        let limit = cx.parts.reuse(settings, |(_, limit)| build(limit));
        limits.push(limit.map_err(|error| cx.locate_error(&place, error))?.get());
    }
    let mut layer = RateLimitLayer::new(path, limits);
    // `explain` must not spend the caller's real allowance.
    if let Some(redis) = redis(config, cx)?
        && cx.purpose == Purpose::Run
    {
        layer = layer.shared(redis.get());
    }
    Ok(Some(layer))
}

fn build(table: &Limit) -> Result<RateLimit, ConfigError> {
    let limit = RateLimit::new(table.requests, table.per.0)?.per_tool(table.per_tool);
    match &table.tools {
        Some(globs) => limit.tools(globs),
        None => Ok(limit),
    }
}
