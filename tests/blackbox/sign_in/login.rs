//! One login at the provider, which all of a person's grants share.

use futures_util::future::join_all;

use super::*;

/// Returns `/mcp` and further routes `/1`, `/2` and so on, `count` in all.
fn routes(upstream: &Upstream, count: usize) -> String {
    let mut routes = upstream.route();
    for number in 1..count {
        routes += &upstream
            .route()
            .replace("\"/mcp\"", &format!("'/{number}'"));
    }
    routes
}

impl Site {
    fn visits(&self) -> usize {
        self.provider.state().visits.len()
    }

    async fn ping_at(&self, path: &str, token: &str) -> Reply {
        send(post(&self.url(path), rpc("ping", json!({}))).bearer_auth(token)).await
    }

    async fn listed_grant(&self) -> serde_json::Value {
        let listed = self.gateway.folder.run(&["grant", "list", "--json"]).await;
        let listed: serde_json::Value = serde_json::from_str(&listed.stdout).unwrap();
        listed["grants"][0].clone()
    }
}

#[tokio::test]
async fn seven_routes_cost_one_visit_and_the_providers_no_ends_them_all() {
    let site = Site::start_with(|upstream| routes(upstream, 7), "", "", "").await;
    let browser = &mut Browser::default();
    let paths = ["/mcp", "/1", "/2", "/3", "/4", "/5", "/6"];
    let mut pairs = Vec::new();
    for path in paths {
        let resource = format!("{PUBLIC}{path}");
        pairs.push(site.connect(browser, &[("resource", &resource)]).await);
    }
    assert_eq!(site.visits(), 1);

    // The provider takes each refresh token once, so refreshes that overlap must share a call.
    site.provider.state().delay = std::time::Duration::from_secs(2);
    let before = site.provider.state().forms.len();
    let replies = join_all(pairs.iter().map(|[_, refresh]| site.refresh(refresh, &[]))).await;
    let pairs: Vec<_> = replies.iter().map(Reply::pair).collect();
    assert_eq!(site.provider.state().forms.len(), before + 1);
    site.provider.state().delay = Default::default();
    for (path, [access, _]) in paths.iter().zip(&pairs) {
        assert_eq!(site.ping_at(path, access).await.verdict(), SERVED);
    }

    site.provider.state().end_grants();
    assert_eq!(
        site.refresh(&pairs[0][1], &[]).await.text("error"),
        "invalid_grant"
    );
    let served = site.upstream.count();
    for (path, [access, _]) in paths.iter().zip(&pairs) {
        assert_eq!(
            site.ping_at(path, access).await.verdict(),
            (401, "revoked-token")
        );
    }
    assert_eq!(site.upstream.count(), served);
    site.connect(browser, &[]).await;
    assert_eq!(site.visits(), 2);
}

#[tokio::test]
async fn only_a_new_set_of_the_providers_scopes_needs_another_visit() {
    let declared = by_person("notes") + "[[sign_in.scope]]\nname = 'admin'\n";
    let site = Site::start("", "", &declared).await;
    let browser = &mut Browser::default();
    let mut refreshes = Vec::new();
    for (scope, visits) in [
        ("", 1),
        ("notes", 1),
        ("admin", 2),
        ("admin notes", 2),
        ("", 2),
    ] {
        let [_, refresh] = site.connect(browser, &[("scope", scope)]).await;
        assert_eq!(site.visits(), visits, "{scope}");
        refreshes.push((scope, refresh));
    }
    for (scope, refresh) in refreshes {
        let reply = site.refresh(&refresh, &[]).await;
        assert_eq!(reply.status, 200);
        assert_eq!(reply.json()["scope"].as_str().unwrap_or_default(), scope);
    }
}

#[tokio::test]
async fn each_route_reads_the_shared_token_by_its_own_audience() {
    let rule = "[[route.rule]]\neffect = 'allow'\ngroups = ['staff']\n";
    let both = |upstream: &Upstream| {
        let route = upstream.route() + rule;
        route.replace("\"/mcp\"", "'/1'") + &route
    };
    let site = Site::start_with(both, "groups_claim = 'permissions'", "", "").await;
    site.provider.state().access_claims = Some(json!({"aud": RESOURCE, "permissions": ["staff"]}));
    let browser = &mut Browser::default();
    for (path, reason) in [("/mcp", ""), ("/1", "denied-by-policy")] {
        let resource = format!("{PUBLIC}{path}");
        let [first, refresh] = site.connect(browser, &[("resource", &resource)]).await;
        let [second, _] = site.refresh(&refresh, &[]).await.pair();
        for token in [first, second] {
            let call = post(&site.url(path), tool_call("read", json!({}))).bearer_auth(token);
            assert_eq!(send(call).await.verdict().1, reason, "{path}");
        }
    }
    assert_eq!((site.visits(), site.upstream.count()), (1, 2));
    eventually("the trail names the missing claim", async || {
        let trail = site.gateway.folder.read("audit.log");
        trail.contains("may be, but the claim `permissions` is not in the token")
    })
    .await;
}

#[tokio::test]
async fn a_session_connects_nothing_once_the_provider_or_the_operator_has_ended_it() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    site.connect(browser, &[]).await;
    site.provider.state().end_grants();
    site.connect(browser, &[]).await;
    assert_eq!(site.visits(), 2);
    let revoked = site
        .gateway
        .folder
        .run(&["grant", "revoke", "--user", "alice"])
        .await;
    assert_eq!(revoked.status, Some(0));
    site.connect(browser, &[]).await;
    assert_eq!(site.visits(), 3);
}

#[tokio::test]
async fn a_new_login_brings_back_no_client_or_browser_that_the_provider_has_shut_out() {
    // With `admin`, the new login's tokens are a set of their own.
    for scope in ["", "admin"] {
        let site = Site::start("", "", "[[sign_in.scope]]\nname = 'admin'\n").await;
        let old_browser = &mut Browser::default();
        let [access, refresh] = site.connect(old_browser, &[]).await;
        // Alice resets her password, and logs in with the new one in another browser.
        site.provider.state().end_grants();
        let [_, new] = site.sign_in(&[("scope", scope)]).await;

        let reply = site.refresh(&refresh, &[]).await;
        assert_eq!(reply.json()["error"], "invalid_grant", "{scope}");
        assert_eq!(site.refusal(&access).await, "revoked-token");
        site.connect(old_browser, &[("scope", scope)]).await;
        assert_eq!(site.visits(), 3, "{scope}");
        assert_eq!(site.refresh(&new, &[]).await.status, 200);
    }
}

#[tokio::test]
async fn a_new_login_ends_no_client_where_the_provider_keeps_one_refresh_token() {
    let provider = Provider::start().await;
    // Gitea and Forgejo are recognized by this path.
    let token_endpoint = provider.server.url() + "/login/oauth/access_token";
    provider
        .issuer
        .announce(json!({"token_endpoint": token_endpoint}));
    let site = Site::start_at(provider, Upstream::route, "", "", "").await;
    let [_, refresh] = site.sign_in(&[]).await;
    site.provider.state().end_grants();
    site.sign_in(&[]).await;
    assert_eq!(site.refresh(&refresh, &[]).await.status, 200);
}

#[tokio::test]
async fn a_reused_refresh_token_ends_only_its_own_grant() {
    let site = Site::start("", "", "refresh_grace = '1s'").await;
    let browser = &mut Browser::default();
    let [_, stolen] = site.connect(browser, &[]).await;
    let [_, other] = site.connect(browser, &[]).await;
    let [access, _] = site.refresh(&stolen, &[]).await.pair();
    eventually("the grace is over", async || {
        site.refresh(&stolen, &[]).await.json()["error"] == "invalid_grant"
    })
    .await;
    assert_eq!(site.refusal(&access).await, "revoked-token");
    assert_eq!(site.refresh(&other, &[]).await.status, 200);
    assert_eq!(site.provider.state().revoked, [""; 0]);
}

#[tokio::test]
async fn the_login_is_revoked_at_the_provider_when_the_last_that_needs_it_ends() {
    let site = Site::start("", "", "session_ttl = '3s'").await;
    let [_, first] = site.sign_in(&[]).await;
    let [_, second] = site.sign_in(&[]).await;
    let sessions_end = unix_time() + 3;
    eventually("the sessions are over", async || unix_time() > sessions_end).await;

    site.post("/oauth/revoke", &[("token", &first)], &[]).await;
    let [_, second] = site.refresh(&second, &[]).await.pair();
    assert_eq!(site.provider.state().revoked, [""; 0]);
    site.post("/oauth/revoke", &[("token", &second)], &[]).await;
    eventually("the provider's token is revoked", async || {
        site.provider.state().revoked == ["r-4"]
    })
    .await;
}

#[tokio::test]
async fn a_gateway_revokes_the_login_whose_last_grant_a_command_has_revoked() {
    let mut site = Site::start("", "", "").await;
    let folder = site.gateway.folder.clone();
    let [_, refresh] = site.sign_in(&[]).await;
    site.gateway.child.kill().await.unwrap();
    let revoked = folder.run(&["grant", "revoke", "--user", "alice"]).await;
    assert_eq!(revoked.status, Some(0));

    // A gateway's first review follows its first token request.
    site.gateway = folder.serve().await;
    assert_eq!(
        site.refresh(&refresh, &[]).await.text("error"),
        "invalid_grant"
    );
    eventually("the provider's token is revoked", async || {
        site.provider.state().revoked == ["r-1"]
    })
    .await;
}

#[tokio::test]
async fn a_restored_grant_has_its_login_and_no_browser_has_its_session() {
    let mut site = Site::start("", "", "").await;
    let folder = site.gateway.folder.clone();
    let browser = &mut Browser::default();
    let [_, refresh] = site.connect(browser, &[]).await;
    assert_eq!(folder.run(&["backup", "saved"]).await.status, Some(0));
    site.gateway.child.kill().await.unwrap();
    for end in ["", "-wal", "-shm"] {
        drop(std::fs::remove_file(
            folder.path(&format!("grants.sqlite{end}")),
        ));
    }
    assert_eq!(folder.run(&["restore", "saved"]).await.status, Some(0));
    site.gateway = folder.serve().await;
    assert_eq!(site.refresh(&refresh, &[]).await.status, 200);
    site.connect(browser, &[]).await;
    assert_eq!(site.visits(), 2);
}

#[tokio::test]
async fn a_grant_records_its_first_and_last_use() {
    let site = Site::start("", "", "").await;
    let [access, refresh] = site.sign_in(&[]).await;
    assert!(site.listed_grant().await["firstUsedAt"].is_null());
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    eventually("the use is recorded", async || {
        site.listed_grant().await["lastUsedAt"].is_string()
    })
    .await;
    site.refresh(&refresh, &[]).await.pair();
    let grant = site.listed_grant().await;
    assert!(grant["firstUsedAt"].is_string() && grant["firstUsedAt"] == grant["lastUsedAt"]);
}
