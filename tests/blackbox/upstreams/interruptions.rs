//! When the gateway ends a running call, its server is sent `notifications/cancelled`.

use super::sse::open_session;
use super::*;

async fn revoke_alice(gateway: &Gateway) {
    let outcome = gateway.folder.run(&["seat", "revoke", "alice"]).await;
    assert_eq!(outcome.status, Some(0));
}

async fn assert_interrupted(call: &mut Pending) {
    let reason = call.next().await["error"]["data"]["reason"].take();
    assert_eq!(reason, "call-interrupted");
}

#[tokio::test]
async fn a_revoked_callers_process_hears_of_the_cancellation_once_and_is_then_stopped() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let mut call = alice.begin(work());
    let request = process.expect("tools/call").await;

    revoke_alice(&stage.gateway).await;
    assert_interrupted(&mut call).await;
    let cancelled = process.expect("notifications/cancelled").await;
    assert_eq!(cancelled["params"]["requestId"], request["id"]);
    process.ends().await;
}

#[tokio::test]
async fn a_revoked_callers_sse_server_hears_of_the_cancellation_and_then_loses_its_stream() {
    let (gateway, upstream, alice) = open_session().await;
    let mut call = alice.begin(work());
    eventually("the call has come", async || upstream.count() == 3).await;
    let request = upstream.last().json();

    revoke_alice(&gateway).await;
    assert_interrupted(&mut call).await;
    eventually("the stream is closed", async || {
        upstream.stream().is_closed()
    })
    .await;
    eventually("one more message has come", async || upstream.count() == 4).await;
    let cancelled = notification(
        "notifications/cancelled",
        json!({"requestId": request["id"]}),
    );
    assert_eq!(upstream.last().json(), cancelled);
}

/// Reloads the gateway with a rule that denies the tool `work`, which ends its running calls.
fn deny_work(gateway: &Gateway) {
    let rules =
        "[[route.rule]]\neffect = 'allow'\n[[route.rule]]\neffect = 'deny'\ntools = ['work']\n";
    let config = gateway.folder.read("seatgate.toml");
    gateway
        .folder
        .write("seatgate.toml", format!("{config}\n{rules}"));
}

#[tokio::test]
async fn a_call_that_a_reloaded_rule_denies_is_cancelled_and_its_process_serves_the_others() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let mut denied = alice.begin(work());
    let denied_request = process.expect("tools/call").await;
    let mut allowed = alice.begin(tool_call("read", json!({})));
    let allowed_request = process.expect("tools/call").await;

    deny_work(&stage.gateway);
    assert_interrupted(&mut denied).await;
    let cancelled = process.expect("notifications/cancelled").await;
    assert_eq!(cancelled["params"]["requestId"], denied_request["id"]);
    process.say(result(&allowed_request, json!({}))).await;
    assert_eq!(allowed.next().await["result"], json!({}));
}

#[tokio::test]
async fn a_call_that_a_reloaded_rule_denies_is_cancelled_at_an_sse_server() {
    let (gateway, upstream, alice) = open_session().await;
    let mut call = alice.begin(work());
    eventually("the call has come", async || upstream.count() == 3).await;
    let request = upstream.last().json();

    deny_work(&gateway);
    assert_interrupted(&mut call).await;
    eventually("one more message has come", async || upstream.count() == 4).await;
    let cancelled = notification(
        "notifications/cancelled",
        json!({"requestId": request["id"]}),
    );
    assert_eq!(upstream.last().json(), cancelled);
}
