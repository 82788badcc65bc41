//! Whoever is over their share is the one refused.

use axum::response::IntoResponse;
use futures_util::future::join_all;
use serde_json::json;

use super::*;

async fn healthz(gateway: &Gateway) -> u16 {
    let address = gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    send(http().get(format!("http://{address}/healthz")))
        .await
        .status
}

/// In MiB.
#[cfg(target_os = "linux")]
pub(super) fn memory(gateway: &Gateway, field: &str) -> usize {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", gateway.child.id().unwrap())).unwrap();
    status
        .split_once(field)
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        / 1024
}

fn large_result(
    mebibytes: usize,
    as_event: bool,
) -> impl Fn(&Seen) -> Option<axum::response::Response> {
    let text = format!(
        r#"{{"jsonrpc":"2.0","id":1,"result":{{"contents":[{{"uri":"a:b","text":"{}"}}]}}}}"#,
        "x".repeat(mebibytes << 20)
    );
    let (kind, text) = if as_event {
        ("text/event-stream", format!("data: {text}\n\n"))
    } else {
        ("application/json", text)
    };
    let body = bytes::Bytes::from(text);
    move |seen| {
        (seen.json()["method"] == "resources/read")
            .then(|| ([("content-type", kind)], body.clone()).into_response())
    }
}

pub(super) fn read_request(token: &str) -> String {
    let body = rpc("resources/read", json!({"uri": "a:b"})).to_string();
    format!(
        "{}content-length: {}\r\n\r\n{body}",
        Raw::head(token),
        body.len()
    )
}

#[tokio::test]
async fn with_few_descriptors_a_seat_that_leaks_streams_is_refused_and_others_are_served() {
    let upstream = Upstream::start().await;
    let (folder, noisy, quiet) = two_seats(&upstream.route()).await;
    let gateway = folder
        .start(&mut in_shell(&folder, "ulimit -n 256", "serve"))
        .await;
    let mut leaked = Vec::new();
    let mut refused = 0;
    for _ in 0..300 {
        let head = format!(
            "GET /mcp HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {noisy}\r\n\r\n"
        );
        let mut stream = Raw::send(&gateway.url, head).await;
        let answer = stream.until("\r\n\r\n").await;
        refused += usize::from(answer.contains("overloaded") && answer.contains("retry-after"));
        leaked.push(stream);
    }
    assert_eq!((upstream.count(), refused), (48, 252));
    assert_eq!(
        (
            gateway.ping(&quiet).await.verdict(),
            healthz(&gateway).await
        ),
        (SERVED, 200)
    );
}

#[tokio::test]
async fn connections_that_never_send_a_request_shut_out_neither_callers_nor_probes() {
    let upstream = Upstream::start().await;
    let (folder, _, quiet) =
        two_seats(&(upstream.route() + "[limits]\nheader_timeout = \"1m\"")).await;
    let gateway = folder
        .start(&mut in_shell(&folder, "ulimit -n 256", "serve"))
        .await;
    let admin = gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    let mut silent = Vec::new();
    for url in [&gateway.url, &admin].repeat(200) {
        silent.push(Raw::send(url, "").await);
    }
    assert_eq!(
        (
            gateway.ping(&quiet).await.verdict(),
            healthz(&gateway).await
        ),
        (SERVED, 200)
    );
}

#[tokio::test]
async fn a_burst_of_probes_is_answered_whole() {
    let upstream = Upstream::start().await;
    let (folder, _, _) = two_seats(&upstream.route()).await;
    let gateway = folder
        .start(&mut in_shell(
            &folder,
            "ulimit -n 256; export TOKIO_WORKER_THREADS=1",
            "serve",
        ))
        .await;
    let admin = gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    gateway.signal(rustix::process::Signal::STOP);
    // One by one, since the signal takes a moment, and connections that are still silent may be closed.
    let mut probes = Vec::new();
    for _ in 0..120 {
        probes.push(Raw::send(&admin, "GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n").await);
    }
    gateway.signal(rustix::process::Signal::CONT);
    for mut probe in probes {
        assert!(probe.until_closed().await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn a_caller_has_a_share_of_requests_on_each_route() {
    let upstream = Upstream::start().await;
    let routes = upstream.route() + &upstream.route().replace("/mcp", "/other");
    let (folder, noisy, _) = two_seats(&(routes + "[limits]\nrequests_per_caller = 2")).await;
    let gateway = folder.serve().await;
    let listen = async || {
        http()
            .get(gateway.mcp())
            .bearer_auth(&noisy)
            .send()
            .await
            .unwrap()
    };
    let streams = [listen().await, listen().await];
    assert_eq!(
        (gateway.ping(&noisy).await.verdict(), upstream.count()),
        (OVERLOADED, 2)
    );
    let other = post(&format!("{}/other", gateway.url), rpc("ping", json!({}))).bearer_auth(&noisy);
    assert_eq!(send(other).await.verdict(), SERVED);
    drop(streams);
    eventually("the share was given back", async || {
        gateway.ping(&noisy).await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn stalled_large_bodies_of_many_seats_leave_small_calls_alone() {
    let upstream = Upstream::start().await;
    let (folder, _, quiet) = two_seats(&upstream.route()).await;
    let tokens = join_all(["a", "b", "c", "d", "e", "f"].map(|name| folder.mint(name))).await;
    let gateway = folder.serve().await;
    let stall = |token| {
        Raw::send(
            &gateway.url,
            format!(
                "{}content-length: 4194304\r\n\r\n{}",
                Raw::head(token),
                " ".repeat(300_000)
            ),
        )
    };
    let mut stalled = join_all(tokens.iter().cycle().take(24).map(|token| stall(token))).await;
    let answers = stalled
        .iter_mut()
        .map(|body| Box::pin(body.until("overloaded")));
    assert!(
        futures_util::future::select_all(answers)
            .await
            .0
            .contains("overloaded")
    );
    for token in [&quiet, &tokens[0]] {
        assert_eq!(
            gateway
                .call(token, tool_call("put", json!({"text": "x".repeat(50_000)})))
                .await
                .verdict(),
            SERVED
        );
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_kept_connection_does_not_keep_the_memory_of_its_last_result() {
    let upstream = Upstream::start().await;
    upstream.script(large_result(8, false));
    let (folder, noisy, _) = two_seats(&(upstream.route() + RULE)).await;
    let gateway = folder.serve().await;
    let clients: Vec<_> = (0..16).map(|_| client().build().unwrap()).collect();
    let before = memory(&gateway, "RssAnon:");
    for client in &clients {
        let request = client
            .post(gateway.mcp())
            .bearer_auth(&noisy)
            .json(&rpc("resources/read", json!({"uri": "a:b"})));
        assert!(request.send().await.unwrap().bytes().await.unwrap().len() > 8 << 20);
    }
    assert!(memory(&gateway, "RssAnon:") < before + 64);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn results_that_a_seat_leaves_unread_are_bounded_and_another_gets_theirs() {
    for as_event in [false, true] {
        let upstream = Upstream::start().await;
        upstream.script(large_result(12, as_event));
        let (folder, noisy, quiet) = two_seats(&(upstream.route() + RULE)).await;
        let gateway = folder.serve().await;
        let before = memory(&gateway, "RssAnon:");
        let _unread =
            join_all((0..28).map(|_| Raw::send(&gateway.url, read_request(&noisy)))).await;
        eventually("all were forwarded", async || upstream.count() == 28).await;
        let reply = gateway
            .call(&quiet, rpc("resources/read", json!({"uri": "a:b"})))
            .await;
        assert!(reply.text.len() > 12 << 20 && memory(&gateway, "RssAnon:") < before + 100);
    }
}

#[tokio::test]
async fn a_hundred_conditions_judge_a_large_body_rightly() {
    let upstream = Upstream::start().await;
    let denials: String = (0..100)
        .map(|n| format!("[[route.rule]]\neffect = \"deny\"\nwhen = 'args.owner == \"u{n}\"'\n"))
        .collect();
    let (folder, noisy, _) = two_seats(&(upstream.route() + RULE + &denials)).await;
    let gateway = folder.serve().await;
    for (owner, verdict) in [("u99", (200, "denied-by-policy")), ("me", SERVED)] {
        let call = tool_call("put", json!({"a": "x".repeat(4_000_000), "owner": owner}));
        assert_eq!(gateway.call(&noisy, call).await.verdict(), verdict);
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_head_is_held_to_the_documented_limits() {
    let upstream = Upstream::start().await;
    let (folder, token, _) = two_seats(&upstream.route()).await;
    let gateway = folder.serve().await;
    for (fields, size, status) in [
        (1, 60 << 10, "200"),
        (1, 66 << 10, "431"),
        (1, 100 << 10, "431"),
        (80, 1, "200"),
        (97, 1, "431"),
    ] {
        let more: String = (0..fields)
            .map(|n| format!("x-{n}: {}\r\n", "x".repeat(size)))
            .collect();
        let request =
            read_request(&token).replacen("content-length", &(more + "content-length"), 1);
        assert_eq!(
            &Raw::send(&gateway.url, request).await.until("\r\n").await[9..12],
            status,
            "{fields} of {size}"
        );
    }
    assert_eq!(upstream.count(), 2);
}
