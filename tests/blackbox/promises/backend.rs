//! One MCP server that is reachable as every kind of upstream, and records what reaches it.
//!
//! It holds a call of the tool `slow`, and each open stream, until [`Backend::release`].

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::upstream::{Framing, Upstream};
use crate::support::*;

/// The name under which a GET is recorded.
pub const STREAM: &str = "(stream)";

/// The stdio server. It copies its input and output to two FIFOs in its home, which the test serves.
const SCRIPT: &str = r#"cd "$HOME" && mkfifo $$.in $$.out && : > "$$.$SEATGATE_USER.new"; cat $$.out & exec cat > $$.in"#;

/// Returns the text that the server sends to `user` only after the release.
pub fn late_text(user: &str) -> String {
    format!("late-for-{user}.")
}

pub struct Backend {
    state: Arc<State>,
    http: Served,
    https: Served,
    _listeners: JoinSet<()>,
}

struct State {
    calls: Mutex<Vec<Arrival>>,
    is_released: watch::Sender<bool>,
    /// The input of each SSE connection. An endpoint's URL ends with the index.
    sse_inputs: Mutex<Vec<mpsc::Sender<Value>>>,
}

/// A tool call or GET that reached the server.
struct Arrival {
    upstream: Upstream,
    user: String,
    tool: String,
    /// Whether the gateway has cancelled it, or closed its connection or process.
    is_abandoned: bool,
}

impl Backend {
    pub async fn start(folder: &Folder) -> Self {
        let state = Arc::new(State {
            calls: Mutex::default(),
            is_released: watch::Sender::new(false),
            sse_inputs: Mutex::default(),
        });
        let for_http = Arc::clone(&state);
        let http = serve_with("http", move |stream| {
            Arc::clone(&for_http).serve_http(stream)
        })
        .await;

        let certificate = Certificate::new();
        folder.write("backend.pem", certificate.pem());
        let tls = certificate.acceptor();
        let for_https = Arc::clone(&state);
        let https = serve_with("https", move |stream| {
            let handshake = tls.accept(stream);
            let state = Arc::clone(&for_https);
            async move {
                if let Ok(stream) = handshake.await {
                    state.serve_http(stream).await;
                }
            }
        })
        .await;

        let mut listeners = JoinSet::new();
        let socket = tokio::net::UnixListener::bind(folder.path("backend.sock")).unwrap();
        let for_socket = Arc::clone(&state);
        listeners.spawn(async move {
            while let Ok((stream, _)) = socket.accept().await {
                tokio::spawn(Arc::clone(&for_socket).serve_http(stream));
            }
        });
        for upstream in [Upstream::Stdio, Upstream::StdioPerSession] {
            let homes = folder.path(&format!("homes{}", upstream.path()));
            listeners.spawn(Arc::clone(&state).serve_processes(upstream, homes));
        }
        Self {
            state,
            http,
            https,
            _listeners: listeners,
        }
    }

    /// Returns the keys of a route that leads here as `upstream`.
    pub fn route_keys(&self, upstream: Upstream) -> String {
        let path = upstream.path();
        let plain = format!("upstream = '{}{path}'", self.http.url);
        let named = format!("upstream = 'http://backend.invalid{path}'");
        let command = format!("command = {:?}", ["/bin/sh", "-c", SCRIPT]);
        match upstream {
            Upstream::JsonWithLength
            | Upstream::JsonChunked
            | Upstream::JsonUntilClose
            | Upstream::EventsWithLength
            | Upstream::EventsChunked
            | Upstream::EventsUntilClose
            | Upstream::NoHeadYet
            | Upstream::LateErrorPage => plain,
            Upstream::SharedConnections => format!("{plain}\nshare_connections = true"),
            Upstream::Https => format!(
                "upstream = '{}{path}'\nupstream_ca_file = 'backend.pem'",
                self.https.url
            ),
            Upstream::UnixSocket => format!("{named}\nupstream_socket = 'backend.sock'"),
            Upstream::Proxied => format!("{named}\nupstream_proxy = '{}'", self.http.url),
            Upstream::Sse => format!("{plain}\ntransport = 'sse'"),
            Upstream::Stdio => format!("{command}\nprocess = {{ home = 'homes{path}' }}"),
            Upstream::StdioPerSession => {
                format!("{command}\nprocess = {{ home = 'homes{path}', per = 'session' }}")
            }
        }
    }

    pub fn has_seen(&self, upstream: Upstream, user: &str, tool: &str) -> bool {
        self.abandonment(upstream, user, tool).is_some()
    }

    pub fn was_abandoned(&self, upstream: Upstream, user: &str, tool: &str) -> bool {
        self.abandonment(upstream, user, tool) == Some(true)
    }

    /// Answers every held call, and sends one notification on every stream.
    pub fn release(&self) {
        self.state.is_released.send_replace(true);
    }

    fn abandonment(&self, upstream: Upstream, user: &str, tool: &str) -> Option<bool> {
        let calls = self.state.calls.lock().unwrap();
        let found = calls
            .iter()
            .find(|call| call.upstream == upstream && call.user == user && call.tool == tool);
        found.map(|call| call.is_abandoned)
    }
}

impl State {
    /// Returns the index of the new record.
    fn record(&self, upstream: Upstream, user: &str, tool: &str) -> usize {
        let mut calls = self.calls.lock().unwrap();
        calls.push(Arrival {
            upstream,
            user: user.to_owned(),
            tool: tool.to_owned(),
            is_abandoned: false,
        });
        calls.len() - 1
    }

    fn abandon(&self, index: usize) {
        self.calls.lock().unwrap()[index].is_abandoned = true;
    }

    async fn released(&self) {
        let mut is_released = self.is_released.subscribe();
        is_released
            .wait_for(|is_released| *is_released)
            .await
            .unwrap();
    }

    /// Serves HTTP/1.1 by hand, because no library lets a test choose when each byte is sent.
    async fn serve_http(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut stream = BufReader::new(stream);
        while let Some(request) = read_request(&mut stream).await {
            let upstream = Upstream::at(&request.target);
            let is_reusable = if upstream == Upstream::Sse {
                self.answer_as_sse(&request, &mut stream).await
            } else {
                self.answer_over_http(upstream, &request, &mut stream).await
            };
            if !matches!(is_reusable, Ok(true)) {
                break;
            }
        }
        drop(stream.shutdown().await);
    }

    /// Returns whether the connection can take another request.
    async fn answer_over_http(
        &self,
        upstream: Upstream,
        request: &HttpRequest,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> std::io::Result<bool> {
        let message = &request.message;
        let tool = if request.is_get {
            STREAM
        } else {
            message["params"]["name"].as_str().unwrap_or_default()
        };
        if !request.is_get && message["id"].is_null() {
            write(stream, ACCEPTED).await?;
            return Ok(true);
        }
        let index = self.record(upstream, &request.user, tool);
        let is_held = matches!(tool, STREAM | "slow");
        let answer = if request.is_get {
            news(&request.user)
        } else {
            answer_to(message, &request.user)
        };
        let (content_type, body) = if request.is_get || upstream.sends_events() {
            ("text/event-stream", event(&answer))
        } else {
            ("application/json", answer.to_string())
        };
        let (framing, body) = match upstream.framing() {
            Framing::Length => (format!("content-length: {}", body.len()), body),
            Framing::Chunked => (
                "transfer-encoding: chunked".to_owned(),
                format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
            ),
            Framing::UntilClose => ("connection: close".to_owned(), body),
        };
        let status = if tool == "slow" && upstream == Upstream::LateErrorPage {
            "500 Internal Server Error"
        } else {
            "200 OK"
        };
        let head = format!(
            "HTTP/1.1 {status}\r\ncontent-type: {content_type}\r\nmcp-session-id: s-{}\r\n{framing}\r\n\r\n",
            request.user
        );
        let (early, late) = if upstream == Upstream::NoHeadYet {
            (String::new(), head + &body)
        } else {
            (head, body)
        };
        write(stream, &early).await?;
        if is_held {
            tokio::select! {
                () = self.released() => {}
                _ = stream.read_u8() => {
                    self.abandon(index);
                    return Ok(false);
                }
            }
        }
        write(stream, &late).await?;
        Ok(upstream.framing() != Framing::UntilClose)
    }

    /// Returns whether the connection can take another request.
    async fn answer_as_sse(
        &self,
        request: &HttpRequest,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> std::io::Result<bool> {
        if !request.is_get {
            let index: usize = request.target.rsplit('/').next().unwrap().parse().unwrap();
            let input = self.sse_inputs.lock().unwrap()[index].clone();
            drop(input.send(request.message.clone()).await);
            write(stream, ACCEPTED).await?;
            return Ok(true);
        }
        let (input, messages) = mpsc::channel(16);
        let index = {
            let mut inputs = self.sse_inputs.lock().unwrap();
            inputs.push(input);
            inputs.len() - 1
        };
        let opening = format!(
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n\
             event: endpoint\ndata: /Sse/{index}\n\n"
        );
        write(stream, &opening).await?;
        let (mut reader, writer) = tokio::io::split(stream);
        let closed = async move { drop(reader.read_u8().await) };
        self.converse(Upstream::Sse, &request.user, messages, closed, writer)
            .await;
        Ok(false)
    }

    /// Serves each process that announces itself in a home below `homes`.
    async fn serve_processes(self: Arc<Self>, upstream: Upstream, homes: PathBuf) {
        let mut processes = JoinSet::new();
        loop {
            for announcement in announcements(&homes) {
                std::fs::remove_file(&announcement).unwrap();
                processes.spawn(Arc::clone(&self).serve_process(upstream, announcement));
            }
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    }

    async fn serve_process(self: Arc<Self>, upstream: Upstream, announcement: PathBuf) {
        let name = announcement.file_stem().unwrap().to_str().unwrap();
        let (pid, user) = name.split_once('.').unwrap();
        let input = announcement.with_file_name(format!("{pid}.in"));
        let output = announcement.with_file_name(format!("{pid}.out"));
        let open = move || {
            let input = File::open(input).unwrap();
            let output = File::options().write(true).open(output).unwrap();
            (input, output)
        };
        let (input, output) = tokio::task::spawn_blocking(open).await.unwrap();
        let mut lines = BufReader::new(pipe::Receiver::from_file(input).unwrap()).lines();
        let (sender, messages) = mpsc::channel(16);
        let closed = async move {
            while let Ok(Some(line)) = lines.next_line().await {
                drop(sender.send(serde_json::from_str(&line).unwrap()).await);
            }
        };
        let output = pipe::Sender::from_file(output).unwrap();
        self.converse(upstream, user, messages, closed, output)
            .await;
    }

    /// Answers the messages of one stdio process or SSE connection, until `closed` resolves.
    async fn converse(
        &self,
        upstream: Upstream,
        user: &str,
        mut messages: mpsc::Receiver<Value>,
        closed: impl Future<Output = ()>,
        mut output: impl AsyncWrite + Unpin,
    ) {
        let mut closed = std::pin::pin!(closed);
        let mut held: Vec<(usize, Value)> = Vec::new();
        let mut has_released = false;
        loop {
            let mut answers = Vec::new();
            tokio::select! {
                () = &mut closed => break,
                // It answers even a cancelled call, as a server may.
                () = self.released(), if !has_released => {
                    has_released = true;
                    answers.push(news(user));
                    answers.extend(held.iter().map(|(_, call)| answer_to(call, user)));
                }
                Some(message) = messages.recv() => {
                    let tool = message["params"]["name"].as_str().unwrap_or_default();
                    let index = self.record(upstream, user, tool);
                    if tool == "slow" {
                        held.push((index, message));
                    } else if !message["id"].is_null() {
                        answers.push(answer_to(&message, user));
                    } else if message["method"] == "notifications/cancelled" {
                        let id = &message["params"]["requestId"];
                        if let Some((index, _)) = held.iter().find(|(_, call)| call["id"] == *id) {
                            self.abandon(*index);
                        }
                    }
                }
            }
            for answer in answers {
                let text = if upstream == Upstream::Sse {
                    event(&answer)
                } else {
                    format!("{answer}\n")
                };
                drop(write(&mut output, &text).await);
            }
        }
        for (index, _) in held {
            self.abandon(index);
        }
    }
}

const ACCEPTED: &str = "HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n";

struct HttpRequest {
    is_get: bool,
    target: String,
    user: String,
    /// `Null` if it has no body.
    message: Value,
}

async fn read_request(stream: &mut BufReader<impl AsyncRead + Unpin>) -> Option<HttpRequest> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await.ok()? == 0 {
            return None;
        }
    }
    let header = |name: &str| {
        let mut fields = head.lines().filter_map(|line| line.split_once(": "));
        let found = fields.find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map_or("", |(_, value)| value)
    };
    let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
    stream.read_exact(&mut body).await.ok()?;
    Some(HttpRequest {
        is_get: head.starts_with("GET "),
        target: head.split(' ').nth(1)?.to_owned(),
        user: header("x-auth-user").to_owned(),
        message: serde_json::from_slice(&body).unwrap_or_default(),
    })
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), text: &str) -> std::io::Result<()> {
    stream.write_all(text.as_bytes()).await?;
    stream.flush().await
}

/// Returns the files `PID.USER.new` in the homes below `homes`.
fn announcements(homes: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(homes).into_iter().flatten().flatten() {
        let path = entry.path();
        if path.is_dir() {
            found.extend(announcements(&path));
        } else if path.extension().is_some_and(|extension| extension == "new") {
            found.push(path);
        }
    }
    found
}

fn answer_to(request: &Value, user: &str) -> Value {
    let result = match request["method"].as_str() {
        Some("initialize") => json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {"listChanged": true}},
            "serverInfo": {"name": "stand-in", "version": "1"},
        }),
        Some("tools/call") if request["params"]["name"] == "slow" => {
            json!({"content": [{"type": "text", "text": late_text(user)}]})
        }
        _ => json!({"content": []}),
    };
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
}

fn news(user: &str) -> Value {
    let params = json!({"_meta": {"text": late_text(user)}});
    json!({"jsonrpc": "2.0", "method": "notifications/tools/list_changed", "params": params})
}

fn event(message: &Value) -> String {
    format!("event: message\ndata: {message}\n\n")
}
