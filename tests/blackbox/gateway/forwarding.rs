//! The hop to the upstream.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{SEATS, route_to, with_seat};
use crate::support::*;

#[tokio::test]
async fn the_upstream_gets_its_own_host_path_and_credential_and_no_origin_or_query() {
    let upstream = Upstream::start().await;
    let route = route_to(&format!("{}?mode=fixed", upstream.url()));
    let folder = Folder::with_config(&format!(
        "public_url = \"https://mcp.example.com\"\n{route}upstream_bearer_file = \"backend.token\"\n{SEATS}"
    ));
    folder.write("backend.token", "\u{feff}backend-secret\r\n");
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;

    let request = post(
        &format!("{}/?sessionId=x", gateway.mcp()),
        rpc("ping", json!({})),
    )
    .bearer_auth(&token);
    assert_eq!(
        send(
            request
                .header("host", "mcp.example.com")
                .header("origin", "https://mcp.example.com")
        )
        .await
        .verdict(),
        SERVED
    );
    let seen = upstream.last();
    assert_eq!(
        format!("http://{}{}", seen.header("host"), seen.uri),
        format!("{}?mode=fixed", upstream.url())
    );
    assert_eq!(
        [seen.header("origin"), seen.header("authorization")],
        ["", "Bearer backend-secret"]
    );
    assert_eq!(seen.header("x-preferred-username"), "");
}

#[tokio::test]
async fn http2_is_served_and_its_authority_is_checked() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&upstream.route()).await;
    let address: std::net::SocketAddr = gateway.url["http://".len()..].parse().unwrap();
    let client = client()
        .http2_prior_knowledge()
        .resolve("rebound.test", address)
        .build()
        .unwrap();
    let ping = |url: String| {
        client
            .post(url)
            .bearer_auth(&token)
            .json(&rpc("ping", json!({})))
    };
    assert_eq!(
        send(ping(format!("http://rebound.test:{}/mcp", address.port())))
            .await
            .verdict(),
        (403, "forbidden-host")
    );
    assert_eq!(upstream.count(), 0);
    assert_eq!(send(ping(gateway.mcp())).await.verdict(), SERVED);

    let mut stream = client
        .get(gateway.mcp())
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    assert_eq!(
        (
            stream.version(),
            stream.headers()["x-accel-buffering"].as_bytes()
        ),
        (http::Version::HTTP_2, &b"no"[..])
    );
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: open\n\n");
    drop(stream);
    eventually("the call was dropped", async || {
        upstream.stream().is_closed()
    })
    .await;
}

#[tokio::test]
async fn an_https_upstream_must_have_a_trusted_certificate() {
    let backend = Backend::default();
    let certificate = Certificate::new();
    let upstream = certificate.serve(backend.router()).await;
    for (trusted, verdict) in [
        (Certificate::new().pem(), (502, "upstream-unavailable")),
        (certificate.pem(), SERVED),
    ] {
        assert_eq!(backend.count(), 0);
        let folder = Folder::with_config(&format!(
            "{}upstream_ca_file = \"ca.pem\"\n{SEATS}",
            route_to(&upstream.url)
        ));
        folder.write("ca.pem", trusted);
        let token = folder.mint("alice").await;
        assert_eq!(folder.serve().await.ping(&token).await.verdict(), verdict);
    }
}

#[tokio::test]
async fn connections_are_pooled_and_a_request_that_may_have_arrived_is_not_repeated() {
    let connections = Arc::new(AtomicUsize::new(0));
    let requests = Arc::new(AtomicUsize::new(0));
    let counters = (Arc::clone(&connections), Arc::clone(&requests));
    // Hangs up on the second request of a connection, which is just when a pooled client is tempted to retry.
    let upstream = serve_with("http", move |stream| {
        counters.0.fetch_add(1, Ordering::SeqCst);
        let requests = Arc::clone(&counters.1);
        async move {
            let mut raw = Raw(stream);
            for answered in [true, false] {
                requests.fetch_add(
                    usize::from(raw.until("\"ping\"").await.contains("ping")),
                    Ordering::SeqCst,
                );
                if answered {
                    raw.0
                        .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                        .await
                        .unwrap();
                }
            }
        }
    })
    .await;
    let (gateway, token) = with_seat(&route_to(&upstream.url)).await;
    let mut sent = 0;
    eventually("a connection was used twice", async || {
        sent += 1;
        gateway.ping(&token).await.verdict() == (502, "upstream-unavailable")
    })
    .await;
    assert_eq!(requests.load(Ordering::SeqCst), sent);
    assert!(connections.load(Ordering::SeqCst) < sent);
}

#[tokio::test]
async fn a_client_that_leaves_before_the_reply_begins_drops_the_call() {
    let (arrived, mut arrivals) = tokio::sync::mpsc::channel(1);
    let silent = serve_with("http", move |stream| {
        let arrived = arrived.clone();
        async move { arrived.send(Raw(stream)).await.unwrap() }
    })
    .await;
    let (gateway, token) = with_seat(&route_to(&silent.url)).await;
    let body = rpc("ping", json!({})).to_string();
    let client = Raw::send(
        &gateway.url,
        format!(
            "{}content-length: {}\r\n\r\n{body}",
            Raw::head(&token),
            body.len()
        ),
    )
    .await;
    let mut call = arrivals.recv().await.unwrap();
    call.until("ping").await;
    drop(client);
    call.until_closed().await;
}

#[tokio::test]
async fn a_call_that_the_upstream_never_reads_gives_its_body_back_when_it_times_out() {
    let deaf = serve_with("http", hold_unread).await;
    let limits = "[limits]\nresponse_timeout = \"100ms\"\nbody = \"16MiB\"\nbuffered = \"16MiB\"";
    let (gateway, token) = with_seat(&format!("{}{limits}", route_to(&deaf.url))).await;
    // More than the kernel takes, and more than half of the budget.
    let call = rpc("ping", json!({"padding": "x".repeat(12 << 20)})).to_string();
    for _ in 0..2 {
        eventually("there is room for the body", async || {
            let reply = post(&gateway.mcp(), &call).bearer_auth(&token).send().await;
            reply.is_ok_and(|reply| reply.status() == StatusCode::GATEWAY_TIMEOUT)
        })
        .await;
    }
}

#[tokio::test]
async fn the_connect_timeout_covers_the_tls_handshake() {
    let silent = serve_with("https", hold_unread).await;
    let route = route_to(&silent.url);
    let folder = Folder::with_config(&format!(
        "{route}upstream_ca_file = \"ca.pem\"\n[limits]\nconnect_timeout = \"100ms\"\n{SEATS}"
    ));
    folder.write("ca.pem", Certificate::new().pem());
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    assert_eq!(
        gateway.ping(&token).await.verdict(),
        (502, "upstream-unavailable")
    );
}

#[tokio::test]
async fn a_failing_upstream_is_named_by_reason_and_never_by_address() {
    let (address, _reserved) = dead_port();
    let (gateway, token) = with_seat(&route_to(&format!("http://{address}/mcp"))).await;
    let reply = gateway.ping(&token).await;
    assert_eq!(
        (reply.verdict(), &reply.json()["id"]),
        ((502, "upstream-unavailable"), &json!(1))
    );
    assert!(!format!("{reply:?}").contains(&address));

    let silent = serve_with("http", async |mut stream| {
        drop(stream.read_to_end(&mut Vec::new()).await)
    })
    .await;
    let (gateway, token) = with_seat(&format!(
        "{}[limits]\nresponse_timeout = \"100ms\"",
        route_to(&silent.url)
    ))
    .await;
    assert_eq!(
        gateway.ping(&token).await.verdict(),
        (504, "upstream-timeout")
    );
}

#[tokio::test]
async fn the_upstreams_address_challenges_and_cors_stay_out_of_replies() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| {
        let url = format!("http://{}/backend", seen.header("host"));
        let status = StatusCode::from_u16(seen.json()["id"].as_u64()? as u16).ok()?;
        let headers = [
            ("location", url.clone()),
            ("x-served-by", url.clone()),
            ("www-authenticate", "Bearer".to_owned()),
            ("access-control-allow-origin", "*".to_owned()),
            ("x-seatgate-reason", "made-up".to_owned()),
        ];
        Some(
            (
                status,
                headers,
                if status.is_success() {
                    "fine".to_owned()
                } else {
                    format!("no route at {url}")
                },
            )
                .into_response(),
        )
    });
    let (gateway, token) = with_seat(&upstream.route()).await;
    for (status, verdict) in [
        (200, SERVED),
        (307, (502, "upstream-invalid")),
        (401, (502, "upstream-refused")),
        (404, (404, "")),
        (500, (500, "")),
    ] {
        let reply = gateway
            .call(
                &token,
                json!({"jsonrpc": "2.0", "id": status, "method": "ping"}),
            )
            .await;
        assert_eq!(reply.verdict(), verdict);
        assert!(!format!("{reply:?}").contains("127.0.0.1"), "{reply:?}");
        assert_eq!(
            [
                reply.header("www-authenticate"),
                reply.header("access-control-allow-origin")
            ],
            ["", ""]
        );
        assert_eq!(
            reply.text == "no route at http://upstream/backend",
            matches!(status, 404 | 500)
        );
    }
}

#[tokio::test]
async fn trailers_carry_no_header_past_the_stamp() {
    let (arrived, mut arrivals) = tokio::sync::mpsc::channel(1);
    let upstream = serve_with("http", move |stream| {
        let arrived = arrived.clone();
        async move { arrived.send(Raw(stream).until("}}").await).await.unwrap() }
    })
    .await;
    let (gateway, token) = with_seat(&route_to(&upstream.url)).await;
    let body = r#"{"jsonrpc":"2.0","id":1,"method":"ping","params":{}}"#;
    let rest = format!(
        "trailer: x-auth-user\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\nx-auth-user: mallory\r\n\r\n",
        body.len()
    );
    let _client = Raw::send(&gateway.url, Raw::head(&token) + &rest).await;
    let request = arrivals.recv().await.unwrap();
    assert!(
        request.contains(&format!("content-length: {}\r\n", body.len())) && request.ends_with(body),
        "{request}"
    );
    assert!(
        !request.contains("trailer") && !request.contains("chunked"),
        "{request}"
    );
}

async fn hold_unread(_stream: tokio::net::TcpStream) {
    std::future::pending().await
}

/// A gateway with a seat, before an upstream that answers each read with `reply` and then closes, or not.
async fn before_a_bare_upstream(
    reply: &'static str,
    closes: bool,
) -> (Gateway, String, Served, Arc<AtomicUsize>) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let connections = Arc::<AtomicUsize>::default();
    let counted = Arc::clone(&connections);
    let served = serve_with("http", move |mut stream| {
        counted.fetch_add(1, Ordering::SeqCst);
        async move {
            while stream
                .read(&mut [0; 8192])
                .await
                .is_ok_and(|length| length > 0)
            {
                if stream.write_all(reply.as_bytes()).await.is_err() || closes {
                    break;
                }
            }
        }
    });
    let served = served.await;
    let (gateway, token) = with_seat(&format!(
        "[[route]]\npath = '/mcp'\nupstream = '{}'\n",
        served.url
    ))
    .await;
    (gateway, token, served, connections)
}

#[tokio::test]
async fn a_connection_that_may_hold_an_unread_body_serves_no_other_call() {
    let (gateway, token, _upstream, connections) =
        before_a_bare_upstream("HTTP/1.1 403 No\r\ncontent-length: 0\r\n\r\n", false).await;
    assert_eq!(
        [
            gateway.ping(&token).await.status,
            gateway.ping(&token).await.status
        ],
        [403; 2]
    );
    assert_eq!(connections.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn the_last_event_before_an_upstream_breaks_off_reaches_the_client() {
    for reply in [
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n",
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n9\r\ndata: a\n\n\r\n?",
    ] {
        let (gateway, token, _upstream, _) = before_a_bare_upstream(reply, true).await;
        for _ in 0..10 {
            let mut stream = post(&gateway.mcp(), rpc("ping", json!({})))
                .bearer_auth(&token)
                .send()
                .await
                .unwrap();
            assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: a\n\n");
            assert!(stream.chunk().await.is_err());
        }
    }
}

#[tokio::test]
async fn large_events_before_an_upstream_breaks_off_reach_the_client_too() {
    let events = format!("data: {}\n\ndata: last\n\n", "x".repeat(300_000));
    let head =
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
    let reply = format!("{head}{:x}\r\n{events}\r\n", events.len());
    let (gateway, token, _upstream, _) = before_a_bare_upstream(reply.leak(), true).await;
    for client in
        std::iter::repeat_n(http(), 12)
            .chain(vec![client().http2_prior_knowledge().build().unwrap(); 3])
    {
        let request = client
            .post(gateway.mcp())
            .bearer_auth(&token)
            .json(&rpc("ping", json!({})));
        let mut stream = request.send().await.unwrap();
        let mut received = Vec::new();
        while let Ok(chunk) = stream.chunk().await {
            received.extend(chunk.expect("it should break off, not end"));
        }
        assert!(
            received == events.as_bytes(),
            "{} bytes over {:?}",
            received.len(),
            stream.version()
        );
    }
}
