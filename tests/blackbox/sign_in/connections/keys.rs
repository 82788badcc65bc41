//! `kind = "key"`, and what a caller without a connection gets.

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use super::{NOT_CONNECTED, PAGE, PUBLIC, Site, set_key};
use crate::gateway::SEATS;
use crate::support::*;

pub(super) const KEY: &str = "[route.upstream_token]\nkind = 'key'\n";

pub(super) async fn listed(folder: &Folder) -> Value {
    let output = folder.run(&["connection", "list", "--json"]).await;
    serde_json::from_str::<Value>(&output.stdout).expect(&output.stderr)["connections"].take()
}

/// Starts a gateway with the seats `ci` and `other`, and returns the token of `ci`.
pub(super) async fn with_seats(route: &str) -> (Gateway, String) {
    let folder = Folder::with_config(&format!("[audit]\npath = 'audit.log'\n{route}\n{SEATS}"));
    let token = folder.mint("ci").await;
    folder.mint("other").await;
    (folder.serve().await, token)
}

#[tokio::test]
async fn a_key_is_asked_for_once_during_sign_in_and_kept_secret() {
    let route =
        format!("{KEY}label = 'Tracker <key>'\nhelp_url = 'https://tracker.example.com/keys'");
    let site = Site::start(&route, "", "").await;
    let (mut browser, page) = site.until_asked("alice").await;
    assert!(page.text.contains("https://tracker.example.com/keys"));
    assert!(!page.text.contains("<key>"));

    let broken = [("decision", "allow"), ("secret", "alices\nkey")];
    let page = site.submit(&mut browser, &page, &broken).await;
    assert!(
        page.status == 400 && page.text.contains("line break"),
        "{page:?}"
    );
    let pasted = [("decision", "allow"), ("secret", " alices-key\r\n")];
    let reply = site.submit(&mut browser, &page, &pasted).await;
    let mut alice = site.person(browser, &reply).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
    assert_eq!(
        site.upstream.last().header("authorization"),
        "Bearer alices-key"
    );

    // A second client is connected without the question.
    let [second, _] = site.connect(&mut alice.browser, &[]).await;
    assert_eq!(site.gateway.ping(&second).await.verdict(), SERVED);
    assert_eq!(
        site.upstream.last().header("authorization"),
        "Bearer alices-key"
    );

    site.upstream.script(|seen| {
        Some((StatusCode::BAD_REQUEST, seen.header("authorization")).into_response())
    });
    let folder = &site.gateway.folder;
    assert_eq!(folder.run(&["backup", "copy"]).await.status, Some(0));
    let mut texts = vec![
        site.work(&alice).await.text,
        site.account_of(&mut alice).await.text,
    ];
    texts.extend([site.gateway.log(), listed(folder).await.to_string()]);
    for name in ["audit.log", "records.sqlite", "records.sqlite-wal", "copy"] {
        texts
            .push(String::from_utf8_lossy(&std::fs::read(folder.path(name)).unwrap()).into_owned());
    }
    assert!(texts.iter().all(|text| !text.contains("alices-key")));
}

#[tokio::test]
async fn the_gateway_answers_until_the_account_page_has_a_key_and_after_it_is_removed() {
    let site = Site::start(KEY, "", "").await;
    let mut alice = site.unconnected("alice").await;
    let hello = rpc(
        "initialize",
        json!({"protocolVersion": "2025-06-18", "capabilities": {}}),
    );
    let greeting = site.gateway.call(&alice.token, hello).await;
    assert_eq!(greeting.json()["result"]["protocolVersion"], "2025-06-18");
    let token = alice.token.clone();
    let in_session = async |message: Value| {
        let request = post(&site.gateway.mcp(), message).bearer_auth(&token);
        send(request.header("mcp-session-id", greeting.header("mcp-session-id"))).await
    };
    let tools = in_session(rpc("tools/list", json!({}))).await;
    assert_eq!(tools.json()["result"], json!({"tools": []}));
    let refused = in_session(tool_call("work", json!({}))).await;
    assert_eq!(refused.verdict(), NOT_CONNECTED);
    assert_eq!(refused.json()["result"]["isError"], true);
    assert!(refused.text.contains(&format!("{PUBLIC}/oauth/account ")));
    assert_eq!(site.upstream.count(), 0);

    let page = site.account_of(&mut alice).await;
    assert!(page.text.contains("Not connected"));
    for key in ["first-key", "second-key"] {
        let fields = [("decision", "allow"), ("secret", key)];
        let reply = site.submit(&mut alice.browser, &page, &fields).await;
        assert!(
            site.follow(&mut alice.browser, &reply)
                .await
                .text
                .contains("Connected since")
        );
        assert_eq!(site.work(&alice).await.verdict(), SERVED);
        assert_eq!(
            site.upstream.last().header("authorization"),
            format!("Bearer {key}")
        );
    }
    // The client has to open a session with the upstream now.
    assert_eq!(
        in_session(rpc("ping", json!({}))).await.verdict(),
        (404, "unknown-session")
    );

    site.submit(&mut alice.browser, &page, &[("action", "remove")])
        .await;
    assert_eq!(site.work(&alice).await.verdict(), NOT_CONNECTED);
    assert_eq!(site.upstream.count(), 2);
}

#[tokio::test]
async fn a_client_that_opens_urls_is_asked_to_open_the_account_page() {
    let site = Site::start(KEY, "", "").await;
    let alice = site.unconnected("alice").await;
    let account = format!("{PUBLIC}/oauth/account");
    let capabilities = json!({"elicitation": {"url": {}}});
    let hello = rpc(
        "initialize",
        json!({"protocolVersion": "2025-11-25", "capabilities": capabilities}),
    );
    let greeting = site.gateway.call(&alice.token, hello).await;
    let request = post(&site.gateway.mcp(), tool_call("work", json!({}))).bearer_auth(&alice.token);
    let error = send(request.header("mcp-session-id", greeting.header("mcp-session-id")))
        .await
        .json()["error"]
        .take();
    assert_eq!(error["code"], -32042);
    assert_eq!(error["data"]["elicitations"][0]["url"], account);

    let modern = async |answers: Value| {
        let meta = json!({
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": capabilities,
        });
        let call = rpc(
            "tools/call",
            json!({"name": "work", "inputResponses": answers, "_meta": meta}),
        );
        let request = post(&site.gateway.mcp(), call)
            .bearer_auth(&alice.token)
            .header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", "tools/call")
            .header("mcp-name", "work");
        send(request).await.json()["result"].take()
    };
    let asked = modern(json!({})).await;
    assert_eq!(
        asked["inputRequests"]["seatgate-connect"]["params"]["url"], account,
        "{asked}"
    );
    let again = modern(json!({"seatgate-connect": {"action": "accept"}})).await;
    assert_eq!(again["_meta"]["seatgate/reason"], "not-connected");
    assert_eq!(site.upstream.count(), 0);
}

#[tokio::test]
async fn a_refused_key_leads_to_the_account_page_and_is_kept() {
    let site = Site::start(KEY, "", "").await;
    let mut alice = site.unconnected("alice").await;
    set_key(&site.gateway.folder, "/mcp", "alice", "alices-key").await;
    site.upstream
        .script(|_| Some(StatusCode::SERVICE_UNAVAILABLE.into_response()));
    assert_eq!(site.work(&alice).await.status, 503);
    assert_eq!(listed(&site.gateway.folder).await[0]["status"], "connected");

    site.upstream
        .script(|_| Some(StatusCode::UNAUTHORIZED.into_response()));
    let reply = site.work(&alice).await;
    assert_eq!(reply.verdict(), NOT_CONNECTED);
    assert!(reply.text.contains("refused the key") && reply.text.contains("/oauth/account"));
    assert!(
        site.account_of(&mut alice)
            .await
            .text
            .contains("refused your key")
    );

    site.upstream.script(|_| None);
    eventually("the refusal is lifted", async || {
        assert_eq!(site.work(&alice).await.verdict(), SERVED);
        !site
            .account_of(&mut alice)
            .await
            .text
            .contains("refused your key")
    })
    .await;
}

#[tokio::test]
async fn an_agent_uses_its_persons_connection_and_cannot_open_their_page() {
    let site = Site::start(&format!("{KEY}[agents]"), "", "").await;
    let alice = site.unconnected("alice").await;
    let agent = crate::agents::delegate(&site.gateway, &alice.token, &[("name", "helper")]).await;
    let call = async || {
        site.gateway
            .call(&agent, tool_call("work", json!({})))
            .await
    };
    assert_eq!(call().await.verdict(), NOT_CONNECTED);
    let form = [("decision", "allow"), ("secret", "the-agents-key")];
    let reply = send(http().post(site.url(PAGE)).bearer_auth(&agent).form(&form)).await;
    assert!(reply.is_error_page(), "{reply:?}");

    set_key(&site.gateway.folder, "/mcp", "alice", "alices-key").await;
    assert_eq!(call().await.verdict(), SERVED);
    let seen = site.upstream.last();
    assert_eq!(seen.header("authorization"), "Bearer alices-key");
    assert_eq!(seen.header("x-auth-actor"), "helper");
}

#[tokio::test]
async fn a_form_counts_only_from_its_own_browser_and_account() {
    let site = Site::start(KEY, "", "").await;
    let mut alice = site.unconnected("alice").await;
    let mut bob = site.unconnected("bob").await;
    let hers = site.account_of(&mut alice).await;
    let his = site.account_of(&mut bob).await;
    for (key, owner) in [(&hers, &his), (&his, &hers)] {
        let form = [
            ("key", key.field("key")),
            ("owner", owner.field("owner")),
            ("decision", "allow"),
            ("secret", "planted"),
        ];
        let reply = bob
            .browser
            .send(http().post(site.url(PAGE)).form(&form))
            .await;
        assert!(reply.is_error_page(), "{reply:?}");
    }
    assert_eq!(listed(&site.gateway.folder).await, json!([]));
}

#[tokio::test]
async fn a_seats_key_goes_in_its_header_and_to_no_other_origin() {
    let upstream = Upstream::start().await;
    let (gateway, token) =
        with_seats(&format!("{}{KEY}header = 'X-Api-Key'", upstream.route())).await;
    let call = async || {
        let request = post(&gateway.mcp(), tool_call("work", json!({}))).bearer_auth(&token);
        send(
            request
                .header("x-api-key", "mine")
                .header("x_api_key", "mine"),
        )
        .await
    };
    assert!(call().await.text.contains("seatgate connection set"));
    set_key(&gateway.folder, "/mcp", "ci", "\u{feff}key-of-ci\r\n").await;
    assert_eq!(call().await.verdict(), SERVED);
    let seen = upstream.last();
    assert_eq!(
        ["x-api-key", "x_api_key", "authorization"].map(|name| seen.header(name)),
        ["key-of-ci", "", ""]
    );

    let elsewhere = Upstream::start().await;
    let config = gateway.folder.read("seatgate.toml");
    gateway.folder.write(
        "seatgate.toml",
        config.replace(&upstream.url(), &elsewhere.url()),
    );
    gateway.event("reloaded").await;
    assert_eq!(call().await.verdict(), NOT_CONNECTED);
    assert_eq!(elsewhere.count(), 0);
    assert_eq!(listed(&gateway.folder).await[0]["status"], "unused");
}

#[tokio::test]
async fn a_caller_without_a_key_is_listed_the_locked_tools_that_the_rules_allow() {
    let upstream = Upstream::start().await;
    let keys = "tools_lock = 'tools.json'\nrule = [{ effect = 'allow', tools = ['read'] }]";
    let folder = Folder::with_config(&format!("{}{keys}\n{KEY}{SEATS}", upstream.route()));
    let [read, write] =
        ["read", "write"].map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
    let lock = seatgate::ToolLock::new(vec![read.clone(), write], None).unwrap();
    folder.write("tools.json", lock.to_json());
    let token = folder.mint("ci").await;
    let gateway = folder.serve().await;
    let reply = gateway.call(&token, rpc("tools/list", json!({}))).await;
    assert_eq!(reply.json()["result"]["tools"], json!([read]));
    let reply = gateway.call(&token, tool_call("read", json!({}))).await;
    assert_eq!(reply.verdict(), NOT_CONNECTED);
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn an_sse_server_gets_the_key_on_its_stream_and_its_messages_and_cannot_show_it() {
    let upstream = Upstream::start().await;
    let (gateway, token) =
        with_seats(&format!("{}transport = 'sse'\n{KEY}", upstream.route())).await;
    set_key(&gateway.folder, "/mcp", "ci", "key-of-ci").await;
    let info = json!({"name": "key-of-ci", "version": "1"});
    let hello = json!({"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": info, "serverInfo": info});
    let initialize = async || gateway.call(&token, rpc("initialize", hello.clone())).await;

    upstream.script(|_| Some(StatusCode::UNAUTHORIZED.into_response()));
    let refused = initialize().await;
    assert!(refused.text.contains("refused the key"), "{refused:?}");

    upstream.script(|seen| (seen.method == "POST").then(|| StatusCode::ACCEPTED.into_response()));
    let server = async {
        eventually("the stream is open", async || upstream.count() == 2).await;
        assert_eq!(upstream.last().header("authorization"), "Bearer key-of-ci");
        let stream = upstream.stream();
        stream
            .send("event: endpoint\ndata: /messages\n\n".into())
            .await
            .unwrap();
        eventually("a message has come", async || upstream.count() == 3).await;
        let seen = upstream.last();
        assert_eq!(seen.header("authorization"), "Bearer key-of-ci");
        let answer = json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": hello});
        stream.send(format!("data: {answer}\n\n")).await.unwrap();
    };
    let (reply, ()) = tokio::join!(initialize(), server);
    assert!(
        reply.text.contains("[redacted]") && !reply.text.contains("key-of-ci"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn a_stdio_server_gets_its_callers_latest_key_and_cannot_show_it() {
    const SCRIPT: &str = r#"while read -r line; do
      id=${line#*\"id\":}; id=${id%%[,\}]*}
      case $line in
        *'"initialize"'*) echo '{"jsonrpc":"2.0","id":'$id',"result":{"protocolVersion":"2025-06-18","capabilities":{},"serverInfo":{"name":"s","version":"1"}}}';;
        *tools/call*) echo "$KEY" >&2; echo '{"jsonrpc":"2.0","id":'$id',"result":{"key":"'$KEY'","length":'${#KEY}'}}';;
        *'"id"'*) echo '{"jsonrpc":"2.0","id":'$id',"error":{"code":-32601,"message":"no"}}';;
      esac
    done"#;
    let route = format!(
        "[[route]]\npath = '/mcp'\ncommand = {:?}\n{KEY}env = 'KEY'",
        ["/bin/sh", "-c", SCRIPT]
    );
    let (gateway, token) = with_seats(&route).await;
    set_key(
        &gateway.folder,
        "/mcp",
        "other",
        "the-long-key-of-the-other-seat",
    )
    .await;
    set_key(&gateway.folder, "/mcp", "ci", "hidden-1").await;
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}});
    let greeting = gateway.call(&token, rpc("initialize", hello)).await;
    let call = async || {
        let request = post(&gateway.mcp(), tool_call("work", json!({}))).bearer_auth(&token);
        send(request.header("mcp-session-id", greeting.header("mcp-session-id")))
            .await
            .text
    };
    let text = call().await;
    assert!(text.contains(r#""key":"[redacted]","length":8"#), "{text}");
    set_key(&gateway.folder, "/mcp", "ci", "hidden-two").await;
    eventually("a new process has the new key", async || {
        call().await.contains(r#""length":10"#)
    })
    .await;
    assert!(!gateway.log().contains("hidden-"));
}

#[tokio::test]
async fn a_restore_brings_back_a_lost_key_and_no_removed_or_replaced_one() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!(
        "[audit]\npath = 'audit.log'\n{}{KEY}{SEATS}",
        upstream.route()
    ));
    let run = async |args: &[&str]| {
        let output = folder.run(args).await;
        assert_eq!(output.status, Some(0), "{output:?}");
    };
    let users = async || {
        let all = listed(&folder).await;
        Vec::from_iter(
            all.as_array()
                .unwrap()
                .iter()
                .map(|it| it["user"].as_str().unwrap().to_owned()),
        )
    };
    for seat in ["kept", "removed", "returned"] {
        folder.mint(seat).await;
        set_key(&folder, "/mcp", seat, "old-key").await;
    }
    run(&["backup", "copy"]).await;
    run(&["connection", "remove", "--user", "removed"]).await;
    run(&[
        "connection",
        "remove",
        "--user",
        "returned",
        "--route",
        "/mcp",
    ])
    .await;
    set_key(&folder, "/mcp", "returned", "new-key").await;
    run(&["restore", "copy"]).await;
    assert_eq!(users().await, ["kept", "returned"]);

    for name in ["records.sqlite", "records.sqlite-wal", "records.sqlite-shm"] {
        drop(std::fs::remove_file(folder.path(name)));
    }
    run(&["restore", "copy"]).await;
    assert_eq!(users().await, ["kept"]);
}

#[tokio::test]
async fn mistakes_in_the_table_name_their_key() {
    let http = "upstream = 'http://127.0.0.1:7/mcp'";
    for (route, table, expected) in [
        (
            http,
            "kind = 'key', issuer = 'https://a.example'",
            "`issuer` does not go with",
        ),
        (
            http,
            "kind = 'exchange', label = 'Key'",
            "`label` does not go with",
        ),
        (
            http,
            "kind = 'key', header = 'X-Auth-User'",
            "cannot carry the credential",
        ),
        (
            http,
            "kind = 'key', help_url = 'javascript:1'",
            "help_url must look like",
        ),
        (http, "kind = 'oauth'", "add [sign_in]"),
        (
            http,
            "kind = 'oauth', client_secret_env = 'S'",
            "add client_id",
        ),
        ("command = ['/bin/cat']", "kind = 'key'", "`env` names"),
    ] {
        let config =
            format!("[[route]]\npath = '/mcp'\n{route}\nupstream_token = {{ {table} }}\n{SEATS}");
        let output = Folder::with_config(&config).run(&["check"]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(expected),
            "{table}: {output:?}"
        );
    }
}
