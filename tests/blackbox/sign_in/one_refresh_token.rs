//! A provider that keeps one refresh token for each person and application.

use super::*;

const ADMIN: &str = "[[sign_in.scope]]\nname = 'admin'\n";

async fn start(sign_in: &str) -> Site {
    let provider = Provider::start().await;
    // Gitea and Forgejo are recognized by this path.
    let token_endpoint = provider.server.url() + "/login/oauth/access_token";
    provider
        .issuer
        .announce(json!({"token_endpoint": token_endpoint}));
    provider.state().keeps_one_refresh_token = true;
    let route = |upstream: &Upstream| upstream.route() + "# route\n";
    Site::start_at(provider, route, "", sign_in, "").await
}

/// Refreshes a grant, and returns the scopes that the upstream sees on its new token.
async fn scopes_after_refresh(site: &Site, refresh: &str) -> String {
    let [access, _] = site.refresh(refresh, &[]).await.pair();
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    site.upstream.last().header("x-auth-scopes")
}

#[tokio::test]
async fn clients_with_different_scopes_stay_connected_and_gain_none_from_each_other() {
    let site = start(ADMIN).await;
    let mut grants = Vec::new();
    for scope in ["", "admin", ""] {
        grants.push((scope, site.sign_in(&[("scope", scope)]).await));
    }
    for (scope, [_, refresh]) in grants {
        assert_eq!(scopes_after_refresh(&site, &refresh).await, scope);
    }
}

#[tokio::test]
async fn a_scope_that_the_operator_adds_ends_no_earlier_client() {
    let site = start("# scopes\n").await;
    let [_, first] = site.sign_in(&[]).await;
    site.reconfigure("# scopes\n", ADMIN).await;
    let [_, second] = site.sign_in(&[("scope", "admin")]).await;
    site.reconfigure(ADMIN, &format!("{ADMIN}[[sign_in.scope]]\nname = 'more'\n"))
        .await;
    let [_, third] = site.sign_in(&[("scope", "more")]).await;
    for (refresh, scope) in [(first, ""), (second, "admin"), (third, "more")] {
        assert_eq!(scopes_after_refresh(&site, &refresh).await, scope);
    }
}

#[tokio::test]
async fn no_upstream_gets_a_providers_token_with_another_clients_scopes() {
    let site = start("# scopes\n").await;
    let browser = &mut Browser::default();
    let [_, first] = site.connect(browser, &[]).await;
    site.reconfigure("# scopes\n", ADMIN).await;
    site.connect(browser, &[("scope", "admin")]).await;
    site.reconfigure("# route", "upstream_token.kind = 'provider'")
        .await;
    let [access, _] = site.refresh(&first, &[]).await.pair();
    site.refusal(&access).await;

    let [access, _] = site.connect(browser, &[]).await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    let state = site.provider.state();
    assert!(!state.visits.last().unwrap()["scope"].contains("admin"));
    assert_eq!(
        site.upstream.last().header("authorization"),
        format!("Bearer {}", state.issued.last().unwrap())
    );
}
