//! Starting the service, and calling its tools.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

const PATIENCE: Duration = Duration::from_secs(60);

/// A tool's structured content, or the text of its failure.
pub type Outcome = Result<Value, String>;

/// With a `PATH` on which there is no `gh`, and mail that needs no consent.
pub fn command(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memory-service"));
    command
        .arg("--dir")
        .arg(folder)
        .env_clear()
        .env("PATH", folder)
        .env("NEO_MAILBOX_DEFAULT_REPLY_POLICY", "open");
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub struct Http {
    url: String,
    folder: PathBuf,
    client: reqwest::Client,
    _child: Child,
}

impl Http {
    pub async fn start(folder: &Path, command: &mut Command) -> Self {
        let mut child = command.args(["--listen", "127.0.0.1:0"]).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let url = loop {
            if let Some(url) = next(&mut lines).await.strip_prefix("listening on ") {
                break url.to_owned();
            }
        };
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .timeout(PATIENCE)
            .build()
            .unwrap();
        Self {
            url,
            folder: folder.to_owned(),
            client,
            _child: child,
        }
    }

    pub fn token(&self, seat: &str) -> String {
        std::fs::read_to_string(self.folder.join(format!("tokens/{seat}.token")))
            .unwrap()
            .trim()
            .to_owned()
    }

    pub fn post(&self, method: &str, params: Value) -> reqwest::RequestBuilder {
        let request = self
            .client
            .post(&self.url)
            .header("accept", "application/json, text/event-stream");
        request.json(&rpc(method, params))
    }

    pub async fn call(&self, seat: &str, tool: &str, arguments: Value) -> Outcome {
        let request = self.post("tools/call", json!({"name": tool, "arguments": arguments}));
        outcome(
            request
                .bearer_auth(self.token(seat))
                .send()
                .await
                .unwrap()
                .json()
                .await
                .unwrap(),
        )
    }
}

pub async fn on_stdio<const N: usize>(
    folder: &Path,
    name: &str,
    calls: [(&str, Value); N],
) -> [Outcome; N] {
    let mut child = command(folder)
        .arg("--stdio")
        .env("NEO_AGENT_IDENTITY", name)
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let client = json!({"name": "test", "version": "1"});
    let hello = rpc(
        "initialize",
        json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}),
    );
    let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
    stdin
        .write_all(format!("{hello}\n{ready}\n").as_bytes())
        .await
        .unwrap();
    next(&mut lines).await;
    let mut outcomes = Vec::new();
    for (id, (tool, arguments)) in (2..).zip(calls) {
        let mut call = rpc("tools/call", json!({"name": tool, "arguments": arguments}));
        call["id"] = json!(id);
        stdin
            .write_all(format!("{call}\n").as_bytes())
            .await
            .unwrap();
        outcomes.push(outcome(
            serde_json::from_str(&next(&mut lines).await).unwrap(),
        ));
    }
    outcomes.try_into().unwrap()
}

async fn next(lines: &mut Lines<BufReader<ChildStdout>>) -> String {
    tokio::time::timeout(PATIENCE, lines.next_line())
        .await
        .unwrap()
        .unwrap()
        .expect("the service ended")
}

fn rpc(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

fn outcome(reply: Value) -> Outcome {
    let result = &reply["result"];
    assert!(result.is_object(), "{reply}");
    if result["isError"] == true {
        return Err(result["content"][0]["text"].as_str().unwrap().to_owned());
    }
    Ok(result["structuredContent"].clone())
}
