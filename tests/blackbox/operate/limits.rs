//! Bounds on time, connections and memory, and TLS.

use serde_json::json;

use super::{ADMIN, listen, shows};
use crate::gateway::{SEATS, with_seat};
use crate::support::*;

async fn limited(limits: &str) -> (Gateway, String, Upstream) {
    let upstream = Upstream::start().await;
    let (gateway, token) =
        with_seat(&format!("{ADMIN}{}[limits]\n{limits}", upstream.route())).await;
    (gateway, token, upstream)
}

#[tokio::test]
async fn slow_heads_slow_bodies_and_idle_connections_are_closed_but_a_silent_stream_is_not() {
    let (gateway, token, upstream) =
        limited("header_timeout = \"1s\"\nbody_timeout = \"1s\"\nidle_timeout = \"1s\"").await;
    let mut stream = listen(&gateway, &token).await;
    let outcome = async |sent: String| Raw::send(&gateway.url, sent).await.until_closed().await;
    let (nothing, _preface, head, body, idle) = tokio::join!(
        outcome(String::new()),
        outcome("PRI * HTTP/2".to_owned()),
        outcome(Raw::head(&token)),
        outcome(Raw::head(&token) + "content-length: 100\r\n\r\n{"),
        outcome("GET / HTTP/1.1\r\nhost: localhost\r\n\r\n".to_owned()),
    );
    assert_eq!([nothing, head], ["", ""]);
    assert!(
        body.starts_with("HTTP/1.1 408") && idle.starts_with("HTTP/1.1 404"),
        "{body}{idle}"
    );
    assert_eq!(upstream.count(), 1);

    stream.chunk().await.unwrap();
    upstream
        .stream()
        .send("data: late\n\n".to_owned())
        .await
        .unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: late\n\n");
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_stream() {
    let (gateway, token, upstream) = limited("idle_timeout = \"500ms\"").await;
    let _unread = listen(&gateway, &token).await;
    let feed = upstream.stream();
    eventually("the call was dropped", async || {
        feed.send("x".repeat(1 << 20)).await.is_err()
    })
    .await;
}

#[tokio::test]
async fn an_http2_client_that_opens_no_window_is_closed() {
    let (gateway, _, _upstream) = limited("idle_timeout = \"500ms\"").await;
    let settings = b"\0\0\x06\x04\0\0\0\0\0\0\x04\0\0\0\0";
    let get = b"\0\0\x0e\x01\x05\0\0\0\x01\x82\x86\x84\x01\x09localhost";
    let mut client = Raw::send(
        &gateway.url,
        [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], settings, get].concat(),
    )
    .await;
    shows(
        &gateway,
        r#"seatgate_refusals_total{route="/mcp",reason="not-found"} 1"#,
    )
    .await;
    assert!(
        !client
            .until("Nothing is served")
            .await
            .contains("Nothing is served")
    );
}

#[tokio::test]
async fn a_huge_head_or_declared_length_is_refused_before_the_rest_is_sent() {
    let (gateway, token, upstream) = limited("").await;
    let answer = async |sent: String| Raw::send(&gateway.url, sent).await.until("\r\n").await;
    assert!(
        answer(Raw::head(&token) + "content-length: 999999999999\r\n\r\n")
            .await
            .starts_with("HTTP/1.1 413")
    );
    assert!(
        answer(Raw::head("junk") + "content-length: 1000\r\n\r\n")
            .await
            .starts_with("HTTP/1.1 401")
    );
    assert!(
        answer((Raw::head(&token) + "x: " + &"x".repeat(65536))[..65536].to_owned())
            .await
            .starts_with("HTTP/1.1 431")
    );
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_client_that_sends_all_before_it_reads_still_gets_its_refusal() {
    let (gateway, token, upstream) = limited("body = \"1KiB\"").await;
    let body = " ".repeat(12 << 20);
    let request = format!(
        "{}content-length: {}\r\n\r\n{body}",
        Raw::head(&token),
        body.len()
    );
    assert!(
        Raw::send(&gateway.url, request)
            .await
            .until_closed()
            .await
            .contains("too-large")
    );
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_connection_over_the_cap_is_told_to_come_back() {
    let (gateway, token, upstream) = limited("connections = 2").await;
    let streams = (
        listen(&gateway, &token).await,
        listen(&gateway, &token).await,
    );
    let reply = gateway.ping(&token).await;
    assert_eq!(
        (
            reply.verdict(),
            reply.header("retry-after"),
            upstream.count()
        ),
        ((503, "overloaded"), "1", 2)
    );
    let http2 = client().http2_prior_knowledge().build().unwrap();
    let ping = || {
        http2
            .post(gateway.mcp())
            .bearer_auth(&token)
            .json(&rpc("ping", json!({})))
            .send()
    };
    assert_eq!(ping().await.unwrap().status(), 503);
    drop(streams);
    eventually("a busy HTTP/2 client got in", async || {
        ping().await.is_ok_and(|reply| reply.status() == 200)
    })
    .await;
    drop(http2);
    shows(&gateway, "seatgate_open_connections 0").await;
}

#[tokio::test]
async fn bodies_share_one_budget_and_give_it_back() {
    let (gateway, token, upstream) = limited("body = \"10KiB\"\nbuffered = \"10KiB\"").await;
    let padded = format!("{:6000}", rpc("ping", json!({})).to_string());
    let unfinished = format!("{}content-length: 7000\r\n\r\n{padded}", Raw::head(&token));
    let mut holder = Vec::new();
    // Whichever body comes second is refused, so each try needs a new one to hold the budget.
    eventually("the budget was used up", async || {
        holder.push(Raw::send(&gateway.url, &unfinished).await);
        let before = upstream.count();
        gateway.call(&token, &padded).await.verdict() == (503, "overloaded")
            && upstream.count() == before
    })
    .await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    drop(holder);
    eventually("the budget was given back", async || {
        gateway.call(&token, &padded).await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn tls_serves_both_protocols_and_a_new_certificate_drops_no_stream() {
    let upstream = Upstream::start().await;
    let old = Certificate::new();
    let new = Certificate::new();
    let folder = Folder::with_config(&format!(
        "{}{SEATS}[tls]\ncert_file = \"tls.crt\"\nkey_file = \"tls.key\"",
        upstream.route()
    ));
    let install = |certificate: &Certificate| {
        folder.write("tls.crt", certificate.pem().replace('\n', "\r\n"));
        folder.write("tls.key", certificate.key_pem());
    };
    install(&old);
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let url = gateway.mcp().replace("http:", "https:");
    let mut stream = old
        .client()
        .get(&url)
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    assert_eq!(stream.version(), http::Version::HTTP_2);
    stream.chunk().await.unwrap();

    install(&new);
    gateway.event("reloaded").await;
    let http1 = client()
        .http1_only()
        .tls_certs_only([reqwest::Certificate::from_pem(new.pem().as_bytes()).unwrap()]);
    assert_eq!(
        send(
            http1
                .build()
                .unwrap()
                .get(format!("{url}/whoami"))
                .bearer_auth(&token)
        )
        .await
        .verdict(),
        SERVED
    );
    upstream
        .stream()
        .send("data: still\n\n".to_owned())
        .await
        .unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: still\n\n");

    folder.write("tls.key", old.key_pem());
    assert!(
        folder
            .run(&["check"])
            .await
            .stderr
            .contains("give the key of the first certificate")
    );
}
