//! Upstreams other than Streamable HTTP over TCP, and acting as the caller.

mod confinement;
mod eras;
mod lifecycle;
mod processes;
mod reaching;
mod sse;
mod stand_in;
mod tokens;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use self::stand_in::{Process, Spool};
use crate::gateway::SEATS;
use crate::support::*;

/// A gateway with the seats alice and bob in front of the stand-in.
struct Stage {
    gateway: Gateway,
    spool: Spool,
    alice: Client,
    bob: Client,
}

#[derive(Clone)]
struct Client {
    url: String,
    token: String,
    session: String,
}

/// A request that is under way, and the messages of its reply.
struct Pending {
    head: Option<JoinHandle<reqwest::Response>>,
    messages: BoxStream<'static, String>,
}

impl Stage {
    /// With more keys for `[route.process]`.
    async fn start(keys: &str) -> Self {
        let spool = Spool::new();
        let folder = Folder::with_config(&format!("{}{keys}\n{SEATS}", spool.route()));
        let tokens = [folder.mint("alice").await, folder.mint("bob").await];
        let gateway = folder
            .start(
                folder
                    .command(&["serve"])
                    .env("GATEWAY_SECRET", "hush")
                    .env("HTTPS_PROXY", "p")
                    .env("TZ", "UTC"),
            )
            .await;
        let [alice, bob] = tokens.map(|token| Client::new(&gateway, token));
        Self {
            gateway,
            spool,
            alice,
            bob,
        }
    }

    /// A new session of `client`'s, and its process.
    async fn open(&self, client: &Client) -> (Client, Process) {
        self.spool.open(client).await
    }
}

impl Client {
    fn new(gateway: &Gateway, token: String) -> Self {
        Self {
            url: gateway.mcp(),
            token,
            session: String::new(),
        }
    }

    fn request(&self, method: http::Method) -> reqwest::RequestBuilder {
        http()
            .request(method, &self.url)
            .bearer_auth(&self.token)
            .header("mcp-session-id", &self.session)
    }

    fn post(&self, message: impl ToString) -> reqwest::RequestBuilder {
        post(&self.url, message)
            .bearer_auth(&self.token)
            .header("mcp-session-id", &self.session)
    }

    fn begin(&self, message: impl ToString) -> Pending {
        Pending::of(self.post(message))
    }

    /// A request of revision 2026-07-28.
    fn modern(&self, method: &str, mut params: Value) -> Pending {
        params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
        params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({"elicitation": {}});
        let request = self
            .post(rpc(method, params.clone()))
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", method);
        Pending::of(
            params["name"]
                .as_str()
                .into_iter()
                .fold(request, |request, name| request.header("mcp-name", name)),
        )
    }

    async fn tell(&self, message: Value) {
        assert_eq!(send(self.post(message)).await.status, 202);
    }

    async fn refusal(&self, message: Value) -> (u16, String) {
        let reply = send(self.post(message)).await;
        (reply.status, reply.verdict().1.to_owned())
    }
}

impl Pending {
    fn of(request: reqwest::RequestBuilder) -> Self {
        Self {
            head: Some(tokio::spawn(async { request.send().await.unwrap() })),
            messages: futures_util::stream::empty().boxed(),
        }
    }

    async fn headers(&mut self) -> http::HeaderMap {
        let Some(head) = self.head.take() else {
            return http::HeaderMap::new();
        };
        let response = head.await.unwrap();
        let headers = response.headers().clone();
        self.messages = if headers["content-type"] == "text/event-stream" {
            let events = sse_stream::SseStream::from_bytes_stream(
                response.bytes_stream().map_err(std::io::Error::other),
            );
            events.filter_map(async |event| event.unwrap().data).boxed()
        } else {
            futures_util::stream::iter([response.text().await.unwrap()]).boxed()
        };
        headers
    }

    /// `None` at the reply's end.
    async fn text(&mut self) -> Option<String> {
        self.headers().await;
        self.messages.next().await
    }

    async fn next(&mut self) -> Value {
        serde_json::from_str(&self.text().await.expect("one more message")).unwrap()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.head.iter().for_each(JoinHandle::abort);
    }
}

fn initialize() -> Value {
    let client = json!({"name": "notes", "version": "1"});
    rpc(
        "initialize",
        json!({"protocolVersion": "2025-06-18", "capabilities": {"sampling": {}}, "clientInfo": client}),
    )
}

fn initialized() -> Value {
    let capabilities = json!({"tools": {"listChanged": true}, "resources": {"subscribe": true}});
    json!({"protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": {"name": "stand-in", "version": "1"}})
}

fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

fn result(request: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

fn work() -> Value {
    tool_call("work", json!({}))
}
