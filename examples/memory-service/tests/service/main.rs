//! The service as its users see it: a program, over HTTP and stdio.
#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod isolation;
mod program;

use serde_json::{Value, json};

use self::program::{Http, command, on_stdio};

fn memory(text: &str) -> Value {
    json!({"prompt": text, "thought": "", "response": ""})
}

#[tokio::test]
async fn one_command_serves_seats_that_survive_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let first = Http::start(folder.path(), &mut command(folder.path())).await;
    let token = first.token("bob");
    let task = json!({"from": "@carol"});
    let message =
        json!({"to": "bob", "subject": "s", "body": "b", "task": task, "partOfThread": "t"});
    let sent = first.call("alice", "add_message", message).await.unwrap();
    drop(first);
    // Carol has taken her token elsewhere.
    std::fs::remove_file(folder.path().join("tokens/carol.token")).unwrap();

    let service = Http::start(folder.path(), &mut command(folder.path())).await;
    assert_eq!(service.token("bob"), token);
    let id = json!({"messageId": sent["messageId"]});
    let mail = service
        .call("bob", "get_message", id.clone())
        .await
        .unwrap();
    assert_eq!(
        json!([mail["from"], mail["body"], mail["task"]]),
        json!(["@alice", "b", task])
    );
    service.call("bob", "mark_read", id).await.unwrap();
    for (status, count) in [("read", 1), ("unread", 0)] {
        let listed = service
            .call(
                "bob",
                "list_messages",
                json!({"status": status, "threadId": "t"}),
            )
            .await;
        assert_eq!(listed.unwrap()["messages"].as_array().unwrap().len(), count);
    }
    assert_eq!(
        service
            .post("tools/list", json!({}))
            .send()
            .await
            .unwrap()
            .status(),
        401
    );
    let tools = service
        .post("tools/list", json!({}))
        .bearer_auth(token)
        .send()
        .await
        .unwrap();
    assert_eq!(
        tools.json::<Value>().await.unwrap()["result"]["tools"]
            .as_array()
            .unwrap()
            .len(),
        10
    );
}

#[tokio::test]
async fn a_seat_that_cannot_be_minted_gets_no_node() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = command(folder.path());
    let output = command
        .args(["--listen", "127.0.0.1:0", "--seat", "two words"])
        .output()
        .await
        .unwrap();
    assert!(
        !output.status.success() && String::from_utf8_lossy(&output.stderr).contains("two words")
    );
    let graph = seatgate::graph::Graph::open(folder.path().join("graph.sqlite")).unwrap();
    assert!(graph.identities().await.unwrap().is_empty());
}

#[tokio::test]
async fn every_transport_gives_the_same_context() {
    let folder = tempfile::tempdir().unwrap();
    let service = Http::start(folder.path(), &mut command(folder.path())).await;
    let health = service
        .call("alice", "healthcheck", json!({"freshObservability": true}))
        .await
        .unwrap();
    assert_eq!(
        health["identity"],
        json!({"source": "seat-token", "bound": true, "nodeId": "@alice"})
    );
    service
        .call("alice", "add_memory", memory("note"))
        .await
        .unwrap();

    // Alice sees her two, a stranger his own, and single-tenant mode all, with one more that has no owner.
    for (name, source, node, visible) in [
        (" @alice ", "env-var", Some("@alice"), 2),
        ("stranger", "env-var", None, 1),
        ("", "unresolved", None, 4),
    ] {
        let calls = [
            ("healthcheck", json!({})),
            ("add_memory", memory("note")),
            ("query_raw_memories", json!({"query": "note"})),
            ("list_permissions", json!({})),
            (
                "query_raw_memories",
                json!({"query": "note", "userId": "bob"}),
            ),
        ];
        let [health, _, found, permissions, spoof] = on_stdio(folder.path(), name, calls).await;
        let health = health.unwrap();
        assert_eq!(health["status"], "healthy");
        assert_eq!(
            health["identity"],
            json!({"source": source, "bound": node.is_some(), "nodeId": node})
        );
        assert_eq!(found.unwrap()["count"], visible);
        match node {
            Some(node) => assert_eq!(permissions.unwrap()["identity"], node),
            None => assert!(
                permissions
                    .unwrap_err()
                    .contains("no agent identity context bound")
            ),
        }
        assert!(
            spoof
                .unwrap_err()
                .contains("Identity-override spoof rejected: 'userId'")
        );
    }
    let found = service
        .call("bob", "query_raw_memories", json!({"query": "note"}))
        .await
        .unwrap();
    assert_eq!(
        json!([found["count"], found["results"][0]["agentIdentity"]]),
        json!([1, null])
    );
}

#[tokio::test]
async fn mail_needs_consent_unless_the_variable_says_otherwise_and_a_misspelt_policy_stops_the_start()
 {
    let folder = tempfile::tempdir().unwrap();
    for (variable, is_allowed) in [("", false), ("open", true)] {
        let mut command = command(folder.path());
        command.env("NEO_MAILBOX_DEFAULT_REPLY_POLICY", variable);
        let service = Http::start(folder.path(), &mut command).await;
        let sent = service
            .call(
                "alice",
                "add_message",
                json!({"to": "@bob", "subject": "", "body": ""}),
            )
            .await;
        assert_eq!(sent.is_ok(), is_allowed);
    }
    let mut command = command(folder.path());
    let output = command
        .arg("--stdio")
        .env("NEO_MAILBOX_DEFAULT_REPLY_POLICY", "bloked")
        .output()
        .await
        .unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("open or blocked")
    );
}

#[tokio::test]
async fn bad_input_gets_an_error_that_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let service = Http::start(folder.path(), &mut command(folder.path())).await;
    for (tool, arguments, cause) in [
        (
            "grant_permission",
            json!({"to": "bob", "scope": "ADMIN"}),
            "not a scope",
        ),
        (
            "revoke_permission",
            json!({"to": "bbo", "scope": "BLOCKED_BY"}),
            "no identity \"@bbo\"",
        ),
        (
            "add_message",
            json!({"to": "bbo", "subject": "", "body": ""}),
            "no identity \"@bbo\"",
        ),
        (
            "add_message",
            json!({"to": "bob", "subject": "", "body": "", "from": "@carol"}),
            "spoof rejected",
        ),
        ("list_messages", json!({"limit": 201}), "1 to 200"),
        (
            "list_messages",
            json!({"owner": "@bob"}),
            "unknown field `owner`",
        ),
        (
            "list_permissions",
            json!({"forIdentity": "@bob"}),
            "Unauthorized",
        ),
        (
            "query_raw_memories",
            json!({"query": "x", "nResults": 0}),
            "1 to 100",
        ),
        ("add_memory", memory(&"x".repeat(300_000)), "split it"),
    ] {
        let error = service.call("alice", tool, arguments).await.unwrap_err();
        assert!(error.contains(cause), "{tool}: {error}");
    }
    let sent = service
        .call("alice", "list_messages", json!({"box": "all"}))
        .await
        .unwrap();
    assert_eq!(sent["messages"], json!([]));
}
