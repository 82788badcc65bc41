//! Forwarding an admitted request to its upstream, once.

mod client;
mod connection;
mod pool;
mod probe;
mod reply;
mod resolver;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::{self, HeaderName, InvalidHeaderValue};
use http::{HeaderMap, HeaderValue, Request, Response, Uri, Version};
use seatgate::{Body, Message, Refusal};
use tower::Service;

pub use self::client::Client;
use crate::telemetry::Trace;

/// The MCP server behind one route. Clones share the pool of connections.
#[derive(Clone)]
pub struct Upstream(Arc<Target>);

struct Target {
    client: Client,
    uri: Uri,
    /// The path and query alone, as a request line has them.
    path: Uri,
    host: HeaderValue,
    bearer: Option<HeaderValue>,
    response_timeout: Duration,
}

impl Upstream {
    /// `bearer` is the whole `Authorization` value.
    pub fn new(
        uri: Uri,
        client: Client,
        bearer: Option<HeaderValue>,
        response_timeout: Duration,
    ) -> Result<Self, InvalidHeaderValue> {
        let host = HeaderValue::from_str(uri.authority().map_or("", |authority| authority.as_str()))?;
        let path = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        Ok(Self(Arc::new(Target { client, path, uri, host, bearer, response_timeout })))
    }
}

impl Service<Request<Body>> for Upstream {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let target = Arc::clone(&self.0);
        Box::pin(async move {
            let message = request.extensions_mut().remove::<Message>();
            if let Some(trace) = request.extensions_mut().remove::<Trace>() {
                trace.forward(message.as_ref(), request.headers_mut());
            }
            let outcome = tokio::time::timeout(target.response_timeout, target.forward(request)).await;
            let outcome = outcome.unwrap_or_else(|_| {
                let fix = "raise limits.response_timeout if calls really take this long";
                tracing::warn!(upstream = target.name(), fix, "the upstream did not begin its reply in time");
                Err(Refusal::UpstreamTimeout)
            });
            Ok(outcome.unwrap_or_else(|refusal| refusal.into_reply(message.as_ref())))
        })
    }
}

impl Target {
    /// Dropping the future, or the reply's body, closes the call at the upstream.
    async fn forward(&self, request: Request<Body>) -> Result<Response<Body>, Refusal> {
        let in_session = request.headers().contains_key("mcp-session-id");
        let response = self.client.send(self.address(request)).await.map_err(|error| {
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
        reply::relay(response, self, in_session).await
    }

    fn address(&self, mut request: Request<Body>) -> Request<Body> {
        // The client's query goes with its path: nothing has inspected it, and it may hold a token.
        *request.uri_mut() = self.path.clone();
        *request.version_mut() = Version::HTTP_11;
        request.extensions_mut().clear();
        let headers = request.headers_mut();
        // Replies must stay readable here, so none may be compressed.
        let ours = [header::ORIGIN, header::EXPECT, header::ACCEPT_ENCODING];
        remove(headers, |name, _| is_hop_by_hop(name) || ours.contains(name));
        join_cookies(headers);
        headers.insert(header::HOST, self.host.clone());
        headers.extend(self.bearer.clone().map(|bearer| (header::AUTHORIZATION, bearer)));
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
