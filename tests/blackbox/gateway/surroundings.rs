//! The usual things in front of the gateway and behind it.

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;

use super::*;

#[tokio::test]
async fn behind_an_ingress_that_routes_one_prefix_the_challenge_leads_to_the_metadata() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let public = "https://example.com/team";
    let gateway = Gateway::start(&format!(
        "public_url = \"{public}\"\n{}{}",
        upstream.route(),
        issuer.table()
    ))
    .await;
    let refusal = send(post(&gateway.mcp(), "")).await;
    let url = refusal
        .header("www-authenticate")
        .split('"')
        .nth(1)
        .unwrap();
    for path in [
        url.strip_prefix(public).unwrap(),
        "/.well-known/oauth-protected-resource/team/mcp",
    ] {
        assert_eq!(
            send(http().get(gateway.url.clone() + path)).await.json()["resource"],
            format!("{public}/mcp")
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_silent_stream_gets_comments() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&(upstream.route() + "[limits]\nkeep_alive = \"50ms\"")).await;
    let head =
        format!("GET /mcp HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n\r\n");
    assert!(
        Raw::send(&gateway.url, head)
            .await
            .until(": keep-alive\n\n")
            .await
            .contains(": keep-alive\n\n")
    );
}

#[tokio::test]
async fn the_cookie_fields_of_http2_become_one_line() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&upstream.route()).await;
    let request = client()
        .http2_prior_knowledge()
        .build()
        .unwrap()
        .post(gateway.mcp())
        .bearer_auth(token);
    let request = request
        .header("cookie", "a=1")
        .header("cookie", "b=2")
        .json(&rpc("ping", json!({})));
    assert_eq!(
        (
            send(request).await.verdict(),
            upstream.last().header("cookie").as_str()
        ),
        (SERVED, "a=1; b=2")
    );
}

#[tokio::test]
async fn a_restarted_backends_400_becomes_the_404_on_which_clients_start_again() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&upstream.route()).await;
    let opened = gateway.call(&token, rpc("initialize", json!({}))).await;
    let ping = || post(&gateway.mcp(), rpc("ping", json!({}))).bearer_auth(&token);
    let in_session = || send(ping().header("mcp-session-id", opened.header("mcp-session-id")));
    upstream.script(|_| {
        Some(
            (
                StatusCode::BAD_REQUEST,
                "Bad Request: No valid session ID provided",
            )
                .into_response(),
        )
    });
    assert_eq!(
        (in_session().await.verdict(), send(ping()).await.verdict()),
        ((404, "unknown-session"), (400, ""))
    );
    upstream.script(|_| {
        Some((StatusCode::BAD_REQUEST, "browser session not found: tab 7").into_response())
    });
    assert_eq!(in_session().await.verdict(), (400, ""));
    upstream.script(|_| {
        Some((StatusCode::UNAUTHORIZED, "Unauthorized: Session not found").into_response())
    });
    assert_eq!(in_session().await.verdict(), (404, "unknown-session"));
}

#[tokio::test]
async fn a_tracing_setting_that_is_not_supported_is_a_warning() {
    let (upstream, (closed, _kept)) = (Upstream::start().await, dead_port());
    let folder = Folder::with_config(&(upstream.route() + SEATS));
    let token = folder.mint("alice").await;
    for (name, value) in [
        ("OTEL_TRACES_EXPORTER", "console"),
        ("OTEL_TRACES_EXPORTER", "OTLP, zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
    ] {
        let mut command = folder.command(&["serve"]);
        command
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{closed}"))
            .env(name, value);
        let gateway = folder.start(&mut command).await;
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        assert!(
            gateway
                .log()
                .lines()
                .any(|line| line.contains("WARN") && line.contains("OTEL_")),
            "{name}"
        );
    }
}
