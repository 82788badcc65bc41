//! The token endpoint of a gateway that has only seats.

use super::*;

#[tokio::test]
async fn a_token_works_at_once_and_names_the_user_and_the_chain() {
    let site = Site::start("").await;
    let reply = exchange(&site.gateway, &site.seat, &[("name", "ci")]).await;
    assert_eq!(reply.header("cache-control"), "no-store");
    let answer = reply.json();
    assert_eq!(answer["issued_token_type"], ACCESS_TOKEN);
    assert_eq!(answer["token_type"], "Bearer");
    assert_eq!(answer["expires_in"], 900);
    assert!(answer["refresh_token"].is_null());
    let reviewer = site
        .child(&reply.text("access_token"), "reviewer", &[])
        .await;

    for (token, actor) in [(&reviewer, "ci/reviewer"), (&site.seat, "")] {
        let request = post(&site.gateway.mcp(), tool_call("read", json!({})))
            .bearer_auth(token)
            .header("x-auth-actor", "forged")
            .header("x_auth_actor", "forged");
        assert_eq!(send(request).await.verdict(), SERVED);
        let seen = site.upstream.last();
        assert_eq!(seen.header("x-auth-user"), "alice");
        assert_eq!(seen.header("x-auth-actor"), actor);
        assert_eq!(
            seen.header("x_auth_actor") + &seen.header("authorization"),
            ""
        );
    }
    let trail = || site.gateway.folder.read("audit.log");
    let is_recorded = async || trail().matches(r#""event":"delegation""#).count() == 2;
    eventually("both tokens are in the trail", is_recorded).await;
    for token in [&reviewer, &site.seat] {
        assert!(!(trail() + &site.gateway.log()).contains(token));
    }
    let metadata = format!(
        "{}/.well-known/oauth-authorization-server",
        site.gateway.url
    );
    assert_eq!(send(http().get(metadata)).await.status, 404);
}

#[tokio::test]
async fn bad_input_gets_the_error_that_the_rfc_names() {
    let site = Site::start("").await;
    let long = "a".repeat(129);
    for (more, error) in [
        (("name", "a/b"), "invalid_request"),
        (("name", "a\r\nx-auth-user: bob"), "invalid_request"),
        (("tool", ""), "invalid_request"),
        (("tools", "read"), "invalid_request"),
        (("tool", "read write"), "invalid_request"),
        (("tool", long.as_str()), "invalid_request"),
        (("expires_in", "0"), "invalid_request"),
        (("expires_in", "-1"), "invalid_request"),
        (("expires_in", "15m"), "invalid_request"),
        (("subject_token", "another"), "invalid_request"),
        (("actor_token", "any"), "invalid_request"),
        (
            (
                "requested_token_type",
                "urn:ietf:params:oauth:token-type:refresh_token",
            ),
            "invalid_request",
        ),
        (("scope", "admin"), "invalid_scope"),
        (("resource", PUBLIC), "invalid_target"),
        (
            ("audience", "https://other.example.com/mcp"),
            "invalid_target",
        ),
    ] {
        let reply = exchange(&site.gateway, &site.seat, &[more]).await;
        assert_eq!(
            (reply.status, &*reply.text("error")),
            (400, error),
            "{more:?}"
        );
    }
    for parent in ["", "sgx_AAAA", "sgs_junk", "é"] {
        let reply = exchange(&site.gateway, parent, &[]).await;
        assert_eq!(reply.text("error"), "invalid_request", "{parent}");
    }
    let url = format!("{}/oauth/token", site.gateway.url);
    let reply = send(http().post(&url).form(&[("grant_type", "password")])).await;
    assert_eq!(reply.text("error"), "unsupported_grant_type");
    assert_eq!(send(http().get(&url)).await.status, 405);
}

#[tokio::test]
async fn a_token_lasts_at_most_a_day_and_as_long_as_its_parent_and_is_at_most_three_deep() {
    let site = Site::start("").await;
    let forever = u64::MAX.to_string();
    let mut token = site.seat.clone();
    for (asked, longest) in [(&*forever, 86_400), ("600", 600), ("3600", 600)] {
        let reply = exchange(&site.gateway, &token, &[("expires_in", asked)]).await;
        let lifetime = reply.json()["expires_in"].as_u64().unwrap();
        assert!((longest - 60..=longest).contains(&lifetime), "{reply:?}");
        token = reply.text("access_token");
    }
    assert_eq!(site.reason_for(&token, "read").await, "");
    let fourth = exchange(&site.gateway, &token, &[]).await;
    assert_eq!(fourth.text("error"), "invalid_request");
}

#[tokio::test]
async fn a_token_names_one_route() {
    let other = Upstream::start().await;
    let site = Site::start(&other.route().replace("/mcp", "/other")).await;
    let unnamed = exchange(&site.gateway, &site.seat, &[]).await;
    assert_eq!(unnamed.text("error"), "invalid_target");
    let token = delegate(
        &site.gateway,
        &site.seat,
        &[("resource", &format!("{PUBLIC}/mcp"))],
    )
    .await;

    let url = format!("{}/other", site.gateway.url);
    let reply = send(post(&url, rpc("ping", json!({}))).bearer_auth(&token)).await;
    assert_eq!(
        (reply.verdict(), other.count()),
        ((401, "wrong-audience"), 0)
    );
    let moved = exchange(
        &site.gateway,
        &token,
        &[("resource", &format!("{PUBLIC}/other"))],
    )
    .await;
    assert_eq!(moved.text("error"), "invalid_target");
}

#[tokio::test]
async fn making_tokens_does_not_fill_the_store() {
    let site = Site::start("").await;
    let stored_bytes = async || {
        let path = site.gateway.folder.path("records.sqlite");
        let records = seatgate::store::RecordStore::open_read_only(path).unwrap();
        json!(records.backup().await.unwrap()).to_string().len()
    };
    // The first token gives the store its id.
    site.child(&site.seat, "first", &[]).await;
    let before = stored_bytes().await;
    for number in 0..100 {
        site.child(&site.seat, &format!("agent-{number}"), &["read"])
            .await;
    }
    assert_eq!(stored_bytes().await, before);
}
