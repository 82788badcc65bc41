//! Clients and servers from before and after revision 2026-07-28.

use super::*;

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

fn discovered() -> Value {
    json!({
        "resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, "ttlMs": 0,
        "cacheScope": "private", "_meta": {"io.modelcontextprotocol/serverInfo": {"name": "new", "version": "1"}},
    })
}

/// The process of an earlier server, after a modern client has discovered it.
async fn earlier_server(stage: &Stage) -> Process {
    let mut pending = stage.alice.modern("server/discover", json!({}));
    let mut process = stage.spool.next().await;
    process.refuse("server/discover").await;
    assert_eq!(
        process.answer("initialize", initialized()).await["params"]["capabilities"],
        json!({"elicitation": {}})
    );
    process.expect("notifications/initialized").await;
    let found = pending.next().await["result"].take();
    assert_eq!(
        [&found["supportedVersions"], &found["capabilities"]],
        [&json!(["2026-07-28"]), &initialized()["capabilities"]]
    );
    process
}

#[tokio::test]
async fn between_modern_peers_all_passes_and_a_closed_stream_cancels() {
    let stage = Stage::start("").await;
    let mut listen = stage.alice.modern(
        "subscriptions/listen",
        json!({"notifications": {"toolsListChanged": true}}),
    );
    let mut process = stage.spool.next().await;
    process.answer("server/discover", discovered()).await;
    let id = process.expect("subscriptions/listen").await["id"].take();
    process
        .say(notification(
            "notifications/tools/list_changed",
            json!({"_meta": {SUBSCRIPTION: id}}),
        ))
        .await;
    assert_eq!(listen.next().await["params"]["_meta"][SUBSCRIPTION], 1);

    let pending = stage.alice.modern("tools/call", json!({"name": "work"}));
    let request = process.expect("tools/call").await;
    assert_eq!(
        request["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"],
        "2026-07-28"
    );
    drop(pending);
    assert_eq!(
        process.expect("notifications/cancelled").await["params"]["requestId"],
        request["id"]
    );
}

#[tokio::test]
async fn an_earlier_servers_question_reaches_a_modern_client_as_input_required() {
    let stage = Stage::start("").await;
    let mut process = earlier_server(&stage).await;
    let mut pending = stage.alice.modern("tools/call", json!({"name": "work"}));
    let request = process.expect("tools/call").await;
    let question = rpc("elicitation/create", json!({"message": "Sure?"}));
    assert!(!request.to_string().contains("2026-07-28"));
    let _bystander = stage.alice.modern("tools/list", json!({}));
    process.expect("tools/list").await;
    process.say(&question).await;
    let asked = pending.next().await["result"].take();
    assert_eq!(
        asked["inputRequests"]["input"],
        json!({"method": "elicitation/create", "params": {"message": "Sure?"}})
    );

    let retry = |name: &str| json!({"name": name, "requestState": asked["requestState"], "inputResponses": {"input": {"action": "accept"}}});
    assert_eq!(
        stage
            .alice
            .modern("tools/call", retry("other"))
            .next()
            .await["error"]["code"],
        -32602
    );
    let mut pending = stage.alice.modern("tools/call", retry("work"));
    assert_eq!(
        process.expect("").await,
        result(&question, json!({"action": "accept"}))
    );
    process.say(result(&request, json!({"content": []}))).await;
    assert_eq!(
        pending.next().await["result"],
        json!({"content": [], "resultType": "complete"})
    );
}

#[tokio::test]
async fn a_modern_client_hears_only_the_news_of_an_earlier_server_that_it_asked_for() {
    let stage = Stage::start("").await;
    let mut process = earlier_server(&stage).await;
    let filter = json!({"toolsListChanged": true, "resourceSubscriptions": ["a://1"]});
    let mut listen = stage
        .alice
        .modern("subscriptions/listen", json!({"notifications": filter}));
    process.answer("resources/subscribe", json!({})).await;
    assert_eq!(listen.next().await["params"]["notifications"], filter);
    for (method, uri) in [
        ("prompts/list_changed", ""),
        ("resources/updated", "a://2"),
        ("resources/updated", "a://1"),
    ] {
        process
            .say(notification(
                &format!("notifications/{method}"),
                json!({"uri": uri}),
            ))
            .await;
    }
    assert_eq!(
        listen.next().await["params"],
        json!({"uri": "a://1", "_meta": {SUBSCRIPTION: 1}})
    );
}

#[tokio::test]
async fn a_server_that_exits_at_the_sight_of_discover_is_started_again_without() {
    let stage = Stage::start("").await;
    let mut pending = stage.alice.modern("tools/list", json!({}));
    let mut first = stage.spool.next().await;
    first.expect("server/discover").await;
    first.crash();
    stage
        .spool
        .initialized()
        .await
        .answer("tools/list", json!({"tools": []}))
        .await;
    assert_eq!(
        pending.next().await["result"],
        json!({"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"})
    );
}

#[tokio::test]
async fn an_earlier_client_has_a_session_with_news_and_questions_at_a_modern_server() {
    let stage = Stage::start("").await;
    let mut pending = stage.alice.begin(initialize());
    let mut process = stage.spool.next().await;
    process.refuse("initialize").await;
    process.answer("server/discover", discovered()).await;
    let alice = Client {
        session: pending.headers().await["mcp-session-id"]
            .to_str()
            .unwrap()
            .into(),
        ..stage.alice.clone()
    };
    let opened = pending.next().await["result"].take();
    assert_eq!(
        [&opened["protocolVersion"], &opened["serverInfo"]["name"]],
        ["2025-06-18", "new"]
    );
    let subscribe = async {
        let meta =
            json!({"_meta": {SUBSCRIPTION: process.expect("subscriptions/listen").await["id"]}});
        for method in ["subscriptions/acknowledged", "tools/list_changed"] {
            process
                .say(notification(
                    &format!("notifications/{method}"),
                    meta.clone(),
                ))
                .await;
        }
    };
    tokio::join!(
        alice.tell(notification("notifications/initialized", json!({}))),
        subscribe
    );
    assert_eq!(
        Pending::of(alice.request(http::Method::GET)).next().await["method"],
        "notifications/tools/list_changed"
    );

    let mut pending = alice.begin(work());
    let needs = json!({"resultType": "input_required", "requestState": "s", "inputRequests": {"k": {"method": "sampling/createMessage"}}});
    let request = process.answer("tools/call", needs).await;
    assert_eq!(
        request["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"],
        json!({"sampling": {}})
    );
    alice
        .tell(result(&pending.next().await, json!({"model": "m"})))
        .await;
    let retry = process
        .answer(
            "tools/call",
            json!({"resultType": "complete", "content": []}),
        )
        .await["params"]
        .take();
    assert_eq!(
        [&retry["requestState"], &retry["inputResponses"]],
        [&json!("s"), &json!({"k": {"model": "m"}})]
    );
    assert_eq!(
        pending.next().await,
        result(&work(), json!({"content": []}))
    );
}
