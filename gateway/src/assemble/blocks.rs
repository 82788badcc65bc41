//! Opens the store of blocked users.

use seatgate::UserBlocks;

use super::location::Location;
use crate::config::{Config, Context, state};
use crate::error::UsageError;

/// Opens the user blocks, or returns `None` if they are off. A reload keeps the gateway's copy of them while their
/// place stays the same.
///
/// # Errors
///
/// Fails if the configuration names no usable place for them.
pub fn open(config: &Config, cx: &mut Context) -> Result<Option<UserBlocks>, UsageError> {
    let Some(place) = state::blocks(config, cx)? else {
        return Ok(None);
    };
    let missing = "there is no Redis to keep user blocks in: add [redis]";
    let location = Location::of(place, "user_blocks", missing, config, cx)?;
    let blocks = cx.parts.keep(location, |location| match location {
        Location::File(file) => UserBlocks::file(file),
        Location::Redis(redis) => UserBlocks::in_redis(redis),
    });
    Ok(Some(blocks.get()))
}
