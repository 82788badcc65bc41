//! `[redis]`.

use std::path::PathBuf;

use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::config::{Config, Context, HumanDuration, UsageError};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Redis {
    url: Option<SecretString>,
    url_file: Option<PathBuf>,
    url_env: Option<String>,
    password_file: Option<PathBuf>,
    password_env: Option<String>,
    ca_file: Option<PathBuf>,
    key_prefix: Option<String>,
    timeout: Option<HumanDuration>,
}

/// The one connection that everything in this configuration shares, if it has a `[redis]`.
pub fn redis(config: &Config, cx: &mut Context) -> Result<Option<seatgate::Redis>, UsageError> {
    config.redis.as_ref().map(|redis| cx.reuse(redis.key(), |cx| redis.connection(cx))).transpose()
}

impl Redis {
    /// Differs whenever the settings do. It holds the URL, so it is never shown.
    pub fn key(&self) -> String {
        format!("{self:?} {:?}", self.url.as_ref().map(ExposeSecret::expose_secret))
    }

    fn connection(&self, cx: &mut Context) -> Result<seatgate::Redis, UsageError> {
        let hidden = cx.secret("redis.url", self.url_file.as_deref(), self.url_env.as_deref())?;
        let mut redis = match (&self.url, &hidden) {
            (Some(url), None) | (None, Some(url)) => seatgate::Redis::builder(url.expose_secret()),
            _ => return Err(cx.error("redis.url", "give exactly one of url, url_file and url_env")),
        };
        let password =
            cx.secret("redis.password", self.password_file.as_deref(), self.password_env.as_deref())?;
        if let Some(password) = password {
            redis = redis.password(password.expose_secret());
        }
        if let Some(file) = &self.ca_file {
            redis = redis.ca_pem(cx.text("redis.ca_file", file)?);
        }
        if let Some(prefix) = &self.key_prefix {
            redis = redis.key_prefix(prefix);
        }
        if let Some(HumanDuration(timeout)) = self.timeout {
            redis = redis.timeout(timeout);
        }
        redis.build().map_err(|error| cx.locate_error("redis", error))
    }
}
