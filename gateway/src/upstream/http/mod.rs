//! Forwards a request that has passed its gate to an upstream over HTTP/1.1.
//!
//! [`Upstream`] addresses the request and filters the reply. Below it, `client` sends the request
//! on a `connection` from the `pool`, which keeps each one for its `owner`, or on a new one from
//! the `connector`.

mod body;
mod client;
mod connection;
mod connector;
mod error;
mod headers;
mod idle_timeout;
mod owner;
mod pool;
mod probe;
mod redact;
mod reply;
mod resolver;
mod socket;
mod unescape;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::Full;
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::protocol::SESSION_ID;
use seatgate::{Body, Refusal};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, timeout_at};

use self::client::{Client, Reuse};
use self::connection::Outgoing;
pub use self::connector::{Connector, Via};
use self::error::SendError;
use self::headers::FixedHeaders;
pub use self::headers::is_settable;
use self::owner::Owner;
use self::redact::{Secrets, distinctive_secrets};

/// A connection that has carried larger headers is not kept, since its write buffer never shrinks
/// again.
const LARGEST_POOLED_HEAD: usize = 16 << 10;

/// An MCP server that speaks HTTP, as one route reaches it. Clones share their connections.
#[derive(Clone)]
pub struct Upstream(Arc<Target>);

/// A route's settings for its HTTP upstream.
pub struct Settings {
    /// The upstream's URL.
    pub uri: Uri,
    /// The headers that every request gets. A value that is marked as sensitive is redacted however
    /// short it is.
    pub headers: HeaderMap,
    /// How long a reply may take to begin.
    pub response_timeout: Duration,
    /// Whether a connection may serve one caller after another.
    pub share_connections: bool,
}

/// What the clones of an [`Upstream`] share.
struct Target {
    client: Client,
    uri: Uri,
    /// `uri` as a request line has it.
    request_target: Uri,
    headers: FixedHeaders,
    secrets: Secrets,
    /// Those of the secrets that are also redacted from an SSE server's messages.
    message_secrets: Vec<SecretString>,
    response_timeout: Duration,
    share_connections: bool,
}

/// What a request carried that matters for judging its reply.
struct Sent {
    in_session: bool,
    token: Option<UpstreamToken>,
    /// With the signed assertion, a caller could reach the upstream past the gateway's rules.
    assertion: Option<HeaderValue>,
}

impl Upstream {
    /// Creates an upstream that has no connections yet.
    pub fn new(connector: Connector, settings: Settings) -> Self {
        let mut headers = settings.headers;
        let mut secrets = Secrets::default();
        secrets.add_url(&settings.uri);
        for (name, value) in &headers {
            secrets.add_header(name, value);
        }
        if let Some(authorization) = connector.proxy_authorization() {
            secrets.add_header(&header::PROXY_AUTHORIZATION, authorization);
            if connector.uses_plain_proxy() {
                headers.insert(header::PROXY_AUTHORIZATION, authorization.clone());
            }
        }
        Self(Arc::new(Target {
            request_target: request_target(&connector, &settings.uri, &settings.uri),
            client: Client::new(connector),
            message_secrets: distinctive_secrets(&headers),
            headers: FixedHeaders::new(&settings.uri, headers),
            uri: settings.uri,
            secrets,
            response_timeout: settings.response_timeout,
            share_connections: settings.share_connections,
        }))
    }

    /// Returns the upstream's URL, which may hold a secret.
    pub(super) fn uri(&self) -> &Uri {
        &self.0.uri
    }

    /// Returns the configured secrets that must not be passed on in an SSE server's messages.
    pub(super) fn message_secrets(&self) -> impl Iterator<Item = &str> {
        let secrets = &self.0.message_secrets;
        secrets.iter().map(ExposeSecret::expose_secret)
    }

    /// Sends `request` to the upstream's URL. Dropping the future, or the reply's body, closes the
    /// call there.
    ///
    /// The request has its whole body, and the stamp in its headers. Its `Identity` extension
    /// decides which connections it may use, and an `UpstreamToken` becomes its bearer token. Its
    /// own path and query are not sent: nothing has inspected them, and they may hold a token.
    ///
    /// # Errors
    ///
    /// Returns a refusal if the upstream does not answer in time, or with a reply that cannot be
    /// passed on.
    pub(super) fn send(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, Refusal>> + use<> {
        self.send_to(self.0.request_target.clone(), request, false)
    }

    /// Sends `request` as [`Self::send`] does, but to the path and query of an SSE server's
    /// `endpoint`.
    ///
    /// # Errors
    ///
    /// Returns a refusal if the upstream does not answer in time, or with a reply that cannot be
    /// passed on.
    pub(super) fn post_message(
        &self,
        endpoint: &Uri,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Body>, Refusal>> + use<> {
        let request_target = request_target(&self.0.client.connector, &self.0.uri, endpoint);
        self.send_to(request_target, request, true)
    }

    fn send_to(
        &self,
        request_target: Uri,
        mut request: Request<Body>,
        reuse_after_any_success: bool,
    ) -> impl Future<Output = Result<Response<Body>, Refusal>> + use<> {
        let target = Arc::clone(&self.0);
        let sent = Sent {
            in_session: request.headers().contains_key(SESSION_ID),
            token: request.extensions_mut().remove(),
            assertion: request.headers().get("x-auth-assertion").cloned(),
        };
        let reuse = target.owner(&request).map(|owner| Reuse {
            owner,
            after_any_success: reuse_after_any_success,
        });
        let outgoing = target.outgoing(request_target, request, sent.token.as_ref());
        async move {
            let deadline = Instant::now() + target.response_timeout;
            let response = target.client.send(outgoing?, reuse, deadline).await;
            let response = response.map_err(|error| target.refusal(&error))?;
            if response.status().is_success() {
                if let Some(token) = &sent.token {
                    token.accepted();
                }
                return Ok(reply::success(response, &target, sent.token.as_ref()));
            }
            // Boxed, so that the usual request's future has no room for reading an error page.
            Box::pin(target.relay_error(response, sent, deadline)).await
        }
    }
}

impl Target {
    /// Returns whose connections `request` may use, or `None` if it gets one of its own.
    fn owner(&self, request: &Request<Body>) -> Option<Owner> {
        let values = request.headers().values();
        if values.map(HeaderValue::len).sum::<usize>() > LARGEST_POOLED_HEAD {
            return None;
        }
        if self.share_connections {
            return Some(Owner::Everyone);
        }
        Owner::of(request)
    }

    /// Builds the request that the upstream gets.
    fn outgoing(
        &self,
        request_target: Uri,
        request: Request<Body>,
        token: Option<&UpstreamToken>,
    ) -> Result<Outgoing, Refusal> {
        let (mut head, body) = request.into_parts();
        let body = body.whole().ok_or(Refusal::Misconfigured)?;
        self.headers.apply(&mut head.headers);
        if let Some(token) = token {
            headers::add_token(&mut head.headers, token)?;
        }
        let mut outgoing = Request::new(Full::new(body.clone()));
        *outgoing.method_mut() = head.method;
        *outgoing.uri_mut() = request_target;
        *outgoing.headers_mut() = head.headers;
        Ok(outgoing)
    }

    /// Logs `error` for the operator, and returns what the caller is told.
    fn refusal(&self, error: &SendError) -> Refusal {
        if matches!(error, SendError::ResponseTimeout) {
            return super::timed_out(self.name());
        }
        tracing::warn!(
            upstream = self.name(),
            error = error.with_causes(),
            fix = error.fix(),
            "the upstream did not answer"
        );
        Refusal::UpstreamUnavailable
    }

    /// Reads and filters a reply that is no success. If the upstream refused the caller's token,
    /// that is dropped.
    async fn relay_error(
        &self,
        response: Response<Body>,
        sent: Sent,
        deadline: Instant,
    ) -> Result<Response<Body>, Refusal> {
        let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
        let filtered = reply::error(response, self, &sent);
        let Ok(outcome) = timeout_at(deadline, filtered).await else {
            return Err(super::timed_out(self.name()));
        };
        match (outcome, sent.token) {
            (Err(Refusal::UpstreamRefused), Some(token)) if is_unauthorized => {
                Err(token.refused().await)
            }
            (outcome, _) => outcome,
        }
    }

    /// Returns the upstream's host and port, for logs. Its path and query may hold a secret.
    fn name(&self) -> &str {
        self.uri
            .authority()
            .map_or("", |authority| authority.as_str())
    }
}

/// Parses the URL of an upstream or a proxy.
///
/// # Errors
///
/// Returns a message for the operator unless `text` is an http or https URL without a user or
/// password.
pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let expected =
        r#"the upstream must be an http or https URL, such as "http://127.0.0.1:3001/mcp""#;
    let url = url::Url::parse(text).map_err(|_| expected)?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(expected);
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the upstream's URL takes no credentials: use upstream_bearer_file");
    }
    url.as_str().parse().map_err(|_| expected)
}

/// Returns what a request line names: the path and query of `resource`, and for a proxy also the
/// origin of `upstream`.
fn request_target(connector: &Connector, upstream: &Uri, resource: &Uri) -> Uri {
    let mut parts = http::uri::Parts::default();
    if connector.uses_plain_proxy() {
        parts = upstream.clone().into_parts();
    }
    parts.path_and_query = resource.path_and_query().cloned();
    Uri::from_parts(parts).unwrap_or_default()
}
