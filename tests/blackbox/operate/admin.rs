//! The admin listener, and logs.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{ADMIN, admin, listen, shows};
use crate::gateway::{SEATS, with_seat};
use crate::support::*;

#[tokio::test]
async fn readiness_needs_one_source_that_works() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    issuer.set_down(true);
    let config = format!(
        "{ADMIN}shared_names = true\n{}{}",
        issuer.table(),
        upstream.route()
    );
    let (alone, (beside_seats, _)) = (Gateway::start(&config).await, with_seat(&config).await);
    assert_eq!(
        (
            admin(&alone, "/healthz").await.status,
            admin(&alone, "/readyz").await.status
        ),
        (200, 503)
    );
    eventually("the seats serve", async || {
        admin(&beside_seats, "/readyz").await.status == 200
    })
    .await;
    let ready = admin(&beside_seats, "/readyz").await;
    assert_eq!(
        (ready.status, &ready.json()["sources"]),
        (200, &json!({"oidc": false, "seats": true}))
    );

    issuer.set_down(false);
    eventually("it became ready", async || {
        admin(&alone, "/readyz").await.status == 200
    })
    .await;
    assert_eq!(
        send(http().get(format!("{}/metrics", alone.url)))
            .await
            .status,
        404
    );
    assert_eq!(admin(&alone, "/mcp").await.status, 404);
}

#[tokio::test]
async fn readiness_follows_the_user_blocks_without_any_request() {
    let upstream = Upstream::start().await;
    let (gateway, _) = with_seat(&format!("{ADMIN}{}", upstream.route())).await;
    for (blocks, status) in [("{", 503), (r#"{"formatVersion":1,"blocks":[]}"#, 200)] {
        gateway.folder.write("blocks.json", blocks);
        eventually("readiness followed", async || {
            let ready = admin(&gateway, "/readyz").await;
            (ready.status, &ready.json()["userBlocks"]) == (status, &json!(status == 200))
        })
        .await;
    }
}

#[tokio::test]
async fn metrics_count_what_happened_and_hold_nothing_that_a_caller_chose() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let (gateway, seat) = with_seat(&format!(
        "{ADMIN}shared_names = true\n{}{}",
        issuer.table(),
        upstream.route()
    ))
    .await;
    let jwt = issuer.token("carol", &gateway.mcp());
    for _ in 0..3 {
        gateway.call(&jwt, tool_call("odd-tool", json!({}))).await;
    }
    send(post(&gateway.mcp(), "{}")).await;
    send(http().get(format!("{}/odd-path", gateway.url))).await;
    let stream = listen(&gateway, &seat).await;
    for line in [
        r#"seatgate_requests_total{route="/mcp",status="2xx"} 4"#,
        r#"seatgate_requests_total{route="/mcp",status="4xx"} 2"#,
        r#"seatgate_refusals_total{route="/mcp",reason="missing-token"} 1"#,
        r#"seatgate_request_duration_seconds_count{route="/mcp"} 6"#,
        r#"seatgate_cache_misses_total{source="oidc"} 1"#,
        r#"seatgate_seat_generation{source="seats"} 1"#,
        r#"seatgate_open_streams{route="/mcp"} 1"#,
    ] {
        shows(&gateway, line).await;
    }
    let text = admin(&gateway, "/metrics").await.text;
    assert!(
        ["alice", "carol", "odd-"]
            .iter()
            .all(|word| !text.contains(word)),
        "{text}"
    );
    drop(stream);
    shows(&gateway, r#"seatgate_open_streams{route="/mcp"} 0"#).await;
}

#[tokio::test]
async fn a_log_that_nobody_reads_stops_no_request() {
    let folder = Folder::with_config(&(Upstream::start().await.route() + SEATS));
    let mut child = folder
        .command(&["serve"])
        .env("SEATGATE_LOG", "seatgate=trace")
        .spawn()
        .unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let address = loop {
        let line: serde_json::Value =
            serde_json::from_str(&log.next_line().await.unwrap().unwrap()).unwrap();
        if let Some(address) = line["address"].as_str() {
            break address.to_owned();
        }
    };
    let client = client().build().unwrap();
    for _ in 0..1000 {
        assert_eq!(
            send(client.get(format!("http://{address}/mcp")))
                .await
                .status,
            401
        );
    }
}

#[tokio::test]
async fn a_caller_who_is_not_admitted_is_named_in_the_audit_trail() {
    let config = format!(
        "deny_users = [\"alice\"]\n{}[audit]\npath = \"-\"",
        Upstream::start().await.route()
    );
    let (gateway, token) = with_seat(&config).await;
    assert_eq!(gateway.ping(&token).await.verdict(), (403, "not-admitted"));
    eventually("the line was written", async || {
        gateway.stdout().contains(r#""caller":"alice""#)
    })
    .await;
    assert!(gateway.stdout().contains(r#""verdict":"deny""#));
}

#[tokio::test]
async fn even_the_finest_log_is_json_and_holds_no_secret() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!(
        "shared_names = true\n{}{}upstream_bearer_env = \"BACKEND\"\n{SEATS}",
        issuer.table(),
        upstream.route()
    ));
    let seat = folder.mint("alice").await;
    let gateway = folder
        .start(
            folder
                .command(&["serve"])
                .env("SEATGATE_LOG", "trace")
                .env("BACKEND", "backend-secret"),
        )
        .await;
    let tokens = [
        seat.clone(),
        format!("{seat}x"),
        issuer.token("a\nb", &gateway.mcp()),
        issuer.token("carol", "elsewhere"),
    ];
    for token in &tokens {
        gateway
            .call(
                token,
                tool_call("t", json!({"password": "argument-secret"})),
            )
            .await;
    }
    gateway.event("wrong audience").await;
    let log = gateway.log();
    assert!(
        log.lines()
            .all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()),
        "{log}"
    );
    assert!(
        tokens.iter().all(|token| !log.contains(token)) && !log.contains("-secret"),
        "{log}"
    );
}
