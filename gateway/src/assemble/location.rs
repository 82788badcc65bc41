//! A store's place, with the connection that reaches it.

use std::path::PathBuf;

use super::redis::redis;
use crate::config::state::Place;
use crate::config::{Config, Context, Reused};
use crate::error::UsageError;

/// A store's file, or the connection to the Redis that holds it.
#[derive(Clone, PartialEq)]
pub enum Location {
    File(PathBuf),
    Redis(Reused<seatgate::Redis>),
}

impl Location {
    /// Resolves `place` for the store that the configuration's `key` sets.
    ///
    /// # Errors
    ///
    /// Fails if the place is Redis, and `[redis]` is wrong or missing. For the latter the message is `without_redis`.
    pub fn of(
        place: Place,
        key: &str,
        without_redis: &str,
        config: &Config,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        if let Place::File(path) = place {
            return Ok(Self::File(path));
        }
        match redis(config, cx)? {
            Some(redis) => Ok(Self::Redis(redis)),
            None => Err(cx.error(key, without_redis)),
        }
    }
}
