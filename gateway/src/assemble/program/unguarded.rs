//! Lists the servers behind the gateway that take no credential, and so believe whoever can connect to them.

use secrecy::ExposeSecret;
use url::Url;

use crate::config::{Config, Context, Route};
use crate::error::UsageError;
use crate::sandbox::network::Endpoint;
use crate::sandbox::network::hosts::parse_host;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

/// A server that no stdio server may reach.
pub(super) struct Unguarded {
    pub endpoint: Endpoint,
    /// What it is, for a message.
    pub name: String,
    /// How to give it a credential.
    pub fix: &'static str,
}

/// Returns each upstream, Redis and sentinel that the gateway reaches over TCP without a credential.
pub(super) fn collect(config: &Config, cx: &mut Context) -> Result<Vec<Unguarded>, UsageError> {
    let mut found = unguarded_redis(config, cx)?;
    for route in &config.route {
        if route.upstream_socket.is_some() || has_credential(route) {
            continue;
        }
        let mut urls = vec![&route.upstream];
        if route.upstream_proxy_credentials_file.is_none()
            && route.upstream_proxy_credentials_env.is_none()
        {
            urls.extend(&route.upstream_proxy);
        }
        for url in urls {
            if let Some(endpoint) = endpoint_of(url, 80) {
                found.push(Unguarded {
                    endpoint,
                    name: format!("the upstream of {:?}", route.path),
                    fix: "give that route upstream_bearer_file, a client certificate or assertion = true",
                });
            }
        }
    }
    Ok(found)
}

/// Whether the gateway proves something to the upstream of `route` that a process could not.
fn has_credential(route: &Route) -> bool {
    let mut headers = route.upstream_header.iter();
    let has_secret_header = headers.any(|header| {
        header.value.is_none() || header.name.trim().eq_ignore_ascii_case("authorization")
    });
    has_secret_header
        || route.assertion
        || route.upstream_bearer_file.is_some()
        || route.upstream_bearer_env.is_some()
        || route.upstream_cert_file.is_some()
        || route.upstream_token.is_some()
}

fn unguarded_redis(config: &Config, cx: &mut Context) -> Result<Vec<Unguarded>, UsageError> {
    let mut found = Vec::new();
    let Some(table) = &config.redis else {
        return Ok(found);
    };
    let hidden_url = cx.secret(
        "redis.url",
        table.url_file.as_deref(),
        table.url_env.as_deref(),
    )?;
    let url = match (&table.url, &hidden_url) {
        (Some(url), _) => url.expose_secret(),
        (None, Some(url)) => url.expose_secret(),
        // Only the sentinels know where the primary is, so it is taken to be on the usual port.
        (None, None) => "redis://primary.invalid",
    };
    let has_password = table.password_file.is_some() || table.password_env.is_some();
    if !has_password
        && !has_password_in(url)
        && let Some(endpoint) = endpoint_of(url, REDIS_PORT)
    {
        found.push(Unguarded {
            endpoint,
            name: "Redis".to_owned(),
            fix: "give Redis a password and set password_file in [redis]",
        });
    }

    if table.sentinel_password_file.is_some() || table.sentinel_password_env.is_some() {
        return Ok(found);
    }
    for sentinel in table.sentinels.iter().flatten() {
        let url = sentinel.expose_secret();
        if has_password_in(url) {
            continue;
        }
        for default_port in [REDIS_PORT, SENTINEL_PORT] {
            found.extend(endpoint_of(url, default_port).map(|endpoint| Unguarded {
                endpoint,
                name: "a Redis sentinel".to_owned(),
                fix: "give the sentinels a password and set sentinel_password_file in [redis]",
            }));
        }
    }
    Ok(found)
}

fn has_password_in(url: &str) -> bool {
    Url::parse(url.trim()).is_ok_and(|url| url.password().is_some())
}

/// Returns the host and port of `url`. A URL that is not valid gives `None`, and is reported where it is used.
fn endpoint_of(url: &str, default_port: u16) -> Option<Endpoint> {
    let url = Url::parse(url.trim()).ok()?;
    Some(Endpoint {
        host: parse_host(url.host_str()?)?,
        port: url.port_or_known_default().unwrap_or(default_port),
    })
}
