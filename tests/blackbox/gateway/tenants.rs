//! The `memory-core` profile keeps tenants apart.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{SEATS, with_seat};
use crate::support::*;

const CROSSES: (u16, &str) = (200, "crosses-tenants");
const SHARED: &str = "tenants = \"shared\"\n";

/// `rest` directly follows the route's keys.
async fn start(rest: &str) -> (Upstream, Gateway, String) {
    let upstream = Upstream::start().await;
    let (gateway, alice) = with_seat(&format!(
        "{}profile = \"memory-core\"\n{rest}",
        upstream.route()
    ))
    .await;
    (upstream, gateway, alice)
}

#[tokio::test]
async fn a_call_that_could_cross_tenants_is_refused_with_the_cause() {
    let (upstream, gateway, alice) = start("").await;
    let wake = "manage_wake_subscription";
    for (tool, arguments, cause) in [
        ("get_node", json!({"id": "@bob"}), "other users' messages"),
        ("add_memory__mutate_frontier", json!({}), "lock a user out"),
        ("new_tool", json!({}), "not known"),
        ("Add_Memory", json!({}), "not known"),
        ("add_memory__", json!({}), "not known"),
        (
            "query_raw_memories",
            json!({"memorySharing": "team"}),
            "Leave it out",
        ),
        (
            "x___query_summaries",
            json!({"memorySharing": "legacy"}),
            "Leave it out",
        ),
        (
            "query_raw_memories",
            json!({"memorySharing": "PRIVATE"}),
            "Leave it out",
        ),
        (
            "query_raw_memories",
            json!({"memorySharing": null}),
            "as a string",
        ),
        (
            "query_raw_memories",
            json!({"memorySharing": ["private"]}),
            "as a string",
        ),
        (
            "query_raw_memories",
            json!({"MemorySharing": "team"}),
            "exactly as `memorySharing`",
        ),
        (
            "get_session_memories",
            json!({"sessionId": {"$ne": ""}}),
            "as a string",
        ),
        (
            "get_session_memories",
            json!({"__proto__": {"sessionId": "s"}}),
            "`__proto__`",
        ),
        (
            "get_all_summaries",
            json!({"agentIdentity": "all"}),
            "other users' summaries",
        ),
        (
            "get_all_summaries",
            json!({"agentIdentity": ""}),
            "other users' summaries",
        ),
        ("add_message", json!({"to": "AGENT:*"}), "every user"),
        ("list_messages", json!({"to": "AGENT:*"}), "every user"),
        (
            "transition_task",
            json!({"expectedCurrentState": "Working"}),
            "anyone's task",
        ),
        (
            wake,
            json!({"action": "subscribe", "harnessTarget": "a2a-webhook"}),
            "`resync`",
        ),
        (
            wake,
            json!({"action": "subscribe", "harnessTarget": "mcp-notifications"}),
            "`resync`",
        ),
        (
            wake,
            json!({"action": "update", "harnessTargetMetadata": {}}),
            "`resync`",
        ),
        (
            wake,
            json!({"action": "bootstrap", "harnessTarget": "none"}),
            "`resync`",
        ),
    ] {
        let reply = gateway
            .call(&alice, tool_call(tool, arguments.clone()))
            .await;
        assert_eq!(reply.verdict(), CROSSES, "{tool} {arguments}");
        assert_eq!(reply.json()["result"]["isError"], true);
        assert!(
            reply.text.contains(cause) && reply.text.contains("trust_tools"),
            "{reply:?}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn arguments_with_which_the_successor_crosses_tenants_are_refused() {
    let (upstream, gateway, alice) = start("").await;
    let everyone = json!({"observer": {"scope": "all"}});
    let bob = json!({"agentIdentity": "@bob"});
    for (tool, arguments, cause) in [
        ("list_messages", everyone.clone(), "`observer` is not known"),
        ("get_message", everyone.clone(), "`observer` is not known"),
        ("x__get_message", everyone, "`observer` is not known"),
        (
            "healthcheck",
            json!({"scope": "plane"}),
            "`scope` is not known",
        ),
        (
            "mark_read",
            json!({"MessageId": "m"}),
            "exactly as `messageId`",
        ),
        ("query_recent_turns", bob.clone(), "other users' turns"),
        (
            "query_recent_turns",
            json!({"memorySharing": "team"}),
            "other users' memories",
        ),
        ("query_raw_memories", bob, "other users' memories"),
        (
            "query_raw_memories",
            json!({"conceptWalk": true}),
            "`conceptWalk`",
        ),
        (
            "get_session_memories",
            json!({"memorySharing": "team"}),
            "not known",
        ),
        (
            "add_message",
            json!({"to": "@bob", "requestPublish": "yes"}),
            "`requestPublish`",
        ),
        (
            "manage_wake_subscription",
            json!({"action": "fleet-identities"}),
            "list other users",
        ),
    ] {
        let reply = gateway
            .call(&alice, tool_call(tool, arguments.clone()))
            .await;
        assert_eq!(reply.verdict(), CROSSES, "{tool} {arguments}");
        assert!(reply.text.contains(cause), "{reply:?}");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn the_successors_harmless_arguments_pass_unchanged() {
    let (upstream, gateway, alice) = start("").await;
    for (tool, arguments) in [
        (
            "add_memory",
            json!({"decisionContext": "why", "sessionId": "@alice:s"}),
        ),
        ("query_recent_turns", json!({"detail": "full"})),
        (
            "query_recent_turns",
            json!({"agentIdentity": "@alice", "memorySharing": "private"}),
        ),
        (
            "query_raw_memories",
            json!({"memorySharing": "private", "detail": "full", "agentIdentity": "@me", "conceptWalk": false}),
        ),
        (
            "list_messages",
            json!({"projection": "lean", "taskStates": [], "taskOrder": "x"}),
        ),
        (
            "add_message",
            json!({"to": "@bob", "requestPublish": false, "task": {"observer": 1}}),
        ),
        ("mark_read", json!({"all": true, "includeUnseen": true})),
        (
            "manage_wake_subscription",
            json!({"action": "poll-digest", "sinceLogId": 1}),
        ),
    ] {
        let call = tool_call(tool, arguments);
        assert_eq!(
            gateway.call(&alice, &call).await.verdict(),
            SERVED,
            "{call}"
        );
        assert_eq!(upstream.last().json(), call);
    }
}

#[tokio::test]
async fn what_makes_a_call_safe_is_added_and_no_other_byte_changes() {
    // The rule shows that later stages judge the new message.
    let rule = "[[route.rule]]\neffect = \"allow\"\n[[route.rule]]\neffect = \"deny\"\n\
                tools = [\"query_summaries\"]\nwhen = '!has(args.memorySharing)'\n";
    let (upstream, gateway, alice) = start(rule).await;
    let session = gateway
        .call(&alice, rpc("initialize", json!({})))
        .await
        .header("mcp-session-id")
        .to_owned();
    // What stands between « and » is the gateway's.
    for params in [
        r#"«"arguments":{"memorySharing":"private"},» "name":"query_summaries""#,
        r#""name":"query_summaries","arguments":{«"memorySharing":"private"» }"#,
        r#""name":"query_summaries","arguments":{"memory\u0053haring":"priv\u0061te"}"#,
        r#""name":"query_raw_memories","arguments":{«"memorySharing":"private",» "nResults":1e999,"sessionId":"«@alice:»é"}"#,
        r#""name":"get_all_summaries","arguments":{«"agentIdentity":"@me"»}"#,
        r#""name":"get_all_summaries","arguments":{"agentIdentity":"@alice"}"#,
        r#""name":"add_memory","arguments":{«"sessionId":"@alice:session-1",»"prompt":"\ud800"}"#,
        r#""name":"add_memory","arguments":{"sessionId":"«@alice:session-1»"}"#,
        r#""name":"get_session_memories","arguments":{"sessionId":"@alice:notes"}"#,
        r#""name":"get_session_memories","arguments":{"sessionId":"«@alice:»@bob:notes"}"#,
        r#""name":"purge_session","arguments":{"sessionId":"«@alice:»@alice2:notes"}"#,
        r#""name":"add_message","arguments":{"to":"@bob"}"#,
    ] {
        let marked =
            format!(r#"{{"jsonrpc":"2.0", "id":1.0,"method":"tools/call","params":{{{params}}}}}"#);
        let sent: String = marked.split(['«', '»']).step_by(2).collect();
        let request = post(&gateway.mcp(), sent)
            .bearer_auth(&alice)
            .header("mcp-session-id", &session);
        // Any status: the stand-in answers 202 to numbers and escapes that it cannot parse.
        assert_eq!(
            send(request).await.header("x-seatgate-reason"),
            "",
            "{params}"
        );
        let seen = upstream.last();
        let expected = marked.replace(['«', '»'], "");
        assert_eq!(seen.body, expected);
        assert_eq!(seen.header("content-length"), expected.len().to_string());
    }
    assert_eq!(
        gateway
            .call(&alice, tool_call("query_summaries", Value::Null))
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(
        upstream.last().json()["params"]["arguments"],
        json!({"memorySharing": "private"})
    );
}

#[tokio::test]
async fn a_tool_is_listed_if_it_can_be_called_and_a_trusted_one_passes_as_it_was_sent() {
    let all = ["query_summaries", "get_node", "who_is_online", "new_tool"];
    for (settings, listed) in [
        ("", &all[..1]),
        (
            "trust_tools = [\"new_tool\", \"query_summaries\"]\n",
            &["query_summaries", "new_tool"],
        ),
        (SHARED, &all),
    ] {
        let (upstream, gateway, alice) = start(settings).await;
        let list = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": all.map(|name| json!({"name": name}))}});
        upstream.script(move |seen| {
            (seen.json()["method"] == "tools/list")
                .then(|| axum::Json(list.clone()).into_response())
        });
        let reply = gateway.call(&alice, rpc("tools/list", json!({}))).await;
        let expected: Value = listed.iter().map(|name| json!({"name": name})).collect();
        assert_eq!(reply.json()["result"]["tools"], expected, "{settings}");
        for tool in all {
            let call = tool_call(tool, json!({}));
            let before = upstream.count();
            let verdict = if listed.contains(&tool) {
                SERVED
            } else {
                CROSSES
            };
            assert_eq!(
                gateway.call(&alice, &call).await.verdict(),
                verdict,
                "{settings} {tool}"
            );
            assert_eq!(upstream.count() - before, usize::from(verdict == SERVED));
            assert!(settings.is_empty() || verdict == CROSSES || upstream.last().json() == call);
        }
    }
}

#[tokio::test]
async fn the_guard_limits_and_audit_judge_the_tool_that_will_run() {
    // `from` is no argument of this tool, so the profile passes it only if it is told to.
    for tenants in ["trust_tools = [\"add_memory\"]\n", SHARED] {
        let (upstream, gateway, alice) = start(&format!(
            "{tenants}guard.allow = {{ add_memory = [\"from\"] }}\n\
             [[route.limit]]\ntools = [\"add_memory\"]\nrequests = 1\nper = \"2h\"\n[audit]\npath = \"audit.jsonl\"\n"
        ))
        .await;
        assert_eq!(
            gateway
                .call(&alice, tool_call("a__add_memory", json!({"from": 1})))
                .await
                .verdict(),
            SERVED
        );
        let reply = gateway
            .call(&alice, tool_call("b__add_memory", json!({})))
            .await;
        assert_eq!(
            (reply.verdict(), upstream.count()),
            ((429, "rate-limited"), 1)
        );
        let trail = || gateway.folder.read("audit.jsonl");
        eventually("both calls are recorded", async || {
            trail().matches("verdict").count() == 2
        })
        .await;
        assert_eq!(trail().matches("\"add_memory\"").count(), 2, "{}", trail());
    }
}

#[tokio::test]
async fn rules_judge_the_tool_that_will_run() {
    for tenants in ["", SHARED] {
        let (upstream, gateway, alice) = start(&format!(
            "{tenants}[[route.rule]]\neffect = \"allow\"\ntools = [\"query_*\", \"*_message\"]\n\
             [[route.rule]]\neffect = \"deny\"\ntools = [\"delete_message\"]\n"
        ))
        .await;
        for tool in ["query___purge_session", "x__delete_message"] {
            let reply = gateway.call(&alice, tool_call(tool, json!({}))).await;
            assert_eq!(
                reply.verdict(),
                (200, "denied-by-policy"),
                "{tenants} {tool}"
            );
        }
        assert_eq!(upstream.count(), 0);
        assert_eq!(
            gateway
                .call(&alice, tool_call("x__query_summaries", json!({})))
                .await
                .verdict(),
            SERVED
        );
    }
}

#[tokio::test]
async fn a_setting_that_would_do_nothing_is_an_error_at_its_line() {
    let profile = "profile = \"memory-core\"\n";
    for (settings, expected) in [
        (SHARED.to_owned(), "needs a profile"),
        ("tenants = \"private\"\n".to_owned(), "needs a profile"),
        ("trust_tools = [\"a\"]\n".to_owned(), "needs a profile"),
        (format!("{profile}tenants = \"team\"\n"), "shared"),
        (
            format!("{profile}trust_tools = [\"get_*\"]\n"),
            "name each tool exactly",
        ),
        (
            format!("{profile}trust_tools = [\"mc__get_node\"]\n"),
            "as \"get_node\"",
        ),
    ] {
        let config = format!(
            "{SEATS}{}{settings}",
            super::route_to("http://127.0.0.1:1/mcp")
        );
        let folder = Folder::with_config(&config);
        let line = folder.read("seatgate.toml").trim_end().lines().count();
        let output = folder.run(&["check"]).await;
        assert_eq!(output.status, Some(2), "{settings}: {output:?}");
        assert!(
            output.stderr.contains(expected) && output.stderr.contains(&format!(":{line}: ")),
            "{output:?}"
        );
    }
}
