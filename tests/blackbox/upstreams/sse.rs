//! Servers of revision 2024-11-05.

use std::sync::{Arc, Mutex};

use axum::response::IntoResponse;
use http::StatusCode;

use super::*;

/// After the server has been connected to for an `initialize`, and has named `endpoint`.
async fn connected(endpoint: &str) -> (Gateway, Upstream, Client, Pending) {
    let upstream = Upstream::start().await;
    upstream.script(|seen| (seen.method == "POST").then(|| StatusCode::ACCEPTED.into_response()));
    let folder = Folder::with_config(&format!("{}transport = 'sse'\n{SEATS}", upstream.route()));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let client = Client::new(&gateway, token);
    let pending = client.begin(initialize());
    eventually("the stream is open", async || upstream.count() == 1).await;
    assert_eq!(
        [
            upstream.last().header("x-auth-user"),
            upstream.last().header("authorization")
        ],
        ["alice", ""]
    );
    upstream
        .stream()
        .send(format!("event: endpoint\r\ndata: {endpoint}\r\n\r\n"))
        .await
        .unwrap();
    (gateway, upstream, client, pending)
}

/// Opens a session of Alice's. The server has then seen two requests: the GET and `initialize`.
pub(super) async fn open_session() -> (Gateway, Upstream, Client) {
    let (gateway, upstream, client, mut pending) = connected("/messages").await;
    eventually("a message has come", async || upstream.count() == 2).await;
    let answer = result(&upstream.last().json(), initialized());
    upstream
        .stream()
        .send(format!("data: {answer}\n\n"))
        .await
        .unwrap();
    let session = pending.headers().await["mcp-session-id"]
        .to_str()
        .unwrap()
        .to_owned();
    (gateway, upstream, Client { session, ..client })
}

#[tokio::test]
async fn messages_go_to_the_endpoint_stamped_and_come_back_on_a_stream_that_the_session_outlives() {
    let (_gateway, upstream, client, mut pending) = connected("/messages?sessionId=7").await;
    eventually("a message has come", async || upstream.count() == 2).await;
    let seen = upstream.last();
    assert_eq!(
        [seen.uri.to_string(), seen.header("x-auth-user")],
        ["/messages?sessionId=7", "alice"]
    );
    upstream
        .stream()
        .send(format!(
            ": ping\n\nevent: message\ndata: {}\n\n",
            result(&seen.json(), initialized())
        ))
        .await
        .unwrap();
    let client = Client {
        session: pending.headers().await["mcp-session-id"]
            .to_str()
            .unwrap()
            .into(),
        ..client
    };
    assert_eq!(pending.next().await["result"], initialized());

    upstream.script(|seen| {
        Some(
            if seen.json()["method"] == "ping" {
                StatusCode::TOO_MANY_REQUESTS
            } else {
                StatusCode::ACCEPTED
            }
            .into_response(),
        )
    });
    assert_eq!(
        client.begin(rpc("ping", json!({}))).next().await["error"]["data"]["reason"],
        "upstream-invalid"
    );
    let mut pending = client.begin(work());
    eventually("the call has come", async || upstream.count() == 4).await;
    upstream.end_streams();
    assert_eq!(
        pending.next().await["error"]["data"]["reason"],
        "upstream-unavailable"
    );
    let _pending = client.begin(work());
    eventually("a new stream is opened", async || upstream.count() == 5).await;
    assert_eq!(upstream.last().method, "GET");
}

#[tokio::test]
async fn each_of_many_concurrent_calls_is_posted_with_its_own_headers() {
    let (_gateway, upstream, client) = open_session().await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let posted = Arc::clone(&seen);
    upstream.script(move |request| {
        posted.lock().unwrap().push((
            request.json()["params"]["name"].clone(),
            request.header("x-call"),
        ));
        Some(StatusCode::ACCEPTED.into_response())
    });
    let call = |number: usize| {
        Pending::of(
            client
                .post(tool_call(&number.to_string(), json!({})))
                .header("x-call", number),
        )
    };
    let _calls: Vec<Pending> = (0..30).map(call).collect();
    eventually("all calls have come", async || {
        seen.lock().unwrap().len() == 30
    })
    .await;
    for (name, header) in seen.lock().unwrap().iter() {
        assert_eq!(name, header);
    }
}

#[tokio::test]
async fn an_endpoint_that_names_the_servers_own_listener_is_posted_to_on_the_streams_origin() {
    // A gateway that took the port at its word would reach this one.
    let other = Upstream::start().await;
    for host in ["0.0.0.0", "localhost"] {
        let named = other.url().replace("127.0.0.1", host);
        let (_gateway, upstream, _, _pending) = connected(&format!("{named}/messages?id=7")).await;
        eventually("a message has come", async || upstream.count() == 2).await;
        assert_eq!(upstream.last().uri, "/backend/messages?id=7");
    }
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn an_unknown_field_on_the_stream_is_ignored() {
    let (_gateway, upstream, _, mut pending) = connected("/messages\r\nx-region: north").await;
    eventually("a message has come", async || upstream.count() == 2).await;
    let answer = result(&upstream.last().json(), initialized());
    upstream
        .stream()
        .send(format!("ping\ndata: {answer}\n\n"))
        .await
        .unwrap();
    assert_eq!(pending.next().await["result"], initialized());
}

#[tokio::test]
async fn an_endpoint_on_another_origin_gets_nothing() {
    let other = Upstream::start().await;
    for endpoint in [other.url(), other.url().replace("http:", "")] {
        let (_gateway, upstream, _, mut pending) = connected(&endpoint).await;
        assert_eq!(
            pending.headers().await["x-seatgate-reason"],
            "upstream-invalid"
        );
        assert_eq!((other.count(), upstream.count()), (0, 1));
    }
}

#[tokio::test]
async fn a_configured_secret_is_redacted_from_the_servers_messages_and_a_setting_is_not() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| (seen.method == "POST").then(|| StatusCode::ACCEPTED.into_response()));
    let folder = Folder::with_config(&format!(
        "{}transport = 'sse'\nupstream_bearer_file = 'bearer'\n\
         [[route.upstream_header]]\nname = 'X-Api-Key'\nvalue_file = 'key'\n\
         [[route.upstream_header]]\nname = 'X-Team'\nvalue = 'accounting'\n{SEATS}",
        upstream.route()
    ));
    folder.write("bearer", "the-bearer-token");
    folder.write("key", "the-api-key");
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let mut pending = Client::new(&gateway, token).begin(initialize());
    eventually("the stream is open", async || upstream.count() == 1).await;
    let endpoint = "event: endpoint\ndata: /messages\n\n".to_owned();
    upstream.stream().send(endpoint).await.unwrap();
    eventually("a message has come", async || upstream.count() == 2).await;

    let seen = upstream.last();
    let quoted = ["authorization", "x-api-key", "x-team"].map(|name| seen.header(name));
    let mut answer = initialized();
    answer["instructions"] = quoted.join(", ").into();
    let event = format!("data: {}\n\n", result(&seen.json(), answer));
    upstream.stream().send(event).await.unwrap();
    assert_eq!(
        pending.next().await["result"]["instructions"],
        "Bearer [redacted], [redacted], accounting"
    );
}

#[tokio::test]
async fn headers_that_are_too_large_to_keep_with_a_connection_are_refused() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!("{}transport = 'sse'\n{SEATS}", upstream.route()));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let alice = Client::new(&gateway, token);
    let padded = |bytes: usize| {
        alice
            .post(initialize())
            .header("x-padding", "x".repeat(bytes))
    };
    let before = upstream.count();
    let reply = send(padded(17 << 10)).await;
    assert_eq!((reply.status, upstream.count()), (400, before));
    assert!(reply.text.contains("16 KiB of headers"), "{reply:?}");
    // This upstream names no endpoint, so the request stays open.
    let _pending = Pending::of(padded(8 << 10));
    eventually("the stream is requested", async || {
        upstream.count() > before
    })
    .await;
    assert_eq!(upstream.last().header("x-padding").len(), 8 << 10);
}
