//! An MCP client's end of a stdio server.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::timeout;

use crate::support::{Folder, Gateway, Output, PATIENCE, Upstream, eventually};

pub const MODERN: &str = "2026-07-28";
pub const LEGACY: &str = "2025-11-25";

pub struct Peer {
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self {
            stdin: child.stdin.take(),
            stdout: BufReader::new(child.stdout.take().unwrap()),
            child,
        }
    }

    /// `connect` as the seat alice.
    pub fn seated(gateway: &Gateway) -> Self {
        Self::start(&mut gateway.folder.command(&[
            "connect",
            &gateway.mcp(),
            "--token-file",
            "tokens/alice.token",
        ]))
    }

    /// `connect` with the token `first`, straight to a stand-in for the gateway.
    pub fn direct(server: &Upstream) -> (Self, Folder) {
        let folder = Folder::new();
        folder.write("token", "first\n");
        (
            Self::start(&mut folder.command(&["connect", &server.url(), "--token-file", "token"])),
            folder,
        )
    }

    pub async fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.stdin
            .as_mut()
            .unwrap()
            .write_all(bytes.as_ref())
            .await
            .unwrap();
    }

    pub async fn send(&mut self, message: impl ToString) {
        self.write(message.to_string() + "\n").await;
    }

    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        timeout(PATIENCE, self.stdout.read_line(&mut line))
            .await
            .expect("a line should have come")
            .unwrap();
        line
    }

    pub async fn next(&mut self) -> Value {
        let line = self.line().await;
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line:?}"))
    }

    pub async fn ask(&mut self, message: impl ToString) -> Value {
        self.send(message).await;
        self.next().await
    }

    pub async fn initialize(&mut self) {
        let reply = self.ask(initialize()).await;
        assert!(reply["result"].is_object(), "{reply}");
        self.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))
            .await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(
            Pid::from_raw(self.child.id().unwrap() as i32).unwrap(),
            signal,
        )
        .unwrap();
    }

    /// Ends the input, and waits.
    pub async fn end(mut self) -> Output {
        self.stdin = None;
        self.exit().await
    }

    /// Waits for the program to exit by itself, and returns what was left unread.
    pub async fn exit(mut self) -> Output {
        let mut stdout = String::new();
        let rest = async {
            tokio::join!(
                self.stdout.read_to_string(&mut stdout),
                self.child.wait_with_output()
            )
            .1
        };
        let output = timeout(PATIENCE, rest)
            .await
            .expect("the program should have ended")
            .unwrap();
        Output {
            status: output.status.code(),
            stdout,
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// A gateway with the seat alice, which is sure to know her token.
pub async fn seated_gateway() -> (Gateway, Upstream) {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!("{}[seats]\n", upstream.route()));
    folder.mint("alice").await;
    (folder.serve().await, upstream)
}

pub fn initialize() -> Value {
    let params = json!({"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}});
    request(0, "initialize", params)
}

pub fn request(id: u32, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

pub fn modern(id: u32, method: &str, mut params: Value) -> Value {
    params["_meta"] = json!({
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    request(id, method, params)
}

pub fn event(message: &Value) -> String {
    format!("data: {message}\n\n")
}

pub fn error_text(reply: &Value) -> &str {
    reply["error"]["message"]
        .as_str()
        .unwrap_or_else(|| panic!("not an error: {reply}"))
}

pub async fn reached(upstream: &Upstream, count: usize) {
    eventually(
        &format!("{count} requests reached the upstream"),
        async || upstream.count() >= count,
    )
    .await;
}
