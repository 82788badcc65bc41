//! A task, a request's state and a stream belong to the caller who started them, with no rule in force.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::Stage;
use crate::support::*;

const RELATED: &str = "io.modelcontextprotocol/related-task";
const UNKNOWN_TASK: (u16, &str) = (403, "unknown-task");

fn answer(upstream: &Upstream, result: Value) {
    upstream.script(move |_| {
        Some(axum::Json(json!({"jsonrpc": "2.0", "id": 1, "result": result})).into_response())
    });
}

/// Sends a request of revision 2026-07-28.
async fn modern(gateway: &Gateway, token: &str, method: &str, mut params: Value) -> Reply {
    params["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let name = params["name"]
        .as_str()
        .or(params["taskId"].as_str())
        .unwrap_or("none")
        .to_owned();
    let request = post(&gateway.mcp(), rpc(method, params)).bearer_auth(token);
    send(
        request
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", method)
            .header("mcp-name", name),
    )
    .await
}

async fn start_task(stage: &Stage, token: &str, id: &str) -> Value {
    answer(
        &stage.upstream,
        json!({"task": {"taskId": id, "status": "working"}}),
    );
    let reply = stage
        .gateway
        .call(
            token,
            rpc("tools/call", json!({"name": "slow", "task": {}})),
        )
        .await;
    reply.json()["result"]["task"]["taskId"].clone()
}

#[tokio::test]
async fn a_task_is_unknown_to_anyone_but_the_caller_who_started_it() {
    let stage = Stage::start("").await;
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = &stage;
    let task = start_task(&stage, alice, "t1").await;
    for id in [&task, &json!("t1"), &json!(["t1"])] {
        for (method, params) in [
            ("tasks/result", json!({"taskId": id})),
            ("tasks/result", json!({"task_id": id})),
            ("tasks/of-the-future", json!({"taskId": id})),
            (
                "tools/call",
                json!({"name": "t", "_meta": {RELATED: {"taskId": id}}}),
            ),
            (
                "subscriptions/listen",
                json!({"notifications": {"taskIds": [id]}}),
            ),
            (
                "subscriptions/listen",
                json!({"notifications": {"task_ids": id}}),
            ),
        ] {
            assert_eq!(
                gateway
                    .call(bob, rpc(method, params.clone()))
                    .await
                    .verdict(),
                UNKNOWN_TASK,
                "{params}"
            );
        }
    }
    for method in ["tasks/get", "tasks/cancel", "tasks/update"] {
        let reply = gateway
            .call(bob, rpc(method, json!({"taskId": task})))
            .await;
        assert_eq!(
            (reply.verdict(), &reply.json()["error"]["code"]),
            (UNKNOWN_TASK, &json!(-32602))
        );
    }
    let odd = gateway
        .call(bob, rpc(" Tasks/Get", json!({"taskId": "t1"})))
        .await;
    assert_eq!(
        (odd.verdict(), upstream.count()),
        ((400, "malformed-message"), 1)
    );

    answer(
        upstream,
        json!({"content": [], "_meta": {RELATED: {"taskId": "t1"}}}),
    );
    let reply = gateway
        .call(alice, rpc("tasks/result", json!({"taskId": task})))
        .await;
    assert_eq!(upstream.last().json()["params"]["taskId"], "t1");
    assert_eq!(reply.json()["result"]["_meta"][RELATED]["taskId"], task);
}

#[tokio::test]
async fn a_task_outlasts_a_restart_of_a_gateway_that_was_given_no_secret() {
    let mut stage = Stage::start("").await;
    let task = start_task(&stage, &stage.alice, "t1").await;
    stage.gateway = stage.gateway.folder.serve().await;
    let reply = stage
        .gateway
        .call(&stage.alice, rpc("tasks/get", json!({"taskId": task})))
        .await;
    assert_eq!(
        (
            reply.verdict(),
            &stage.upstream.last().json()["params"]["taskId"]
        ),
        (SERVED, &json!("t1"))
    );
    let secret = stage
        .gateway
        .folder
        .path("seatgate.secret")
        .metadata()
        .unwrap();
    assert_eq!(
        std::os::unix::fs::PermissionsExt::mode(&secret.permissions()) & 0o777,
        0o600
    );
}

#[tokio::test]
async fn a_list_of_tasks_shows_only_the_callers_own() {
    let stage = Stage::start("").await;
    let hers = start_task(&stage, &stage.alice, "t1").await;
    let his = start_task(&stage, &stage.bob, "t2").await;
    answer(
        &stage.upstream,
        json!({"tasks": [{"taskId": "t0"}, {"taskId": "t1"}, {"taskId": "t2"}]}),
    );
    for (token, own) in [(&stage.alice, hers), (&stage.bob, his)] {
        let reply = stage
            .gateway
            .call(token, rpc("tasks/list", json!({})))
            .await;
        assert_eq!(reply.json()["result"], json!({"tasks": [{"taskId": own}]}));
    }
}

#[tokio::test]
async fn a_task_of_the_extension_is_polled_and_heard_of_under_one_id() {
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = Stage::start("").await;
    answer(
        &upstream,
        json!({"resultType": "task", "taskId": "t1", "status": "working"}),
    );
    let task = modern(&gateway, &alice, "tools/call", json!({"name": "slow"}))
        .await
        .json()["result"]["taskId"]
        .clone();
    assert_eq!(
        modern(&gateway, &bob, "tasks/get", json!({"taskId": task}))
            .await
            .verdict(),
        UNKNOWN_TASK
    );
    assert_eq!(upstream.count(), 1);
    let polled = modern(&gateway, &alice, "tasks/get", json!({"taskId": task})).await;
    assert_eq!(
        (
            &polled.json()["result"]["taskId"],
            &*upstream.last().header("mcp-name")
        ),
        (&task, "t1")
    );

    let news = |id: &Value| {
        let agreed = json!({"method": "notifications/subscriptions/acknowledged", "params": {"notifications": {"taskIds": [id]}}});
        let status = json!({"method": "notifications/tasks", "params": {"taskId": id}});
        // The server's question about a task that the client runs keeps the client's id.
        let question = json!({"id": 2, "method": "tasks/get", "params": {"taskId": "t2"}});
        format!("data: {agreed}\n\ndata: {status}\n\ndata: {question}\n\n")
    };
    upstream.script(move |_| {
        Some(([("content-type", "text/event-stream")], news(&json!("t1"))).into_response())
    });
    let heard = modern(
        &gateway,
        &alice,
        "subscriptions/listen",
        json!({"notifications": {"taskIds": [task]}}),
    )
    .await;
    assert_eq!(
        upstream.last().json()["params"]["notifications"]["taskIds"],
        json!(["t1"])
    );
    assert_eq!(heard.text, news(&task));
}

#[tokio::test]
async fn the_state_of_a_request_is_good_only_for_the_caller_who_got_it() {
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = Stage::start("").await;
    let state = "{\"step\": \"é\"}";
    let large = "x".repeat(200_000);
    answer(
        &upstream,
        json!({"resultType": "input_required", "inputRequests": {"a": large}, "requestState": state}),
    );
    let asked = modern(&gateway, &alice, "tools/call", json!({"name": "ask"})).await;
    let retry = json!({"name": "ask", "requestState": asked.json()["result"]["requestState"]});

    assert_eq!(
        modern(&gateway, &bob, "tools/call", retry.clone())
            .await
            .verdict(),
        (403, "unknown-state")
    );
    assert_eq!(upstream.count(), 1);
    answer(&upstream, json!({"content": large}));
    assert_eq!(
        modern(&gateway, &alice, "tools/call", retry).await.json()["result"]["content"],
        large
    );
    assert_eq!(upstream.last().json()["params"]["requestState"], state);
}

#[tokio::test]
async fn a_stream_is_resumed_only_by_the_caller_who_started_it() {
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = Stage::start("").await;
    upstream.script(|_| {
        Some(
            (
                [("content-type", "text/event-stream")],
                "id: s1_7\ndata: \n\n",
            )
                .into_response(),
        )
    });
    let events = gateway
        .call(&alice, tool_call("slow", json!({})))
        .await
        .text;
    let id = events
        .lines()
        .find_map(|line| line.strip_prefix("id: "))
        .unwrap();
    let resume = async |token: &str, header: &str, id: &str| {
        send(
            http()
                .get(gateway.mcp())
                .bearer_auth(token)
                .header(header, id),
        )
        .await
    };

    for id in [id, "s1_7"] {
        assert_eq!(
            resume(&bob, "last-event-id", id).await.verdict(),
            (403, "unknown-stream")
        );
    }
    assert_eq!(upstream.count(), 1);
    resume(&bob, "last_event_id", "s1_7").await;
    assert_eq!(upstream.last().header("last_event_id"), "");
    assert_eq!(resume(&alice, "last-event-id", id).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("last-event-id"), "s1_7");
}

#[tokio::test]
async fn anothers_task_arrives_on_no_stream_and_under_no_other_requests_id() {
    let stage = Stage::start("").await;
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = &stage;
    start_task(&stage, alice, "hers").await;
    let task = json!({"taskId": "hers", "statusMessage": "private"});
    let list = json!({"jsonrpc": "2.0", "id": 1, "result": {"tasks": [task]}});
    let news = json!({"jsonrpc": "2.0", "method": "notifications/tasks/status", "params": task});
    upstream.script(move |_| {
        Some(
            (
                [("content-type", "text/event-stream")],
                format!("data: {list}\n\ndata: {news}\n\n"),
            )
                .into_response(),
        )
    });
    let heard = send(http().get(gateway.mcp()).bearer_auth(bob)).await.text;
    assert!(
        heard.contains(r#""tasks":[]"#) && !heard.contains("hers"),
        "{heard}"
    );

    upstream.script(|seen| {
        Some(
            axum::Json(json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": {"tasks": []}}))
                .into_response(),
        )
    });
    let mut ids = Vec::new();
    for _ in 0..2 {
        assert_eq!(
            gateway.call(bob, rpc("tasks/list", json!({}))).await.json()["id"],
            1
        );
        ids.push(upstream.last().json()["id"].clone());
    }
    assert!(ids[0].is_string() && ids[0] != ids[1], "{ids:?}");
}

#[tokio::test]
async fn a_call_that_is_now_denied_gives_no_result_by_its_stream_or_its_task() {
    const ALLOW: &str = "[[route.rule]]\neffect = \"allow\"\n";
    let stage = Stage::start(ALLOW).await;
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = &stage;
    let task = start_task(&stage, alice, "t1").await;
    upstream.script(|_| {
        Some(([("content-type", "text/event-stream")], "id: 7\ndata: \n\n").into_response())
    });
    let event_id = |events: String| {
        events
            .lines()
            .find_map(|line| line.strip_prefix("id: "))
            .unwrap()
            .to_owned()
    };
    let resume = async |id: &str| {
        send(
            http()
                .get(gateway.mcp())
                .bearer_auth(alice)
                .header("last-event-id", id),
        )
        .await
    };
    let fetch = async || {
        gateway
            .call(alice, rpc("tasks/result", json!({"taskId": task})))
            .await
    };
    let of_call = event_id(gateway.call(alice, tool_call("slow", json!({}))).await.text);
    let later_ids = [
        event_id(resume(&of_call).await.text),
        event_id(fetch().await.text),
    ];
    let of_other = event_id(
        gateway
            .call(alice, tool_call("other", json!({})))
            .await
            .text,
    );

    stage.reconfigure(&format!(
        "{ALLOW}[[route.rule]]\neffect = \"deny\"\ntools = [\"slow\"]"
    ));
    gateway.event("reloaded").await;
    let before = upstream.count();
    for id in later_ids.iter().chain([&of_call]) {
        assert_eq!(resume(id).await.verdict(), (403, "denied-by-policy"));
    }
    assert_eq!(
        (fetch().await.verdict(), upstream.count()),
        ((403, "denied-by-policy"), before)
    );
    assert_eq!(resume(&of_other).await.verdict(), SERVED);
}
