//! A route's upstream.

use http::HeaderValue;
use secrecy::ExposeSecret;

use super::tls;
use crate::config::{Config, Context, Route};
use crate::error::UsageError;
use crate::upstream::http::{Client, Upstream, parse_url};

pub(super) fn build(config: &Config, index: usize, cx: &mut Context) -> Result<Upstream, UsageError> {
    let (route, place) = (&config.route[index], format!("route.{index}"));
    let uri = parse_url(&route.upstream).map_err(|cause| cx.error(&format!("{place}.upstream"), cause))?;
    let bearer = bearer(route, &place, cx)?;
    let (ca_file, timeout) = (route.upstream_ca_file.as_deref(), config.limits.connect_timeout.0);
    let client = cx.reuse((&uri, ca_file, timeout), |cx| {
        let is_https = uri.scheme_str() == Some("https");
        let tls = tls::client(cx, &format!("{place}.upstream_ca_file"), ca_file, is_https)?;
        Ok(Client::new(&uri, tls, timeout))
    })?;
    Upstream::new(uri, client, bearer, config.limits.response_timeout.0)
        .map_err(|error| cx.error(&format!("{place}.upstream"), error))
}

fn bearer(route: &Route, place: &str, cx: &mut Context) -> Result<Option<HeaderValue>, UsageError> {
    let stem = format!("{place}.upstream_bearer");
    let (file, env) = (route.upstream_bearer_file.as_deref(), route.upstream_bearer_env.as_deref());
    let Some(token) = cx.secret(&stem, file, env)? else { return Ok(None) };
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.expose_secret())).map_err(|_| {
        cx.error(&format!("{stem}_file"), "the upstream's token cannot stand in a header: check it")
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}
