//! The store of user pins.

use seatgate::{Finding, UserPins};

use super::graph;
use super::redis::redis;
use crate::config::pins::{KEY, Place, chosen, has_provider, place, without_file};
use crate::config::stores::Redis;
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// The configured pins. Under [`Purpose::Check`] they are read-only, and a missing file stays missing.
pub fn open(config: &Config, cx: &mut Context) -> Result<Option<UserPins>, UsageError> {
    let place = place(config, cx)?;
    open_at(&place, config, cx)
}

/// What `seatgate doctor` reports about the pins.
pub async fn diagnose(config: &Config, cx: &mut Context) -> Result<Vec<Finding>, UsageError> {
    let Some(pins) = open(config, cx)? else {
        let detail = if has_provider(config) {
            "off, so whoever has a name at the provider gets its data"
        } else {
            "none are kept, since the operator chooses every name"
        };
        return Ok(vec![Finding::pass("user pins", detail)]);
    };
    let mut findings = pins.diagnose().await;
    if chosen(config, cx).is_none()
        && config.graph.is_some()
        && let Some(redis) = redis(config, cx)?
        && UserPins::in_redis(&redis)
            .accounts()
            .await
            .is_ok_and(|accounts| !accounts.is_empty())
    {
        let detail = "Redis holds user pins, which are not in force now that there is a graph";
        findings.push(Finding::fail(
            "user pins",
            detail,
            r#"set user_pins = "redis""#,
        ));
    }
    Ok(findings)
}

fn open_at(
    place: &Place,
    config: &Config,
    cx: &mut Context,
) -> Result<Option<UserPins>, UsageError> {
    let graph = config
        .graph
        .as_ref()
        .map(|_| graph::path(config, cx))
        .transpose()?;
    // Its settings are part of the key, and the files that it reads are noticed by `reuse`.
    let settings = config
        .redis
        .as_ref()
        .filter(|_| *place == Place::Redis)
        .map(Redis::key);
    cx.reuse((place, graph, settings, cx.purpose), |cx| {
        let pins = match (place, cx.purpose) {
            (Place::Off, _) => return Ok(None),
            (Place::Graph, _) => return Ok(Some(UserPins::in_graph(&graph::open(config, cx)?))),
            (Place::Redis, _) => {
                let missing = "there is no Redis to keep user pins in: add [redis]";
                Ok(UserPins::in_redis(
                    &redis(config, cx)?.ok_or_else(|| cx.error(KEY, missing))?,
                ))
            }
            (Place::File(path), Purpose::Run) => UserPins::open(path),
            (Place::File(path), Purpose::Check) => UserPins::open_read_only(path),
        };
        let mut pins =
            pins.map_err(|error| cx.error(KEY, format!("{error}{}", without_file(cx))))?;
        if config.graph.is_some() {
            pins = pins.honouring(&graph::open(config, cx)?);
        }
        Ok(Some(if cx.purpose == Purpose::Check {
            pins.read_only()
        } else {
            pins
        }))
    })
}
