//! Rules hold for every method: in what a request names, in what comes back, and on streams that are open.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::Stage;
use crate::support::*;

const ALLOW: &str = "[[route.rule]]\neffect = \"allow\"\n";
const DENIED: (u16, &str) = (403, "denied-by-policy");

fn denying(glob: &str) -> String {
    format!("{ALLOW}[[route.rule]]\neffect = \"deny\"\nresources = [\"{glob}\"]\n")
}

/// Has the upstream answer every request with `result`, as JSON or as an event.
fn answer(upstream: &Upstream, result: &Value, as_event: bool) {
    let message = json!({"jsonrpc": "2.0", "id": 1, "result": result});
    let (kind, body) = match as_event {
        true => (
            "text/event-stream",
            format!("event: message\ndata: {message}\n\n"),
        ),
        false => ("application/json", message.to_string()),
    };
    upstream.script(move |_| Some(([("content-type", kind)], body.clone()).into_response()));
}

fn result(reply: &Reply) -> Value {
    let message: Value =
        serde_json::from_str(&reply.text[reply.text.find('{').unwrap()..]).unwrap();
    message["result"].clone()
}

fn updated(uri: &str) -> String {
    let news = json!({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": uri}});
    format!("data: {news}\n\n")
}

async fn listen(gateway: &Gateway, token: &str, uri: &str) -> reqwest::Response {
    let filter = json!({"resourceSubscriptions": [uri], "resourcesListChanged": true});
    let request = post(
        &gateway.mcp(),
        rpc("subscriptions/listen", json!({"notifications": filter})),
    );
    request.bearer_auth(token).send().await.unwrap()
}

/// All that a stream sends up to and including `text`.
async fn until(stream: &mut reqwest::Response, text: &str) -> String {
    let mut got = String::new();
    while !got.contains(text) {
        got +=
            str::from_utf8(&stream.chunk().await.unwrap().expect("the stream has ended")).unwrap();
    }
    got
}

#[tokio::test]
async fn a_read_of_a_folder_returns_no_file_that_is_denied() {
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = Stage::start(&denying("file:///docs/secret*")).await;
    let file = |name: &str| json!({"uri": format!("file:///docs/{name}"), "text": name});
    for as_event in [false, true] {
        let files = json!({"contents": [file("secret.txt"), file("a.txt"), file("SECRET"), {"text": "whose?"}]});
        answer(&upstream, &files, as_event);
        let reply = gateway
            .call(
                &alice,
                rpc("resources/read", json!({"uri": "file:///docs"})),
            )
            .await;
        assert_eq!(result(&reply), json!({"contents": [file("a.txt")]}));
    }
    upstream.script(|_| {
        Some(
            r#"{"result":{"contents":[{"uri":"file:///docs/secret","text":"x"},]}}"#
                .into_response(),
        )
    });
    let reply = gateway
        .call(
            &alice,
            rpc("resources/read", json!({"uri": "file:///docs"})),
        )
        .await;
    assert_eq!(reply.verdict(), (502, "upstream-invalid"));
}

#[tokio::test]
async fn skills_are_resources() {
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = Stage::start(&denying("skill://payroll/*")).await;
    for (method, uri) in [
        ("skills/get", "skill://payroll/SKILL.md"),
        ("resources/directory/read", "skill://payroll"),
        ("resources/directory/read", "skill://payroll/forms"),
    ] {
        assert_eq!(
            gateway
                .call(&alice, rpc(method, json!({"uri": uri})))
                .await
                .verdict(),
            DENIED,
            "{method}"
        );
    }
    assert_eq!(upstream.count(), 0);

    let open = json!({"uri": "skill://git/SKILL.md"});
    let shut = json!({"uri": "skill://payroll/SKILL.md"});
    let git = |files: Value| json!({"uri": "skill://git/SKILL.md", "resources": files});
    for (method, member, sent, shown) in [
        (
            "skills/list",
            "skills",
            json!([shut, git(json!([open, shut]))]),
            json!([git(json!([open]))]),
        ),
        (
            "skills/get",
            "skill",
            git(json!([shut, open])),
            git(json!([open])),
        ),
        (
            "skills/get",
            "skill",
            git(json!("dynamic")),
            git(json!("dynamic")),
        ),
        (
            "resources/directory/read",
            "resources",
            json!([open, shut]),
            json!([open]),
        ),
    ] {
        answer(
            &upstream,
            &json!({member: sent, "cacheScope": "public"}),
            false,
        );
        let reply = gateway
            .call(&alice, rpc(method, json!({"uri": "skill://git"})))
            .await;
        assert_eq!(
            result(&reply),
            json!({member: shown, "cacheScope": "private"}),
            "{method}"
        );
    }
}

#[tokio::test]
async fn listening_to_a_task_needs_the_right_to_get_it() {
    let rules = "[[route.rule]]\neffect = \"allow\"\ntools = [\"*\"]\nresources = [\"*\"]\n";
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = Stage::start(rules).await;
    answer(&upstream, &json!({"task": {"taskId": "t1"}}), false);
    let started = gateway
        .call(
            &alice,
            rpc("tools/call", json!({"name": "slow", "task": {}})),
        )
        .await;
    let task = &result(&started)["task"]["taskId"];

    for filter in [
        json!({"resourceSubscriptions": ["a://b"], "taskIds": [task]}),
        json!({"resourceSubscriptions": ["a://b"], "ofSomeExtension": true}),
    ] {
        let listen = rpc("subscriptions/listen", json!({"notifications": filter}));
        assert_eq!(
            gateway.call(&alice, listen).await.verdict(),
            DENIED,
            "{filter}"
        );
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_reload_ends_the_subscriptions_that_it_denies_and_tells_every_listener() {
    let stage = Stage::start("").await;
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = &stage;
    let denied = listen(gateway, alice, "file:///docs/secret").await;
    let mut allowed = listen(gateway, alice, "file:///docs").await;
    let news = upstream.stream();
    let of_a_session = http()
        .get(gateway.mcp())
        .bearer_auth(alice)
        .send()
        .await
        .unwrap();

    stage.reconfigure(&denying("file:///docs/secret*"));
    let last = ended(denied).await;
    assert!(
        last.contains("resources/list_changed") && last.contains("denied-by-policy"),
        "{last}"
    );
    assert!(
        last.contains(r#""io.modelcontextprotocol/subscriptionId":1"#) && !last.contains("tools/"),
        "{last}"
    );
    let last = ended(of_a_session).await;
    assert!(
        ["tools", "prompts", "resources"]
            .iter()
            .all(|list| last.contains(&format!("{list}/list_changed")))
    );

    until(&mut allowed, "resources/list_changed").await;
    let mut reopened = http()
        .get(gateway.mcp())
        .bearer_auth(alice)
        .send()
        .await
        .unwrap();
    for (stream, news) in [(&mut allowed, news), (&mut reopened, upstream.stream())] {
        news.send(updated("file:///docs/secret.txt") + &updated("file:///docs/a.txt"))
            .await
            .unwrap();
        assert!(!until(stream, "a.txt").await.contains("secret"));
    }
}

#[tokio::test]
async fn a_reload_ends_a_running_call_only_if_it_denies_it() {
    let stage = Stage::start(ALLOW).await;
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = &stage;
    let call = async |token: &str, size: usize| {
        let call = tool_call("stream", json!({"text": "x".repeat(size)}));
        post(&gateway.mcp(), call)
            .bearer_auth(token)
            .send()
            .await
            .unwrap()
    };
    let small = call(bob, 1).await;
    let large = call(bob, 100_000).await;
    let mut other = call(alice, 100_000).await;
    stage.reconfigure(&format!(
        "{ALLOW}[[route.rule]]\neffect = \"deny\"\nusers = [\"bob\"]\n"
    ));
    for stream in [small, large] {
        assert!(ended(stream).await.contains("call-interrupted"));
    }
    upstream
        .stream()
        .send("data: more\n\n".into())
        .await
        .unwrap();
    assert_eq!(
        until(&mut other, "more").await,
        "data: open\n\ndata: more\n\n"
    );
}

#[tokio::test]
async fn a_reload_that_keeps_the_rules_disturbs_no_stream() {
    let rules = format!("{ALLOW}when = 'has(args.a) || has(args.b) || tool.matches(\"^$\")'\n");
    let stage = Stage::start(&rules).await;
    let Stage {
        upstream,
        gateway,
        alice,
        ..
    } = &stage;
    let mut stream = http()
        .get(gateway.mcp())
        .bearer_auth(alice)
        .send()
        .await
        .unwrap();
    let news = upstream.stream();
    let witness = listen(gateway, &stage.bob, "a://b").await;

    // That this one ends shows that streams have been judged again.
    let text = gateway.folder.read("seatgate.toml");
    gateway
        .folder
        .write("seatgate.toml", format!("deny_users = [\"bob\"]\n{text}"));
    ended(witness).await;
    news.send("data: more\n\n".into()).await.unwrap();
    assert_eq!(
        until(&mut stream, "more").await,
        "data: open\n\ndata: more\n\n"
    );
}

#[tokio::test]
async fn a_path_cannot_leave_an_allowed_folder_or_enter_a_denied_one() {
    for rules in [
        format!("{ALLOW}when = 'args.path.startsWith(\"/share/eng/\")'"),
        format!("{ALLOW}when = 'args.path.isWithin(\"/share/eng\")'"),
        format!("{ALLOW}when = 'args.path.matches(\"^/share/eng/\")'"),
        format!(
            "{ALLOW}[[route.rule]]\neffect = \"deny\"\nwhen = 'args.path.startsWith(\"/share/sales/\")'"
        ),
    ] {
        let Stage {
            upstream,
            gateway,
            alice,
            ..
        } = Stage::start(&rules).await;
        let read = async |path: &str| {
            gateway
                .call(&alice, tool_call("read", json!({"path": path})))
                .await
        };
        for path in [
            "/share/eng/../sales/p.txt",
            "/share/eng/%2e%2e/sales/p.txt",
            "/share//sales/p.txt",
            "sales/p.txt",
        ] {
            assert_eq!(
                read(path).await.verdict(),
                (200, "denied-by-policy"),
                "{path} under {rules}"
            );
        }
        assert_eq!(upstream.count(), 0);
        assert_eq!(
            read("/share/eng/a..b/.plan").await.verdict(),
            SERVED,
            "{rules}"
        );
    }
}
