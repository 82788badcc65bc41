//! Delegated tokens. The tokens that people make for agents are in `sign_in/agents.rs`.

mod chains;
mod command;
mod ending;
mod exchange;
mod rights;

use serde_json::{Value, json};

use crate::gateway::SEATS;
use crate::support::*;

pub const EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
const PUBLIC: &str = "https://mcp.example.com";

/// A gateway that has only seats and `[agents]`, and Alice's seat token.
struct Site {
    gateway: Gateway,
    upstream: Upstream,
    seat: String,
}

impl Site {
    /// `more` follows the route's own keys.
    async fn start(more: &str) -> Self {
        let upstream = Upstream::start().await;
        let folder = Folder::with_config(&format!(
            "public_url = '{PUBLIC}'\nallowed_hosts = ['127.0.0.1']\n{}{more}\n{SEATS}\
             [audit]\npath = 'audit.log'\n[agents]\n",
            upstream.route()
        ));
        let seat = folder.mint("alice").await;
        Self {
            gateway: folder.serve().await,
            upstream,
            seat,
        }
    }

    async fn child(&self, parent: &str, name: &str, tools: &[&str]) -> String {
        let mut form = vec![("name", name)];
        form.extend(tools.iter().map(|tool| ("tool", *tool)));
        delegate(&self.gateway, parent, &form).await
    }

    /// Sends `message`, and returns the reason for its refusal. The upstream sees it only if there
    /// is none.
    async fn reason(&self, token: &str, message: Value) -> String {
        let before = self.upstream.count();
        let reply = self.gateway.call(token, message).await;
        let reason = reply.verdict().1.to_owned();
        let seen = self.upstream.count() - before;
        assert_eq!(seen, usize::from(reason.is_empty()), "{reply:?}");
        reason
    }

    async fn reason_for(&self, token: &str, tool: &str) -> String {
        self.reason(token, tool_call(tool, json!({}))).await
    }
}

/// Sends a token exchange for `parent`, with `more` parameters.
pub async fn exchange(gateway: &Gateway, parent: &str, more: &[(&str, &str)]) -> Reply {
    let usual = [
        ("grant_type", EXCHANGE),
        ("subject_token", parent),
        ("subject_token_type", ACCESS_TOKEN),
    ];
    let url = format!("{}/oauth/token", gateway.url);
    send(http().post(url).form(&[&usual[..], more].concat())).await
}

/// Returns the token of an exchange that must succeed.
pub async fn delegate(gateway: &Gateway, parent: &str, more: &[(&str, &str)]) -> String {
    exchange(gateway, parent, more).await.text("access_token")
}

async fn revoke(gateway: &Gateway, token: &str) {
    let url = format!("{}/oauth/revoke", gateway.url);
    let reply = send(http().post(url).form(&[("token", token)])).await;
    assert_eq!(reply.status, 200, "{reply:?}");
}

/// Opens a GET stream at `/mcp`.
pub async fn listen(gateway: &Gateway, token: &str) -> reqwest::Response {
    let request = http().get(gateway.mcp()).bearer_auth(token);
    let stream = request.header("accept", "text/event-stream").send();
    stream.await.unwrap().error_for_status().unwrap()
}

/// Calls the tool `stream`, which does not finish by itself.
pub async fn start_call(gateway: &Gateway, token: &str) -> reqwest::Response {
    let request = post(&gateway.mcp(), tool_call("stream", json!({})));
    let call = request.bearer_auth(token).send().await.unwrap();
    assert_eq!(call.headers()["content-type"], "text/event-stream");
    call
}
