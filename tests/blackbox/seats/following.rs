//! A running gateway follows its registry.

use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::json;

use super::*;

const UNAVAILABLE: (u16, &str) = (503, "store-unavailable");
const REVOKED: (u16, &str) = (401, "revoked-token");

async fn listen(gateway: &Gateway, token: &str) -> reqwest::Response {
    http()
        .get(gateway.mcp())
        .bearer_auth(token)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
}

#[tokio::test]
async fn a_revocation_ends_that_seats_streams_and_calls_and_no_others() {
    let (folder, upstream) = site("").await;
    let alice = folder.mint("alice").await;
    let bob = folder.mint("bob").await;
    let gateway = folder.serve().await;
    let listening = listen(&gateway, &alice).await;
    let call = post(&gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&alice)
        .send()
        .await
        .unwrap();
    let call_upstream = upstream.stream();
    let bystander = listen(&gateway, &bob).await;

    seat(&folder, &["revoke", "alice"]).await;
    assert_eq!(ended(listening).await, "data: open\n\n");
    assert!(ended(call).await.contains("call-interrupted"));
    eventually("the upstream's call is dropped", async || {
        call_upstream.is_closed()
    })
    .await;
    comes_to_be_refused(&gateway, &upstream, &alice, REVOKED).await;

    upstream
        .stream()
        .send("data: for bob\n\n".into())
        .await
        .unwrap();
    upstream.end_streams();
    assert!(ended(bystander).await.ends_with("data: for bob\n\n"));
}

#[tokio::test]
async fn a_rotation_ends_streams_and_the_session_goes_on_with_the_new_token() {
    let (folder, upstream) = site("").await;
    let old = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let opened = gateway.call(&old, rpc("initialize", json!({}))).await;
    let stream = listen(&gateway, &old).await;

    seat(&folder, &["rotate"]).await;
    let ping = post(&gateway.mcp(), rpc("ping", json!({})))
        .header("mcp-session-id", opened.header("mcp-session-id"));
    assert_eq!(
        send(ping.bearer_auth(token(&folder, "alice")))
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(upstream.last().header("x-auth-generation"), "2");
    ended(stream).await;
    comes_to_be_refused(&gateway, &upstream, &old, (401, "stale-generation")).await;
    assert!(!gateway.log().contains(&old));
}

#[tokio::test]
async fn a_missing_or_unreadable_registry_is_503_until_it_is_mended() {
    let (folder, upstream) = site("").await;
    let gateway = folder.serve().await;
    comes_to_be_refused(&gateway, &upstream, &"A".repeat(43), UNAVAILABLE).await;
    let alice = folder.mint("alice").await;
    comes_to(&gateway, &alice, SERVED).await;

    let good = folder.read("registry.json");
    folder.write("registry.json", &good[..100]);
    comes_to_be_refused(&gateway, &upstream, &alice, UNAVAILABLE).await;
    gateway.event("is not a JSON object").await;
    folder.write("registry.json", good);
    comes_to(&gateway, &alice, SERVED).await;
}

#[tokio::test]
async fn a_restored_copy_is_refused_with_a_reason_also_after_a_reload() {
    let (folder, upstream) = site("").await;
    let alice = folder.mint("alice").await;
    let copy = folder.read("registry.json");
    seat(&folder, &["revoke", "alice"]).await;
    let gateway = folder.serve().await;
    comes_to(&gateway, &alice, REVOKED).await;

    folder.write("registry.json", copy);
    comes_to_be_refused(&gateway, &upstream, &alice, UNAVAILABLE).await;
    let why = "went backwards, as it has revision 1 after revision 2 was seen";
    gateway.event(why).await;

    folder.configure(&format!(
        "{}[seats]\nstale_grace = \"9s\"",
        upstream.route()
    ));
    gateway.signal(Signal::HUP);
    eventually("the new verifier refuses it too", async || {
        gateway.events(why).len() == 2
    })
    .await;
    comes_to_be_refused(&gateway, &upstream, &alice, UNAVAILABLE).await;
}

#[tokio::test]
async fn a_kubernetes_secrets_symlink_swap_is_followed() {
    let (operator, _unused) = site("").await;
    let (pod, upstream) = site("registry = \"secret/registry.json\"").await;
    let project = |version: &str| {
        pod.write(
            &format!("secret/{version}/registry.json"),
            operator.read("registry.json"),
        );
        // With equal, old times, only the file's identity shows the change.
        let file =
            std::fs::File::open(pod.path(&format!("secret/{version}/registry.json"))).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        symlink(version, pod.path("secret/..data_tmp")).unwrap();
        std::fs::rename(pod.path("secret/..data_tmp"), pod.path("secret/..data")).unwrap();
    };
    operator.mint("alice").await;
    seat(&operator, &["rotate"]).await;
    let old = token(&operator, "alice");
    project("..1");
    symlink("..data/registry.json", pod.path("secret/registry.json")).unwrap();
    let gateway = pod.serve().await;
    comes_to(&gateway, &old, SERVED).await;

    seat(&operator, &["rotate"]).await;
    project("..2");
    comes_to_be_refused(&gateway, &upstream, &old, (401, "stale-generation")).await;
    comes_to(&gateway, &token(&operator, "alice"), SERVED).await;
}
