//! A route's upstream.

use std::num::NonZeroUsize;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use seatgate::Gate;
use secrecy::ExposeSecret;

use super::{program, tls};
use crate::config::{Config, Context, Route};
use crate::error::UsageError;
use crate::upstream::Upstream;
use crate::upstream::bridge::{Bridge, Bridged, Capacity};
use crate::upstream::http::{self as over_http, Client, Via, is_settable, parse_url};
use crate::upstream::sse::Sse;

pub(super) fn build(
    config: &Config,
    index: usize,
    gate: &Gate,
    cx: &mut Context,
) -> Result<Upstream, UsageError> {
    let (route, place) = (&config.route[index], &format!("route.{index}"));
    if !route.is_bridged() {
        return http(config, route, place, cx).map(Upstream::StreamableHttp);
    }
    // A reload keeps the running servers while these stay the same.
    let variable = route.upstream_token.as_ref().map(|token| &token.env);
    let started_by = (
        &route.path,
        &route.command,
        &route.process,
        variable,
        route.profile(),
    );
    let reached_by = (
        client_key(config, route),
        &route.upstream_header,
        &route.upstream_bearer_file,
        &route.upstream_bearer_env,
    );
    let bridge = cx.reuse(
        (started_by, route.command.is_none().then_some(reached_by)),
        |cx| {
            Ok(match &route.command {
                Some(words) => Bridge::new(
                    program::build(route, words, place, cx)?,
                    capacity(route, 64, 4),
                ),
                None => Bridge::new(
                    Sse(http(config, route, place, cx)?),
                    capacity(route, 1024, 16),
                ),
            })
        },
    )?;
    Ok(Upstream::Bridged(
        Bridged {
            bridge,
            gate: gate.clone(),
            response_timeout: config.limits.response_timeout.0,
        }
        .into(),
    ))
}

fn capacity(route: &Route, max: usize, max_per_caller: usize) -> Capacity {
    let table = route.process.clone().unwrap_or_default();
    Capacity {
        idle: table.idle.map_or(Duration::from_secs(600), |idle| idle.0),
        max: table.max.map_or(max, NonZeroUsize::get),
        max_per_caller: table
            .max_per_caller
            .map_or(max_per_caller, NonZeroUsize::get),
    }
}

fn http(
    config: &Config,
    route: &Route,
    place: &str,
    cx: &mut Context,
) -> Result<over_http::Upstream, UsageError> {
    let uri = parse_url(&route.upstream)
        .map_err(|cause| cx.error(&format!("{place}.upstream"), cause))?;
    let client = cx.reuse(client_key(config, route), |cx| {
        let tls = tls::client(route, place, uri.scheme_str() == Some("https"), cx)?;
        Ok(Client::new(
            &uri,
            via(route, place, cx)?,
            tls,
            config.limits.connect_timeout.0,
        ))
    })?;
    Ok(over_http::Upstream::new(
        uri,
        client,
        headers(route, place, cx)?,
        config.limits.response_timeout.0,
    ))
}

fn client_key<'a>(config: &Config, route: &'a Route) -> impl std::fmt::Debug + use<'a> {
    let tls = [
        &route.upstream_ca_file,
        &route.upstream_cert_file,
        &route.upstream_key_file,
    ];
    let proxy = (
        &route.upstream_proxy,
        &route.upstream_proxy_credentials_file,
        &route.upstream_proxy_credentials_env,
    );
    (
        &route.upstream,
        &route.upstream_socket,
        tls,
        proxy,
        config.limits.connect_timeout,
    )
}

fn via(route: &Route, place: &str, cx: &mut Context) -> Result<Via, UsageError> {
    let Some(proxy) = &route.upstream_proxy else {
        return Ok(route
            .upstream_socket
            .as_ref()
            .map_or(Via::Direct, |path| Via::Socket(cx.path(path))));
    };
    let uri = parse_url(proxy)
        .ok()
        .filter(|uri| uri.scheme_str() == Some("http") && uri.path() == "/")
        .ok_or_else(|| {
            let fix = "and put any user:password into upstream_proxy_credentials_file";
            cx.error(
                &format!("{place}.upstream_proxy"),
                format!(r#"write the proxy as "http://proxy.example.com:3128", {fix}"#),
            )
        })?;
    let stem = format!("{place}.upstream_proxy_credentials");
    let credentials = cx.secret(
        &stem,
        route.upstream_proxy_credentials_file.as_deref(),
        route.upstream_proxy_credentials_env.as_deref(),
    )?;
    let basic = credentials.map(|text| {
        value(
            &format!("Basic {}", STANDARD.encode(text.expose_secret())),
            &stem,
            cx,
        )
    });
    Ok(Via::Proxy(uri, basic.transpose()?))
}

fn headers(route: &Route, place: &str, cx: &mut Context) -> Result<HeaderMap, UsageError> {
    let mut headers = HeaderMap::new();
    let stem = format!("{place}.upstream_bearer");
    if let Some(token) = cx.secret(
        &stem,
        route.upstream_bearer_file.as_deref(),
        route.upstream_bearer_env.as_deref(),
    )? {
        headers.insert(
            AUTHORIZATION,
            value(
                &format!("Bearer {}", token.expose_secret()),
                &format!("{stem}_file"),
                cx,
            )?,
        );
    }
    for (index, table) in route.upstream_header.iter().enumerate() {
        let place = &format!("{place}.upstream_header.{index}");
        let name = table
            .name
            .trim()
            .parse()
            .ok()
            .filter(|name| is_settable(name) && !headers.contains_key(name));
        let name = name.ok_or_else(|| {
            let why = "it is no header's name, is given twice, or is the gateway's or MCP's own";
            cx.error(
                &format!("{place}.name"),
                format!("{:?} cannot be set: {why}", table.name),
            )
        })?;
        let secret = cx.secret(
            &format!("{place}.value"),
            table.value_file.as_deref(),
            table.value_env.as_deref(),
        )?;
        let text = match (&table.value, &secret) {
            (Some(text), None) => text.trim(),
            (None, Some(secret)) => secret.expose_secret(),
            _ => return Err(cx.error(place, "give exactly one of value, value_file and value_env")),
        };
        headers.insert::<http::HeaderName>(name, value(text, place, cx)?);
    }
    Ok(headers)
}

fn value(text: &str, place: &str, cx: &Context) -> Result<HeaderValue, UsageError> {
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| cx.error(place, "this value cannot stand in a header: check it"))?;
    value.set_sensitive(true);
    Ok(value)
}
