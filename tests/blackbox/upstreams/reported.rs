//! Faults that users have reported of other bridges to stdio servers.

use super::*;

/// Some hosted clients give every request the id 1, and use one session for several chats.
#[tokio::test]
async fn concurrent_calls_with_one_id_in_one_session_each_get_their_own_result() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let mut first = alice.begin(work());
    let first_request = process.expect("tools/call").await;
    let mut second = alice.begin(work());
    let second_request = process.expect("tools/call").await;

    process
        .say(result(&second_request, json!({"of": "second"})))
        .await;
    process
        .say(result(&first_request, json!({"of": "first"})))
        .await;
    assert_eq!(first.next().await, result(&work(), json!({"of": "first"})));
    assert_eq!(
        second.next().await,
        result(&work(), json!({"of": "second"}))
    );
}

#[tokio::test]
async fn a_server_that_writes_more_to_stderr_than_a_pipe_holds_is_not_blocked() {
    let flood = "yes 'a line of the log' | head -n 50000 >&2";
    let stage = Stage::start_with(|spool| route_after(spool, flood)).await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    process.serves(&alice).await;
    stage.gateway.event("a server writes too much").await;
}

#[tokio::test]
async fn a_client_that_hangs_up_while_its_call_is_being_written_leaves_no_half_message() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let text = "x".repeat(1 << 20);
    let mut dropped = alice.begin(tool_call("work", json!({"text": text})));
    // The process reads nothing until the response has begun, so most of the call is still unwritten.
    dropped.headers().await;
    drop(dropped);

    let mut next = alice.begin(work());
    let request = process.expect("tools/call").await;
    assert_eq!(request["params"]["arguments"]["text"], text);
    process.answer("tools/call", json!({})).await;
    assert_eq!(next.next().await["result"], json!({}));
}

#[tokio::test]
async fn a_session_goes_on_after_a_crash_and_the_call_that_met_it_is_not_repeated() {
    let stage = Stage::start("").await;
    let (alice, mut first) = stage.open(&stage.alice).await;
    let mut failed = alice.begin(tool_call("pay", json!({})));
    first.expect("tools/call").await;
    first.crash();
    assert_eq!(
        failed.next().await["error"]["data"]["reason"],
        "upstream-unavailable"
    );

    let mut next = alice.begin(work());
    let mut second = stage.spool.initialized().await;
    let request = second.answer("tools/call", json!({})).await;
    assert_eq!(request["params"]["name"], "work");
    assert_eq!(next.next().await["result"], json!({}));
}
