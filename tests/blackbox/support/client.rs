//! An HTTP client that speaks just enough MCP.

use std::sync::LazyLock;

use http::HeaderMap;
use serde_json::{Value, json};

use super::PATIENCE;

/// Keeps no connection, since each test has its own runtime.
pub fn http() -> reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> =
        LazyLock::new(|| client().pool_max_idle_per_host(0).build().unwrap());
    CLIENT.clone()
}

pub fn client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .timeout(PATIENCE)
}

/// A POST of `body` as an MCP client sends it, still without a token.
pub fn post(url: &str, body: impl ToString) -> reqwest::RequestBuilder {
    http()
        .post(url)
        .header("content-type", "application/json")
        .header("accept", "application/json, text/event-stream")
        .body(body.to_string())
}

pub fn rpc(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

pub fn tool_call(name: &str, arguments: Value) -> Value {
    rpc("tools/call", json!({"name": name, "arguments": arguments}))
}

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

pub async fn send(request: reqwest::RequestBuilder) -> Reply {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    let headers = response.headers().clone();
    Reply {
        status,
        headers,
        text: response.text().await.unwrap(),
    }
}

impl Reply {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The status, and the reason if the gateway refused.
    pub fn verdict(&self) -> (u16, &str) {
        (self.status, self.header("x-seatgate-reason"))
    }
}

/// What `Reply::verdict` is for a request that was served.
pub const SERVED: (u16, &str) = (200, "");

/// Reads a stream to its end, which must come, and returns what was left in it.
pub async fn ended(stream: reqwest::Response) -> String {
    stream.text().await.expect("the stream should have ended")
}
