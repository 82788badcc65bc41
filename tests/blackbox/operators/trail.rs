//! What the audit trail says, and `seatgate audit`.

use std::io::Write;

use super::*;

#[tokio::test]
async fn a_refusal_carries_the_id_of_a_line_that_tells_a_missing_rule_from_a_failed_condition() {
    let team = Team::start(RULES).await;
    let mut causes = Vec::new();
    for groups in [&["dev"], &["ops"]] {
        let call = tool_call("deploy", json!({"env": "prod", "password": "hunter2"}));
        let reply = team.gateway.call(&team.token("alice", groups), call).await;
        let result = &reply.json()["result"];
        let id = reply.header("x-request-id");
        assert!(
            result["content"][0]["text"]
                .as_str()
                .unwrap()
                .ends_with(&format!("(Request id: {id})"))
        );
        assert_eq!(result["_meta"]["seatgate/requestId"], id);
        let line = team.line_of(&reply).await;
        assert_eq!(
            gist(&line, ["groups", "arguments", "omitted"]),
            json!([groups, {"env": "prod"}, ["password"]])
        );
        causes.push(line["cause"].clone());
    }
    assert_eq!(
        causes,
        [
            "no allow rule is for this caller and call",
            "the condition of rule deployers does not hold"
        ]
    );
    let stranger = team.gateway.ping("junk").await;
    assert_eq!(
        stranger.json()["error"]["data"]["requestId"],
        team.line_of(&stranger).await["request_id"]
    );
    assert!(team.upstream.count() == 0 && !team.folder.read("audit.jsonl").contains("hunter2"));
}

#[tokio::test]
async fn a_revoked_or_expired_token_is_named_apart_from_callers_and_a_forged_one_is_not() {
    let team = Team::start("").await;
    let expired = team.issuer.token_with(
        "id-alice",
        AUDIENCE,
        json!({"preferred_username": "alice", "exp": 1}),
    );
    let fresh = team.token("bob", &[]);
    let forged = format!(
        "{}.{}",
        expired.rsplit_once('.').unwrap().0,
        fresh.rsplit_once('.').unwrap().1
    );
    team.run("seat revoke ci").await;
    team.refuses(&team.ci, "revoked-token").await;
    for (token, user) in [
        (&expired, json!("alice")),
        (&team.ci, json!("seat:ci")),
        (&forged, Value::Null),
    ] {
        let line = team.line_of(&team.gateway.ping(token).await).await;
        assert_eq!(
            (&line["caller"], &line["token_of"]["user"]),
            (&Value::Null, &user)
        );
    }
    assert!(
        team.run("audit --user alice --verdict deny")
            .await
            .contains("(alice)")
    );
}

#[tokio::test]
async fn failures_cuts_and_operators_actions_are_recorded() {
    let team = Team::start("").await;
    let alice = team.token("alice", &[]);
    team.gateway
        .call(&alice, tool_call("fine", json!({})))
        .await;
    for (kind, outcome) in [
        ("tool", json!(["tool-error", null])),
        ("rpc", json!(["error", -32602])),
    ] {
        let reply = team
            .gateway
            .call(&alice, tool_call(kind, json!({"fail": kind})))
            .await;
        let line = team.line(&format!("--event outcome --tool {kind}")).await;
        assert_eq!(
            (gist(&line, ["outcome", "code"]), &line["request_id"]),
            (outcome, &reply.header("x-request-id").into())
        );
    }
    let call = post(&team.gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&alice)
        .send()
        .await
        .unwrap();
    output(
        team.folder
            .command(&["user", "block", "alice"])
            .env("USER", "olga"),
        "",
    )
    .await;
    assert!(ended(call).await.contains("Request id"));
    let cut = team.line("--event outcome --tool stream").await;
    assert_eq!(
        gist(&cut, ["caller", "outcome", "cause"]),
        json!(["alice", "cut", "user-blocked"])
    );
    assert_eq!(team.run("audit --event outcome --tool fine").await, "");
    assert_eq!(
        gist(
            &team.line("--event user").await,
            ["event", "caller", "operator"]
        ),
        json!(["user-block", "alice", "olga"])
    );
    assert_eq!(
        gist(&team.line("--user ci").await, ["event", "caller"]),
        json!(["seat-mint", "seat:ci"])
    );
}

#[tokio::test]
async fn with_the_trail_on_stdout_an_action_goes_to_the_running_gateways() {
    let config = format!(
        "[seats]\n[audit]\npath = '-'\n{}",
        Upstream::start().await.route()
    );
    let gateway = Gateway::start(&config).await;
    let done = gateway.folder.run(&["seat", "mint", "ci"]).await;
    assert!(!format!("{done:?}").contains("seat-mint"));
    eventually("it is out", async || {
        gateway.stdout().contains(r#""event":"seat-mint""#)
    })
    .await;
}

#[tokio::test]
async fn audit_reads_rotated_and_compressed_files_in_order_and_keeps_a_callers_text_off_the_terminal()
 {
    let folder = Folder::with_config("[audit]\npath = 'audit.jsonl'");
    let line = |day: u32, caller: &str, tool: &str| {
        let time = format!("2026-03-{day:02}T10:00:00.000Z");
        format!(
            "{}\n",
            json!({"time": time, "caller": caller, "tool": tool, "verdict": "allow"})
        )
    };
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed
        .write_all(line(1, "ann", "deploy").as_bytes())
        .unwrap();
    folder.write("audit.jsonl.2.gz", packed.finish().unwrap());
    folder.write(
        "audit.jsonl.1",
        line(2, "bob", "deploy") + "{\"time\":\"2026\n{\"lost\":3}\n",
    );
    folder.write("audit-notes.jsonl", line(2, "nobody", "deploy"));
    folder.write(
        "audit.jsonl",
        line(3, "cy", "deploy\u{1b}[2J") + &line(3, "dee", "search"),
    );
    let callers = async |flags: &[&str]| {
        let done = folder.run(&[&["audit"], flags].concat()).await;
        assert!(
            !done.stdout.contains('\u{1b}')
                && done.stderr.contains("1 line")
                && done.stderr.contains("3 line"),
            "{done:?}"
        );
        done.stdout
            .lines()
            .skip(1)
            .map(|row| row.split_whitespace().nth(2).unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(callers(&["--tool", "deploy*"]).await, "ann bob cy");
    assert_eq!(
        callers(&["--since", "2026-03-02", "--until", "2026-03-03T11:00+02:00"]).await,
        "bob"
    );
    assert_eq!(callers(&["--since", "1h"]).await, "");
    assert_eq!(
        folder.run(&["audit", "--since", "soon"]).await.status,
        Some(2)
    );
    let piped = output(
        &mut Folder::new().command(&["audit", "--json", "-"]),
        &line(4, "eve", "a"),
    )
    .await;
    assert_eq!(piped.stdout, line(4, "eve", "a"));
}
