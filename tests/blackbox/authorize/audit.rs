use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{SEATS, Stage};
use crate::support::*;

const AUDIT: &str = "[audit]\npath = \"audit.jsonl\"\n";

/// The lines of requests, without those of the seats' minting.
fn parse(text: &str) -> Vec<Value> {
    text.lines()
        .filter(|line| !line.contains("seat-mint"))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

async fn trail(folder: &Folder, count: usize) -> Vec<Value> {
    let read = || std::fs::read_to_string(folder.path("audit.jsonl")).unwrap_or_default();
    eventually("the lines are written", async || {
        read().matches("\"verdict\"").count() >= count && read().ends_with('\n')
    })
    .await;
    parse(&read())
}

#[tokio::test]
async fn each_decision_is_one_line_without_tokens_or_values_and_shutdown_loses_none() {
    let settings = r#"
        [route.guard]
        mode = "report"
        [[route.rule]]
        effect = "allow"
        [[route.rule]]
        name = "no-drops"
        effect = "deny"
        tools = ["drop*"]
        [[route.limit]]
        requests = 2
        per = "1h"
    "#;
    let Stage {
        upstream,
        mut gateway,
        alice,
        ..
    } = Stage::start(&format!("{settings}{AUDIT}")).await;
    let first = gateway
        .call(&alice, tool_call("search", json!({"query": "hunter2"})))
        .await;
    assert_eq!(
        upstream.last().header("x-request-id"),
        first.header("x-request-id")
    );
    gateway
        .call(&alice, tool_call("mail", json!({"from": "hunter2"})))
        .await;
    let noisy = format!("drop\"\n{{\"verdict\":\"allow\"}}{}", "é".repeat(4000));
    gateway
        .call(&alice, tool_call(&noisy, json!({"from": "hunter2"})))
        .await;
    gateway
        .call(&alice, rpc("resources/read", json!({"uri": "a://hunter2"})))
        .await;
    let stranger = post(&format!("{}?key=hunter2", gateway.mcp()), "hunter2");
    send(
        stranger
            .bearer_auth("sgs_hunter2")
            .header("x-request-id", "from-the-ingress"),
    )
    .await;
    gateway.signal(Signal::TERM);
    assert!(gateway.child.wait().await.unwrap().success());

    let text = gateway.folder.read("audit.jsonl");
    assert!(
        !text.contains("hunter2") && !text.contains(&alice) && text.len() < 4000,
        "{text}"
    );
    let lines = parse(&text);
    let gist = |line: &Value| {
        json!(["caller", "verdict", "reason", "rule", "status"].map(|key| &line[key]))
    };
    assert_eq!(
        lines.iter().map(gist).collect::<Vec<_>>(),
        [
            json!(["alice", "allow", null, "#1", 200]),
            json!(["alice", "report", "identity-spoof", "#1", 200]),
            json!(["alice", "deny", "denied-by-policy", "no-drops", 200]),
            json!(["alice", "deny", "rate-limited", "limit #1", 429]),
            json!([null, "deny", "malformed-token", null, 401]),
        ]
    );
    let line = &lines[0];
    assert_eq!(
        json!(["source", "route", "method", "tool"].map(|key| &line[key])),
        json!(["seats", "/mcp", "tools/call", "search"])
    );
    assert_eq!(line["request_id"], first.header("x-request-id"));
    line["time"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();
    assert_eq!(
        (&lines[1]["guarded_key"], &lines[2]["guarded_key"]),
        (&json!("from"), &json!("from"))
    );
    assert_eq!(lines[4]["request_id"], "from-the-ingress");
}

#[tokio::test]
async fn a_caller_who_hangs_up_is_still_recorded() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let route = format!(
        "[[route]]\npath = \"/mcp\"\nupstream = \"http://{}\"\n",
        silent.local_addr().unwrap()
    );
    let folder = Folder::with_config(&format!("{SEATS}{route}{AUDIT}"));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let _forwarded = tokio::select! {
        reply = gateway.call(&token, tool_call("slow", json!({}))) => panic!("{reply:?}"),
        accepted = silent.accept() => accepted.unwrap(),
    };
    let line = &trail(&folder, 1).await[0];
    assert_eq!(
        json!([line["tool"], line["verdict"], line["status"]]),
        json!(["slow", "allow", null])
    );
}

#[tokio::test]
async fn sighup_starts_a_new_file_after_rotation() {
    let Stage {
        upstream: _upstream,
        gateway,
        alice,
        bob,
    } = Stage::start(AUDIT).await;
    let folder = &gateway.folder;
    gateway.ping(&alice).await;
    trail(folder, 1).await;
    std::fs::rename(folder.path("audit.jsonl"), folder.path("audit.1")).unwrap();
    gateway.signal(Signal::HUP);
    eventually("there is a new file", async || {
        folder.path("audit.jsonl").exists()
    })
    .await;
    gateway.ping(&bob).await;
    assert_eq!(trail(folder, 1).await[0]["caller"], "bob");
    assert_eq!(parse(&folder.read("audit.1")).len(), 1);
}

#[tokio::test]
async fn a_dash_writes_the_trail_to_stdout() {
    let stage = Stage::start("[audit]\npath = \"-\"\n").await;
    stage.gateway.ping(&stage.alice).await;
    eventually("the line is out", async || {
        !stage.gateway.stdout().is_empty()
    })
    .await;
    assert_eq!(parse(&stage.gateway.stdout())[0]["method"], "ping");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_is_reported_and_stops_no_call() {
    let stage = Stage::start("[audit]\npath = \"/dev/full\"\n").await;
    assert_eq!(stage.gateway.ping(&stage.alice).await.verdict(), SERVED);
    assert_eq!(
        stage.gateway.event("audit lines were lost").await["total"],
        1
    );
    assert_eq!(stage.gateway.ping(&stage.alice).await.verdict(), SERVED);
}
