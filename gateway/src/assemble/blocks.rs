//! The store of blocked users.

use std::path::Path;

use seatgate::UserBlocks;

use super::redis::redis;
use crate::config::stores::Redis;
use crate::config::{Config, Context, state};
use crate::error::UsageError;

const KEY: &str = "user_blocks";

/// `None` if they are off. A reload keeps the copy while their place stays the same.
pub fn open(config: &Config, cx: &mut Context) -> Result<Option<UserBlocks>, UsageError> {
    let usual = state::path("blocks.json", cx);
    let file = match config.user_blocks.as_deref().map(str::trim) {
        Some("off") => return Ok(None),
        None if config.redis.is_none() => Some(usual),
        // Adding a table must not silently let everyone back in.
        None if usual.exists() => {
            let fix = r#"set user_blocks to that file, or to "redis" between `seatgate backup` and `restore`"#;
            return Err(cx.error(
                KEY,
                format!(
                    "[redis] would take over from {} without its blocks: {fix}",
                    usual.display()
                ),
            ));
        }
        None | Some("redis") => None,
        Some(path) if path.contains(['.', '/']) && !path.contains("://") => {
            Some(cx.path(Path::new(path)))
        }
        Some(_) => {
            return Err(cx.error(
                KEY,
                r#"user_blocks is a file such as "blocks.json", or "redis" or "off""#,
            ));
        }
    };
    let settings = config
        .redis
        .as_ref()
        .filter(|_| file.is_none())
        .map(Redis::key);
    cx.reuse((&file, settings), |cx| match &file {
        Some(file) => Ok(Some(UserBlocks::file(file))),
        None => {
            let missing = "there is no Redis to keep user blocks in: add [redis]";
            Ok(Some(UserBlocks::in_redis(
                &redis(config, cx)?.ok_or_else(|| cx.error(KEY, missing))?,
            )))
        }
    })
}
