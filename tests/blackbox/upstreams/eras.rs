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
        json!({"elicitation": {}, "sampling": {}})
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

/// A session of a client of revision 2025-11-25 that can open URLs, and its server of only 2026-07-28, which has
/// acknowledged the gateway's subscription. The last is that subscription's id.
async fn modern_server(stage: &Stage) -> (Client, Process, Value) {
    let mut request = initialize();
    request["params"]["protocolVersion"] = "2025-11-25".into();
    request["params"]["capabilities"] = json!({"elicitation": {"url": {}}});
    let mut pending = stage.alice.begin(request);
    let mut process = stage.spool.next().await;
    process.refuse("initialize").await;
    process.answer("server/discover", discovered()).await;
    let session = pending.headers().await["mcp-session-id"]
        .to_str()
        .unwrap()
        .to_owned();
    let alice = Client {
        session,
        ..stage.alice.clone()
    };
    let initialized = alice.tell(notification("notifications/initialized", json!({})));
    let ((), id) = tokio::join!(initialized, acknowledge(&mut process));
    (alice, process, id)
}

/// Acknowledges the next message, which has to be `subscriptions/listen`, and returns its id.
async fn acknowledge(process: &mut Process) -> Value {
    let id = process.expect("subscriptions/listen").await["id"].take();
    let params = json!({"notifications": {}, "_meta": {SUBSCRIPTION: id}});
    process
        .say(notification(
            "notifications/subscriptions/acknowledged",
            params,
        ))
        .await;
    id
}

fn tools_changed(subscription: &Value) -> Value {
    notification(
        "notifications/tools/list_changed",
        json!({"_meta": {SUBSCRIPTION: subscription}}),
    )
}

#[tokio::test]
async fn an_earlier_client_gets_no_schema_or_content_that_is_no_object() {
    let stage = Stage::start("").await;
    let (alice, mut process, _) = modern_server(&stage).await;
    let plain = json!({"name": "a", "outputSchema": {"type": "object"}});
    let mut pending = alice.begin(rpc("tools/list", json!({})));
    process
        .answer(
            "tools/list",
            json!({"tools": [plain, {"name": "b", "outputSchema": {"type": "array"}}]}),
        )
        .await;
    assert_eq!(
        pending.next().await["result"]["tools"],
        json!([plain, {"name": "b"}])
    );

    let mut pending = alice.begin(work());
    process
        .answer(
            "tools/call",
            json!({"content": [], "structuredContent": [1, 2]}),
        )
        .await;
    assert_eq!(
        pending.next().await["result"],
        json!({"content": [{"type": "text", "text": "[1,2]"}]})
    );
}

#[tokio::test]
async fn a_url_elicitation_gets_an_id_for_an_earlier_client() {
    let stage = Stage::start("").await;
    let (alice, mut process, _) = modern_server(&stage).await;
    let mut pending = alice.begin(work());
    let params = json!({"mode": "url", "message": "Sign in", "url": "https://example.com/"});
    let needs = json!({"resultType": "input_required", "inputRequests": {"k": {"method": "elicitation/create", "params": params}}});
    process.answer("tools/call", needs).await;
    let question = pending.next().await;
    assert_eq!(question["params"]["url"], params["url"]);
    assert!(
        question["params"]["elicitationId"].is_string(),
        "{question}"
    );
}

#[tokio::test]
async fn a_modern_client_gets_no_error_code_that_its_revision_forbids() {
    let stage = Stage::start("").await;
    let mut pending = stage.alice.modern("server/discover", json!({}));
    let mut process = stage.spool.next().await;
    process.refuse("server/discover").await;
    process.answer("initialize", initialized()).await;
    process.expect("notifications/initialized").await;
    pending.next().await;

    let url = json!({"mode": "url", "message": "Sign in", "url": "https://example.com/"});
    let mut with_id = url.clone();
    with_id["elicitationId"] = "e".into();
    let mut fail = async |code: i32, params: Value| {
        let mut pending = stage.alice.modern("tools/call", params);
        let id = process.expect("tools/call").await["id"].take();
        let error = json!({"code": code, "message": "No", "data": {"elicitations": [with_id]}});
        process
            .say(json!({"jsonrpc": "2.0", "id": id, "error": error}))
            .await;
        pending.next().await
    };
    assert_eq!(
        fail(-32002, json!({"name": "work"})).await["error"]["code"],
        -32602
    );
    assert_eq!(
        fail(-32042, json!({"name": "work"})).await["error"]["code"],
        -32603
    );
    let mut call = json!({"name": "work", "_meta": {CAPABILITIES: {"elicitation": {"url": {}}}}});
    let questions = json!({"url-0": {"method": "elicitation/create", "params": url}});
    assert_eq!(
        fail(-32042, call.clone()).await["result"],
        json!({"resultType": "input_required", "inputRequests": questions})
    );

    call["inputResponses"] = json!({"url-0": {"action": "decline"}});
    assert_eq!(
        stage.alice.modern("tools/call", call.clone()).next().await["error"]["code"],
        -32603
    );
    call["inputResponses"] = json!({"url-0": {"action": "accept"}});
    let mut pending = stage.alice.modern("tools/call", call);
    let repeated = process.answer("tools/call", json!({})).await;
    assert!(repeated["params"]["inputResponses"].is_null());
    assert_eq!(pending.next().await["result"]["resultType"], "complete");
}

#[tokio::test]
async fn a_subscription_that_the_server_cancels_ends_with_a_result_or_is_renewed_for_a_session() {
    let stage = Stage::start("").await;
    let (alice, mut process, id) = modern_server(&stage).await;
    let cancel = |id: &Value| notification("notifications/cancelled", json!({"requestId": id}));
    let mut stream = alice.listen().await;
    process.say(cancel(&id)).await;
    let renewed = acknowledge(&mut process).await;
    process.say(tools_changed(&renewed)).await;
    assert_eq!(
        stream.next().await["method"],
        "notifications/tools/list_changed"
    );

    let mut listen = stage.alice.modern(
        "subscriptions/listen",
        json!({"notifications": {"toolsListChanged": true}}),
    );
    let id = acknowledge(&mut process).await;
    process.say(cancel(&id)).await;
    assert_eq!(
        listen.next().await["method"],
        "notifications/subscriptions/acknowledged"
    );
    assert_eq!(
        listen.next().await,
        result(
            &work(),
            json!({"resultType": "complete", "_meta": {SUBSCRIPTION: 1}})
        )
    );
    assert_eq!(listen.text().await, None);
}

#[tokio::test]
async fn a_modern_clients_subscription_goes_on_at_the_next_process() {
    let stage = Stage::start("idle = '1s'").await;
    let mut listen = stage.alice.modern(
        "subscriptions/listen",
        json!({"notifications": {"toolsListChanged": true}}),
    );
    let mut first = stage.spool.next().await;
    first.answer("server/discover", discovered()).await;
    acknowledge(&mut first).await;
    assert_eq!(
        listen.next().await["method"],
        "notifications/subscriptions/acknowledged"
    );
    first.ends().await;

    let _pending = stage.alice.modern("tools/call", json!({"name": "work"}));
    let mut second = stage.spool.next().await;
    second.answer("server/discover", discovered()).await;
    let mut requests = [Value::Null, Value::Null];
    for request in &mut requests {
        *request = serde_json::from_str(&second.line().await.unwrap()).unwrap();
    }
    let renewed = requests
        .iter()
        .find(|request| request["method"] == "subscriptions/listen")
        .unwrap();
    second.say(tools_changed(&renewed["id"])).await;
    assert_eq!(listen.next().await, tools_changed(&json!(1)));
}
