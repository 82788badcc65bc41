//! What our tokens are good for, and for how long.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn a_code_needs_its_client_and_verifier_and_a_second_use_revokes_what_the_first_gave() {
    let site = Site::start("", "", "").await;
    let other = site
        .register(json!({"redirect_uris": [REDIRECT]}))
        .await
        .text("client_id");
    let code = &site.authorize(&[]).await.parameters()["code"];
    let wrong = VERIFIER.to_uppercase();
    for (change, error) in [
        (("code_verifier", ""), "invalid_request"),
        (("code_verifier", &wrong), "invalid_grant"),
        (("code_verifier", &challenge(VERIFIER)), "invalid_grant"),
        (("client_id", &other), "invalid_grant"),
        (("resource", "https://other.example/"), "invalid_target"),
        (("grant_type", "password"), "unsupported_grant_type"),
    ] {
        assert_eq!(
            site.redeem(code, &[change]).await.text("error"),
            error,
            "{change:?}"
        );
    }
    let [access, _] = site.redeem(code, &[]).await.pair();
    site.redeem(code, &[("code_verifier", &wrong)]).await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.redeem(code, &[]).await.text("error"), "invalid_grant");
    assert_eq!(site.refusal(&access).await, "revoked-token");
}

#[tokio::test]
async fn only_an_access_token_admits_only_at_its_route_and_no_failure_falls_through_to_the_provider()
 {
    let routes = |upstream: &Upstream| {
        upstream.route()
            + &upstream
                .route()
                .replace("\"/mcp\"", &format!("'/other'\naudiences = ['{RESOURCE}']"))
    };
    let site = Site::start_with(
        routes,
        "client_id = 'gateway'\nclient_secret_file = 'client.secret'",
        "",
        "",
    )
    .await;
    let introspection = Upstream::start().await;
    let folder = &site.gateway.folder;
    let config = folder.read("seatgate.toml").replace(
        "[sign_in]",
        &format!("introspection_url = '{}'\n[sign_in]", introspection.url()),
    );
    folder.write("seatgate.toml", config);
    site.gateway.event("reloaded the configuration").await;

    let code = &site.authorize(&[]).await.parameters()["code"];
    let [access, refresh] = site.redeem(code, &[]).await.pair();
    let elsewhere =
        send(post(&site.url("/other"), rpc("ping", json!({}))).bearer_auth(&access)).await;
    assert_eq!(
        (elsewhere.verdict(), site.upstream.count()),
        ((401, "wrong-audience"), 0)
    );
    for token in [
        &refresh,
        &refresh.replace("sgr_", "sga_"),
        &access[..access.len() - 1],
        code,
    ] {
        site.refusal(token).await;
    }
    assert_eq!(
        site.refresh(&access, &[]).await.text("error"),
        "invalid_grant"
    );
    assert_eq!(introspection.count(), 0);
}

#[tokio::test]
async fn a_client_steps_up_to_scopes_that_the_route_knows_and_the_provider_does_not_withhold() {
    let rule = |tool: &str| {
        format!("[[route.rule]]\neffect = 'allow'\ntools = ['{tool}']\nscopes = ['{tool}']\n")
    };
    let site = Site::start(
        &format!(
            "required_scopes = ['mcp']\n{}{}",
            rule("write"),
            rule("admin")
        ),
        "",
        &(by_person("mcp") + &by_person("write")),
    )
    .await;
    let [access, refresh] = site.sign_in(&[("scope", "made-up")]).await;
    let reply = site
        .gateway
        .call(&access, tool_call("write", json!({})))
        .await;
    assert_eq!(
        (reply.verdict(), site.upstream.count()),
        ((403, "insufficient-scope"), 0)
    );
    assert!(reply.header("www-authenticate").contains("write"));
    assert_eq!(
        site.refresh(&refresh, &[("scope", "write")])
            .await
            .text("error"),
        "invalid_scope"
    );

    for (withheld, scopes) in [(vec![], "admin,mcp,write"), (vec!["admin"], "mcp,write")] {
        site.provider.state().withheld = withheld;
        let [access, _] = site.sign_in(&[("scope", "write admin made-up")]).await;
        assert_eq!(
            site.gateway
                .call(&access, tool_call("write", json!({})))
                .await
                .verdict(),
            SERVED
        );
        assert_eq!(site.upstream.last().header("x-auth-scopes"), scopes);
    }
}

#[tokio::test]
async fn many_refreshes_at_once_ask_the_provider_once_and_all_get_a_working_pair() {
    let site = Site::start("", "", "").await;
    let [_, first] = site.sign_in(&[]).await;
    let pairs: Vec<_> = join_all((0..40).map(|_| site.refresh(&first, &[])))
        .await
        .iter()
        .map(Reply::pair)
        .collect();
    assert_eq!(site.provider.state().forms.len(), 2);
    for [access, refresh] in &pairs {
        assert!(*refresh != first && *refresh == pairs[0][1]);
        assert_eq!(site.gateway.ping(access).await.verdict(), SERVED);
    }
    assert_eq!(site.refresh(&pairs[0][1], &[]).await.status, 200);
}

#[tokio::test]
async fn at_a_refresh_the_providers_outage_keeps_the_grant_and_its_no_ends_it() {
    let site = Site::start("", "", "").await;
    let [_, refresh] = site.sign_in(&[]).await;
    for failure in [(503, json!({})), (401, json!({"error": "invalid_client"}))] {
        site.provider.state().failure = Some(failure);
        assert_eq!(site.refresh(&refresh, &[]).await.status, 503);
    }
    site.provider.state().failure = None;
    let [access, refresh] = site.refresh(&refresh, &[]).await.pair();
    site.provider.state().end_grants();
    assert_eq!(
        site.refresh(&refresh, &[]).await.text("error"),
        "invalid_grant"
    );
    assert_eq!(site.refusal(&access).await, "revoked-token");
}

#[tokio::test]
async fn a_clients_revocation_ends_its_open_stream_and_anothers_does_not() {
    let site = Site::start("", "", "").await;
    let [access, refresh] = site.sign_in(&[]).await;
    let other = site
        .register(json!({"redirect_uris": [REDIRECT]}))
        .await
        .text("client_id");
    assert_eq!(
        site.post(
            "/oauth/revoke",
            &[("token", &refresh)],
            &[("client_id", &other)]
        )
        .await
        .status,
        400
    );
    let stream = http()
        .get(site.gateway.mcp())
        .bearer_auth(&access)
        .send()
        .await
        .unwrap();
    assert_eq!(stream.status(), 200);
    for token in [refresh.as_str(), "unknown"] {
        assert_eq!(
            site.post("/oauth/revoke", &[("token", token)], &[])
                .await
                .status,
            200
        );
    }
    ended(stream).await;
    assert_eq!(site.refusal(&access).await, "revoked-token");
}
