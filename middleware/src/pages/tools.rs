//! Asks a route for the tools that one person may use, so that a page can offer them.

use std::convert::Infallible;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Method, Request, Response, request};
use http_body_util::{BodyExt, Limited};
use serde_json::{Value, json};
use tower::{Service, ServiceExt};

use crate::base::body::{Body, is_event_stream};
use crate::mcp::method::{INITIALIZE, TOOLS_LIST};
use crate::mcp::{protocol, sse};

const PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_REPLY: usize = 4 << 20;
const MOST_PAGES: usize = 20;
const MOST_TOOLS: usize = 500;

type Handler = dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync;

/// A route's whole service: its gate, and what is behind that.
#[derive(Clone)]
pub(crate) struct RouteService(Arc<Handler>);

/// A tool as its server describes it. None of the text can be trusted.
pub(crate) struct ListedTool {
    pub name: String,
    pub description: String,
    /// Whether the server says that the tool changes nothing.
    pub is_read_only: bool,
}

/// One conversation with a route.
struct Conversation<'a> {
    service: &'a RouteService,
    host: &'a str,
    path: &'a str,
    token: &'a str,
    revision: Option<String>,
    session: Option<HeaderValue>,
}

impl RouteService {
    pub fn new<S>(service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
        S: Clone + Send + Sync + 'static,
        S::Future: Send,
    {
        Self(Arc::new(move |request| {
            let response = service.clone().oneshot(request);
            response.map(|Ok(response)| response).boxed()
        }))
    }

    /// Lists the tools for the holder of `token`, or returns `None` if the route does not answer.
    pub async fn tools(&self, host: &str, path: &str, token: &str) -> Option<Vec<ListedTool>> {
        let mut conversation = Conversation {
            service: self,
            host,
            path,
            token,
            revision: None,
            session: None,
        };
        let tools = tokio::time::timeout(PATIENCE, conversation.list()).await;
        if conversation.session.is_some()
            && let Ok(request) = conversation.request(Method::DELETE).body(Body::default())
        {
            drop(tokio::time::timeout(PATIENCE / 5, self.0(request)).await);
        }
        tools.ok()?
    }
}

impl fmt::Debug for RouteService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RouteService").finish_non_exhaustive()
    }
}

impl Conversation<'_> {
    async fn list(&mut self) -> Option<Vec<ListedTool>> {
        let client = json!({"name": "seatgate", "version": env!("CARGO_PKG_VERSION")});
        let hello = json!({
            "protocolVersion": protocol::NEWEST_LEGACY,
            "capabilities": {},
            "clientInfo": client,
        });
        let mut params = json!({});
        if let Some(result) = self.call(0, INITIALIZE, &hello).await {
            self.revision = result["protocolVersion"].as_str().map(str::to_owned);
            let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
            self.post(&ready).await?;
        } else {
            // A server of only the modern revisions has no handshake.
            self.revision = Some(protocol::MODERN.to_owned());
            params["_meta"] = json!({
                protocol::META_VERSION: protocol::MODERN,
                protocol::META_CLIENT_INFO: client,
                protocol::META_CLIENT_CAPABILITIES: {},
            });
        }

        let mut tools = Vec::new();
        for page in 1..=MOST_PAGES {
            let result = self.call(page, TOOLS_LIST, &params).await?;
            for tool in result["tools"]
                .as_array()?
                .iter()
                .take(MOST_TOOLS - tools.len())
            {
                let description = tool["description"].as_str().unwrap_or_default();
                tools.push(ListedTool {
                    name: tool["name"].as_str()?.to_owned(),
                    description: description.chars().take(1000).collect(),
                    is_read_only: tool["annotations"]["readOnlyHint"] == true,
                });
            }
            if !result["nextCursor"].is_string() {
                break;
            }
            params["cursor"] = result["nextCursor"].clone();
        }
        Some(tools)
    }

    /// Sends a request, and returns its result.
    async fn call(&mut self, id: usize, method: &str, params: &Value) -> Option<Value> {
        let message = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let response = self.post(&message).await?;
        if let Some(session) = response.headers().get(protocol::SESSION_ID) {
            self.session = Some(session.clone());
        }
        let is_stream = is_event_stream(response.headers());
        let body = Limited::new(response.into_body(), LARGEST_REPLY);
        let mut reply: Value;
        if is_stream {
            let mut events = pin!(sse::events(body.into_data_stream(), LARGEST_REPLY));
            loop {
                let event = events.next().await?.ok()?;
                reply =
                    serde_json::from_str(event.message().unwrap_or_default()).unwrap_or_default();
                if reply["id"] == id && reply["method"].is_null() {
                    break;
                }
            }
        } else {
            reply = serde_json::from_slice(&body.collect().await.ok()?.to_bytes()).ok()?;
        }
        reply.as_object_mut()?.remove("result")
    }

    async fn post(&self, message: &Value) -> Option<Response<Body>> {
        let request = self
            .request(Method::POST)
            .header(CONTENT_TYPE, "application/json")
            .header(protocol::METHOD_HEADER, message["method"].as_str()?)
            .body(Body::from(bytes::Bytes::from(message.to_string())));
        Some(self.service.0(request.ok()?).await)
    }

    fn request(&self, method: Method) -> request::Builder {
        let mut request = Request::builder()
            .method(method)
            .uri(if self.path.is_empty() { "/" } else { self.path })
            .header(HOST, self.host)
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .header(ACCEPT, "application/json, text/event-stream");
        if let Some(revision) = &self.revision {
            request = request.header(protocol::VERSION_HEADER, revision);
        }
        if let Some(session) = &self.session {
            request = request.header(protocol::SESSION_ID, session);
        }
        request
    }
}
