//! Calls that wait for the operator, and rules that only report. `sign_in/approvals.rs` has the page.

use std::sync::Mutex;

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use super::Stage;
use crate::agents::delegate;
use crate::support::*;

const WAITS: (u16, &str) = (200, "approval-required");
const DENIED: (u16, &str) = (200, "denied-by-policy");
const RULES: &str = r#"
[[route.rule]]
effect = "allow"

[[route.rule]]
name = "deletes"
effect = "approve"
tools = ["delete", "stream"]
approvers = { groups = ["leads"] }

[audit]
path = "audit.log"
"#;

fn delete() -> Value {
    tool_call("delete", json!({"path": "/srv/secret-plan"}))
}

impl Stage {
    /// Makes a call of Alice's that has to wait, and returns its id.
    async fn ask(&self, call: &Value) -> String {
        let before = self.upstream.count();
        let reply = self.gateway.call(&self.alice, call).await;
        assert_eq!((reply.verdict(), self.upstream.count()), (WAITS, before));
        let result = &reply.json()["result"];
        assert_eq!(result["isError"], true);
        let id = result["_meta"]["seatgate/approvalId"].as_str().unwrap();
        id.to_owned()
    }

    async fn succeed(&self, command: &[&str]) -> String {
        let output = self.gateway.folder.run(command).await;
        assert_eq!(output.status, Some(0), "{command:?}: {output:?}");
        output.stdout
    }

    async fn approve(&self, call: &Value) -> String {
        let id = self.ask(call).await;
        self.succeed(&["approval", "allow", &id]).await;
        id
    }

    async fn waiting(&self) -> Vec<Value> {
        let text = self.succeed(&["approval", "list", "--json"]).await;
        let listing: Value = serde_json::from_str(&text).unwrap();
        listing["approvals"].as_array().unwrap().clone()
    }

    async fn reload(&self, rest: &str) {
        let reloads = || self.gateway.events("reloaded the configuration").len();
        let before = reloads();
        self.reconfigure(rest);
        eventually("it has reloaded", async || reloads() > before).await;
    }

    /// Waits until `count` lines of the audit file contain `text`, and returns them.
    async fn audited(&self, text: &str, count: usize) -> Vec<Value> {
        let lines = || -> Vec<Value> {
            let trail = self.gateway.folder.read("audit.log");
            let found = trail.lines().filter(|line| line.contains(text));
            found.flat_map(serde_json::from_str).collect()
        };
        eventually("the lines are written", async || lines().len() >= count).await;
        lines()
    }
}

#[tokio::test]
async fn an_allowed_call_runs_once_and_each_step_is_audited() {
    let stage = Stage::start(RULES).await;
    let id = stage.ask(&delete()).await;
    let advice = stage.gateway.call(&stage.alice, delete()).await.text;
    assert!(advice.contains(&format!("seatgate approval allow {id}")));
    let waiting = stage.waiting().await;
    let shown = ["id", "user", "route", "tool", "arguments"].map(|key| &waiting[0][key]);
    let arguments = &delete()["params"]["arguments"];
    assert_eq!(
        json!(shown),
        json!([id, "alice", "/mcp", "delete", arguments])
    );

    stage.succeed(&["approval", "allow", &id]).await;
    assert!(stage.waiting().await.is_empty());
    let Stage { gateway, alice, .. } = &stage;
    assert_eq!(gateway.call(&stage.bob, delete()).await.verdict(), WAITS);
    assert_eq!(gateway.call(alice, delete()).await.verdict(), SERVED);
    assert_eq!(stage.upstream.last().json(), delete());
    assert_ne!(stage.ask(&delete()).await, id);
    assert_eq!(stage.upstream.count(), 1);
    let again = gateway.folder.run(&["approval", "allow", &id]).await;
    assert_eq!(again.status, Some(1), "{again:?}");

    let lines = stage.audited(&id, 6).await;
    let mut steps: Vec<String> = lines
        .iter()
        .map(|line| {
            json!([line["event"], line["verdict"], line["caller"], line["rule"]]).to_string()
        })
        .collect();
    steps.sort();
    let expected = [
        r#"["approval-decision","allow","alice","deletes"]"#,
        r#"["approval-request",null,"alice","deletes"]"#,
        r#"["approval-use",null,"alice","deletes"]"#,
        r#"[null,"allow","alice","deletes"]"#,
        r#"[null,"deny","alice","deletes"]"#,
        r#"[null,"deny","alice","deletes"]"#,
    ];
    assert_eq!(steps, expected);
    let rows = stage.succeed(&["audit", "--event", "approval"]).await;
    assert!(rows.contains(&format!("approval-use; rule deletes; approval {id}")));
    assert!(!(gateway.folder.read("audit.log") + &gateway.log()).contains("secret-plan"));
}

#[tokio::test]
async fn the_server_gets_no_key_of_meta_that_the_approver_has_not_seen() {
    let stage = Stage::start(RULES).await;
    stage.approve(&delete()).await;
    let mut call = delete();
    call["params"]["_meta"] = json!({"progressToken": 7, "example.com/recursive": true});
    let reply = stage.gateway.call(&stage.alice, &call).await;
    assert_eq!(reply.verdict(), SERVED);
    let received = stage.upstream.last().json();
    assert_eq!(received["params"]["_meta"], json!({"progressToken": 7}));

    call["params"]["name"] = "read".into();
    stage.gateway.call(&stage.alice, &call).await;
    assert_eq!(stage.upstream.last().json(), call);
}

#[tokio::test]
async fn a_denial_is_final_and_takes_an_approval_back() {
    let stage = Stage::start(RULES).await;
    let id = stage.approve(&delete()).await;
    stage.succeed(&["approval", "deny", &id]).await;
    let late = stage.gateway.folder.run(&["approval", "allow", &id]).await;
    assert!(late.status == Some(1) && late.stderr.contains("was denied"));
    let reply = stage.gateway.call(&stage.alice, delete()).await;
    assert_eq!((reply.verdict(), stage.upstream.count()), (DENIED, 0));
    assert!(reply.text.contains("An approver denied this call"));
}

#[tokio::test]
async fn the_list_hides_nothing_and_lets_no_text_pass_for_a_line() {
    let stage = Stage::start(&RULES.replace("\"delete\"", "\"delete*\"")).await;
    let arguments = json!({"path": "a\u{202e}b\u{1b}[2K\nwaits for nobody", "n": u64::MAX});
    stage
        .ask(&tool_call("delete\n\u{200b}", arguments.clone()))
        .await;
    assert_eq!(stage.waiting().await[0]["arguments"], arguments);
    let text = stage.succeed(&["approval", "list"]).await;
    assert!(text.is_ascii() && text.lines().count() == 5, "{text}");
    assert!(text.contains(r"a\u202eb\u001b[2K\nwaits"), "{text}");
}

#[tokio::test]
async fn all_rules_run_again_and_a_refusal_uses_up_neither_approval_nor_allowance() {
    let limit = "[[route.limit]]\ntools = ['delete', 'read']\nrequests = 1\nper = '1h'\n";
    let stage = Stage::start(&format!("{limit}{RULES}")).await;
    let Stage { gateway, alice, .. } = &stage;
    stage.ask(&delete()).await;
    stage.approve(&delete()).await;
    let read = tool_call("read", json!({}));
    assert_eq!(gateway.call(alice, read).await.verdict(), SERVED);
    assert_eq!(gateway.call(alice, delete()).await.status, 429);
    let deny = "[[route.rule]]\neffect = 'deny'\nusers = ['alice']\n";
    stage.reload(&format!("{deny}{RULES}")).await;
    assert_eq!(gateway.call(alice, delete()).await.verdict(), DENIED);
    assert_eq!(stage.upstream.count(), 1);

    stage.reload(RULES).await;
    assert_eq!(gateway.call(alice, delete()).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_running_call_that_is_judged_again_needs_no_second_approval() {
    let stage = Stage::start(RULES).await;
    // Only the names of a large call are kept, so it is judged in another way.
    for (round, size) in [(1, 1), (2, 20_000)] {
        let call = tool_call("stream", json!({"text": "x".repeat(size)}));
        stage.approve(&call).await;
        let request = post(&stage.gateway.mcp(), &call).bearer_auth(&stage.alice);
        let mut running = request.send().await.unwrap();
        running.chunk().await.unwrap();
        let spare = stage.approve(&call).await;

        let other = format!("[[route.rule]]\neffect = 'deny'\ntools = ['other-{round}']\n");
        let listening = http().get(stage.gateway.mcp()).bearer_auth(&stage.bob);
        let feed = stage.upstream.stream();
        let listening = listening.header("accept", "text/event-stream").send().await;
        stage.reload(&format!("{other}{RULES}")).await;
        // New rules end a GET stream, which shows that open responses have been judged.
        ended(listening.unwrap()).await;
        feed.send("data: late\n\n".to_owned()).await.unwrap();
        let chunk = running.chunk().await.unwrap().unwrap();
        assert_eq!(chunk, "data: late\n\n");
        assert!(stage.waiting().await.is_empty());
        // This fails if the spare approval has been used.
        stage.succeed(&["approval", "deny", &spare]).await;
    }
}

#[tokio::test]
async fn explain_neither_asks_for_an_approval_nor_uses_one() {
    let stage = Stage::start(RULES).await;
    let call = tool_call("delete", json!({}));
    stage.approve(&call).await;
    for token in [&stage.alice, &stage.bob] {
        let mut command = stage
            .gateway
            .folder
            .command(&["explain", "--tool", "delete"]);
        let said = output(&mut command, token).await.stdout;
        assert!(said.contains("would wait for approval"), "{said}");
        assert!(said.contains("a member of leads"), "{said}");
    }
    assert!(stage.waiting().await.is_empty());
    let reply = stage.gateway.call(&stage.alice, call).await;
    assert_eq!(reply.verdict(), SERVED);
}

#[tokio::test]
async fn a_restore_brings_no_approval_back() {
    let stage = Stage::start(RULES).await;
    let id = stage.approve(&delete()).await;
    stage.succeed(&["backup", "all.backup"]).await;
    stage.succeed(&["restore", "all.backup"]).await;
    assert_ne!(stage.ask(&delete()).await, id);
}

#[tokio::test]
async fn the_webhook_is_told_once_without_arguments_or_markup_and_is_tried_again() {
    let hook = Upstream::start().await;
    let statuses = Mutex::new(vec![StatusCode::NOT_FOUND, StatusCode::BAD_GATEWAY]);
    hook.script(move |_| Some(statuses.lock().unwrap().pop()?.into_response()));
    let folder = Folder::new();
    folder.write("hook.url", format!("\u{feff}{}/hush-hush\r\n", hook.url()));
    let rules = RULES.replace("\"delete\"", "\"delete*\"");
    let table = "[approvals]\nwebhook_url_file = 'hook.url'\n";
    let stage = Stage::in_folder(folder, &format!("{rules}{table}")).await;
    let call = tool_call("delete` <!here> @all", json!({"path": "secret-plan"}));
    let id = stage.ask(&call).await;
    stage.ask(&call).await;
    let warning = stage.gateway.event("the webhook was not told").await;
    assert!(warning.to_string().contains("404") && !stage.gateway.log().contains("hush"));

    let text = format!(
        "`alice` wants to call `delete? ??here?  at all` on `/mcp`. It needs the approval of \
         `a member of leads`: `seatgate approval allow {id}`"
    );
    assert_eq!(hook.last().json(), json!({"text": text, "url": null}));
    assert_eq!(hook.count(), 2);
    assert_eq!(stage.waiting().await.len(), 1);
}

#[tokio::test]
async fn a_rule_that_only_reports_changes_nothing_while_the_others_hold() {
    let trial = r#"
        [[route.rule]]
        name = "no-force"
        effect = "deny"
        mode = "report"
        tools = ["write", "delete"]
        when = "has(args.force)"

        [[route.rule]]
        name = "moves"
        effect = "approve"
        approvers = { users = ["ada"] }
        mode = "report"
        tools = ["move"]

        [[route.rule]]
        effect = "deny"
        tools = ["drop"]
    "#;
    let stage = Stage::start(&format!("{trial}{RULES}")).await;
    let cases = [
        ("write", json!({}), SERVED, json!(["allow", null, "#4"])),
        (
            "write",
            json!({"force": 1}),
            SERVED,
            json!(["report", DENIED.1, "no-force"]),
        ),
        (
            "write",
            json!({"force": 1, "Force": 2}),
            SERVED,
            json!(["report", DENIED.1, null]),
        ),
        (
            "move",
            json!({}),
            SERVED,
            json!(["report", WAITS.1, "moves"]),
        ),
        ("drop", json!({}), DENIED, json!(["deny", DENIED.1, "#3"])),
        (
            "delete",
            json!({"force": 1}),
            WAITS,
            json!(["deny", WAITS.1, "deletes"]),
        ),
    ];
    for (number, (tool, arguments, verdict, audited)) in cases.into_iter().enumerate() {
        let call = tool_call(tool, arguments);
        let reply = stage.gateway.call(&stage.alice, &call).await;
        assert_eq!(reply.verdict(), verdict, "{call}");
        let line = &stage.audited("http_method", number + 1).await[number];
        assert_eq!(
            json!([line["verdict"], line["reason"], line["rule"]]),
            audited
        );
    }
    assert_eq!(
        (stage.upstream.count(), stage.waiting().await.len()),
        (4, 1)
    );
}

#[tokio::test]
async fn delegating_gets_past_no_approve_rule_and_inherits_no_approval() {
    let own = "[[route.rule]]\neffect = 'approve'\ntools = ['pay']\napprovers = 'self'\n";
    // The rule is not for agents, and holds them all the same, as it holds their ancestor.
    let rules = RULES.replace("approvers =", "when = 'caller.actor == \"\"'\napprovers =");
    let stage = Stage::start(&format!("{own}{rules}[agents]\n")).await;
    let gateway = &stage.gateway;
    let child = delegate(gateway, &stage.alice, &[("name", "helper")]).await;
    stage.approve(&delete()).await;
    assert_eq!(gateway.call(&child, delete()).await.verdict(), WAITS);
    let pay = tool_call("pay", json!({}));
    assert_eq!(gateway.call(&child, &pay).await.verdict(), DENIED);

    let mint = ["seat", "mint", "owned", "--owner", "ada", "--print"];
    let owned = stage.succeed(&mint).await;
    let is_known = async || gateway.ping(owned.trim()).await.status == 200;
    eventually("the seat is known", is_known).await;
    let child = delegate(gateway, owned.trim(), &[("name", "payer")]).await;
    assert_eq!(gateway.call(&child, &pay).await.verdict(), WAITS);
    let mut waiting = stage.waiting().await;
    waiting.retain(|call| call["actor"] == "payer");
    assert_eq!(waiting[0]["approvers"], "ada");
    assert_eq!(stage.upstream.last().json()["method"], "ping");
}
