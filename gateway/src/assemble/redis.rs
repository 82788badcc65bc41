//! The connection to Redis.

use secrecy::ExposeSecret;

use crate::config::stores::Redis;
use crate::config::{Config, Context, HumanDuration};
use crate::error::UsageError;

/// The one connection that everything in this configuration shares, if it has a `[redis]`.
pub fn redis(config: &Config, cx: &mut Context) -> Result<Option<seatgate::Redis>, UsageError> {
    config
        .redis
        .as_ref()
        .map(|redis| cx.reuse(redis.key(), |cx| connection(redis, cx)))
        .transpose()
}

fn connection(table: &Redis, cx: &mut Context) -> Result<seatgate::Redis, UsageError> {
    let hidden = cx.secret(
        "redis.url",
        table.url_file.as_deref(),
        table.url_env.as_deref(),
    )?;
    let mut redis = match (&table.url, &hidden) {
        (Some(url), None) | (None, Some(url)) => seatgate::Redis::builder(url.expose_secret()),
        (None, None) if let Some(first) = table.sentinels.iter().flatten().next() => {
            let is_tls = first.expose_secret().trim().starts_with("rediss:");
            seatgate::Redis::builder(if is_tls {
                "rediss://primary"
            } else {
                "redis://primary"
            })
        }
        _ => {
            return Err(cx.error(
                "redis.url",
                "give exactly one of url, url_file and url_env, or sentinels",
            ));
        }
    };
    if table.sentinels.is_some() || table.sentinel_name.is_some() {
        let urls = table
            .sentinels
            .iter()
            .flatten()
            .map(ExposeSecret::expose_secret);
        redis = redis.sentinels(table.sentinel_name.as_deref().unwrap_or_default(), urls);
    }
    let file = table.sentinel_password_file.as_deref();
    let env = table.sentinel_password_env.as_deref();
    if let Some(password) = cx.secret("redis.sentinel_password", file, env)? {
        redis = redis.sentinel_password(password.expose_secret());
    }
    let password = cx.secret(
        "redis.password",
        table.password_file.as_deref(),
        table.password_env.as_deref(),
    )?;
    if let Some(password) = password {
        redis = redis.password(password.expose_secret());
    }
    if let Some(file) = &table.ca_file {
        redis = redis.ca_pem(cx.text("redis.ca_file", file)?);
    }
    if let Some(prefix) = &table.key_prefix {
        redis = redis.key_prefix(prefix);
    }
    if let Some(HumanDuration(timeout)) = table.timeout {
        redis = redis.timeout(timeout);
    }
    redis
        .build()
        .map_err(|error| cx.locate_error("redis", error))
}
