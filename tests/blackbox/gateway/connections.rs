//! Which calls share a connection to the upstream, and what a careless backend can do with one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{SEATS, route_to, with_seat};
use crate::support::*;

const ACCEPTED: &str = "HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n";

/// The backend's end of one connection.
struct Wire(BufReader<TcpStream>);

impl Wire {
    /// Reads a request's head, and returns its first line and the length of its body.
    async fn head(&mut self) -> Option<(String, usize)> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head).await.ok()? == 0 {
                return None;
            }
        }
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        Some((head.lines().next()?.to_owned(), length?))
    }

    /// Reads a whole request, and returns its body.
    async fn request(&mut self) -> Option<String> {
        let (_, length) = self.head().await?;
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).await.ok()?;
        String::from_utf8(body).ok()
    }

    async fn write(&mut self, text: &str) {
        drop(self.0.write_all(text.as_bytes()).await);
    }
}

fn reply(status: u16, body: &str) -> String {
    format!(
        "HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Starts a backend that gives each connection to `handle`, with its number.
async fn backend<F>(handle: impl Fn(Wire, usize) -> F + Send + 'static) -> Served
where
    F: Future<Output = ()> + Send + 'static,
{
    let connections = AtomicUsize::new(0);
    serve_with("http", move |stream| {
        let number = connections.fetch_add(1, Ordering::SeqCst);
        handle(Wire(BufReader::new(stream)), number)
    })
    .await
}

/// Answers each request with the number of its connection.
async fn tell_number(mut wire: Wire, number: usize) {
    while wire.request().await.is_some() {
        wire.write(&reply(200, &number.to_string())).await;
    }
}

/// Starts a gateway before `backend`, and returns it with the tokens of the seats `ada` and `bob`.
async fn two_callers(backend: &Served, route_keys: &str) -> (Gateway, String, String) {
    let folder = Folder::with_config(&format!("{}{route_keys}\n{SEATS}", route_to(&backend.url)));
    let ada = folder.mint("ada").await;
    let bob = folder.mint("bob").await;
    (folder.serve().await, ada, bob)
}

fn private_call() -> serde_json::Value {
    tool_call("note", json!({"text": "ada's diary"}))
}

/// Python's `http.server` does this when a handler answers without reading the body.
#[tokio::test]
async fn a_body_that_the_backend_left_unread_is_not_quoted_to_the_next_caller() {
    for first_reply in [ACCEPTED, "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"] {
        let backend = backend(move |mut wire, _| async move {
            while let Some((line, _)) = wire.head().await {
                if line.starts_with("POST ") {
                    wire.write(first_reply).await;
                } else {
                    let page = format!("Bad request syntax ({line})");
                    wire.write(&reply(400, &page)).await;
                }
            }
        })
        .await;
        let (gateway, ada, bob) = two_callers(&backend, "").await;
        let status = gateway.call(&ada, private_call()).await.status;
        let next = gateway.ping(&bob).await;
        assert_eq!((next.status, next.text.as_str()), (status, ""));
    }
}

#[tokio::test]
async fn a_second_reply_after_a_202_reaches_no_later_call() {
    for keys in ["", "share_connections = true"] {
        // The late result goes out just when the next request has come, so that nothing can notice it before.
        let backend = backend(async |mut wire, _| {
            let Some(first) = wire.request().await else {
                return;
            };
            wire.write(ACCEPTED).await;
            if wire.request().await.is_some() {
                wire.write(&reply(200, &first)).await;
            }
        })
        .await;
        let (gateway, ada, bob) = two_callers(&backend, keys).await;
        for next_caller in [&bob, &ada] {
            assert_eq!(gateway.call(&ada, private_call()).await.status, 202);
            let next = gateway.ping(next_caller).await;
            assert_eq!((next.status, next.text.as_str()), (202, ""), "{keys}");
        }
    }
}

#[tokio::test]
async fn a_connection_serves_one_issuers_subject_with_one_set_of_rights_on_one_route() {
    let backend = backend(tell_number).await;
    let issuer = Issuer::start().await;
    let route = format!("{}audiences = [\"a\"]\n", route_to(&backend.url));
    let other_route = route.replace("\"/mcp\"", "\"/other\"");
    let gateway = Gateway::start(&format!("{route}{other_route}{}", issuer.table())).await;
    let connection = async |path: &str, subject: &str, claims| {
        let request = post(&format!("{}{path}", gateway.url), rpc("ping", json!({})));
        let reply = send(request.bearer_auth(issuer.token_with(subject, "a", claims))).await;
        assert_eq!(reply.verdict(), SERVED);
        reply.text
    };

    let mut seen = Vec::new();
    for (path, subject, claims) in [
        ("/mcp", "ada", json!({})),
        ("/mcp", "bob", json!({})),
        ("/mcp", "ada", json!({"scope": "read-only"})),
        ("/mcp", "ada", json!({"groups": ["admins"]})),
        ("/mcp", "ada", json!({"client_id": "agent", "azp": "agent"})),
        ("/other", "ada", json!({})),
    ] {
        let number = connection(path, subject, claims.clone()).await;
        assert!(!seen.contains(&number), "{path} {subject} {claims}");
        seen.push(number);
    }
    eventually(
        "a new token of one caller kept the connection",
        async || {
            connection("/mcp", "ada", json!({"jti": "1"})).await
                == connection("/mcp", "ada", json!({"jti": "2"})).await
        },
    )
    .await;
}

#[tokio::test]
async fn share_connections_lets_callers_share_one_until_a_reload_turns_it_off() {
    let backend = backend(tell_number).await;
    let (gateway, ada, bob) = two_callers(&backend, "share_connections = true").await;
    let mut shared = String::new();
    eventually("two callers used one connection", async || {
        shared = gateway.ping(&ada).await.text;
        gateway.ping(&bob).await.text == shared
    })
    .await;

    let config = route_to(&backend.url) + SEATS;
    gateway.folder.configure(&config);
    gateway.event("reloaded the configuration").await;
    let adas = gateway.ping(&ada).await.text;
    let bobs = gateway.ping(&bob).await.text;
    assert!(adas != shared && bobs != shared && adas != bobs);
}

#[tokio::test]
async fn one_early_close_does_not_stop_the_pooling() {
    let has_closed = Arc::new(tokio::sync::Notify::new());
    let closed = Arc::clone(&has_closed);
    let backend = backend(move |mut wire, number| {
        let closed = Arc::clone(&closed);
        async move {
            if number > 0 {
                return tell_number(wire, number).await;
            }
            wire.request().await;
            wire.write(&reply(200, "first")).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            drop(wire);
            closed.notify_one();
        }
    })
    .await;
    let (gateway, token) = with_seat(&route_to(&backend.url)).await;
    assert_eq!(gateway.ping(&token).await.text, "first");
    has_closed.notified().await;

    eventually("a connection outlasted a pause", async || {
        let before = gateway.ping(&token).await.text;
        tokio::time::sleep(Duration::from_millis(500)).await;
        gateway.ping(&token).await.text == before
    })
    .await;
}
