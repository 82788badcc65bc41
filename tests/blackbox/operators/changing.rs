//! `rules_mode`, `check`, `check --replay` and `schema`.

use super::*;

#[tokio::test]
async fn report_mode_forwards_and_lists_all_and_records_what_would_have_been_denied() {
    let team = Team::start(&format!("rules_mode = 'report'\n{RULES}")).await;
    let reply = team
        .gateway
        .call(&team.ci, tool_call("deploy", json!({})))
        .await;
    assert_eq!((reply.verdict(), team.upstream.count()), (SERVED, 1));
    assert_eq!(
        gist(&team.line_of(&reply).await, ["verdict", "reason"]),
        json!(["report", "denied-by-policy"])
    );
    assert!(
        team.gateway
            .call(&team.ci, rpc("tools/list", json!({"cursor": "2"})))
            .await
            .text
            .contains("deploy")
    );
    assert_eq!(
        team.line_of(
            &team
                .gateway
                .call(&team.ci, tool_call("search", json!({})))
                .await
        )
        .await["verdict"],
        "allow"
    );
    assert_eq!(
        team.json("explain --as ci --tool deploy").await["wouldDeny"],
        true
    );
    let before = team.upstream.count();
    let spoof = tool_call("deploy", json!({"userId": "a"}));
    assert_eq!(
        (
            team.gateway.call(&team.ci, spoof).await.verdict().1,
            team.upstream.count()
        ),
        ("identity-spoof", before)
    );
}

#[tokio::test]
async fn replay_lists_who_would_lose_or_gain_what_and_what_cannot_be_told() {
    let team = Team::start(RULES).await;
    let alice = team.token("alice", &["ops"]);
    let bob = team.token("bob", &["dev"]);
    let many: Vec<String> = (0..300).map(|number| format!("group-{number}")).collect();
    let carol = team.token(
        "carol",
        &many.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    let deploy = || tool_call("deploy", json!({"env": "test", "tag": "v1"}));
    for (token, message) in [
        (&alice, deploy()),
        (&alice, deploy()),
        (&bob, deploy()),
        (&carol, deploy()),
        (&alice, tool_call("search", json!({"query": "a"}))),
        (&bob, rpc("resources/read", json!({"uri": "a://b"}))),
        (&bob, rpc("tools/list", json!({}))),
        (&team.ci, rpc("ping", json!({}))),
    ] {
        team.gateway.call(token, message).await;
    }
    team.line_of(&team.gateway.ping("junk").await).await;
    let same = team.json("check --replay audit.jsonl").await;
    assert_eq!(
        gist(
            &same["calls"],
            ["unchanged", "lose", "gain", "unknown", "skipped"]
        ),
        json!([7, 0, 0, 1, 1])
    );

    let rules = RULES.replace("\"ops\"", "\"dev\"")
        + "[[route.rule]]\neffect = 'deny'\ntools = ['search']\nwhen = 'args.query == \"b\"'\n\
           [[route.rule]]\neffect = 'allow'\nresources = ['a://*']\n";
    team.folder
        .write("new.toml", team.config("deny_users = ['seat:ci']", &rules));
    let report = team.json("check -c new.toml --replay audit.jsonl").await;
    let rows = |kind: &str| {
        json!(
            report[kind]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| gist(row, ["user", "call", "calls", "why"]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(
        rows("lose"),
        json!([
            ["alice", "deploy", 2, "no rule allows it"],
            ["seat:ci", "ping", 1, "not-admitted"]
        ])
    );
    assert_eq!(
        rows("gain"),
        json!([["bob", "deploy", 1, "rule deployers"]])
    );
    assert_eq!(
        rows("unknown"),
        json!([
            [
                "alice",
                "search",
                1,
                "rule #3 asks about args.query, which was not recorded"
            ],
            [
                "bob",
                "resources/read",
                1,
                "rule #4 asks about uri, which was not recorded"
            ],
            [
                "carol",
                "deploy",
                1,
                "rule deployers asks about caller.groups, which was not recorded"
            ],
        ])
    );
    assert!(
        team.run("check -c new.toml --replay audit.jsonl")
            .await
            .contains("1 unchanged, 3 lost, 1 gained, 3 that")
    );
}

#[tokio::test]
async fn check_says_that_a_route_with_only_deny_rules_is_emptied_and_whom_deny_users_misses() {
    let team = Team::start("").await;
    team.gateway.ping(&team.token("alice", &[])).await;
    let top = "deny_users = ['Alice', 'alice@example.com', 'id-alice', 'ci']";
    team.folder.write(
        "new.toml",
        team.config(top, "[[route.rule]]\neffect = 'deny'\ntools = ['deploy']"),
    );
    let said = team.run("check -c new.toml").await;
    assert!(
        said.contains("every call is refused")
            && said.contains("1 seat(s)")
            && !said.contains("\"Alice\""),
        "{said}"
    );
    for (entry, meant) in [
        ("alice@example.com", "alice"),
        ("id-alice", "alice"),
        ("ci", "seat:ci"),
    ] {
        assert!(
            said.lines()
                .any(|line| line.contains(&format!("{entry:?} in deny_users"))
                    && line.contains(&format!("for {meant:?}"))),
            "{said}"
        );
    }
}

#[tokio::test]
async fn check_fails_on_a_damaged_store_and_only_warns_of_one_that_it_cannot_reach() {
    let (route, (redis, _kept)) = (Upstream::start().await.route(), dead_port());
    for name in ["registry.json", "blocks.json"] {
        let folder = Folder::with_config(&format!("[seats]\n{route}"));
        folder.write(name, "{");
        let done = folder.run(&["check"]).await;
        assert!(
            done.status == Some(1) && done.stderr.contains(name),
            "{done:?}"
        );
        assert_eq!(folder.run(&["check", "--offline"]).await.status, Some(0));
    }
    let remote = format!("[seats]\nregistry = 'redis'\n[redis]\nurl = 'redis://{redis}'\n{route}");
    let done = Folder::with_config(&remote).run(&["check"]).await;
    assert!(
        done.status == Some(0) && done.stdout.contains("not read from here"),
        "{done:?}"
    );
}

#[tokio::test]
async fn the_schema_describes_every_key_and_takes_no_other() {
    fn check(schema: &Value, path: &str) {
        for (key, member) in schema["properties"].as_object().into_iter().flatten() {
            assert_eq!(schema["additionalProperties"], false, "{path}");
            assert!(member["description"].is_string(), "{path}.{key}");
            check(
                member.get("items").unwrap_or(member),
                &format!("{path}.{key}"),
            );
        }
    }
    let schema: Value = serde_json::from_str(&Folder::new().run(&["schema"]).await.stdout).unwrap();
    check(&schema, "");
    let route = &schema["properties"]["route"]["items"];
    assert_eq!(
        (
            &route["required"],
            &route["properties"]["rules_mode"]["enum"]
        ),
        (&json!(["path"]), &json!(["enforce", "report"]))
    );
}
