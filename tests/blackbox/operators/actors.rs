//! `audit`, `who`, `explain` and `check --replay` show the agent beside the person.

use serde_json::{Value, json};

use crate::support::*;

const AUDIENCE: &str = "api://mcp";

async fn run(gateway: &Gateway, args: &[&str]) -> String {
    let output = gateway.folder.run(args).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout
}

#[tokio::test]
async fn every_command_tells_a_persons_agents_apart() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let gateway = Gateway::start(&format!(
        "[audit]\npath = 'audit.log'\n{}audiences = ['{AUDIENCE}']\n\
         [[route.rule]]\neffect = 'allow'\n\
         [[route.rule]]\neffect = 'deny'\ntools = ['ship']\nwhen = 'caller.actor == \"cider\"'\n{}",
        upstream.route(),
        issuer.table()
    ))
    .await;
    let token = |act: Value| {
        let claims = json!({"preferred_username": "alice", "act": act});
        issuer.token_with("id-alice", AUDIENCE, claims)
    };
    let reviewer = token(json!({"sub": "reviewer", "act": {"sub": "ci"}}));
    let [ci, cider] = ["ci", "cider"].map(|name| token(json!({"sub": name})));
    for token in [&token(Value::Null), &ci, &reviewer, &cider] {
        gateway.call(token, tool_call("ship", json!({}))).await;
    }
    assert_eq!(upstream.count(), 3);

    let actors = async |filter: &[&str]| -> Vec<Value> {
        let args = [&["audit", "--json", "--tool", "ship"], filter].concat();
        let text = run(&gateway, &args).await;
        let lines = text.lines().map(|line| line.parse::<Value>().unwrap());
        let requests = lines.filter(|line| line["event"].is_null());
        requests.map(|line| line["actor"].clone()).collect()
    };
    eventually("the trail has all four calls", async || {
        actors(&["--user", "alice"]).await.len() == 4
    })
    .await;
    assert_eq!(actors(&["--actor", "ci"]).await, ["ci", "ci/reviewer"]);
    assert_eq!(actors(&["--actor", "*/rev*"]).await, ["ci/reviewer"]);
    for command in ["audit", "who"] {
        let text = run(&gateway, &[command]).await;
        assert!(text.contains("alice via ci/reviewer"), "{text}");
    }
    let who: Value = run(&gateway, &["who", "--json"]).await.parse().unwrap();
    let callers = who["callers"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(callers.map(|caller| caller["actor"].clone())),
        json!([null, "ci", "ci/reviewer", "cider"])
    );

    let mut explain = gateway.folder.command(&["explain", "--json"]);
    let explained = output(&mut explain, &reviewer).await.stdout;
    let explained: Value = explained.parse().unwrap();
    assert_eq!(explained["userId"], "alice");
    assert_eq!(explained["actor"], "ci/reviewer");
    for (actor, status) in [("ci", 0), ("cider", 1), ("cider/helper", 1)] {
        let args = ["explain", "--as=alice", "--tool=ship", "--actor", actor];
        let output = gateway.folder.run(&args).await;
        assert_eq!(output.status, Some(status), "{output:?}");
    }
    // It succeeds only if every call gets the verdict that it got.
    run(&gateway, &["check", "--replay", "audit.log"]).await;
}
