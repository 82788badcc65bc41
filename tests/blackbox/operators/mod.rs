//! A platform team's jobs: asking, changing rules, off-boarding, and backing up.

mod access;
mod actors;
mod asking;
mod backup;
mod changing;
mod clients;
mod doctor;
mod offboarding;
mod records;
mod state;
mod tool_locks;
mod trail;

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::*;

const AUDIENCE: &str = "api://team";
const RULES: &str = r#"
    [[route.rule]]
    name = "readers"
    effect = "allow"
    tools = ["search", "stream"]
    [[route.rule]]
    name = "deployers"
    effect = "allow"
    tools = ["deploy"]
    groups = ["ops"]
    when = 'args.env != "prod"'
"#;

/// A gateway with an issuer, the seat `seat:ci` and an audit file, before a server with a few tools.
struct Team {
    gateway: Gateway,
    issuer: Issuer,
    upstream: Upstream,
    folder: Folder,
    ci: String,
}

impl Team {
    /// `rest` directly follows the route's keys.
    async fn start(rest: &str) -> Self {
        let issuer = Issuer::start().await;
        let upstream = Upstream::start().await;
        let folder = Folder::new();
        upstream.script(tools);
        folder.configure(&config(&issuer, &upstream, "", rest));
        let ci = folder.mint("ci").await;
        Self {
            gateway: folder.serve().await,
            issuer,
            upstream,
            folder,
            ci,
        }
    }

    fn config(&self, top: &str, rest: &str) -> String {
        config(&self.issuer, &self.upstream, top, rest)
    }

    async fn reload(&self, top: &str, rest: &str) {
        let before = self.gateway.events("reloaded").len();
        self.folder.configure(&self.config(top, rest));
        eventually("it reloaded", async || {
            self.gateway.events("reloaded").len() > before
        })
        .await;
    }

    async fn restart(&mut self) {
        self.gateway.signal(rustix::process::Signal::TERM);
        self.gateway.child.wait().await.unwrap();
        self.gateway = self.folder.serve().await;
    }

    fn token(&self, user: &str, groups: &[&str]) -> String {
        let claims =
            json!({"preferred_username": user, "groups": groups, "scope": "mcp", "azp": "cli"});
        self.issuer
            .token_with(&format!("id-{user}"), AUDIENCE, claims)
    }

    /// The stdout of a command that succeeds.
    async fn run(&self, line: &str) -> String {
        let done = self.attempt(line).await;
        assert_eq!(done.status, Some(0), "{line}: {done:?}");
        done.stdout
    }

    async fn attempt(&self, line: &str) -> Output {
        self.folder.run(&line.split(' ').collect::<Vec<_>>()).await
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.attempt(&format!("{line} --json")).await.stdout).unwrap()
    }

    /// Waits for the first audit line that `seatgate audit` finds with `flags`.
    async fn line(&self, flags: &str) -> Value {
        let find = async || self.run(&format!("audit --json {flags}")).await;
        eventually(flags, async || !find().await.is_empty()).await;
        serde_json::from_str(find().await.lines().next().unwrap()).unwrap()
    }

    async fn line_of(&self, reply: &Reply) -> Value {
        self.line(&format!("--request {}", reply.header("x-request-id")))
            .await
    }

    /// Waits until `token` gets `reason`, and shows that the upstream then sees nothing.
    async fn refuses(&self, token: &str, reason: &str) {
        eventually(reason, async || {
            self.gateway.ping(token).await.verdict().1 == reason
        })
        .await;
        let before = self.upstream.count();
        assert_eq!(self.gateway.ping(token).await.verdict().1, reason);
        assert_eq!(self.upstream.count(), before);
    }

    async fn listen(&self, token: &str) -> reqwest::Response {
        http()
            .get(self.gateway.mcp())
            .bearer_auth(token)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
    }
}

fn config(issuer: &Issuer, upstream: &Upstream, top: &str, rest: &str) -> String {
    format!(
        "admin_listen = '127.0.0.1:0'\n{top}\n[audit]\npath = 'audit.jsonl'\narguments = ['env']\n\
         [seats]\nuser_prefix = 'seat:'\n{}{}audiences = ['{AUDIENCE}']\n{rest}",
        issuer.table(),
        upstream.route(),
    )
}

fn tools(seen: &Seen) -> Option<axum::response::Response> {
    let (message, tool) = (
        seen.json(),
        |name: &str, key: &str| json!({"name": name, "inputSchema": {"properties": {key: {}}}}),
    );
    let mut answer = match (message["method"].as_str()?, &message["params"]) {
        ("tools/list", params) if params["cursor"].is_null() => {
            json!({"result": {"tools": [tool("search", "query"), tool("stream", "a")], "nextCursor": "2"}})
        }
        ("tools/list", _) => {
            json!({"result": {"tools": [tool("deploy", "env"), tool("profile", "name")]}})
        }
        (_, params) if params["arguments"]["fail"] == "tool" => {
            json!({"result": {"content": [], "isError": true}})
        }
        (_, params) if params["arguments"]["fail"] == "rpc" => {
            json!({"error": {"code": -32602, "message": "no"}})
        }
        _ => return None,
    };
    (answer["jsonrpc"], answer["id"]) = ("2.0".into(), message["id"].clone());
    Some(
        (
            [("content-type", "text/event-stream")],
            format!("event: message\ndata: {answer}\n\n"),
        )
            .into_response(),
    )
}

fn gist<const N: usize>(value: &Value, keys: [&str; N]) -> Value {
    keys.map(|key| value[key].clone()).into_iter().collect()
}
