//! A stand-in for the MCP server, which records all that reaches it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, Method, StatusCode, Uri};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Served, serve};

/// One request as it arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    /// All values of a header, joined by `|`. Empty if it is absent.
    pub fn header(&self, name: &str) -> String {
        self.headers
            .get_all(name)
            .iter()
            .map(|value| value.to_str().unwrap())
            .collect::<Vec<_>>()
            .join("|")
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

type Script = Arc<dyn Fn(&Seen) -> Option<Response> + Send + Sync>;

/// Unless a script answers first:
/// - `initialize` opens the session `session-<n>`;
/// - a GET, `subscriptions/listen` or a call of the tool `stream` opens an event stream, whose first event is `open`;
/// - any other request gets an empty result, and anything else a 202.
#[derive(Clone, Default)]
pub struct Backend {
    seen: Arc<Mutex<Vec<Seen>>>,
    streams: Arc<Mutex<Vec<mpsc::Sender<String>>>>,
    script: Arc<Mutex<Option<Script>>>,
}

impl Backend {
    pub fn router(&self) -> Router {
        let backend = self.clone();
        Router::new().fallback(async move |request: Request| backend.answer(request).await)
    }

    pub async fn answer(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let seen = Seen {
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            body,
        };
        self.seen.lock().unwrap().push(seen.clone());
        let script = self.script.lock().unwrap().clone();
        script
            .and_then(|script| script(&seen))
            .unwrap_or_else(|| self.usual_answer(&seen))
    }

    pub fn script(&self, script: impl Fn(&Seen) -> Option<Response> + Send + Sync + 'static) {
        *self.script.lock().unwrap() = Some(Arc::new(script));
    }

    pub fn count(&self) -> usize {
        self.seen.lock().unwrap().len()
    }

    pub fn last(&self) -> Seen {
        self.seen
            .lock()
            .unwrap()
            .last()
            .expect("no request reached the upstream")
            .clone()
    }

    /// Feeds the newest stream. It is closed once the gateway has dropped the call.
    pub fn stream(&self) -> mpsc::Sender<String> {
        self.streams
            .lock()
            .unwrap()
            .last()
            .expect("no stream was opened")
            .clone()
    }

    /// Ends every stream for which a test holds no sender.
    pub fn end_streams(&self) {
        self.streams.lock().unwrap().clear();
    }

    fn usual_answer(&self, seen: &Seen) -> Response {
        let message = seen.json();
        if seen.method == Method::GET
            || message["method"] == "subscriptions/listen"
            || message["params"]["name"] == "stream"
        {
            let (sender, mut receiver) = mpsc::channel(1);
            sender.try_send("data: open\n\n".to_owned()).unwrap();
            self.streams.lock().unwrap().push(sender);
            let events = futures_util::stream::poll_fn(move |cx| {
                receiver
                    .poll_recv(cx)
                    .map(|event| event.map(Ok::<_, Infallible>))
            });
            return (
                [("content-type", "text/event-stream")],
                Body::from_stream(events),
            )
                .into_response();
        }
        if message["id"].is_null() || message["method"].is_null() {
            return StatusCode::ACCEPTED.into_response();
        }
        let session = (message["method"] == "initialize")
            .then(|| [("mcp-session-id", format!("session-{}", self.count()))]);
        (
            session,
            axum::Json(json!({"jsonrpc": "2.0", "id": message["id"], "result": {}})),
        )
            .into_response()
    }
}

/// A [`Backend`] on a port of its own.
pub struct Upstream {
    backend: Backend,
    served: Served,
}

impl Upstream {
    pub async fn start() -> Self {
        let backend = Backend::default();
        Self {
            served: serve(|_| backend.router()).await,
            backend,
        }
    }

    pub fn url(&self) -> String {
        format!("{}/backend", self.served.url)
    }

    /// A `[[route]]` from `/mcp` to here, to which a test can append keys.
    pub fn route(&self) -> String {
        format!(
            "[[route]]\npath = \"/mcp\"\nupstream = \"{}\"\n",
            self.url()
        )
    }
}

impl std::ops::Deref for Upstream {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}
