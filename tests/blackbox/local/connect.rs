use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::response::IntoResponse;
use http::{Method, StatusCode};
use rustix::process::Signal;
use serde_json::json;

use super::peer::*;
use crate::support::{Folder, Upstream, output, tool_call};

#[tokio::test]
async fn a_session_is_relayed_as_the_seat_and_ended_with_the_input() {
    let (gateway, upstream) = seated_gateway().await;
    upstream.script(|seen| {
        (seen.method == Method::GET).then(|| StatusCode::METHOD_NOT_ALLOWED.into_response())
    });
    let mut peer = Peer::seated(&gateway);
    peer.initialize().await;
    reached(&upstream, 3).await;
    assert_eq!(
        peer.ask(tool_call("echo", json!({}))).await["result"],
        json!({})
    );
    let seen = upstream.last();
    let headers = [
        "x-auth-user",
        "mcp-session-id",
        "mcp-protocol-version",
        "mcp-method",
    ]
    .map(|name| seen.header(name));
    assert_eq!(headers, ["alice", "session-1", LEGACY, ""]);
    assert_eq!(peer.end().await.status, Some(0));
    assert_eq!(upstream.last().method, Method::DELETE);
}

#[tokio::test]
async fn a_signal_ends_the_session_even_in_the_middle_of_the_handshake() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    peer.ask(initialize()).await;
    peer.signal(Signal::TERM);
    assert_eq!(peer.exit().await.status, Some(0));
    assert_eq!(server.last().method, Method::DELETE);
}

#[tokio::test]
async fn an_initialize_that_only_a_lenient_server_takes_still_opens_a_session() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    let sparse = request(0, "initialize", json!({"protocolVersion": LEGACY}));
    peer.ask(&sparse).await;
    assert_eq!(server.last().json(), sparse);
    peer.ask(request(1, "ping", json!({}))).await;
    assert_eq!(server.last().header("mcp-session-id"), "session-1");
}

#[tokio::test]
async fn piped_input_is_answered_in_full_even_without_initialized() {
    let (gateway, _upstream) = seated_gateway().await;
    let mut peer = Peer::seated(&gateway);
    peer.send(initialize()).await;
    for id in 1..=50 {
        peer.send(request(id, "ping", json!({}))).await;
    }
    let done = peer.end().await;
    assert_eq!(
        done.stdout.matches(r#""result":{}"#).count(),
        51,
        "{done:?}"
    );
}

#[tokio::test]
async fn unknown_fields_and_long_numbers_survive_in_both_directions() {
    const ASKED: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","new":1.10,"arguments":{"n":123456789012345678901234567890}}}"#;
    const ANSWER: &str = r#"{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"","new":1.10}],"n":123456789012345678901234567890}}"#;
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    let split = ANSWER.replacen(',', ",\n", 1);
    for (kind, body) in [
        ("application/json", split.clone()),
        (
            "text/event-stream",
            format!("data: {}\n\n", split.replace('\n', "\ndata: ")),
        ),
    ] {
        server.script(move |_| Some(([("content-type", kind)], body.clone()).into_response()));
        peer.send(ASKED).await;
        assert_eq!(peer.line().await, ANSWER.replacen(',', ", ", 1) + "\n");
        assert_eq!(server.last().body, ASKED);
    }
}

#[tokio::test]
async fn modern_requests_get_their_mirrored_headers_even_before_a_tool_list() {
    let (gateway, upstream) = seated_gateway().await;
    upstream.script(|seen| {
        let message = seen.json();
        let marked = |kind| json!({"properties": {"region": {"type": kind, "x-mcp-header": "Region"}}});
        let result = |result| Json(json!({"jsonrpc": "2.0", "id": message["id"], "result": result})).into_response();
        match message["method"].as_str()? {
            "tools/list" if message["params"]["cursor"].is_null() => Some(result(json!({"tools": [], "nextCursor": ""}))),
            "tools/list" => Some(result(json!({"tools": [
                {"name": "déploy", "inputSchema": marked("string"), "new": 1},
                {"name": "invalid", "inputSchema": marked("array")},
            ]}))),
            "tools/call" if seen.header("mcp-param-region").is_empty() => {
                let error = json!({"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32020, "message": "no"}});
                Some((StatusCode::BAD_REQUEST, Json(error)).into_response())
            }
            _ => None,
        }
    });
    let mut peer = Peer::seated(&gateway);
    let call = |id| {
        modern(
            id,
            "tools/call",
            json!({"name": "déploy", "arguments": {"region": "eu"}}),
        )
    };
    assert_eq!(peer.ask(call(1)).await["result"], json!({}));
    let headers = [
        "mcp-protocol-version",
        "mcp-method",
        "mcp-name",
        "mcp-param-region",
    ]
    .map(|name| upstream.last().header(name));
    assert_eq!(
        headers,
        [MODERN, "tools/call", "=?base64?ZMOpcGxveQ==?=", "eu"]
    );
    peer.ask(call(2)).await;
    assert_eq!(
        upstream.count(),
        5,
        "one refused call, two pages and two calls"
    );

    let tools = &peer
        .ask(modern(3, "tools/list", json!({"cursor": ""})))
        .await["result"]["tools"];
    assert_eq!(
        (tools.as_array().unwrap().len(), &tools[0]["new"]),
        (1, &json!(1))
    );
    assert_eq!(upstream.last().header("mcp-name"), "");
}

#[tokio::test]
async fn a_client_can_fall_back_from_discover_and_try_initialize_again() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    server.script(|_| Some((StatusCode::BAD_REQUEST, "no session").into_response()));
    assert!(error_text(&peer.ask(modern(9, "server/discover", json!({}))).await).contains("400"));
    assert!(error_text(&peer.ask(initialize()).await).contains("400"));
    server.script(|_| None);
    peer.initialize().await;
    peer.ask(request(1, "ping", json!({}))).await;
    assert_eq!(server.last().header("mcp-session-id"), "session-3");
}

#[tokio::test]
async fn calls_go_on_across_rotations_and_a_revocation_is_reported_under_the_calls_id() {
    let (gateway, upstream) = seated_gateway().await;
    let mut peer = Peer::seated(&gateway);
    for generation in 2..=4 {
        gateway.folder.run(&["seat", "rotate"]).await;
        assert_eq!(
            peer.ask(modern(1, "tools/call", json!({"name": "a"})))
                .await["result"],
            json!({})
        );
        assert_eq!(
            upstream.last().header("x-auth-generation"),
            generation.to_string()
        );
    }
    assert_eq!(upstream.count(), 3);

    let token = gateway.folder.read("tokens/alice.token");
    gateway.folder.run(&["seat", "revoke", "alice"]).await;
    gateway.folder.write("tokens/alice.token", &token);
    crate::support::eventually("it is revoked", async || {
        gateway.ping(token.trim()).await.status == 401
    })
    .await;
    let reply = peer.ask(modern(7, "ping", json!({}))).await;
    assert_eq!(
        (&reply["id"], &reply["error"]["data"]["reason"]),
        (&json!(7), &json!("revoked-token"))
    );
    assert!(!peer.end().await.stderr.contains("sgs_"));
}

#[tokio::test]
async fn a_token_file_that_lags_behind_the_gateway_is_waited_for() {
    let server = Upstream::start().await;
    let (mut peer, folder) = Peer::direct(&server);
    server.script(move |seen| {
        folder.write("token", "\u{feff} second\r\n");
        (seen.header("authorization") != "Bearer second")
            .then(|| StatusCode::UNAUTHORIZED.into_response())
    });
    assert_eq!(
        peer.ask(tool_call("a", json!({}))).await["result"],
        json!({})
    );
    assert_eq!(server.count(), 2);
}

#[tokio::test]
async fn a_call_that_may_have_run_is_never_sent_again() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    let failures = [
        (502, "text/html", "<html>"),
        (200, "text/event-stream", ": bye\n\n"),
        (200, "application/json", "{\"id\""),
        (202, "", ""),
    ];
    for (index, (status, kind, body)) in failures.into_iter().enumerate() {
        server.script(move |_| {
            Some(
                (
                    StatusCode::from_u16(status).unwrap(),
                    [("content-type", kind)],
                    body,
                )
                    .into_response(),
            )
        });
        let reply = peer.ask(tool_call("a", json!({}))).await;
        assert!(
            reply["id"] == 1 && error_text(&reply).contains("may have taken effect"),
            "{reply}"
        );
        assert_eq!(server.count(), index + 1);
    }
}

#[tokio::test]
async fn a_lost_session_is_replaced_and_the_call_that_found_out_runs_once() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    server.script(|seen| {
        let is_call = seen.json()["method"] == "tools/call";
        let lost = is_call && seen.header("mcp-session-id") == "session-1";
        RUNS.fetch_add(usize::from(is_call && !lost), Ordering::SeqCst);
        lost.then(|| StatusCode::NOT_FOUND.into_response())
    });
    peer.initialize().await;
    assert_eq!(
        peer.ask(request(0, "tools/call", json!({"name": "a"})))
            .await["result"],
        json!({})
    );
    assert_eq!(
        (
            peer.end().await.stdout.as_str(),
            RUNS.load(Ordering::SeqCst)
        ),
        ("", 1)
    );
}

#[tokio::test]
async fn a_token_follows_no_redirect_and_takes_no_proxy_to_loopback() {
    let server = Upstream::start().await;
    let other = Upstream::start().await;
    let target = other.url();
    server.script(move |_| {
        Some(
            (
                StatusCode::TEMPORARY_REDIRECT,
                [("location", target.clone())],
            )
                .into_response(),
        )
    });
    let folder = Folder::new();
    folder.write("token", "secret");
    let mut command = folder.command(&["connect", &server.url(), "--token-file", "token"]);
    let done = output(
        command
            .env("http_proxy", other.url())
            .env("ALL_PROXY", other.url()),
        &initialize().to_string(),
    )
    .await;
    assert!(
        done.stdout.contains("never sent across a redirect"),
        "{done:?}"
    );
    assert_eq!((server.count(), other.count()), (1, 0));
}

#[tokio::test]
async fn a_start_that_cannot_work_says_why() {
    let server = Upstream::start().await;
    let folder = Folder::new();
    folder.write("token", "secret");
    folder.write("header", "Bearer secret");
    let url = server.url();
    for (args, text) in [
        (
            &["http://mcp.invalid/mcp", "--token-file", "token"][..],
            "use https",
        ),
        (&[&url, "--token-file", "missing"], "cannot read missing"),
        (&[&url, "--token-file", "header"], "keep only the token"),
        (&[&url, "--token-file", "sgs_secret"], "the token itself"),
        (&[&url], "seatgate login"),
    ] {
        let done = folder.run(&[&["connect"], args].concat()).await;
        assert!(
            done.status == Some(2) && done.stderr.contains(text) && !done.stderr.contains("secret"),
            "{done:?}"
        );
    }
}

#[tokio::test]
async fn bad_lines_are_answered_here_and_the_relay_goes_on() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    for line in [
        "nonsense",
        "[]",
        r#"{"jsonrpc":"2.0","id":1.5,"method":"ping"}"#,
    ] {
        assert_eq!(peer.ask(line).await["error"]["code"], -32600, "{line}");
    }
    assert_eq!(
        peer.ask(format!("\r\n{}\r", request(1, "ping", json!({}))))
            .await["result"],
        json!({})
    );
    assert_eq!(server.count(), 1);
}
