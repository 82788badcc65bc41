//! One process serves all of a caller's clients, and keeps them apart.

use super::*;

/// A gateway in front of the stand-in whose callers have JWTs, so that one person can have several tokens.
struct People {
    issuer: Issuer,
    gateway: Gateway,
    spool: Spool,
}

impl People {
    async fn start(keys: &str) -> Self {
        let issuer = Issuer::start().await;
        let spool = Spool::new();
        let route = spool
            .route()
            .replace("[route.process]", "audiences = ['api']\n[route.process]");
        let config = format!("{route}{keys}\n{}", issuer.table());
        Self {
            gateway: Gateway::start(&config).await,
            issuer,
            spool,
        }
    }

    /// A client of Alice's whose token has `claims`.
    fn alice(&self, claims: Value) -> Client {
        Client::new(
            &self.gateway,
            self.issuer.token_with("alice", "api", claims),
        )
    }
}

/// Two of Alice's sessions that can both be asked for sampling, and their process.
async fn two_sessions(stage: &Stage) -> (Client, Client, Process) {
    let (first, mut process) = stage.open(&stage.alice).await;
    process.confirm(&first).await;
    (
        first,
        stage.alice.join(json!({"sampling": {}})).await,
        process,
    )
}

fn question(id: &str, method: &str) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": {}})
}

fn log(level: &str) -> Value {
    notification(
        "notifications/message",
        json!({"level": level, "data": "private"}),
    )
}

#[tokio::test]
async fn one_process_serves_a_callers_sessions_whatever_their_capabilities_tokens_and_revisions() {
    let people = People::start("").await;
    let first = people.alice(json!({"groups": ["a", "b"], "scope": "read", "azp": "editor"}));
    let mut pending = first.begin(initialize());
    let mut process = people.spool.next().await;
    let mut newest = initialized();
    newest["protocolVersion"] = "2025-11-25".into();
    let opening = process.answer("initialize", newest).await;
    assert_eq!(
        opening["params"]["capabilities"],
        json!({"sampling": {}, "elicitation": {}})
    );
    assert_eq!(
        pending.next().await["result"],
        initialized(),
        "it gets the revision that it asked for"
    );

    let second = people.alice(json!({"groups": ["b", "a"], "scope": "write", "azp": "agent"}));
    let session = second.join(json!({"elicitation": {}})).await;
    process.confirm(&session).await;
    process.serves(&session).await;
    process.serves(&second).await;
    let mut modern = second.modern("tools/call", json!({"name": "work"}));
    process.answer("tools/call", json!({})).await;
    assert_eq!(modern.next().await["result"]["resultType"], "complete");
    assert_eq!(people.spool.newcomer(), None);
    assert_eq!(process.variables["SEATGATE_GROUPS"], "a,b");
    assert!(
        !process.variables.contains_key("SEATGATE_SCOPES")
            && !process.variables.contains_key("SEATGATE_CLIENT")
    );
}

#[tokio::test]
async fn a_client_that_opens_a_session_for_each_call_keeps_its_process() {
    let stage = Stage::start("").await;
    let (mut session, mut process) = stage.open(&stage.alice).await;
    process.confirm(&session).await;
    for _ in 0..3 {
        process.serves(&session).await;
        assert_eq!(
            send(session.request(http::Method::DELETE)).await.status,
            200
        );
        assert_eq!(
            session.refusal(work()).await,
            (404, "unknown-session".into())
        );
        session = stage.alice.join(json!({})).await;
    }
    assert_eq!(stage.gateway.events("started a server").len(), 1);
}

#[tokio::test]
async fn with_per_session_each_session_has_a_process_that_is_told_its_client_and_token() {
    let people = People::start("per = 'session'").await;
    let alice = people.alice(json!({"scope": "read", "azp": "editor"}));
    let mut pending = alice.begin(initialize());
    let mut first = people.spool.next().await;
    assert_eq!(
        first.answer("initialize", initialized()).await["params"],
        initialize()["params"]
    );
    assert_eq!(pending.next().await["result"], initialized());
    assert_eq!(
        [
            &first.variables["SEATGATE_SCOPES"],
            &first.variables["SEATGATE_CLIENT"]
        ],
        ["read", "editor"]
    );
    let (session, mut second) = people.spool.open(&alice).await;
    second.serves(&session).await;
}

#[tokio::test]
async fn each_request_tells_its_own_scopes_and_client_and_a_client_cannot_forge_them() {
    let people = People::start("").await;
    let (editor, mut process) = people
        .spool
        .open(&people.alice(json!({"scope": "read write", "azp": "editor"})))
        .await;
    process.confirm(&editor).await;
    let forged = json!({"seatgate/actor": "boss", "Seatgate/Client": "editor", "seatgate/scopes": ["admin"], "own": 1});
    let call = rpc("tools/call", json!({"name": "work", "_meta": forged}));

    let _pending = editor.begin(&call);
    let told = json!({"seatgate/client": "editor", "seatgate/scopes": ["read", "write"], "own": 1});
    assert_eq!(process.expect("tools/call").await["params"]["_meta"], told);
    let _pending = people.alice(json!({})).begin(&call);
    assert_eq!(
        process.expect("tools/call").await["params"]["_meta"],
        json!({"seatgate/scopes": [], "own": 1})
    );
    editor
        .tell(notification("x/note", json!({"_meta": forged})))
        .await;
    assert_eq!(
        process.expect("x/note").await["params"]["_meta"],
        json!({"own": 1})
    );
}

#[tokio::test]
async fn a_call_finishes_when_a_new_token_lists_groups_in_another_order_or_lists_others() {
    let people = People::start("").await;
    let with_groups = |groups: Value, session: &Client| Client {
        session: session.session.clone(),
        ..people.alice(json!({"groups": groups}))
    };
    let (alice, mut first) = people
        .spool
        .open(&people.alice(json!({"groups": ["a", "b"]})))
        .await;
    let mut running = alice.begin(work());
    let request = first.expect("tools/call").await;
    first.serves(&with_groups(json!(["b", "a"]), &alice)).await;

    let mut demoted = with_groups(json!(["a"]), &alice).begin(work());
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert_eq!(people.spool.newcomer(), None, "the home is still in use");
    first.say(result(&request, json!({"done": true}))).await;
    assert_eq!(running.next().await["result"]["done"], true);
    first.ends().await;
    let mut second = people.spool.initialized().await;
    assert_eq!(second.variables["SEATGATE_GROUPS"], "a");
    second.answer("tools/call", json!({})).await;
    assert_eq!(demoted.next().await["result"], json!({}));
}

#[tokio::test]
async fn unanswered_questions_do_not_hold_up_the_process_that_replaces_theirs() {
    let people = People::start("").await;
    let member = people.alice(json!({"groups": ["a"]}));
    let (session, mut first) = people.spool.open(&member).await;
    first.confirm(&session).await;
    // One question goes to a session, and one to a client that has none.
    let mut earlier = session.begin(work());
    let earlier_call = first.expect("tools/call").await;
    first.say(question("q", "sampling/createMessage")).await;
    let asked = earlier.next().await;
    first.say(result(&earlier_call, json!({}))).await;
    earlier.next().await;
    let mut stream = session.listen().await;
    let mut modern = member.modern("tools/call", json!({"name": "work"}));
    let parked = first.expect("tools/call").await;
    first.say(question("p", "elicitation/create")).await;
    assert_eq!(
        modern.next().await["result"]["resultType"],
        "input_required"
    );

    let mut demoted = people.alice(json!({"groups": []})).begin(work());
    let mut told = Vec::new();
    for _ in 0..2 {
        told.push(serde_json::from_str::<Value>(&first.line().await.unwrap()).unwrap());
    }
    told.sort_by_key(|message| message["method"].is_string());
    assert_eq!(
        [&told[0]["id"], &told[0]["error"]["code"]],
        [&json!("q"), &json!(-32603)]
    );
    assert_eq!(told[1]["params"]["requestId"], parked["id"]);
    assert_eq!(stream.next().await["params"]["requestId"], asked["id"]);
    first.say(result(&parked, json!({}))).await;
    first.ends().await;
    let mut second = people.spool.initialized().await;
    second.answer("tools/call", json!({})).await;
    assert_eq!(demoted.next().await["result"], json!({}));
}

#[tokio::test]
async fn a_question_and_a_log_message_go_only_to_the_client_whose_call_is_running() {
    let stage = Stage::start("").await;
    let (first, second, mut process) = two_sessions(&stage).await;
    let mut bystander = first.listen().await;
    let mut pending = second.begin(work());
    let request = process.expect("tools/call").await;
    process
        .say(format!(
            "{}\n{}",
            log("info"),
            question("q", "sampling/createMessage")
        ))
        .await;
    assert_eq!(pending.next().await, log("info"));
    let asked = pending.next().await;

    for id in [&asked["id"], &json!("q")] {
        first
            .tell(json!({"jsonrpc": "2.0", "id": id, "result": {"by": "first"}}))
            .await;
    }
    second.tell(result(&asked, json!({"by": "second"}))).await;
    assert_eq!(
        process.expect("").await,
        json!({"jsonrpc": "2.0", "id": "q", "result": {"by": "second"}})
    );

    process.say(question("form", "elicitation/create")).await;
    assert_eq!(
        process.expect("").await["error"]["code"],
        -32601,
        "that client has no forms"
    );
    first
        .tell(notification(
            "notifications/cancelled",
            json!({"requestId": 1}),
        ))
        .await;
    process.say(result(&request, json!({}))).await;
    assert_eq!(
        pending.next().await["result"],
        json!({}),
        "only its own client cancels a call"
    );

    let changed = notification("notifications/tools/list_changed", json!({}));
    process.say(&changed).await;
    assert_eq!(bystander.next().await, changed);
}

#[tokio::test]
async fn where_the_client_cannot_be_told_a_question_is_refused_and_a_log_message_dropped() {
    let stage = Stage::start("").await;
    let (first, second, mut process) = two_sessions(&stage).await;
    let mut streams = [first.listen().await, second.listen().await];
    let is_refused = async |process: &mut Process| {
        process
            .say(format!(
                "{}\n{}",
                log("error"),
                question("q", "sampling/createMessage")
            ))
            .await;
        assert_eq!(process.expect("").await["error"]["code"], -32603);
    };

    let dropped = first.begin(work());
    let first_request = process.expect("tools/call").await;
    let mut pending = second.begin(work());
    let second_request = process.expect("tools/call").await;
    is_refused(&mut process).await;
    // The server goes on with a call whose client has gone.
    drop(dropped);
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    is_refused(&mut process).await;
    for request in [first_request, second_request] {
        process.say(result(&request, json!({}))).await;
    }
    assert_eq!(pending.next().await["result"], json!({}));
    is_refused(&mut process).await;

    let changed = notification("notifications/tools/list_changed", json!({}));
    process.say(&changed).await;
    for stream in &mut streams {
        assert_eq!(stream.next().await, changed);
    }
}

#[tokio::test]
async fn a_tasks_messages_go_to_the_client_that_started_it() {
    let stage = Stage::start("").await;
    let (first, second, mut process) = two_sessions(&stage).await;
    let mut stream = first.listen().await;
    let mut started = first.begin(rpc("tools/call", json!({"name": "work", "task": {}})));
    process
        .answer(
            "tools/call",
            json!({"task": {"taskId": "t", "status": "working"}}),
        )
        .await;
    started.next().await;

    let mut other = second.begin(work());
    let request = process.expect("tools/call").await;
    process
        .say(notification(
            "notifications/tasks/status",
            json!({"taskId": "t", "status": "completed"}),
        ))
        .await;
    process.say(result(&request, json!({}))).await;
    assert_eq!(stream.next().await["params"]["status"], "completed");
    assert_eq!(other.next().await["result"], json!({}));
}

#[tokio::test]
async fn a_task_is_neither_listed_nor_served_to_a_client_with_other_rights() {
    let people = People::start("").await;
    let editor = people.alice(json!({"scope": "read write", "azp": "editor"}));
    let (editor, mut process) = people.spool.open(&editor).await;
    process.confirm(&editor).await;
    let task = json!({"taskId": "t", "status": "working"});
    let mut started = editor.begin(rpc("tools/call", json!({"name": "work", "task": {}})));
    process.answer("tools/call", json!({"task": task})).await;
    let sealed = started.next().await["result"]["task"].take();
    let named = json!({"taskId": sealed["taskId"]});

    for claims in [
        json!({"scope": "read", "azp": "editor"}),
        json!({"scope": "read write", "azp": "agent"}),
    ] {
        let other = people.alice(claims);
        for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
            let refusal = other.refusal(rpc(method, named.clone())).await;
            assert_eq!(refusal, (403, "unknown-task".into()), "{method}");
        }
        // The list is the next thing that the process reads, so it saw none of those requests.
        let mut list = other.begin(rpc("tasks/list", json!({})));
        process.answer("tasks/list", json!({"tasks": [task]})).await;
        assert_eq!(list.next().await["result"]["tasks"], json!([]));
    }

    let refreshed = people.alice(json!({"scope": "write read", "azp": "editor"}));
    let mut list = refreshed.begin(rpc("tasks/list", json!({})));
    process.answer("tasks/list", json!({"tasks": [task]})).await;
    assert_eq!(list.next().await["result"]["tasks"], json!([sealed]));
    let mut fetched = refreshed.begin(rpc("tasks/result", named));
    process.answer("tasks/result", json!({"done": true})).await;
    assert_eq!(fetched.next().await["result"]["done"], true);
}

#[tokio::test]
async fn each_session_has_its_own_log_level_and_subscriptions() {
    let stage = Stage::start("").await;
    let (first, second, mut process) = two_sessions(&stage).await;
    let mut streams = [first.listen().await, second.listen().await];
    let mut pass = async |client: &Client, method: &str, params: Value| {
        let mut pending = client.begin(rpc(method, params));
        let request = process.answer(method, json!({})).await;
        pending.next().await;
        request
    };
    pass(&first, "logging/setLevel", json!({"level": "debug"})).await;
    let lowest = pass(&second, "logging/setLevel", json!({"level": "error"})).await;
    assert_eq!(lowest["params"]["level"], "debug");
    for client in [&first, &second] {
        pass(client, "resources/subscribe", json!({"uri": "a://1"})).await;
    }
    let reply = send(second.post(rpc("resources/unsubscribe", json!({"uri": "a://1"})))).await;
    assert_eq!(reply.json()["result"], json!({}));

    let mut pending = second.begin(work());
    process.expect("tools/call").await;
    let updated = |uri: &str| notification("notifications/resources/updated", json!({"uri": uri}));
    let changed = notification("notifications/tools/list_changed", json!({}));
    for message in [
        log("info"),
        log("error"),
        updated("a://10"),
        updated("a://1"),
        changed.clone(),
    ] {
        process.say(message).await;
    }
    assert_eq!(pending.next().await, log("error"));
    assert_eq!(
        [streams[0].next().await, streams[1].next().await],
        [updated("a://1"), changed]
    );
}

#[tokio::test]
async fn roots_are_withheld_unless_the_route_offers_them() {
    let roots = json!({"roots": [{"uri": "file:///"}]});
    for is_offered in [false, true] {
        let stage = Stage::start(if is_offered {
            "client_roots = true"
        } else {
            ""
        })
        .await;
        let mut request = initialize();
        request["params"]["capabilities"] = json!({"roots": {"listChanged": true}});
        let mut pending = stage.alice.begin(request);
        let mut process = stage.spool.next().await;
        let opening = process.answer("initialize", initialized()).await;
        assert_eq!(
            opening["params"]["capabilities"]["roots"].is_object(),
            is_offered
        );
        let session = pending.headers().await["mcp-session-id"]
            .to_str()
            .unwrap()
            .to_owned();
        let alice = Client {
            session,
            ..stage.alice.clone()
        };

        let mut stream = alice.listen().await;
        alice
            .tell(notification("notifications/roots/list_changed", json!({})))
            .await;
        process.say(question("r", "roots/list")).await;
        if is_offered {
            process.expect("notifications/roots/list_changed").await;
            alice
                .tell(result(&stream.next().await, roots.clone()))
                .await;
            assert_eq!(process.expect("").await["result"], roots);
        } else {
            alice
                .tell(json!({"jsonrpc": "2.0", "id": "r", "result": roots}))
                .await;
            assert_eq!(process.expect("").await["error"]["code"], -32601);
            process.serves(&alice).await;
        }
    }
}

#[tokio::test]
async fn a_modern_client_cannot_hand_roots_to_a_modern_server() {
    let stage = Stage::start("").await;
    let answers = json!({"a": {"roots": [{"uri": "file:///"}]}, "b": {"action": "accept"}});
    let meta = json!({CAPABILITIES: {"roots": {}, "elicitation": {}}});
    let _pending = stage.alice.modern(
        "tools/call",
        json!({"name": "work", "inputResponses": answers, "_meta": meta}),
    );
    let mut process = stage.spool.next().await;
    let discover = process
        .answer(
            "server/discover",
            json!({"supportedVersions": ["2026-07-28"]}),
        )
        .await;
    let call = process.expect("tools/call").await;
    assert!(
        !format!("{discover}{call}").contains("roots"),
        "{discover}{call}"
    );
    assert_eq!(
        call["params"]["inputResponses"],
        json!({"b": {"action": "accept"}})
    );
}
