//! The tools that an upstream lists, asked for as a client would under the name `seatgate-doctor`.

use std::time::Duration;

use http::{HeaderValue, Method};
use http_body_util::BodyExt;
use seatgate::{Body, Finding, Gate, Refusal};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};

use crate::assemble::simulation::{self, TOKEN};
use crate::config::Route;
use crate::upstream::{MOST_PAGES, Upstream, answer_in};

const LEGACY: &str = "2025-11-25";
const MODERN: &str = "2026-07-28";
const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_PAGE: usize = 16 << 20;

/// Whether the upstream works, and its tools if it lists them. `gate` is [`simulation::doctors_gate`].
pub async fn try_upstream(
    upstream: &Upstream,
    route: &Route,
    gate: &Gate,
) -> (Finding, Option<Vec<Value>>) {
    let acts_as_caller = route.upstream_token.is_some();
    let (finding, tools) = upstream
        .diagnose(route.profile().is_some(), acts_as_caller)
        .await;
    if finding.fix.is_some() || route.is_bridged() {
        return (finding, tools);
    }
    let mut client = Client {
        upstream,
        gate,
        path: &route.path,
        session: None,
        version: None,
    };
    let tools = tokio::time::timeout(PATIENCE, client.tools())
        .await
        .unwrap_or(Err(Refusal::UpstreamTimeout));
    if client.session.is_some() {
        drop(tokio::time::timeout(PATIENCE, client.send(None)).await);
    }
    let fix = match &tools {
        Ok(_) => return (finding, tools.ok().flatten()),
        Err(Refusal::UpstreamRefused) if acts_as_caller => return (finding, None),
        Err(Refusal::UpstreamRefused) => {
            "check the key in upstream_bearer_file or upstream_header, and that it takes any user"
        }
        Err(_) => "read its log",
    };
    let reason = tools.err().map_or("", |refusal| refusal.reason());
    (
        Finding::fail(
            "upstream",
            format!("a call with an identity fails with {reason}"),
            fix,
        ),
        None,
    )
}

struct Client<'a> {
    upstream: &'a Upstream,
    gate: &'a Gate,
    path: &'a str,
    session: Option<HeaderValue>,
    version: Option<String>,
}

impl Client<'_> {
    async fn tools(&mut self) -> Result<Option<Vec<Value>>, Refusal> {
        let info = json!({"name": "seatgate-doctor", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": info});
        let greeting = self.ask("initialize", params).await?;
        let mut params = json!({});
        if greeting.is_object() {
            self.version = Some(
                greeting["protocolVersion"]
                    .as_str()
                    .unwrap_or(LEGACY)
                    .to_owned(),
            );
            self.send(Some(
                json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
            ))
            .await?;
        } else {
            self.version = Some(MODERN.to_owned());
            params["_meta"] = json!({
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": info,
            });
        }
        let mut all = Vec::new();
        for _ in 0..MOST_PAGES {
            let mut page = self.ask("tools/list", params.clone()).await?;
            let Value::Array(tools) = page["tools"].take() else {
                return Ok(None);
            };
            all.extend(tools);
            params["cursor"] = page["nextCursor"].take();
            if !params["cursor"].is_string() {
                break;
            }
        }
        Ok(Some(all))
    }

    /// The result, or `null` where that is no object.
    async fn ask(&mut self, method: &str, params: Value) -> Result<Value, Refusal> {
        let mut body = self
            .send(Some(
                json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            ))
            .await?;
        let mut bytes = Vec::new();
        // A stream may stay open after its answer.
        while let Some(Ok(frame)) = body.frame().await.filter(|_| bytes.len() < LARGEST_PAGE) {
            bytes.extend(frame.into_data().unwrap_or_default());
            if bytes.ends_with(b"\n") && answer_in(&bytes).is_some() {
                break;
            }
        }
        Ok(answer_in(&bytes)
            .map(|mut answer| answer["result"].take())
            .filter(Value::is_object)
            .unwrap_or_default())
    }

    /// Without a message, it ends the session.
    async fn send(&mut self, message: Option<Value>) -> Result<Body, Refusal> {
        let mut request = simulation::request(self.path, TOKEN);
        request = self
            .session
            .iter()
            .fold(request, |request, id| request.header("mcp-session-id", id));
        request = self.version.iter().fold(request, |request, version| {
            request.header("mcp-protocol-version", version)
        });
        let request = match message {
            Some(message) => {
                let method = message["method"].as_str().unwrap_or_default();
                request
                    .header("mcp-method", method)
                    .body(Body::from(message.to_string()))
            }
            None => request.method(Method::DELETE).body(Body::default()),
        };
        let request = request.map_err(|_| Refusal::UpstreamInvalid)?;
        let Ok(response) = self
            .gate
            .layer(self.upstream.clone())
            .oneshot(request)
            .await;
        if response.status().is_server_error() {
            return Err(response
                .extensions()
                .get()
                .cloned()
                .unwrap_or(Refusal::UpstreamInvalid));
        }
        self.session = response
            .headers()
            .get("mcp-session-id")
            .cloned()
            .or(self.session.take());
        Ok(response.into_body())
    }
}
