//! Servers of revision 2024-11-05.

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

#[tokio::test]
async fn messages_go_to_the_endpoint_stamped_and_come_back_on_the_stream_whose_end_is_the_sessions()
{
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
    assert_eq!(
        client.refusal(work()).await,
        (404, "unknown-session".into())
    );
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
