//! Lists an upstream's tools as an MCP client would, under the user name `seatgate-doctor`.

use std::time::Duration;

use http::{HeaderValue, Method};
use http_body_util::BodyExt;
use seatgate::util::method::{DISCOVER, INITIALIZE, INITIALIZED, TOOLS_LIST};
use seatgate::util::protocol::{
    META_CLIENT_CAPABILITIES, META_CLIENT_INFO, META_VERSION, METHOD_HEADER, MODERN, NEWEST_LEGACY,
    SESSION_ID, VERSION_HEADER,
};
use seatgate::util::sse;
use seatgate::{Body, Finding, Gate, Refusal};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};

use crate::assemble::simulation::{self, TOKEN};
use crate::config::Route;
use crate::upstream::{MOST_PAGES, Offer, Upstream, Visit, parse_answer};

const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_PAGE: usize = 16 << 20;

/// Checks that the upstream works, and returns what it offers if it lists its tools. `gate` comes from
/// [`simulation::doctors_gate`].
pub async fn try_upstream(
    upstream: &Upstream,
    route: &Route,
    gate: &Gate,
) -> (Finding, Option<Offer>) {
    let how = match route.tools_lock {
        Some(_) => capable_visit(route),
        None => Visit::plain(),
    };
    visit(upstream, route, gate, &how).await
}

/// Returns the visit with which the server of `route` offers every tool that any client could get.
pub fn capable_visit(route: &Route) -> Visit {
    let passes_roots = route.process.as_ref().and_then(|table| table.client_roots);
    Visit::capable(passes_roots.unwrap_or(!route.is_bridged()))
}

/// Does what [`try_upstream`] does, as the client that `visit` describes.
pub async fn visit(
    upstream: &Upstream,
    route: &Route,
    gate: &Gate,
    visit: &Visit,
) -> (Finding, Option<Offer>) {
    let acts_as_caller = route.upstream_token.is_some();
    let (finding, tools) = upstream
        .diagnose(route.profile().is_some(), acts_as_caller, visit)
        .await;
    if finding.fix.is_some() || route.is_bridged() {
        return (finding, tools);
    }
    let mut client = Client {
        upstream,
        gate,
        visit,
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
    let refusal = match tools {
        Ok(tools) => return (finding, tools),
        Err(Refusal::UpstreamRefused) if acts_as_caller => return (finding, None),
        Err(refusal) => refusal,
    };
    let fix = if refusal == Refusal::UpstreamRefused {
        "check the key in upstream_bearer_file or upstream_header, and that it takes any user"
    } else {
        "read its log"
    };
    let detail = format!("a call with an identity fails with {}", refusal.reason());
    (Finding::fail("upstream", detail, fix), None)
}

/// One conversation with an upstream, whose requests pass through the route's gate.
struct Client<'a> {
    upstream: &'a Upstream,
    gate: &'a Gate,
    visit: &'a Visit,
    path: &'a str,
    session: Option<HeaderValue>,
    version: Option<String>,
}

impl Client<'_> {
    /// Returns the tools of all pages, or `None` if the upstream answers without a list.
    async fn tools(&mut self) -> Result<Option<Offer>, Refusal> {
        let (mut params, greeting) = self.open().await?;
        let mut offer = Offer {
            instructions: greeting["instructions"].as_str().map(str::to_owned),
            ..Offer::default()
        };
        for _ in 0..MOST_PAGES {
            let mut page = self.ask(TOOLS_LIST, params.clone()).await?;
            let Value::Array(tools) = page["tools"].take() else {
                return Ok(None);
            };
            offer.tools.extend(tools);
            params["cursor"] = page["nextCursor"].take();
            if params["cursor"].as_str().is_none_or(str::is_empty) {
                offer.is_whole = true;
                break;
            }
        }
        Ok(Some(offer))
    }

    /// Tries the legacy handshake, and takes a server that refuses it for a modern one. Returns the
    /// `params` that each further request needs, and the server's greeting.
    async fn open(&mut self) -> Result<(Value, Value), Refusal> {
        let mut capabilities = self.visit.capabilities.clone();
        let info = json!({"name": "seatgate-doctor", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": NEWEST_LEGACY, "capabilities": capabilities, "clientInfo": info});
        let greeting = self.ask(INITIALIZE, params).await?;
        if !greeting.is_object() {
            self.version = Some(MODERN.to_owned());
            if let Some(capabilities) = capabilities.as_object_mut() {
                capabilities.remove("tasks");
            }
            let params = json!({"_meta": {
                META_VERSION: MODERN,
                META_CLIENT_CAPABILITIES: capabilities,
                META_CLIENT_INFO: info,
            }});
            let greeting = self.ask(DISCOVER, params.clone()).await?;
            return Ok((params, greeting));
        }
        let version = greeting["protocolVersion"].as_str();
        self.version = Some(version.unwrap_or(NEWEST_LEGACY).to_owned());
        let initialized = json!({"jsonrpc": "2.0", "method": INITIALIZED});
        self.send(Some(initialized)).await?;
        Ok((json!({}), greeting))
    }

    /// Sends a request, and returns its result. That is `null` if the reply holds no result.
    async fn ask(&mut self, method: &str, params: Value) -> Result<Value, Refusal> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let body = self.send(Some(request)).await?;
        match read_answer(body).await {
            Some(mut answer) if answer["result"].is_object() => Ok(answer["result"].take()),
            _ => Ok(Value::Null),
        }
    }

    /// Posts `message`. Without a message, it ends the session.
    async fn send(&mut self, message: Option<Value>) -> Result<Body, Refusal> {
        let mut request = simulation::request(self.path, TOKEN);
        if let Some(token) = &self.visit.token {
            request = request.extension(token.clone());
        }
        if let Some(id) = &self.session {
            request = request.header(SESSION_ID, id);
        }
        if let Some(version) = &self.version {
            request = request.header(VERSION_HEADER, version);
        }
        let request = match message {
            Some(message) => {
                let method = message["method"].as_str().unwrap_or_default();
                request
                    .header(METHOD_HEADER, method)
                    .body(Body::from(message.to_string()))
            }
            None => request.method(Method::DELETE).body(Body::default()),
        };
        let request = request.map_err(|_| Refusal::UpstreamInvalid)?;
        let service = self.gate.layer(self.upstream.clone());
        let Ok(response) = service.oneshot(request).await;
        if response.status().is_server_error() {
            let refusal = response.extensions().get::<Refusal>().cloned();
            return Err(refusal.unwrap_or(Refusal::UpstreamInvalid));
        }
        if let Some(id) = response.headers().get(SESSION_ID) {
            self.session = Some(id.clone());
        }
        Ok(response.into_body())
    }
}

/// Reads the JSON-RPC response in a reply. A stream may stay open after it, so reading stops there.
///
/// The media type is ignored, because some servers label JSON as an event stream or the reverse.
async fn read_answer(mut body: Body) -> Option<Value> {
    let mut decoder = sse::Decoder::new(LARGEST_PAGE);
    let mut whole = Vec::new();
    while let Some(Ok(frame)) = body.frame().await {
        let chunk = frame.into_data().unwrap_or_default();
        if whole.len() + chunk.len() > LARGEST_PAGE {
            return None;
        }
        whole.extend_from_slice(&chunk);
        let mut unread = &chunk[..];
        while let Some(event) = decoder.next_event(&mut unread).ok()? {
            if let Some(message) = event.message()
                && let Some(answer) = parse_answer(message.as_bytes())
            {
                return Some(answer);
            }
        }
    }
    parse_answer(&whole)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use bytes::Bytes;
    use futures_util::{FutureExt, StreamExt, stream};
    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;

    #[test]
    fn an_answer_is_read_from_json_and_byte_by_byte_from_a_stream_that_stays_open() {
        let answer = json!({"id": 1, "result": {"name": "é"}});
        let found = read_answer(Body::from(format!("{answer:#}"))).now_or_never();
        assert_eq!(found, Some(Some(answer.clone())));

        let data = format!("{answer:#}").replace('\n', "\ndata:");
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("\u{feff}data:{data}\n\n").replace('\n', ending);
            let frames = stream::iter(text.into_bytes())
                .map(|byte| Ok::<_, Infallible>(Frame::data(Bytes::from(vec![byte]))))
                .chain(stream::pending());
            let found = read_answer(Body::new(StreamBody::new(frames))).now_or_never();
            assert_eq!(found, Some(Some(answer.clone())), "{ending:?}");
        }
    }
}
