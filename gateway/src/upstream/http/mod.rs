//! Forwarding an admitted request to its upstream, once.

mod client;
mod connection;
mod exchange;
mod framing;
mod head;
mod pool;
mod probe;
mod reply;
mod request;
mod resolver;

use self::exchange::Failure;
use self::request::{Envelope, Outgoing, is_hop_by_hop};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use seatgate::upstream_token::UpstreamToken;
use seatgate::{Body, Refusal};

pub use self::client::{Client, Via};

/// An MCP server that speaks HTTP. Clones share the pool of connections.
#[derive(Clone)]
pub struct Upstream(Arc<Target>);

struct Target {
    client: Client,
    uri: Uri,
    /// As a request line has it.
    path: String,
    envelope: Envelope,
    response_timeout: Duration,
}

impl Upstream {
    pub fn new(
        uri: Uri,
        client: Client,
        mut headers: HeaderMap,
        response_timeout: Duration,
    ) -> Self {
        headers.extend(
            client
                .plain_proxy()
                .flatten()
                .map(|value| (header::PROXY_AUTHORIZATION, value.clone())),
        );
        let envelope = Envelope::new(
            uri.authority().map_or("", |authority| authority.as_str()),
            headers,
        );
        Self(Arc::new(Target {
            path: request_target(&client, &uri),
            client,
            uri,
            envelope,
            response_timeout,
        }))
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.0.uri
    }

    /// Sends `request` to the upstream's URL, or to `other` on the same origin. Dropping the future, or the reply's
    /// body, closes the call there.
    pub(super) fn send(
        &self,
        mut request: Request<Body>,
        stamp: &str,
        other: Option<&Uri>,
    ) -> impl Future<Output = Result<Response<Body>, Refusal>> + use<> {
        let target = Arc::clone(&self.0);
        let in_session = request
            .headers()
            .keys()
            .any(|name| name.as_str() == "mcp-session-id");
        let token = request.extensions_mut().remove::<UpstreamToken>();
        let outgoing = target.address(request, stamp, other, token.as_ref());
        async move {
            let deadline = Instant::now() + target.response_timeout;
            let response = target
                .client
                .send(outgoing?, deadline)
                .await
                .map_err(|failure| target.refusal(failure))?;
            if response.status().is_success() {
                return Ok(reply::without_secrets(response, &target, token.as_ref()));
            }
            // Boxed, so that the usual reply does not carry the state of reading an error.
            Box::pin(target.relay_error(response, in_session, token, deadline)).await
        }
    }
}

impl Target {
    /// The client's query stays behind with its path: nothing has inspected it, and it may hold a token.
    fn address(
        &self,
        mut request: Request<Body>,
        stamp: &str,
        other: Option<&Uri>,
        token: Option<&UpstreamToken>,
    ) -> Result<Outgoing, Refusal> {
        if let Some(token) = token {
            let bearer = HeaderValue::try_from(format!("Bearer {}", token.expose()));
            request.headers_mut().insert(
                header::AUTHORIZATION,
                bearer.map_err(|_| Refusal::Misconfigured)?,
            );
        }
        let other = other.map(|uri| request_target(&self.client, uri));
        let body = request.body().whole();
        let body = body.ok_or(Refusal::Misconfigured)?;
        Ok(self.envelope.around(
            request.method(),
            other.as_ref().unwrap_or(&self.path),
            request.headers(),
            stamp,
            body,
        ))
    }

    fn refusal(&self, failure: Failure) -> Refusal {
        let error = match failure {
            Failure::Late => return super::timed_out(self.name()),
            Failure::Unsent(_, error) => error.to_string(),
            Failure::Broken(error) => format!("{error:#}"),
        };
        let fix = if error.contains("certificate") {
            "set upstream_ca_file; the certificate must be of version 3, with the host in subjectAltName"
        } else {
            "check that it runs, and the route's `upstream`"
        };
        tracing::warn!(
            upstream = self.name(),
            error,
            fix,
            "the upstream did not answer"
        );
        Refusal::UpstreamUnavailable
    }

    async fn relay_error(
        &self,
        response: Response<Body>,
        in_session: bool,
        token: Option<UpstreamToken>,
        deadline: Instant,
    ) -> Result<Response<Body>, Refusal> {
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            tracing::warn!(
                upstream = self.name(),
                fix = "check upstream_proxy_credentials_file",
                "the proxy answered 407"
            );
            return Err(Refusal::UpstreamRefused);
        }
        let outcome = tokio::time::timeout_at(
            deadline,
            reply::error(response, self, in_session, token.as_ref()),
        )
        .await;
        match (outcome.map_err(|_| super::timed_out(self.name()))?, token) {
            (Err(Refusal::UpstreamRefused), Some(token)) => Err(token.refused().await),
            (outcome, _) => outcome,
        }
    }

    /// Without the path and query, which may hold a secret.
    fn name(&self) -> &str {
        self.uri
            .authority()
            .map_or("", |authority| authority.as_str())
    }
}

pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let expected =
        r#"the upstream must be an http or https URL, such as "http://127.0.0.1:3001/mcp""#;
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or(expected)?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the upstream's URL takes no credentials: use upstream_bearer_file");
    }
    url.as_str().parse().map_err(|_| expected)
}

/// Whether an operator may set the header `name`.
pub fn is_settable(name: &HeaderName) -> bool {
    let standard = [
        header::ACCEPT,
        header::ACCEPT_ENCODING,
        header::EXPECT,
        header::HOST,
        header::PROXY_AUTHORIZATION,
    ];
    let has_a_job = ["mcp-", "content-", "last-event-id"]
        .iter()
        .any(|start| name.as_str().starts_with(start));
    !(has_a_job
        || standard.contains(name)
        || is_hop_by_hop(name.as_str())
        || seatgate::util::is_stamp(name))
}

fn request_target(client: &Client, uri: &Uri) -> String {
    let path = || {
        format!(
            "{}{}",
            uri.path(),
            uri.query()
                .map(|query| format!("?{query}"))
                .unwrap_or_default()
        )
    };
    client.plain_proxy().map_or_else(path, |_| uri.to_string())
}
