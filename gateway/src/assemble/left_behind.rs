//! Refuses a `state` that would leave data behind in Redis or in the identity graph.
//!
//! Files that would be left behind are found when the configuration is loaded. These places have to be asked.

use std::collections::HashSet;

use seatgate::seat::{Registry, SeatError};
use seatgate::sign_in::Grants;
use seatgate::store::RecordStore;
use seatgate::{Redis, UserBlocks, UserPins};

use super::redis::redis;
use super::{graph, pins};
use crate::config::state::{self, Place};
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Checks that no store which `state` has moved still has data in Redis or in the graph.
///
/// # Errors
///
/// Fails if one has. It also fails if Redis cannot be asked while the new folder is still empty.
pub async fn check(config: &Config, cx: &Context) -> Result<(), UsageError> {
    if config.state.is_none() {
        return Ok(());
    }
    let cx = &mut cx.for_purpose(Purpose::Check);
    if state::records(config, cx) == Place::Redis {
        return check_graph(config, cx).await;
    }
    let Some(redis) = redis(config, cx)? else {
        return Ok(());
    };
    let message = match stores_with_data(&redis, config).await {
        Ok(stores) if stores.is_empty() => return Ok(()),
        Ok(stores) => format!(
            "state would leave data behind: Redis holds {}.\nTo move: without this `state`, stop the gateway and \
             run `seatgate backup FILE`. Then set `state`, run `seatgate restore FILE`, and delete the keys in \
             Redis or choose another key_prefix.",
            stores.join(", ")
        ),
        // An outage of Redis must not keep a gateway from starting that has been using the folder.
        Err(_) if state::is_folder_in_use(config, cx) => return Ok(()),
        Err(error) => {
            format!("cannot tell whether state would leave data behind in Redis: {error}")
        }
    };
    Err(cx.error("state", message))
}

/// Lists the stores that have no key of their own and have data in Redis, each with the key that would keep it there.
async fn stores_with_data(redis: &Redis, config: &Config) -> anyhow::Result<Vec<&'static str>> {
    let mut stores = Vec::new();
    if let Some(table) = &config.seats
        && table.registry.is_none()
    {
        match Registry::redis(redis, &table.plane)?.list().await {
            Ok(_) => stores.push(r#"seats (registry = "redis" would keep them there)"#),
            Err(SeatError::NoRegistry(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    if config.sign_in.as_ref().is_some_and(|it| it.store.is_none())
        && !Grants::in_redis(redis).list().await?.is_empty()
    {
        stores.push(r#"grants (store = "redis" would keep them there)"#);
    }
    if config.user_blocks.is_none() {
        let blocks = UserBlocks::in_redis(redis).list().await?;
        if blocks.iter().any(|block| block.in_force) {
            stores.push(r#"user blocks (user_blocks = "redis" would keep them there)"#);
        }
    }
    if config.user_pins.is_none() && !UserPins::in_redis(redis).accounts().await?.is_empty() {
        stores.push(r#"user pins (user_pins = "redis" would keep them there)"#);
    }
    if !RecordStore::in_redis(redis).backup().await?.is_empty() {
        stores.push("records");
    }
    Ok(stores)
}

/// With `state = "redis"`, checks that Redis has every pin that the graph held until then.
async fn check_graph(config: &Config, cx: &mut Context) -> Result<(), UsageError> {
    if config.graph.is_none() || config.user_pins.is_some() {
        return Ok(());
    }
    let Some(in_redis) = pins::open(config, cx)? else {
        return Ok(());
    };
    let graph = graph::open(config, cx)?;
    // While either cannot be read, no new name is pinned anyway.
    let (Ok(old), Ok(new)) = (
        UserPins::in_graph(&graph).accounts().await,
        in_redis.accounts().await,
    ) else {
        return Ok(());
    };
    let known: HashSet<_> = new.iter().map(|it| (&it.issuer, &it.subject)).collect();
    let is_whole = old
        .iter()
        .all(|it| known.contains(&(&it.issuer, &it.subject)));
    // Once Redis has pins of its own, the graph's are out of date: some may have been lifted since the move.
    let has_own_pins = match redis(config, cx)? {
        Some(redis) => UserPins::in_redis(&redis)
            .accounts()
            .await
            .is_ok_and(|accounts| !accounts.is_empty()),
        None => false,
    };
    if is_whole || has_own_pins {
        return Ok(());
    }
    Err(cx.error(
        "state",
        "state would leave data behind: the identity graph holds user pins (user_pins = \"graph\" would keep them \
         there).\nTo move: without `state`, run `seatgate identity pins --json > FILE`. Then set `state`, and run \
         `seatgate identity pin FILE`.",
    ))
}
