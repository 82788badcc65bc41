//! Tries an HTTP upstream for `seatgate doctor`.

use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, Request, Response};
use http_body_util::Full;
use seatgate::{Body, Finding};
use tokio::time::Instant;

use super::Upstream;
use super::error::SendError;

const CHECK: &str = "upstream";
const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
const TIMEOUT: Duration = Duration::from_secs(10);

impl Upstream {
    /// Sends a ping without a session or an identity, which creates nothing at any server, and
    /// judges the answer.
    ///
    /// `is_memory_core` means that the upstream must refuse such a call. `acts_as_caller` means
    /// that real calls carry an upstream token, so that a challenge is to be expected.
    pub async fn diagnose(&self, is_memory_core: bool, acts_as_caller: bool) -> Finding {
        let name = self.0.name();
        let response = match self.ping().await {
            Ok(response) => response,
            Err(error @ SendError::ResponseTimeout) => {
                let detail = format!("{name} did not answer within 10 s");
                return Finding::fail(CHECK, detail, error.fix());
            }
            Err(error) => {
                let detail = format!("{name} cannot be reached: {}", error.with_causes());
                return Finding::fail(CHECK, detail, error.fix());
            }
        };
        let status = response.status();
        let is_page = response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        let sends_own_token = self.0.headers.configured.contains_key(AUTHORIZATION);
        let fix = match status.as_u16() {
            401 if response.headers().contains_key(WWW_AUTHENTICATE) && !acts_as_caller => {
                "it wants a token: turn its own authentication off, or set upstream_bearer_file"
            }
            401 if sends_own_token && !is_memory_core => {
                let detail = format!(
                    "{name} answers 401, either for want of an identity or to the gateway's own token"
                );
                return Finding::pass(CHECK, detail);
            }
            401 => {
                let detail = format!("{name} answers, and refuses a call without an identity");
                return Finding::pass(CHECK, detail);
            }
            200 if is_page => "that is a web page: set the route's `upstream` to the MCP endpoint",
            200 | 400 if is_memory_core => {
                "it serves calls without an identity: start Memory Core with NEO_AUTH_TRUST_PROXY_IDENTITY=true"
            }
            // A server with sessions answers 400, since this ping has none.
            200 | 400 => return Finding::pass(CHECK, format!("{name} answers")),
            403 | 421 => "it may refuse this host name: add the name to its allowed hosts",
            500.. => "read its log",
            _ => {
                "set the route's `upstream` to the MCP endpoint's exact path, minding a final slash"
            }
        };
        Finding::fail(CHECK, format!("{name} answered {status} to a ping"), fix)
    }

    /// Sends the ping on a connection of its own, and returns the reply unfiltered.
    async fn ping(&self) -> Result<Response<Body>, SendError> {
        let mut request = Request::new(Full::from(PING));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.0.request_target.clone();
        let headers = request.headers_mut();
        self.0.headers.apply(headers);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        let deadline = Instant::now() + TIMEOUT;
        self.0.client.send(request, None, deadline).await
    }
}
