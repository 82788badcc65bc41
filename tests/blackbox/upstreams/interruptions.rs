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
