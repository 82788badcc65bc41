//! Upstreams other than Streamable HTTP over TCP, and acting as the caller.

mod buffers;
mod confinement;
mod eras;
mod interruptions;
mod lifecycle;
mod processes;
mod reaching;
mod reported;
mod room;
mod sharing;
mod sse;
mod stand_in;
mod tokens;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use self::stand_in::{Process, Spool};
use crate::gateway::SEATS;
use crate::support::*;

const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
const ADMIN: &str = "admin_listen = '127.0.0.1:0'\n";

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
        Self::start_with(|spool| format!("{}{keys}", spool.route())).await
    }

    /// With the configuration that `config` writes around the stand-in.
    async fn start_with(config: impl FnOnce(&Spool) -> String) -> Self {
        let spool = Spool::new();
        let folder = Folder::with_config(&format!("{}\n{SEATS}", config(&spool)));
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

    /// A client with a new seat.
    async fn seat(&self, name: &str) -> Client {
        let token = self.gateway.folder.mint(name).await;
        let whoami = format!("{}/whoami", self.gateway.mcp());
        eventually("the seat is known", async || {
            send(http().get(&whoami).bearer_auth(&token)).await.status == 200
        })
        .await;
        Client::new(&self.gateway, token)
    }

    /// Waits until a server has ended for `cause`, and returns the log's line.
    async fn ending(&self, cause: &str) -> Value {
        let find = || {
            let endings = self.gateway.events("a server has ended");
            endings.into_iter().find(|event| event["cause"] == cause)
        };
        eventually(&format!("a server has ended as {cause}"), async || {
            find().is_some()
        })
        .await;
        find().unwrap()
    }

    /// The value of one series. The configuration needs an `admin_listen`.
    async fn metric(&self, series: &str) -> u64 {
        let listening = self.gateway.event("listening").await;
        let url = format!("http://{}/metrics", listening["admin"].as_str().unwrap());
        let text = send(http().get(url)).await.text;
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(&format!("seatgate_{series} ")));
        value
            .unwrap_or_else(|| panic!("no {series} in {text}"))
            .parse()
            .unwrap()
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

    /// Another session with these `capabilities`, at a process that is running already.
    async fn join(&self, capabilities: Value) -> Self {
        let mut request = initialize();
        request["params"]["capabilities"] = capabilities;
        let anew = Self {
            session: String::new(),
            ..self.clone()
        };
        let reply = send(anew.post(request)).await;
        assert_eq!(reply.verdict(), SERVED);
        Self {
            session: reply.header("mcp-session-id").to_owned(),
            ..anew
        }
    }

    /// Opens the session's stream.
    async fn listen(&self) -> Pending {
        let mut stream = Pending::of(self.request(http::Method::GET));
        stream.headers().await;
        stream
    }

    /// A request of revision 2026-07-28, whose client can fill in forms unless `params` says otherwise.
    fn modern(&self, method: &str, mut params: Value) -> Pending {
        params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
        if params["_meta"][CAPABILITIES].is_null() {
            params["_meta"][CAPABILITIES] = json!({"elicitation": {}});
        }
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
            let events = seatgate::util::sse::events(response.bytes_stream(), usize::MAX);
            events.filter_map(async |event| event.unwrap().data).boxed()
        } else {
            futures_util::stream::iter([response.text().await.unwrap()]).boxed()
        };
        headers
    }

    /// `None` at the reply's end.
    async fn text(&mut self) -> Option<String> {
        self.headers().await;
        tokio::time::timeout(PATIENCE, self.messages.next())
            .await
            .expect("a message, or the end")
    }

    async fn next(&mut self) -> Value {
        serde_json::from_str(&self.text().await.expect("one more message")).unwrap()
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(head) = &self.head {
            head.abort();
        }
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

/// The stand-in's route, whose process first runs the shell `commands`. `$2` is the spool's folder there.
fn route_after(spool: &Spool, commands: &str) -> String {
    let script = format!("{commands}\nexec /bin/sh \"$@\"");
    spool.route().replacen(
        r#"["/bin/sh", "#,
        &format!(r#"["/bin/sh", "-c", {script:?}, "sh", "#),
        1,
    )
}

impl Process {
    /// Ends the handshake of the session that has started this process.
    async fn confirm(&mut self, opener: &Client) {
        opener
            .tell(notification("notifications/initialized", json!({})))
            .await;
        self.expect("notifications/initialized").await;
    }
}
