//! Forwarding an admitted request to its upstream, once.

mod client;
mod connection;
mod pool;
mod probe;
mod reply;
mod resolver;

use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri, Version};
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::is_spelling_of;
use seatgate::{Body, Refusal};

pub use self::client::{Client, Via};

/// An MCP server that speaks HTTP. Clones share the pool of connections.
#[derive(Clone)]
pub struct Upstream(Arc<Target>);

struct Target {
    client: Client,
    uri: Uri,
    /// As a request line has it.
    path: Uri,
    host: HeaderValue,
    /// The operator's, which replace a client's.
    headers: HeaderMap,
    response_timeout: Duration,
}

impl Upstream {
    pub fn new(
        uri: Uri,
        client: Client,
        mut headers: HeaderMap,
        response_timeout: Duration,
    ) -> Result<Self, http::Error> {
        let host = HeaderValue::from_str(uri.authority().map_or("", |authority| authority.as_str()))?;
        headers
            .extend(client.plain_proxy().flatten().map(|value| (header::PROXY_AUTHORIZATION, value.clone())));
        let path = request_target(&client, &uri);
        Ok(Self(Arc::new(Target { client, path, uri, host, headers, response_timeout })))
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.0.uri
    }

    /// Sends `request` to the upstream's URL, or to `other` on the same origin. Dropping the future, or the reply's
    /// body, closes the call there.
    pub(super) async fn send(
        &self,
        request: Request<Body>,
        other: Option<&Uri>,
    ) -> Result<Response<Body>, Refusal> {
        let target = &self.0;
        let outcome = tokio::time::timeout(target.response_timeout, target.forward(request, other)).await;
        outcome.unwrap_or_else(|_| Err(super::timed_out(target.name())))
    }
}

impl Target {
    async fn forward(
        &self,
        mut request: Request<Body>,
        other: Option<&Uri>,
    ) -> Result<Response<Body>, Refusal> {
        let in_session = request.headers().contains_key("mcp-session-id");
        let token = request.extensions_mut().remove::<UpstreamToken>();
        let mut request = self.address(request);
        if let Some(uri) = other {
            *request.uri_mut() = request_target(&self.client, uri);
        }
        if let Some(token) = &token {
            let bearer = HeaderValue::try_from(format!("Bearer {}", token.expose()));
            request.headers_mut().insert(header::AUTHORIZATION, bearer.map_err(|_| Refusal::Misconfigured)?);
        }
        let response = self.client.send(request).await.map_err(|error| {
            let fix = if format!("{error:#}").contains("certificate") {
                "set upstream_ca_file; the certificate must be of version 3, with the host in subjectAltName"
            } else {
                "check that it runs, and the route's `upstream`"
            };
            tracing::warn!(
                upstream = self.name(),
                error = format!("{error:#}"),
                fix,
                "the upstream did not answer"
            );
            Refusal::UpstreamUnavailable
        })?;
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            tracing::warn!(
                upstream = self.name(),
                fix = "check upstream_proxy_credentials_file",
                "the proxy answered 407"
            );
            return Err(Refusal::UpstreamRefused);
        }
        match (reply::relay(response, self, in_session, token.as_ref()).await, token) {
            (Err(Refusal::UpstreamRefused), Some(token)) => Err(Box::pin(token.refused()).await),
            (outcome, _) => outcome,
        }
    }

    fn address(&self, mut request: Request<Body>) -> Request<Body> {
        // The client's query goes with its path: nothing has inspected it, and it may hold a token.
        *request.uri_mut() = self.path.clone();
        *request.version_mut() = Version::HTTP_11;
        request.extensions_mut().clear();
        let headers = request.headers_mut();
        // Replies must stay readable here, so none may be compressed.
        let ours = [header::ORIGIN, header::EXPECT, header::ACCEPT_ENCODING];
        remove(headers, |name, _| {
            is_hop_by_hop(name)
                || ours.contains(name)
                || self.headers.keys().any(|own| is_spelling_of(name, own))
        });
        join_cookies(headers);
        headers.insert(header::HOST, self.host.clone());
        headers.extend(self.headers.iter().map(|(name, value)| (name.clone(), value.clone())));
        request
    }

    /// Without the path and query, which may hold a secret.
    fn name(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }
}

pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let expected = r#"the upstream must be an http or https URL, such as "http://127.0.0.1:3001/mcp""#;
    let url =
        url::Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(expected)?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the upstream's URL takes no credentials: use upstream_bearer_file");
    }
    url.as_str().parse().map_err(|_| expected)
}

/// Whether an operator may set the header `name`.
pub fn is_settable(name: &HeaderName) -> bool {
    let standard =
        [header::ACCEPT, header::ACCEPT_ENCODING, header::EXPECT, header::HOST, header::PROXY_AUTHORIZATION];
    let has_a_job =
        ["mcp-", "content-", "last-event-id"].iter().any(|start| name.as_str().starts_with(start));
    !(has_a_job || standard.contains(name) || is_hop_by_hop(name) || seatgate::util::is_stamp(name))
}

fn request_target(client: &Client, uri: &Uri) -> Uri {
    let path = || uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    client.plain_proxy().map_or_else(path, |_| uri.clone())
}

/// HTTP/2 may split them, and HTTP/1.1 has them on one line.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(header::COOKIE);
    if cookies.iter().nth(1).is_some() {
        let line = cookies.iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        HeaderValue::try_from(line).into_iter().for_each(|line| drop(headers.insert(header::COOKIE, line)));
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    let standard =
        [header::CONNECTION, header::TE, header::TRAILER, header::TRANSFER_ENCODING, header::UPGRADE];
    standard.contains(name) || matches!(name.as_str(), "keep-alive" | "proxy-connection" | "http2-settings")
}

fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName, &HeaderValue) -> bool) {
    let names: Vec<HeaderName> =
        headers.iter().filter(|(name, value)| unwanted(name, value)).map(|(name, _)| name.clone()).collect();
    for name in names {
        headers.remove(name);
    }
}
