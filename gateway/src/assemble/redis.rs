//! Builds the connection to Redis from `[redis]`.

use seatgate::ConfigError;
use secrecy::ExposeSecret;

use crate::config::stores::Redis;
use crate::config::{Config, Context, HumanDuration, Reused, Secret};
use crate::error::UsageError;

/// Returns the one connection that everything in this configuration shares, or `None` without `[redis]`.
///
/// # Errors
///
/// Fails on a mistake in `[redis]`, or a file or variable that it names and that cannot be read.
pub fn redis(
    config: &Config,
    cx: &mut Context,
) -> Result<Option<Reused<seatgate::Redis>>, UsageError> {
    let Some(table) = &config.redis else {
        return Ok(None);
    };
    let settings = RedisSettings::read(table, cx)?;
    match cx.parts.reuse(settings, RedisSettings::build) {
        Ok(redis) => Ok(Some(redis)),
        Err(error) => Err(cx.locate_error("redis", error)),
    }
}

/// What the connection is built from. A reload keeps it while these stay the same.
#[derive(PartialEq)]
struct RedisSettings {
    /// `None` if the sentinels alone say where the primary is.
    url: Option<Secret>,
    password: Option<Secret>,
    sentinels: Option<Vec<Secret>>,
    sentinel_name: Option<String>,
    sentinel_password: Option<Secret>,
    ca_pem: Option<String>,
    key_prefix: Option<String>,
    timeout: Option<HumanDuration>,
}

impl RedisSettings {
    fn read(table: &Redis, cx: &mut Context) -> Result<Self, UsageError> {
        let hidden_url = cx.secret(
            "redis.url",
            table.url_file.as_deref(),
            table.url_env.as_deref(),
        )?;
        let has_sentinels = table.sentinels.as_ref().is_some_and(|it| !it.is_empty());
        let url = match (table.url.clone(), hidden_url) {
            (Some(url), None) | (None, Some(url)) => Some(url),
            (None, None) if has_sentinels => None,
            _ => {
                return Err(cx.error(
                    "redis.url",
                    "give exactly one of url, url_file and url_env, or sentinels",
                ));
            }
        };
        Ok(Self {
            url,
            sentinels: table.sentinels.clone(),
            sentinel_name: table.sentinel_name.clone(),
            sentinel_password: cx.secret(
                "redis.sentinel_password",
                table.sentinel_password_file.as_deref(),
                table.sentinel_password_env.as_deref(),
            )?,
            password: cx.secret(
                "redis.password",
                table.password_file.as_deref(),
                table.password_env.as_deref(),
            )?,
            ca_pem: cx.optional_text("redis.ca_file", table.ca_file.as_deref())?,
            key_prefix: table.key_prefix.clone(),
            timeout: table.timeout,
        })
    }

    fn build(&self) -> Result<seatgate::Redis, ConfigError> {
        let sentinels: Vec<&str> = self
            .sentinels
            .iter()
            .flatten()
            .map(ExposeSecret::expose_secret)
            .collect();
        // Without a URL, the primary is reached with TLS if the first sentinel is.
        let url = match (&self.url, sentinels.first()) {
            (Some(url), _) => url.expose_secret(),
            (None, Some(first)) if first.trim().starts_with("rediss:") => "rediss://primary",
            (None, _) => "redis://primary",
        };
        let mut redis = seatgate::Redis::builder(url);
        if self.sentinels.is_some() || self.sentinel_name.is_some() {
            redis = redis.sentinels(self.sentinel_name.as_deref().unwrap_or_default(), sentinels);
        }
        if let Some(password) = &self.sentinel_password {
            redis = redis.sentinel_password(password.expose_secret());
        }
        if let Some(password) = &self.password {
            redis = redis.password(password.expose_secret());
        }
        if let Some(pem) = &self.ca_pem {
            redis = redis.ca_pem(pem.clone());
        }
        if let Some(prefix) = &self.key_prefix {
            redis = redis.key_prefix(prefix);
        }
        if let Some(HumanDuration(timeout)) = self.timeout {
            redis = redis.timeout(timeout);
        }
        redis.build()
    }
}
