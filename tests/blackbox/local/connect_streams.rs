use axum::response::IntoResponse;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::peer::*;
use crate::support::{PATIENCE, Upstream, eventually, tool_call};

fn notification(method: &str) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": {"new": 1}})
}

/// Waits for a stream that the gateway opened with a token of `generation`, and sends it `messages`.
async fn push(upstream: &Upstream, generation: &str, messages: &[&Value]) {
    eventually("the stream is open", async || {
        let seen = (upstream.count() > 0).then(|| upstream.last());
        seen.is_some_and(|seen| {
            seen.header("x-auth-generation") == generation
                && (seen.method == Method::GET || seen.json()["method"] == "subscriptions/listen")
        })
    })
    .await;
    for message in messages {
        upstream.stream().send(event(message)).await.unwrap();
    }
}

#[tokio::test]
async fn the_servers_requests_and_notifications_reach_the_client_and_its_reply_goes_back() {
    let (gateway, upstream) = seated_gateway().await;
    let mut peer = Peer::seated(&gateway);
    peer.initialize().await;
    reached(&upstream, 3).await;
    peer.send(tool_call("stream", json!({}))).await;
    reached(&upstream, 4).await;

    let answer = json!({"jsonrpc": "2.0", "id": 1, "result": {"action": "accept", "new": [1]}});
    for message in [
        notification("notifications/progress"),
        request(1, "elicitation/create", json!({"new": 1})),
    ] {
        upstream.stream().send(event(&message)).await.unwrap();
        assert_eq!(peer.next().await, message);
    }
    peer.send(&answer).await;
    reached(&upstream, 5).await;
    assert_eq!(upstream.last().json(), answer);
    upstream.stream().send(event(&answer)).await.unwrap();
    assert_eq!(peer.next().await, answer);
}

#[tokio::test]
async fn a_sessions_listening_stream_comes_back_after_a_rotation() {
    let (gateway, upstream) = seated_gateway().await;
    let mut peer = Peer::seated(&gateway);
    let changed = notification("notifications/tools/list_changed");
    peer.initialize().await;
    for generation in ["1", "2"] {
        push(&upstream, generation, &[&changed]).await;
        assert_eq!(peer.next().await, changed);
        assert_eq!(upstream.last().header("mcp-session-id"), "session-1");
        gateway.folder.run(&["seat", "rotate"]).await;
    }
}

#[tokio::test]
async fn a_subscription_comes_back_after_a_rotation_and_the_client_catches_up() {
    let (gateway, upstream) = seated_gateway().await;
    let mut acknowledged = notification("notifications/subscriptions/acknowledged");
    let meta = json!({"io.modelcontextprotocol/subscriptionId": 1});
    let followed = json!({"promptsListChanged": true, "resourcesListChanged": false, "resourceSubscriptions": ["a:b"]});
    acknowledged["params"] = json!({"_meta": meta, "notifications": followed});
    let mut peer = Peer::seated(&gateway);
    let changed = notification("notifications/tools/list_changed");
    peer.send(modern(
        1,
        "subscriptions/listen",
        json!({"notifications": {"toolsListChanged": true}}),
    ))
    .await;
    push(&upstream, "1", &[&acknowledged]).await;
    assert_eq!(peer.next().await, acknowledged);
    gateway.folder.run(&["seat", "rotate"]).await;
    push(&upstream, "2", &[&acknowledged, &changed]).await;
    assert_eq!(
        peer.next().await["method"],
        "notifications/prompts/list_changed"
    );
    assert_eq!(
        peer.next().await["params"],
        json!({"_meta": meta, "uri": "a:b"})
    );
    assert_eq!(peer.next().await, changed);

    assert_eq!(
        peer.ask(modern(2, "ping", json!({}))).await["id"],
        2,
        "listening holds up nothing"
    );
    let done = peer.end().await;
    assert_eq!((done.status, done.stdout.as_str()), (Some(0), ""));
}

#[tokio::test]
async fn a_listening_stream_that_fails_at_first_is_tried_again() {
    let server = Upstream::start().await;
    server.script(|seen| {
        (seen.method == Method::GET).then(|| StatusCode::SERVICE_UNAVAILABLE.into_response())
    });
    let (mut peer, _folder) = Peer::direct(&server);
    peer.initialize().await;
    reached(&server, 3).await;
    let changed = notification("notifications/tools/list_changed");
    let body = event(&changed);
    server.script(move |_| {
        Some(([("content-type", "text/event-stream")], body.clone()).into_response())
    });
    assert_eq!(peer.next().await, changed);
}

#[tokio::test]
async fn a_cut_call_with_event_ids_is_resumed_and_not_repeated() {
    let server = Upstream::start().await;
    let answer = json!({"jsonrpc": "2.0", "id": 1, "result": {"new": 1}});
    let rest = event(&answer);
    server.script(move |seen| {
        let events = |body: &str| {
            Some(([("content-type", "text/event-stream")], body.to_owned()).into_response())
        };
        match seen.header("last-event-id").as_str() {
            "e1" => events(&rest),
            _ if seen.json()["method"] == "tools/call" => events("id: e1\ndata:\n\n"),
            _ => None,
        }
    });
    let (mut peer, _folder) = Peer::direct(&server);
    peer.initialize().await;
    reached(&server, 3).await;
    assert_eq!(peer.ask(tool_call("a", json!({}))).await, answer);
    assert_eq!(server.count(), 5);
}

#[tokio::test]
async fn a_call_that_a_revocation_cuts_is_reported_and_not_repeated() {
    let (gateway, upstream) = seated_gateway().await;
    let mut peer = Peer::seated(&gateway);
    peer.send(modern(1, "tools/call", json!({"name": "stream"})))
        .await;
    reached(&upstream, 1).await;
    gateway.folder.run(&["seat", "revoke", "alice"]).await;
    assert!(error_text(&peer.next().await).contains("may have taken effect"));
    peer.end().await;
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn cancelling_closes_a_modern_calls_stream_and_is_relayed_in_a_session() {
    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    peer.send(modern(1, "tools/call", json!({"name": "stream"})))
        .await;
    reached(&server, 1).await;
    peer.send(&cancel).await;
    timeout(PATIENCE, server.stream().closed()).await.unwrap();

    peer.initialize().await;
    reached(&server, 4).await;
    peer.send(tool_call("stream", json!({}))).await;
    reached(&server, 5).await;
    assert!(error_text(&peer.ask(tool_call("a", json!({}))).await).contains("has this id"));
    peer.send(&cancel).await;
    reached(&server, 6).await;
    assert_eq!(server.last().json(), cancel);
    assert_eq!(peer.end().await.stdout, "");
}
