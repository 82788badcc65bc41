//! Several routes, and the settings of each.

use serde_json::json;

use super::{SEATS, route_to, with_seat};
use crate::support::*;

#[tokio::test]
async fn a_token_cached_on_a_lax_route_does_not_pass_a_strict_one_nor_a_session_another_route() {
    let issuer = Issuer::start().await;
    let lax = Upstream::start().await;
    let strict = Upstream::start().await;
    let second = strict.route().replace("/mcp", "/strict");
    let config = format!(
        "{}{}audiences = [\"lax\", \"strict\"]\n{second}audiences = [\"strict\"]\nrequired_scopes = [\"read\"]\nimplied_scopes = {{ admin = [\"read\"] }}",
        issuer.table(),
        lax.route()
    );
    let gateway = Gateway::start(&config).await;
    let ping = |token: &str| {
        post(&format!("{}/strict", gateway.url), rpc("ping", json!({}))).bearer_auth(token)
    };
    for (audience, verdict) in [
        ("lax", (401, "wrong-audience")),
        ("strict", (403, "insufficient-scope")),
    ] {
        let token = issuer.token("alice", audience);
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        assert_eq!(send(ping(&token)).await.verdict(), verdict);
    }
    let token = issuer.token_with("alice", "strict", json!({"scope": "admin"}));
    let opened = gateway.call(&token, rpc("initialize", json!({}))).await;
    assert_eq!(
        send(ping(&token).header("mcp-session-id", opened.header("mcp-session-id")))
            .await
            .verdict(),
        (404, "unknown-session")
    );
    assert_eq!(strict.count(), 0);
    assert_eq!(
        (send(ping(&token)).await.verdict(), strict.count()),
        (SERVED, 1)
    );
}

#[tokio::test]
async fn a_route_at_the_root_takes_its_audience_with_or_without_a_slash() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let gateway = Gateway::start(&format!(
        "public_url = \"https://h\"\n{}{}",
        issuer.table(),
        upstream.route().replace("/mcp", "/")
    ))
    .await;
    for audience in ["https://h", "https://h/"] {
        let request =
            post(&gateway.url, rpc("ping", json!({}))).bearer_auth(issuer.token("alice", audience));
        assert_eq!(send(request).await.verdict(), SERVED);
    }
    let metadata = send(http().get(format!(
        "{}/.well-known/oauth-protected-resource",
        gateway.url
    )))
    .await;
    assert_eq!(metadata.json()["resource"], "https://h");
}

#[tokio::test]
async fn a_client_id_as_audience_is_logged_against_the_expected_and_works_once_listed() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let token = issuer.token("alice", "client-guid");
    let gateway = Gateway::start(&(issuer.table() + &upstream.route())).await;
    assert_eq!(
        (gateway.ping(&token).await.verdict(), upstream.count()),
        ((401, "wrong-audience"), 0)
    );
    let event = gateway.event("wrong audience").await;
    assert!(
        event["expected"].to_string().contains(&gateway.mcp())
            && event["received"].to_string().contains("client-guid")
    );

    let gateway = Gateway::start(&format!(
        "{}{}audiences = [\"client-guid\"]",
        issuer.table(),
        upstream.route()
    ))
    .await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_seat_only_route_has_no_oauth_metadata_and_asks_no_other_source() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let config = format!(
        "shared_names = true\n{}{}accept = [\"seats\"]\n{}",
        issuer.table(),
        upstream.route(),
        upstream.route().replace("/mcp", "/open")
    );
    let (gateway, _) = with_seat(&config).await;
    for path in [
        "oauth-protected-resource/mcp",
        "oauth-protected-resource",
        "oauth-authorization-server",
        "openid-configuration",
    ] {
        assert_eq!(
            send(http().get(format!("{}/.well-known/{path}", gateway.url)))
                .await
                .verdict(),
            (404, "not-found")
        );
    }
    assert_eq!(
        send(post(&gateway.mcp(), "{}"))
            .await
            .header("www-authenticate"),
        "Bearer realm=\"mcp\""
    );
    assert_eq!(
        (
            gateway
                .ping(&issuer.token("alice", &gateway.mcp()))
                .await
                .status,
            upstream.count()
        ),
        (401, 0)
    );
    assert_eq!(
        send(http().get(format!(
            "{}/.well-known/oauth-protected-resource/open",
            gateway.url
        )))
        .await
        .status,
        200
    );
}

#[tokio::test]
async fn the_guard_follows_its_mode_keys_and_depth() {
    let upstream = Upstream::start().await;
    let top = json!({"from": "secret-value"});
    let deep = json!({"a": [{"b": {"from": 1}}]});
    for (guard, arguments, refused) in [
        ("mode = \"report\"", &top, false),
        ("mode = \"off\"", &top, false),
        ("keys = [\"owner\"]", &top, false),
        ("keys = [\"a.b.from\"]", &deep, true),
        ("nested = true", &deep, true),
    ] {
        let (gateway, token) =
            with_seat(&format!("{}[route.guard]\n{guard}", upstream.route())).await;
        let before = upstream.count();
        let reply = gateway
            .call(&token, tool_call("post", arguments.clone()))
            .await;
        let expected = if refused {
            ((200, "identity-spoof"), before)
        } else {
            (SERVED, before + 1)
        };
        assert_eq!((reply.verdict(), upstream.count()), expected, "{guard}");
        if guard.contains("report") {
            assert_eq!(gateway.event("claims an identity").await["key"], "from");
            assert!(!gateway.log().contains("secret-value"));
        }
    }
}

#[tokio::test]
async fn a_session_continues_on_another_gateway_only_with_the_same_secret() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!(
        "secret_file = \"secret\"\n{}{SEATS}",
        route_to(&upstream.url())
    ));
    folder.write("secret", "s".repeat(32));
    let token = folder.mint("alice").await;
    let opened = folder
        .serve()
        .await
        .call(&token, rpc("initialize", json!({})))
        .await;
    for (secret, verdict) in [("s", SERVED), ("t", (404, "unknown-session"))] {
        folder.write("secret", format!("\u{feff}{}\r\n", secret.repeat(32)));
        let other = folder.serve().await;
        let request = post(&other.mcp(), rpc("ping", json!({}))).bearer_auth(&token);
        assert_eq!(
            send(request.header("mcp-session-id", opened.header("mcp-session-id")))
                .await
                .verdict(),
            verdict
        );
    }
}
