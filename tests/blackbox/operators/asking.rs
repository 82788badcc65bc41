//! `explain --as`, `who`, and the metrics.

use super::*;

#[tokio::test]
async fn explain_as_lists_all_that_a_caller_may_use_by_the_groups_of_their_latest_call() {
    let team = Team::start(RULES).await;
    team.line_of(&team.gateway.ping(&team.token("alice", &["ops"])).await)
        .await;
    let verdicts = async |flags: &str| {
        let report = team.json(&format!("explain --as {flags}")).await;
        let tools = report["routes"][0]["tools"]
            .as_array()
            .unwrap_or_else(|| panic!("{report}"))
            .iter();
        tools
            .map(|tool| format!("{} {}", tool["name"], tool["verdict"]).replace('"', ""))
            .collect::<Vec<_>>()
            .join(", ")
    };
    assert_eq!(
        verdicts("alice").await,
        "search allowed, stream allowed, deploy conditional, profile denied"
    );
    assert_eq!(
        verdicts("alice --group dev").await,
        "search allowed, stream allowed, deploy denied, profile denied"
    );
    assert_eq!(team.json("explain --as ci").await["as"]["user"], "seat:ci");
    assert!(
        team.run("explain --as nobody")
            .await
            .contains("Nobody has called under that name")
    );
    assert!(!team.run("user list").await.contains("nobody"));
    assert_eq!(
        team.upstream.last().header("x-auth-user"),
        "seatgate-doctor"
    );
}

#[tokio::test]
async fn explain_as_does_not_take_groups_that_are_not_known_for_none() {
    let team = Team::start(
        "[[route.rule]]\neffect = 'allow'\n[[route.rule]]\neffect = 'deny'\ngroups = ['guests']",
    )
    .await;
    let many: Vec<String> = (0..300)
        .map(|number| format!("group-{number}"))
        .chain(["guests".into()])
        .collect();
    for (user, claims) in [("ann", json!({})), ("bob", json!({"groups": many}))] {
        let reply = team
            .gateway
            .call(
                &team.issuer.token_with(user, AUDIENCE, claims),
                tool_call("search", json!({})),
            )
            .await;
        assert_eq!(team.line_of(&reply).await["verdict"], "deny");
        assert_eq!(
            team.json(&format!("explain --as {user} --tool search"))
                .await["admitted"],
            false
        );
    }
    assert!(
        team.run("explain --as cy --tool search")
            .await
            .contains("give each with --group")
    );
}

#[tokio::test]
async fn explain_as_judges_one_call_and_never_sends_it() {
    let team = Team::start(RULES).await;
    let ask = async |rest: &str| {
        gist(
            &team
                .json(&format!("explain --as bob --tool deploy {rest}"))
                .await,
            ["admitted", "rule", "cause"],
        )
    };
    assert_eq!(
        ask(r#"--group ops --arguments {"env":"test"}"#).await,
        json!([true, "deployers", null])
    );
    assert_eq!(
        ask(r#"--group ops --arguments {"env":"prod"}"#).await,
        json!([false, null, "the condition of rule deployers does not hold"])
    );
    assert_eq!(team.upstream.count(), 0);
    team.run("seat revoke ci").await;
    let revoked = team.attempt("explain --as seat:ci --tool search").await;
    assert!(
        revoked.status == Some(1) && revoked.stderr.contains("is revoked"),
        "{revoked:?}"
    );
    assert_eq!(
        team.attempt("explain --as bob --source nowhere")
            .await
            .status,
        Some(2)
    );
}

#[tokio::test]
async fn who_shows_callers_and_streams_and_no_port_does() {
    let mut team = Team::start("").await;
    let stream = team.listen(&team.token("alice", &[])).await;
    let _call = post(&team.gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&team.ci)
        .send()
        .await
        .unwrap();
    team.reload("deny_users = ['eve']", "").await;
    let callers = async || {
        let all = team.json("who").await["callers"]
            .as_array()
            .unwrap()
            .clone();
        json!(
            all.iter()
                .map(|caller| gist(caller, ["user", "source", "calls", "streams"]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(
        callers().await,
        json!([["alice", "oidc", 0, 1], ["seat:ci", "seats", 1, 0]])
    );
    drop(stream);
    eventually("the stream is gone", async || callers().await[0][3] == 0).await;
    let admin = team.gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    for path in ["/who", "/metrics", "/readyz"] {
        assert!(
            !send(http().get(format!("http://{admin}{path}")))
                .await
                .text
                .contains("alice")
        );
    }
    team.run("ready").await;
    team.gateway.child.kill().await.unwrap();
    assert_eq!(team.attempt("ready").await.status, Some(1));
    let done = team.attempt("who").await;
    assert!(
        done.status == Some(1) && done.stderr.contains("no gateway runs here"),
        "{done:?}"
    );
}

#[tokio::test]
async fn counters_start_at_zero_and_count_by_rule_and_by_listed_tool() {
    let team = Team::start(RULES).await;
    let admin = team.gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    let metrics = async || {
        send(http().get(format!("http://{admin}/metrics")))
            .await
            .text
            .replace("route=\"/mcp\",", "")
    };
    let shows = async |line: &str| {
        eventually(line, async || {
            metrics().await.contains(&format!("seatgate_{line}\n"))
        })
        .await
    };
    shows(r#"refusals_total{reason="denied-by-policy"} 0"#).await;
    shows(r#"rule_decisions_total{rule="(none)",verdict="deny"} 0"#).await;
    shows(r#"rule_decisions_total{rule="readers",verdict="allow"} 0"#).await;
    for (params, tool) in [(json!({}), "search"), (json!({"cursor": "2"}), "deploy")] {
        team.gateway.call(&team.ci, rpc("tools/list", params)).await;
        shows(&format!(
            r#"tool_calls_total{{tool="{tool}",verdict="deny"}} 0"#
        ))
        .await;
    }
    for tool in ["search", "deploy", "made-up"] {
        team.gateway
            .call(&team.ci, tool_call(tool, json!({})))
            .await;
    }
    shows(r#"tool_calls_total{tool="search",verdict="allow"} 1"#).await;
    shows(r#"tool_calls_total{tool="deploy",verdict="deny"} 1"#).await;
    shows(r#"tool_calls_total{tool="(unlisted)",verdict="deny"} 1"#).await;
    shows(r#"rule_decisions_total{rule="readers",verdict="allow"} 1"#).await;
    shows(r#"rule_decisions_total{rule="(none)",verdict="deny"} 2"#).await;
    assert!(!metrics().await.contains("made-up"));
}
