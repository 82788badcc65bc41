//! `single_session`.

use rustix::process::Signal;
use serde_json::json;

use super::*;

const IN_USE: (u16, &str) = (409, "seat-in-use");

async fn initialize(url: &str, token: &str) -> Reply {
    send(post(url, rpc("initialize", json!({}))).bearer_auth(token)).await
}

#[tokio::test]
async fn a_seat_has_one_session_on_each_route_also_across_a_reload() {
    let (folder, upstream) = site("single_session = true\nsession_lease = \"1h\"").await;
    let alice = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let first = initialize(&gateway.mcp(), &alice).await;
    assert_eq!(initialize(&gateway.mcp(), &alice).await.verdict(), IN_USE);
    assert_eq!(upstream.count(), 1);

    let second_route = upstream.route().replace("\"/mcp\"", "\"/kb\"");
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml") + &second_route,
    );
    gateway.signal(Signal::HUP);
    let other = format!("{}/kb", gateway.url);
    eventually("the new route serves", async || {
        initialize(&other, &alice).await.verdict() == SERVED
    })
    .await;
    assert_eq!(initialize(&gateway.mcp(), &alice).await.verdict(), IN_USE);

    let end = http()
        .delete(gateway.mcp())
        .header("mcp-session-id", first.header("mcp-session-id"));
    assert_eq!(send(end.bearer_auth(&alice)).await.status, 202);
    assert_eq!(initialize(&gateway.mcp(), &alice).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_crashed_clients_lease_lapses_by_itself() {
    let (folder, _upstream) = site("single_session = true\nsession_lease = \"1s\"").await;
    let alice = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let crashed = initialize(&gateway.mcp(), &alice).await;
    let stream = http()
        .get(gateway.mcp())
        .header("mcp-session-id", crashed.header("mcp-session-id"));
    drop(
        stream
            .bearer_auth(&alice)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap(),
    );
    eventually("the seat is free", async || {
        initialize(&gateway.mcp(), &alice).await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn sessions_are_not_limited_unless_asked() {
    let (folder, _upstream) = site("").await;
    let alice = folder.mint("alice").await;
    let gateway = folder.serve().await;
    for _ in 0..2 {
        assert_eq!(initialize(&gateway.mcp(), &alice).await.verdict(), SERVED);
    }
}
