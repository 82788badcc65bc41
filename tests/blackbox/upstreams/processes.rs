//! What a process is told, and how messages cross to it.

use super::*;

#[tokio::test]
async fn each_caller_has_a_process_and_a_home_and_none_gets_the_gateways_variables_or_anothers_session()
 {
    let stage =
        Stage::start("home = 'homes'\nenv = { FILE = '{home}/a' }\npass_env = ['HTTPS_PROXY']")
            .await;
    let ((alice, mut alices), (_, bobs)) =
        (stage.open(&stage.alice).await, stage.open(&stage.bob).await);
    let told = &alices.variables;
    assert_eq!(
        [
            &told["SEATGATE_USER"],
            &bobs.variables["SEATGATE_USER"],
            &told["SEATGATE_SOURCE"]
        ],
        ["alice", "bob", "seat-token"]
    );
    assert_eq!(
        [&told["FILE"], &told["HTTPS_PROXY"], &told["TZ"]],
        [&format!("{}/a", told["HOME"]), "p", "UTC"]
    );
    assert!(
        told["PWD"].ends_with("/homes/2bd806c97f0e00af1a1fc3328fa763a9")
            && told["HOME"] != bobs.variables["HOME"]
    );
    assert!(!format!("{told:?}").contains("hush") && !format!("{told:?}").contains(&alice.token));

    let thief = Client {
        session: alice.session.clone(),
        ..stage.bob.clone()
    };
    assert_eq!(thief.refusal(work()).await, (404, "unknown-session".into()));
    assert_eq!(
        alice
            .refusal(tool_call("work", json!({"userId": "bob"})))
            .await
            .1,
        "identity-spoof"
    );
    alices.serves(&alice).await;
}

#[tokio::test]
async fn messages_cross_whole_past_a_banner_and_stderr_is_logged_with_its_caller() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let odd = r#""extra":[1.50,123456789012345678901234567890,"\u00e9"]"#;
    let mut pending = alice.begin(format!(
        "{{\"jsonrpc\":\"2.0\",\"id\":\"a\",{odd},\"method\":\"x/y\",\"params\":{{\r\n{odd}}}}}"
    ));
    let line = process.line().await.unwrap();
    assert_eq!(line.matches(odd).count(), 2, "{line}");
    let id = serde_json::from_str::<Value>(&line).unwrap()["id"].take();
    process.say(format!("Listening!\n{{\"level\":30}}\n\u{feff}Ready> {{\"jsonrpc\":\"2.0\",\"id\":{id},{odd},\"result\":{{{odd}}}}}\r")).await;
    let text = pending.text().await.unwrap();
    assert!(
        text.matches(odd).count() == 2 && text.contains(r#""id":"a""#),
        "{text}"
    );
    let logged = stage.gateway.event("a server wrote").await;
    assert_eq!(
        [&logged["user"], &logged["line"]],
        ["alice", "started with"]
    );

    process
        .say(format!("{}\n", "x".repeat(9000)).repeat(300))
        .await;
    stage.gateway.event("writes too much").await;
    process.serves(&alice).await;
    let lines = stage.gateway.events("a server wrote");
    assert!(
        lines.len() < 300
            && lines
                .iter()
                .all(|event| event["line"].as_str().unwrap().len() <= 2048)
    );
}

#[tokio::test]
async fn a_secret_with_line_breaks_and_quotes_reaches_neither_a_client_nor_the_log() {
    let key = "-----BEGIN KEY-----\nhushed+\"first\"\nhushed/second\n-----END KEY-----";
    let keys = Folder::new();
    keys.write("key.pem", key);
    let stage = Stage::start(&format!("secret_files.TOKEN = {:?}", keys.path("key.pem"))).await;
    let (alice, mut process) = stage.open(&stage.alice).await;

    let mut pending = alice.begin(work());
    let holding = |key: &str| json!({"text": key, "json": json!({"key": key}).to_string()});
    process.answer("tools/call", holding(key)).await;
    assert_eq!(pending.next().await["result"], holding("[redacted]"));

    // The stand-in has printed the key on stderr.
    process.say(key).await;
    eventually("both copies are logged", async || {
        stage.gateway.events("a server wrote").len() == 8
    })
    .await;
    assert!(!stage.gateway.log().contains("hushed"));
}

#[tokio::test]
async fn calls_without_a_session_whose_ids_and_progress_tokens_collide_each_get_their_own() {
    let stage = Stage::start("").await;
    let call = |name| {
        stage.alice.begin(rpc(
            "tools/call",
            json!({"name": name, "_meta": {"progressToken": 7}}),
        ))
    };
    let first = call("first");
    let mut process = stage.spool.initialized().await;
    let first = (first, process.expect("tools/call").await);
    let second = (call("second"), process.expect("tools/call").await);
    for (mut pending, request) in [first, second] {
        let name = &request["params"]["name"];
        let token = &request["params"]["_meta"]["progressToken"];
        process
            .say(notification(
                "notifications/progress",
                json!({"progressToken": token, "message": name}),
            ))
            .await;
        process.say(result(&request, json!({"name": name}))).await;
        assert_eq!(
            pending.next().await["params"],
            json!({"progressToken": 7, "message": name})
        );
        assert_eq!(pending.next().await, result(&work(), json!({"name": name})));
    }
    assert_eq!(stage.spool.newcomer(), None);
}

#[tokio::test]
async fn in_a_session_the_server_asks_the_client_tells_it_news_and_hears_of_a_cancellation() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let mut stream = Pending::of(alice.request(http::Method::GET));
    stream.headers().await;
    let mut pending = alice.begin(
        json!({"jsonrpc": "2.0", "id": "mine", "method": "tools/call", "params": {"name": "a"}}),
    );
    let request = process.expect("tools/call").await;
    let question = rpc("sampling/createMessage", json!({}));
    let news = notification("notifications/tools/list_changed", json!({}));
    process.say(format!("{question}\n{news}")).await;
    assert_eq!(
        [pending.next().await, stream.next().await],
        [question.clone(), news]
    );
    alice.tell(result(&question, json!({"model": "m"}))).await;
    assert_eq!(
        process.expect("").await,
        result(&question, json!({"model": "m"}))
    );

    alice
        .tell(notification(
            "notifications/cancelled",
            json!({"requestId": "mine"}),
        ))
        .await;
    assert_eq!(
        process.expect("notifications/cancelled").await["params"]["requestId"],
        request["id"]
    );
    assert_eq!(pending.text().await, None);
}

#[tokio::test]
async fn every_ping_of_a_burst_is_answered() {
    let stage = Stage::start("").await;
    let (_, mut process) = stage.open(&stage.alice).await;
    let pings: Vec<String> = (0..400)
        .map(|id| json!({"jsonrpc": "2.0", "id": id, "method": "ping"}).to_string())
        .collect();
    process.say(pings.join("\n")).await;
    for id in 0..400 {
        assert_eq!(
            process.expect("").await,
            json!({"jsonrpc": "2.0", "id": id, "result": {}})
        );
    }
}

#[tokio::test]
async fn a_log_line_on_stdout_that_quotes_a_message_does_not_reach_the_client() {
    let stage = Stage::start("").await;
    let (alice, mut process) = stage.open(&stage.alice).await;
    let mut pending = alice.begin(work());
    let request = process.expect("tools/call").await;
    let quoted = [
        request.clone(),
        notification("notifications/message", json!({})),
        result(&work(), json!({"quoted": 1})),
    ];
    for message in quoted {
        process.say(format!("DEBUG received: {message}")).await;
    }
    process.say(result(&request, json!({}))).await;
    assert_eq!(pending.next().await, result(&work(), json!({})));
    eventually("they are logged", async || {
        stage.gateway.log().matches("DEBUG received").count() == 3
    })
    .await;
}

#[tokio::test]
async fn rules_refuse_calls_and_filter_lists_as_over_http() {
    let stage = Stage::start("[[route.rule]]\neffect = 'allow'\ntools = ['read']").await;
    assert_eq!(stage.alice.refusal(work()).await.1, "denied-by-policy");
    assert!(stage.gateway.events("started a server").is_empty());
    let mut pending = stage.alice.begin(rpc("tools/list", json!({})));
    stage
        .spool
        .initialized()
        .await
        .answer(
            "tools/list",
            json!({"tools": [{"name": "read"}, {"name": "work"}]}),
        )
        .await;
    assert_eq!(
        pending.next().await["result"]["tools"],
        json!([{"name": "read"}])
    );
}

#[tokio::test]
async fn dev_fronts_a_command_and_doctor_lists_its_tools() {
    let spool = Spool::new();
    let folder = Folder::new();
    let gateway = folder
        .start(
            folder
                .command(&["dev", "--listen", "127.0.0.1:0", "--"])
                .args(spool.command()),
        )
        .await;
    let (_, process) = spool
        .open(&Client::new(
            &gateway,
            folder.read(".seatgate/tokens/agent.token").trim().into(),
        ))
        .await;
    assert_eq!(process.variables["SEATGATE_USER"], "agent");
    assert_eq!(
        folder.path("").canonicalize().unwrap(),
        process.variables["PWD"]
    );
    let serve = async {
        let mut process = spool.initialized().await;
        process
            .answer("tools/list", json!({"tools": [{"name": "read"}]}))
            .await;
        process.ends().await;
    };
    let (report, ()) = tokio::join!(folder.run(&["doctor"]), serve);
    assert!(
        report
            .stdout
            .contains(r#"sh answers, and lists 1 tool(s): "read""#),
        "{report:?}"
    );
}

#[tokio::test]
async fn keys_that_do_not_go_together_are_refused_with_the_fix() {
    let http = "upstream = 'http://127.0.0.1:1/'";
    for (keys, text) in [
        (String::new(), "add `upstream` or `command`"),
        (format!("{http}\ncommand = ['a']"), "drop it"),
        ("command = []".into(), "give the program"),
        (
            "command = ['a']\nprocess.env.SEATGATE_USER = 'root'".into(),
            "tells the caller",
        ),
        (format!("{http}\nprocess.max = 1"), "there is no process"),
        (
            format!("{http}\nupstream_header = [{{name = 'X_Auth_User', value = 'a'}}]"),
            "cannot be set",
        ),
        (
            format!("{http}\nupstream_header = [{{name = 'X-Key'}}]"),
            "exactly one",
        ),
        (
            format!("{http}\nupstream_proxy = 'http://a:hush@proxy'"),
            "upstream_proxy_credentials_file",
        ),
        (
            format!("{http}\nupstream_token.kind = 'provider'"),
            "add [sign_in]",
        ),
        (
            format!("{http}\nupstream_token.kind = 'exchange'"),
            "client_id",
        ),
        (
            format!("{http}\nupstream_token.kind = 'exchange'\nupstream_bearer_env = 'A'"),
            "only one",
        ),
    ] {
        let folder = Folder::with_config(&format!("[[route]]\npath = '/mcp'\n{keys}\n{SEATS}"));
        let done = folder.run(&["check"]).await;
        assert!(
            done.status == Some(2) && done.stderr.contains(text) && !done.stderr.contains("hush"),
            "{keys}: {done:?}"
        );
    }
}
