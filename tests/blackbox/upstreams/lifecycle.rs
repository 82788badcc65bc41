//! When processes end, and who gets one.

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_process_and_its_child_end_with_their_session_or_their_credential() {
    let stage = Stage::start("").await;
    let ((alice, mut alices), (_, mut bobs)) =
        (stage.open(&stage.alice).await, stage.open(&stage.bob).await);
    assert_eq!(
        stage
            .gateway
            .folder
            .run(&["seat", "revoke", "bob"])
            .await
            .status,
        Some(0)
    );
    bobs.ends().await;
    alices.serves(&alice).await;
    assert_eq!(send(alice.request(http::Method::DELETE)).await.status, 200);
    alices.ends().await;
    assert_eq!(alice.refusal(work()).await, (404, "unknown-session".into()));
}

#[tokio::test]
async fn a_process_ends_when_idle_and_with_the_gateway_even_a_killed_one() {
    let stage = Stage::start("idle = '200ms'").await;
    stage.open(&stage.alice).await.1.ends().await;
    for signal in [Signal::TERM, Signal::KILL] {
        let stage = Stage::start("").await;
        let (_, mut process) = stage.open(&stage.alice).await;
        stage.gateway.signal(signal);
        process.ends().await;
    }
}

#[tokio::test]
async fn past_a_limit_an_idle_process_makes_room_and_a_busy_one_does_not() {
    for (limit, rival) in [("max = 1", "bob"), ("max_per_caller = 1", "alice")] {
        let stage = Stage::start(limit).await;
        let (rival, (alice, mut process)) = (
            if rival == "bob" {
                &stage.bob
            } else {
                &stage.alice
            },
            stage.open(&stage.alice).await,
        );
        let mut pending = alice.begin(work());
        let request = process.expect("tools/call").await;
        assert_eq!(
            rival.refusal(initialize()).await,
            (503, "overloaded".into())
        );
        process.say(result(&request, json!({}))).await;
        assert_eq!(pending.next().await["result"], json!({}));
        pending.text().await;
        stage.open(rival).await;
        process.ends().await;
    }
}

#[tokio::test]
async fn a_crash_or_an_oversized_message_fails_that_callers_calls_with_a_reason_and_nobody_elses() {
    let stage = Stage::start("").await;
    let (bob, mut bobs) = stage.open(&stage.bob).await;
    for reason in ["upstream-unavailable", "upstream-invalid"] {
        let (alice, mut process) = stage.open(&stage.alice).await;
        let mut pending = alice.begin(work());
        process.expect("tools/call").await;
        if reason == "upstream-invalid" {
            process.say("x".repeat(17 << 20)).await
        } else {
            process.crash()
        }
        let error = pending.next().await;
        assert_eq!(
            (&error["id"], &error["error"]["data"]["reason"]),
            (&json!(1), &json!(reason))
        );
        process.ends().await;
        bobs.serves(&bob).await;
    }
}

#[tokio::test]
async fn a_command_that_cannot_start_is_a_502_and_doctor_says_why() {
    let folder = Folder::with_config(&format!(
        "[[route]]\npath = '/mcp'\ncommand = ['./missing']\n{SEATS}"
    ));
    let token = folder.mint("alice").await;
    assert_eq!(
        folder.serve().await.ping(&token).await.verdict(),
        (502, "upstream-unavailable")
    );
    let report = folder.run(&["doctor"]).await;
    assert!(
        report.status == Some(1)
            && report
                .stdout
                .contains("missing lists no tools: it cannot be started"),
        "{report:?}"
    );
}

#[tokio::test]
async fn a_reload_keeps_the_processes_of_an_unchanged_route_and_ends_those_of_a_changed_one() {
    let stage = Stage::start("env.A = 'one'").await;
    let (folder, (alice, mut process)) = (&stage.gateway.folder, stage.open(&stage.alice).await);
    folder.write(
        "seatgate.toml",
        format!("deny_users = ['bob']\n{}", folder.read("seatgate.toml")),
    );
    stage.gateway.event("reloaded the configuration").await;
    process.serves(&alice).await;
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml").replace("'one'", "'two'"),
    );
    process.ends().await;
    assert_eq!(stage.open(&stage.alice).await.1.variables["A"], "two");
}

#[tokio::test]
async fn a_call_that_gets_no_answer_or_one_that_is_not_json_fails_alone() {
    let stage = Stage::start("[limits]\nresponse_timeout = '3s'").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    for reason in ["upstream-timeout", "upstream-invalid"] {
        let mut pending = alice.begin(work());
        let id = process.expect("tools/call").await["id"].take();
        if reason == "upstream-invalid" {
            process
                .say(format!(
                    r#"{{"jsonrpc": "2.0", "id": {id}, "result": {{"private": NaN}}}}"#
                ))
                .await;
        }
        assert_eq!(pending.next().await["error"]["data"]["reason"], reason);
    }
    process.serves(&alice).await;
    assert!(!stage.gateway.log().contains("private"));
}
