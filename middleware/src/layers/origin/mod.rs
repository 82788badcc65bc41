//! The layer that checks `Host` and `Origin` and serves CORS, against DNS rebinding and foreign web
//! pages.

mod cors;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderValue, Request};
use url::Url;

use crate::base::body::Body;
use crate::base::error::ConfigError;
use crate::base::headers::{Repeated, only};
use crate::base::resource::Resource;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, CheckResult, Next, Stage, StageResult, stage_layer};

/// Refuses a foreign `Host` or `Origin`, answers preflights without a token, and lets scripts of an
/// allowed origin read refusals. Mount it outside the credential layer.
///
/// ```
/// let layer = seatgate::OriginLayer::new("https://mcp.example.com/mcp")?
///     .allow_host("seatgate.internal")?
///     .allow_origin("https://app.example.com")?;
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct OriginLayer {
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl OriginLayer {
    /// Creates a layer that allows the host and origin of `url`, and loopback names as hosts.
    ///
    /// # Errors
    ///
    /// Fails unless `url` is an `http` or `https` URL without credentials, query or fragment.
    pub fn new(url: &str) -> Result<Self, ConfigError> {
        let resource = Resource::parse(url)?;
        let hosts = [resource.host(), "localhost", "127.0.0.1", "[::1]"]
            .map(str::to_owned)
            .into();
        Ok(Self {
            hosts,
            origins: vec![resource.origin()],
        })
    }

    /// Allows another host name, on any port.
    ///
    /// # Errors
    ///
    /// Fails if `host` is not a host name, or has a scheme, path or wildcard.
    pub fn allow_host(mut self, host: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            let fix = "write a name such as mcp.example.com, with no scheme, path or wildcard";
            ConfigError::new(
                "allowed_hosts",
                format!("{host:?} is not a host name: {fix}"),
            )
        };
        if host.contains(['*', '@']) {
            return Err(invalid());
        }
        let name = host
            .parse::<Authority>()
            .map_err(|error| invalid().caused_by(error))?;
        self.hosts.push(name.host().to_owned());
        Ok(self)
    }

    /// Allows the web pages of another origin, such as `https://app.example.com`.
    ///
    /// # Errors
    ///
    /// Fails if `origin` is not an origin, or has a path or wildcard.
    pub fn allow_origin(mut self, origin: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            let fix = "write one such as https://app.example.com, with no path or wildcard";
            ConfigError::new(
                "allowed_origins",
                format!("{origin:?} is not an origin: {fix}"),
            )
        };
        let url = Url::parse(origin).map_err(|error| invalid().caused_by(error))?;
        let has_path = !matches!(url.path(), "" | "/");
        if !url.has_host() || has_path || origin.contains(['*', '?', '#', '@']) {
            return Err(invalid());
        }
        self.origins
            .push(url.as_str().trim_end_matches('/').to_owned());
        Ok(self)
    }

    /// Refuses a request unless it names a host, and every host that it names is allowed. HTTP/2
    /// and absolute-form requests name one in the URI.
    fn check_host(&self, request: &Request<Body>) -> Result<(), Refusal> {
        let header = only(request.headers(), &HOST).map_err(|Repeated| Refusal::ForbiddenHost)?;
        let in_uri = request
            .uri()
            .authority()
            .map(|authority| authority.as_str().as_bytes());
        let is_allowed = |authority: &[u8]| self.hosts.iter().any(|host| is_on(authority, host));
        if (header.is_some() || in_uri.is_some())
            && header.map(HeaderValue::as_bytes).is_none_or(is_allowed)
            && in_uri.is_none_or(is_allowed)
        {
            return Ok(());
        }
        tracing::debug!(expected = ?self.hosts, received = ?header, "a request names a foreign host");
        Err(Refusal::ForbiddenHost)
    }

    fn check_origin(&self, origin: &HeaderValue) -> Result<(), Refusal> {
        if self
            .origins
            .iter()
            .any(|allowed| origin.as_bytes().eq_ignore_ascii_case(allowed.as_bytes()))
        {
            return Ok(());
        }
        tracing::debug!(expected = ?self.origins, received = ?origin, "a request comes from a foreign origin");
        Err(Refusal::ForbiddenOrigin)
    }
}

stage_layer!(OriginLayer, Origin);

impl Stage for OriginLayer {
    const NAME: &'static str = "origin";

    fn at_once(&self, call: &mut Call) -> Option<CheckResult> {
        if call.request.headers().contains_key(ORIGIN) {
            return None;
        }
        Some(self.check_host(&call.request).map(|()| None))
    }

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        self.check_host(&call.request)?;
        let origin =
            only(call.request.headers(), &ORIGIN).map_err(|Repeated| Refusal::ForbiddenOrigin)?;
        let Some(origin) = origin else {
            return next.run(call).await;
        };
        self.check_origin(origin)?;
        Ok(cors::serve(call, next).await)
    }
}

/// Returns whether `authority` is `host`, with or without a port.
fn is_on(authority: &[u8], host: &str) -> bool {
    let Some((name, rest)) = authority.split_at_checked(host.len()) else {
        return false;
    };
    let is_port_or_empty = match rest {
        [] => true,
        [b':', port @ ..] => port.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    name.eq_ignore_ascii_case(host.as_bytes()) && is_port_or_empty
}
