//! When processes end, and who gets one.

use std::time::Duration;

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_process_and_its_child_end_with_their_session_or_their_credential() {
    let stage = Stage::start("per = 'session'").await;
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
    for (limit, rival) in [
        ("max = 1", "bob"),
        ("per = 'session'\nmax_per_caller = 1", "alice"),
    ] {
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

    let mut stream = alice.listen().await;
    let mut pending = alice.begin(work());
    let mut second = stage.spool.initialized().await;
    assert_eq!(second.variables["A"], "two");
    second.answer("tools/call", json!({})).await;
    assert_eq!(pending.next().await["result"], json!({}));
    assert_eq!(
        stream.next().await["method"],
        "notifications/tools/list_changed"
    );
}

#[tokio::test]
async fn across_a_reload_a_call_finishes_and_the_next_process_starts_only_when_the_last_is_gone() {
    let stage = Stage::start("env.A = 'one'").await;
    let folder = &stage.gateway.folder;
    let (alice, mut first) = stage.open(&stage.alice).await;
    let mut running = alice.begin(work());
    let request = first.expect("tools/call").await;
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml").replace("'one'", "'two'"),
    );
    stage.gateway.event("reloaded the configuration").await;

    let mut waiting = alice.begin(work());
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(stage.spool.newcomer(), None);
    first.say(result(&request, json!({"by": "first"}))).await;
    assert_eq!(running.next().await["result"]["by"], "first");
    let mut second = stage.spool.initialized().await;
    second.answer("tools/call", json!({"by": "second"})).await;
    assert_eq!(waiting.next().await["result"]["by"], "second");
    let order: Vec<Value> = stage
        .gateway
        .events("a server")
        .iter()
        .map(|event| event["message"].clone())
        .collect();
    let order: Vec<&Value> = order
        .iter()
        .filter(|message| *message != "a server wrote")
        .collect();
    assert_eq!(
        order,
        ["started a server", "a server has ended", "started a server"]
    );
}

#[tokio::test]
async fn a_session_outlives_an_idle_process_with_its_stream_its_log_level_and_its_subscriptions() {
    let stage = Stage::start("idle = '2s'").await;
    let (alice, mut first) = stage.open(&stage.alice).await;
    let settings = [
        ("logging/setLevel", json!({"level": "error"})),
        ("resources/subscribe", json!({"uri": "a://1"})),
    ];
    for (method, params) in &settings {
        let mut pending = alice.begin(rpc(method, params.clone()));
        first.answer(method, json!({})).await;
        pending.next().await;
    }
    first.ends().await;
    assert_eq!(stage.ending("idle").await["route"], "/mcp");

    let mut stream = alice.listen().await;
    let mut pending = alice.begin(work());
    let mut second = stage.spool.initialized().await;
    for (method, params) in &settings {
        assert_eq!(&second.answer(method, json!({})).await["params"], params);
    }
    second.answer("tools/call", json!({})).await;
    assert_eq!(pending.next().await["result"], json!({}));

    // Only a running server can notice a change, so this one is not stopped while the client listens for one.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let updated = notification("notifications/resources/updated", json!({"uri": "a://1"}));
    second.say(&updated).await;
    assert_eq!(stream.next().await, updated);

    second.crash();
    stage.ending("crashed").await;
    let _pending = alice.begin(work());
    let mut third = stage.spool.initialized().await;
    third.say(&updated).await;
    assert_eq!(stream.next().await, updated);
}

#[tokio::test]
async fn a_server_that_crashes_at_start_is_said_not_to_have_started_and_is_counted() {
    let crash = "echo 'Error: API_KEY is not set' >&2; echo 'giving up' >&2; exit 3";
    let stage = Stage::start_with(|spool| format!("{ADMIN}{}", route_after(spool, crash))).await;
    let reply = send(stage.alice.post(initialize())).await;
    assert_eq!(reply.verdict(), (502, "upstream-unavailable"));
    assert!(
        reply.text.contains("did not start") && !reply.text.contains("API_KEY"),
        "{reply:?}"
    );

    let logged = stage.ending("start-failed").await;
    assert_eq!([&logged["route"], &logged["user"]], ["/mcp", "alice"]);
    assert_eq!(
        stage
            .metric(r#"process_stops_total{route="/mcp",cause="start-failed"}"#)
            .await,
        1
    );
    assert_eq!(
        stage.metric(r#"process_starts_total{route="/mcp"}"#).await,
        1
    );
    assert_eq!(stage.metric(r#"processes{route="/mcp"}"#).await, 0);
    let report = stage.gateway.folder.run(&["doctor"]).await.stdout;
    for text in [
        "did not start",
        "exit status: 3",
        "giving up",
        "API_KEY is not set",
    ] {
        assert!(
            report.contains(text) && logged["detail"].as_str().unwrap().contains(text),
            "{text}: {report}{logged}"
        );
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_child_that_a_server_leaves_behind_is_reaped() {
    let orphan = "(sleep 600 & echo $! > \"$2/orphan\")";
    let stage = Stage::start_with(|spool| route_after(spool, orphan)).await;
    let (_, process) = stage.open(&stage.alice).await;
    let pid = std::fs::read_to_string(format!("{}/orphan", stage.spool.command()[2])).unwrap();
    let status = || std::fs::read_to_string(format!("/proc/{}/status", pid.trim()));
    let parent = format!("PPid:\t{}\n", stage.gateway.child.id().unwrap());
    assert!(
        status().unwrap().contains(&parent),
        "the gateway should have adopted it, as process 1 would"
    );
    process.crash();
    eventually("not even a zombie is left", async || status().is_err()).await;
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
