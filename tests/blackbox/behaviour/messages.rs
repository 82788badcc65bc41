//! What a body may be, and the guard.

use std::convert::Infallible;

use serde_json::{Value, json};

use super::{BODY_LIMIT, Mount, everywhere};
use crate::support::*;

fn call_with(params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#)
}

fn modern(name: &str, arguments: Value) -> Value {
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    rpc(
        "tools/call",
        json!({"name": name, "arguments": arguments, "_meta": meta}),
    )
}

everywhere! {
    async fn the_service_gets_the_original_bytes(mount: Mount) {
        let body = call_with(r#" { "name":"t", "x":1.0, "arguments":{"big":1e999,"n":123456789012345678901234567890,"s":"\ud800\u0000","a":1,"A":2} }"#);
        mount.call(&mount.alice, &body).await;
        assert_eq!(mount.backend.last().body, body);
    }

    async fn a_body_that_two_parsers_could_read_differently_is_refused(mount: Mount) {
        let call = call_with(r#"{"name":"t"}"#);
        for body in [
            format!("[{call}]"),
            format!("{call}{call}"),
            format!("\u{feff}{call}"),
            String::new(),
            "7".to_owned(),
            call[..call.len() - 1].to_owned(),
            call_with(r#"{"name":"safe","name":"wipe"}"#),
            call_with(r#"{"name":"safe","Name":"wipe"}"#),
            call_with(r#"{"name":"safe","n\u0061me":"wipe"}"#),
            call_with(r#"{"name":"t","Arguments":{"from":"x"}}"#),
            call_with(r#"{"name":"t","argumentſ":{"from":"x"}}"#),
            call_with(r#"{"name":"t","arguments\u0000":{"from":"x"}}"#),
            call_with(r#"{"name":"t","arguments":{"a":{"b":1,"b":2}}}"#),
            call_with(r#"{"name":"t","arguments":"{\"from\":\"x\"}"}"#),
            call_with(r#"{"name":"t","arguments":[{"from":"x"}]}"#),
            call_with(r#"["t",{"from":"x"}]"#),
            call_with(r#"{"name":["t"]}"#),
            call_with(r#"{"name":"t\u0000x"}"#),
            call_with("{}"),
            call_with(r#"{"name":"t","__proto__":{"arguments":{"from":"x"}}}"#),
            r#"{"jsonrpc":"2.0","id":1,"result":{},"__proto__":{"method":"tools/call"}}"#.to_owned(),
            call_with(&format!(r#"{{"name":"t","arguments":{{"a":{}{}}}}}"#, "[".repeat(200), "]".repeat(200))),
            call.replace(r#""id":1,"#, ""),
            call.replace(r#""id":1"#, r#""id":null"#),
            call.replace("tools/call", "Tools/Call"),
            call.replace(r#""method""#, r#""Method""#),
            call.replace(r#""id":1"#, r#""id":1,"method":"ping""#),
            call.replace(r#""id":1"#, r#""id":1,"result":{}"#),
            call.replace("2.0", "1.0"),
        ] {
            let reply = mount.refused(mount.post(&body).bearer_auth(&mount.alice)).await;
            assert_eq!(reply.verdict(), (400, "malformed-message"), "{body}");
        }
        let latin1 = mount.post("").body(call.replace("\"t\"", "\"?\"").bytes().map(|byte| if byte == b'?' { 0xe9 } else { byte }).collect::<Vec<_>>());
        assert_eq!(mount.refused(latin1.bearer_auth(&mount.alice)).await.verdict(), (400, "malformed-message"));
    }

    async fn a_post_is_inspected_or_refused_and_nothing_else_has_a_body(mount: Mount) {
        let request = |method, headers: &[(&str, &str)]| {
            let request = http().request(method, mount.mcp()).bearer_auth(&mount.alice).body(rpc("ping", json!({})).to_string());
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))
        };
        let json = ("content-type", "application/json");
        for headers in [
            &[][..],
            &[("content-type", "text/plain")],
            &[("content-type", "application/json; charset=utf-16le")],
            &[("content-type", "application/json; charset=utf-8; charset=utf-7")],
            &[json, ("content-type", "application/json; charset=utf-16")],
            &[json, ("content-encoding", "gzip")],
        ] {
            assert_eq!(mount.refused(request(http::Method::POST, headers)).await.verdict(), (415, "unsupported-media"), "{headers:?}");
        }
        for method in [http::Method::GET, http::Method::DELETE] {
            assert_eq!(mount.refused(request(method, &[json])).await.verdict(), (400, "bad-request"));
        }
        let declared = request(http::Method::POST, &[("content-type", "Application/JSON; Charset=UTF-8")]);
        assert_eq!(send(declared).await.verdict(), SERVED);
    }

    async fn the_body_limit_is_exact_whether_or_not_a_length_is_declared(mount: Mount) {
        let padded = |length: usize| format!("{:length$}", rpc("ping", json!({})).to_string());
        let chunked = |text: String| {
            let chunks: Vec<_> = text.as_bytes().chunks(1000).map(|chunk| Ok::<_, Infallible>(chunk.to_vec())).collect();
            mount.post("").bearer_auth(&mount.alice).body(reqwest::Body::wrap_stream(futures_util::stream::iter(chunks)))
        };
        assert_eq!(mount.call(&mount.alice, padded(BODY_LIMIT)).await.verdict(), SERVED);
        assert_eq!(send(chunked(padded(BODY_LIMIT))).await.verdict(), SERVED);
        assert_eq!(mount.backend.last().body, padded(BODY_LIMIT));
        assert_eq!(mount.refused(mount.post(padded(BODY_LIMIT + 1)).bearer_auth(&mount.alice)).await.verdict(), (413, "too-large"));
        assert_eq!(mount.refused(chunked(padded(BODY_LIMIT + 1))).await.verdict(), (413, "too-large"));
    }

    async fn a_clients_response_and_a_notification_are_forwarded(mount: Mount) {
        for message in [
            json!({"jsonrpc": "2.0", "id": 7, "result": {"from": "a model"}}),
            json!({"jsonrpc": "2.0", "id": null, "error": {"code": -1, "message": "no"}}),
            json!({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        ] {
            assert_eq!(mount.refused(mount.post(&message)).await.status, 401);
            let reply = mount.call(&mount.alice, &message).await;
            assert_eq!((reply.status, reply.text.as_str(), mount.backend.last().json()), (202, "", message));
        }
    }

    async fn mirrored_headers_must_agree_with_the_body(mount: Mount) {
        let request = |body: &Value, [version, method, name]: [&str; 3]| {
            let headers = [("mcp-protocol-version", version), ("mcp-method", method), ("mcp-name", name)];
            let sent = headers.into_iter().filter(|(_, value)| !value.is_empty());
            sent.fold(mount.post(body).bearer_auth(&mount.alice), |request, (name, value)| request.header(name, value))
        };
        let (wipe, legacy) = (modern("wipe", json!({})), tool_call("wipe", json!({})));
        for (body, headers) in [
            (&wipe, ["2026-07-28", "tools/call", "safe"]),
            (&wipe, ["2026-07-28", "tools/call", "WIPE"]),
            (&wipe, ["2026-07-28", "tools/call", "=?base64?d2lwZQ?="]),
            (&wipe, ["2026-07-28", "tools/call", ""]),
            (&wipe, ["2026-07-28", "tools/list", "wipe"]),
            (&wipe, ["2026-07-28", "", "wipe"]),
            (&wipe, ["2025-11-25", "tools/call", "wipe"]),
            (&legacy, ["2025-11-25", "", "safe"]),
            (&legacy, ["", "ping", ""]),
            (&rpc("resources/read", json!({})), ["", "", "file:///safe"]),
        ] {
            let reply = mount.refused(request(body, headers)).await;
            assert_eq!(reply.verdict(), (400, "header-mismatch"), "{headers:?}");
            assert_eq!((&reply.json()["error"]["code"], &reply.json()["id"]), (&json!(-32020), &json!(1)));
        }
        let twice = request(&wipe, ["2026-07-28", "tools/call", "wipe"]).header("mcp-name", "safe");
        assert_eq!(mount.refused(twice).await.verdict(), (400, "header-mismatch"));

        let encoded = request(&modern("é", json!({})), ["2026-07-28", "tools/call", "=?base64?w6k=?="]);
        assert_eq!(send(encoded.header("mcp-param-region", "=?base64?w6k=?=")).await.verdict(), SERVED);
        assert_eq!(mount.backend.last().header("mcp-param-region"), "=?base64?w6k=?=");
        assert_eq!(send(request(&legacy, ["2025-06-18", "", ""])).await.verdict(), SERVED);
    }

    async fn an_argument_that_claims_an_identity_gets_a_failed_tool_result(mount: Mount) {
        for (arguments, key) in [
            (r#"{"from":"@bob"}"#, "from"),
            (r#"{"to":{"a":[{}]},"userId":null}"#, "userId"),
            (r#"{"USERID":1}"#, "userId"),
            (r#"{"fr\u006fm":1}"#, "from"),
            (r#"{"ſender":1}"#, "sender"),
            (r#"{"agentİd":1}"#, "agentId"),
            (r#"{"from\u0000x":1}"#, "from"),
            (r#"{"agent":{"x":1,"AuthorLogin":"bob"}}"#, "agent.authorLogin"),
            (r#"{"agent":" {\"authorLogin\":\"bob\"}"}"#, "agent.authorLogin"),
            (r#"{"agent.authorLogin":"bob"}"#, "agent.authorLogin"),
            (r#"{"__proto__":{"githubLogin":"bob"}}"#, "githubLogin"),
        ] {
            let body = call_with(&format!(r#"{{"name":"post","arguments":{arguments}}}"#)).replace(":1,", ":12345678901234567890123,");
            let reply = mount.refused(mount.post(body).bearer_auth(&mount.alice)).await;
            assert_eq!((reply.verdict(), &reply.json()["result"]["isError"]), ((200, "identity-spoof"), &json!(true)), "{arguments}");
            assert!(reply.text.contains(&format!("Identity-override spoof rejected: '{key}'")), "{}", reply.text);
            assert!(reply.text.contains(r#""id":12345678901234567890123,"#));
        }
        let headers = [("mcp-protocol-version", "2026-07-28"), ("mcp-method", "tools/call"), ("mcp-name", "post")];
        let request = mount.post(modern("post", json!({"from": 1}))).bearer_auth(&mount.alice);
        let reply = mount.refused(headers.into_iter().fold(request, |request, (name, value)| request.header(name, value))).await;
        assert_eq!(reply.json()["result"]["resultType"], "complete");
    }

    async fn look_alikes_nested_data_and_a_tools_own_exception_pass_the_guard(mount: Mount) {
        let harmless = json!({"to": "from", "fromIdentity": 1, "agent": "{", "body": "{\"from\":1}", "task": {"from": 1, "agent": {"authorLogin": 1}}});
        assert_eq!(mount.call(&mount.alice, tool_call("post", harmless)).await.verdict(), SERVED);
        assert_eq!(mount.call(&mount.alice, tool_call("send_mail", json!({"from": "a"}))).await.verdict(), SERVED);
        for (tool, arguments) in [("send_mail", json!({"from": "a", "sender": "b"})), ("Send_Mail", json!({"from": "a"}))] {
            let reply = mount.refused(mount.post(tool_call(tool, arguments)).bearer_auth(&mount.alice)).await;
            assert_eq!(reply.verdict(), (200, "identity-spoof"));
        }
    }
}
