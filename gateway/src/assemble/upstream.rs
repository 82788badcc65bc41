//! A route's upstream.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, Uri};
use seatgate::{Gate, Profile};
use secrecy::ExposeSecret;

use super::memory_bounds;
use super::program;
use super::tls::{ClientTls, TlsError};
use crate::config::upstream::Per;
use crate::config::{ByteSize, Config, Context, Reused, Route};
use crate::error::UsageError;
use crate::process::memory::{self, MemoryLimit};
use crate::telemetry::Metrics;
use crate::upstream::Upstream;
use crate::upstream::bridge::{Bridge, Bridged, RouteSettings, Servers, StopCause};
use crate::upstream::http::{self as over_http, Connector, Via, is_settable, parse_url};
use crate::upstream::sse::Sse;
use crate::upstream::stdio::Program;

/// What the connector to an upstream is built from. A reload keeps it, with its TLS sessions, while these stay the same.
#[derive(PartialEq)]
struct ConnectorSettings {
    uri: Uri,
    via: Via,
    tls: ClientTls,
    connect_timeout: Duration,
}

/// What an HTTP upstream is built from.
#[derive(PartialEq)]
struct HttpSettings {
    uri: Uri,
    connector: Reused<Connector>,
    headers: HeaderMap,
    response_timeout: Duration,
    share_connections: bool,
}

/// What a bridge is built from. A reload keeps its running servers while these stay the same.
#[derive(PartialEq)]
struct BridgeSettings {
    /// A profile changes the user ids that servers are started with.
    profile: Option<Profile>,
    server: BridgedServer,
    route: RouteSettings,
}

/// The key of the one table of servers and sessions, which every route shares and every reload keeps.
#[derive(PartialEq)]
struct AllRoutes;

#[derive(PartialEq)]
enum BridgedServer {
    Process(Box<Program>),
    Sse(Box<HttpSettings>),
}

/// Builds the upstream of `config.route[index]`, which sits behind `gate`.
pub(super) fn build(
    config: &Config,
    index: usize,
    gate: &Gate,
    cx: &mut Context,
) -> Result<Upstream, UsageError> {
    let route = &config.route[index];
    let place = &format!("route.{index}");
    if !route.is_bridged() {
        let settings = HttpSettings::read(config, route, place, cx)?;
        return Ok(Upstream::StreamableHttp(settings.build()));
    }
    let server = match &route.command {
        Some(_) => BridgedServer::Process(Box::new(program::build(config, index, cx)?)),
        None => BridgedServer::Sse(Box::new(HttpSettings::read(config, route, place, cx)?)),
    };
    let settings = BridgeSettings {
        profile: route.profile(),
        server,
        route: route_settings(config, route),
    };
    let memory_limit = match config.limits.process_memory {
        Some(ByteSize(bytes)) if bytes < 1 << 20 => {
            let message = "process_memory would stop every server at once: make it larger, and give its unit, \
                           as in \"512MiB\"";
            return Err(cx.error("limits.process_memory", message));
        }
        Some(ByteSize(bytes)) => MemoryLimit::Fixed(bytes),
        None => MemoryLimit::of_this_machine(),
    };
    let mut metrics = None;
    if route.command.is_some()
        && let Some(all) = cx.first::<Metrics>()
    {
        let of_route = all
            .processes
            .of_route(&route.path, &StopCause::ALL.map(StopCause::label));
        of_route.set_memory_limit(memory_limit.bytes(memory::own_memory()));
        metrics = Some(of_route);
    }
    let bridged = Bridged {
        bridge: cx.parts.keep(settings, BridgeSettings::build).get(),
        servers: cx
            .parts
            .keep(AllRoutes, |_| Arc::<Servers>::default())
            .get(),
        gate: gate.clone(),
        response_timeout: config.limits.response_timeout.0,
        memory_limit,
        metrics,
    };
    Ok(Upstream::Bridged(bridged.into()))
}

impl BridgeSettings {
    fn build(&self) -> Bridge {
        let route = self.route.clone();
        match &self.server {
            BridgedServer::Process(program) => Bridge::new(Program::clone(program), route),
            BridgedServer::Sse(http) => Bridge::new(Sse(http.build()), route),
        }
    }
}

/// Reads `[route.process]` with its defaults. An SSE connection costs far less than a process, and has no home.
fn route_settings(config: &Config, route: &Route) -> RouteSettings {
    let table = route.process.clone().unwrap_or_default();
    let (max, max_per_caller, per) = match route.command {
        Some(_) => (64, 4, Per::Caller),
        None => (memory_bounds::sse_connections(config), 16, Per::Session),
    };
    RouteSettings {
        path: route.path.clone(),
        command: route.command.clone(),
        idle: table.idle.map_or(Duration::from_secs(600), |idle| idle.0),
        max: table.max.map_or(max, NonZeroUsize::get),
        max_per_caller: table
            .max_per_caller
            .map_or(max_per_caller, NonZeroUsize::get),
        per_session: table.per.unwrap_or(per) == Per::Session,
        client_roots: table.client_roots.unwrap_or(false),
    }
}

impl HttpSettings {
    fn read(
        config: &Config,
        route: &Route,
        place: &str,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        let uri = parse_url(&route.upstream)
            .map_err(|cause| cx.error(&format!("{place}.upstream"), cause))?;
        let settings = ConnectorSettings {
            uri: uri.clone(),
            tls: ClientTls::read(route, place, uri.scheme_str() == Some("https"), cx)?,
            via: via(route, place, cx)?,
            connect_timeout: config.limits.connect_timeout.0,
        };
        let connector = cx.parts.reuse(settings, ConnectorSettings::build);
        let connector = connector
            .map_err(|error| cx.error(&format!("{place}.{}", error.key), error.message))?;
        Ok(Self {
            uri,
            connector,
            share_connections: route.share_connections,
            headers: headers(route, place, cx)?,
            response_timeout: config.limits.response_timeout.0,
        })
    }

    fn build(&self) -> over_http::Upstream {
        let settings = over_http::Settings {
            uri: self.uri.clone(),
            headers: self.headers.clone(),
            response_timeout: self.response_timeout,
            share_connections: self.share_connections,
        };
        over_http::Upstream::new(self.connector.get(), settings)
    }
}

impl ConnectorSettings {
    fn build(&self) -> Result<Connector, TlsError> {
        Ok(Connector::new(
            &self.uri,
            self.via.clone(),
            self.tls.build()?,
            self.connect_timeout,
        ))
    }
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
        let mut value = value(text, place, cx)?;
        value.set_sensitive(secret.is_some());
        headers.insert::<http::HeaderName>(name, value);
    }
    Ok(headers)
}

fn value(text: &str, place: &str, cx: &Context) -> Result<HeaderValue, UsageError> {
    let mut value = HeaderValue::try_from(text)
        .map_err(|_| cx.error(place, "this value cannot stand in a header: check it"))?;
    value.set_sensitive(true);
    Ok(value)
}
