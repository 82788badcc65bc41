//! Trying an upstream for `seatgate doctor`.

use super::exchange::Failure;
use std::time::Duration;
use tokio::time::Instant;

use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Method};
use seatgate::Finding;

use super::Upstream;

const CHECK: &str = "upstream";
const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;

impl Upstream {
    /// Sends a ping without a session or an identity, which creates nothing at any server.
    pub async fn diagnose(&self, is_memory_core: bool, acts_as_caller: bool) -> Finding {
        let headers = HeaderMap::from_iter([
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (
                ACCEPT,
                HeaderValue::from_static("application/json, text/event-stream"),
            ),
        ]);
        let request =
            self.0
                .envelope
                .around(&Method::POST, &self.0.path, &headers, "", &PING.into());
        let name = self.0.name();
        let start = "start the MCP server, or correct the route's `upstream`";
        let unreachable = |cause: &dyn std::error::Error| {
            Finding::fail(CHECK, format!("{name} cannot be reached: {cause}"), start)
        };
        let response = match self
            .0
            .client
            .send(request, Instant::now() + Duration::from_secs(10))
            .await
        {
            Ok(response) => response,
            Err(Failure::Unsent(_, cause)) => return unreachable(&cause),
            Err(Failure::Broken(cause)) => return unreachable(cause.root_cause()),
            Err(Failure::Late) => {
                return Finding::fail(CHECK, format!("{name} did not answer within 10 s"), start);
            }
        };
        let status = response.status();
        let is_page = response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        let fix = match status.as_u16() {
            401 if response.headers().contains_key(WWW_AUTHENTICATE) && !acts_as_caller => {
                "it wants a token: turn its own authentication off, or set upstream_bearer_file"
            }
            401 if self
                .0
                .envelope
                .own
                .contains_key(http::header::AUTHORIZATION)
                && !is_memory_core =>
            {
                let detail = format!(
                    "{name} answers 401, either for want of an identity or to the gateway's own token"
                );
                return Finding::pass(CHECK, detail);
            }
            401 => {
                return Finding::pass(
                    CHECK,
                    format!("{name} answers, and refuses a call without an identity"),
                );
            }
            200 if is_page => "that is a web page: set the route's `upstream` to the MCP endpoint",
            200 | 400 if is_memory_core => {
                "it serves calls without an identity: start Memory Core with NEO_AUTH_TRUST_PROXY_IDENTITY=true"
            }
            // A server with sessions has none for this ping.
            200 | 400 => return Finding::pass(CHECK, format!("{name} answers")),
            403 | 421 => "it may refuse this host name: add the name to its allowed hosts",
            500.. => "read its log",
            _ => {
                "set the route's `upstream` to the MCP endpoint's exact path, minding a final slash"
            }
        };
        Finding::fail(CHECK, format!("{name} answered {status} to a ping"), fix)
    }
}
