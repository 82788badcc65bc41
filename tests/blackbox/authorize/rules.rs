use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::Stage;
use crate::support::*;

const RULES: &str = r#"
[[route.rule]]
effect = "allow"
tools = ["query_*"]
sources = ["seats"]
when = 'args.owner == caller.user'

[[route.rule]]
effect = "allow"
users = ["alice"]

[[route.rule]]
effect = "deny"
tools = ["drop_*"]
"#;

fn page(names: &[&str]) -> String {
    let tools: Vec<Value> = names
        .iter()
        .map(|name| json!({"name": name, "x-extra": 1}))
        .collect();
    json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools, "nextCursor": "2"}}).to_string()
}

#[tokio::test]
async fn the_upstream_sees_only_the_calls_that_the_rules_allow() {
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = Stage::start(RULES).await;
    for (token, message) in [
        (&bob, tool_call("query_notes", json!({"owner": "alice"}))),
        (&bob, tool_call("query_notes", json!({}))),
        (&bob, tool_call("write_note", json!({"owner": "bob"}))),
        (&alice, tool_call("drop_table", json!({}))),
    ] {
        let reply = gateway.call(token, message).await;
        assert_eq!(reply.verdict(), (200, "denied-by-policy"));
        assert_eq!(reply.json()["result"]["isError"], true);
    }
    let twins = tool_call("query_notes", json!({"owner": "bob", "Owner": "alice"}));
    assert_eq!(
        gateway.call(&bob, twins).await.verdict(),
        (400, "malformed-message")
    );
    let reply = gateway
        .call(&bob, rpc("prompts/get", json!({"name": "p"})))
        .await;
    assert_eq!(
        (reply.verdict(), reply.header("www-authenticate")),
        ((403, "denied-by-policy"), "")
    );
    assert_eq!(upstream.count(), 0);

    assert_eq!(
        gateway
            .call(&bob, tool_call("query_notes", json!({"owner": "bob"})))
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(
        gateway
            .call(&alice, tool_call("write_note", json!({})))
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(upstream.count(), 2);
}

#[tokio::test]
async fn lists_are_filtered_in_json_in_events_and_on_a_resumed_stream() {
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = Stage::start(RULES).await;
    let all = page(&["drop_table", "query_notes", "write_note"]);
    let events = |page: &str| {
        format!("data: {{\"method\":\"notifications/message\"}}\n\nid: 7\ndata: {page}\n\n")
    };
    let list = rpc("tools/list", json!({"cursor": "1"}));

    let json = all.clone();
    upstream.script(move |_| {
        Some(([("content-type", "application/json")], json.clone()).into_response())
    });
    assert_eq!(
        gateway.call(&alice, &list).await.text,
        page(&["query_notes", "write_note"])
    );
    assert_eq!(gateway.call(&bob, &list).await.text, page(&["query_notes"]));

    upstream.script(move |_| {
        Some(([("content-type", "text/event-stream")], events(&all)).into_response())
    });
    let text = gateway.call(&bob, &list).await.text;
    let id = text
        .lines()
        .find_map(|line| line.strip_prefix("id: "))
        .unwrap();
    assert_eq!(text.replace(id, "7"), events(&page(&["query_notes"])));
    let resumed = send(
        http()
            .get(gateway.mcp())
            .bearer_auth(&bob)
            .header("last-event-id", id),
    )
    .await;
    assert_eq!(resumed.text, text);
}

#[tokio::test]
async fn an_unreadable_list_is_withheld_only_where_there_are_rules() {
    for (rules, expected) in [(RULES, (502, "upstream-invalid")), ("", SERVED)] {
        let Stage {
            upstream,
            gateway,
            bob,
            ..
        } = Stage::start(rules).await;
        let list = rpc("tools/list", json!({}));
        upstream.script(|_| Some(r#"{"result":{"tools":[{"name":"drop_table"}"#.into_response()));
        assert_eq!(gateway.call(&bob, &list).await.verdict(), expected);
        upstream.script(|_| Some(([("content-encoding", "x-packed")], page(&[])).into_response()));
        assert_eq!(gateway.call(&bob, &list).await.verdict(), expected);

        upstream.script(|_| Some((http::StatusCode::NOT_FOUND, "No such session").into_response()));
        let reply = gateway.call(&bob, &list).await;
        assert_eq!(
            (reply.verdict(), reply.text.as_str()),
            ((404, ""), "No such session")
        );
    }
}

#[tokio::test]
async fn a_missing_scope_is_challenged_with_the_held_ones_and_a_broader_scope_will_do() {
    let upstream = Upstream::start().await;
    let issuer = Issuer::start().await;
    let route = r#"
        audiences = ["api"]
        implied_scopes = { admin = ["write"] }

        [[route.rule]]
        effect = "allow"
        tools = ["put"]
        scopes = ["write"]

        [[route.rule]]
        effect = "allow"
        tools = ["patch"]
        when = '"write" in caller.scopes'
    "#;
    let gateway = Gateway::start(&format!("{}{}{route}", issuer.table(), upstream.route())).await;
    let token = |scope: &str| issuer.token_with("alice", "api", json!({"scope": scope}));

    let reply = gateway
        .call(&token("read"), tool_call("put", json!({})))
        .await;
    assert_eq!(reply.verdict(), (403, "insufficient-scope"));
    for part in [
        r#"error="insufficient_scope""#,
        r#"scope="read write""#,
        "resource_metadata=",
    ] {
        assert!(reply.header("www-authenticate").contains(part), "{reply:?}");
    }
    assert_eq!(upstream.count(), 0);
    for tool in ["put", "patch"] {
        assert_eq!(
            gateway
                .call(&token("admin"), tool_call(tool, json!({})))
                .await
                .verdict(),
            SERVED
        );
    }
}

#[tokio::test]
async fn explain_names_the_rule_and_no_argument() {
    let Stage { gateway, bob, .. } = Stage::start(RULES).await;
    let arguments = [
        "explain",
        "--tool",
        "query_notes",
        "--arguments",
        r#"{"owner":["hunter2"],"n":1}"#,
    ];
    let output = output(&mut gateway.folder.command(&arguments), &bob).await;
    assert_eq!(output.status, Some(1), "{output:?}");
    assert!(
        output.stdout.contains("the condition of rule #1 to hold"),
        "{output:?}"
    );
    assert!(!format!("{output:?}").contains("hunter2"), "{output:?}");
}
