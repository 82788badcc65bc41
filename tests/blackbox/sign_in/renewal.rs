//! No client is signed out or stuck by a passing fault or a changed scope.

use std::sync::Arc;
use std::time::Duration;

use super::*;

#[tokio::test]
async fn a_provider_that_takes_seven_seconds_keeps_the_grant() {
    let site = Site::start("", "", "").await;
    let [_, refresh] = site.sign_in(&[]).await;
    site.provider.state().delay = Duration::from_secs(7);
    // On a loaded machine the first request may give up before the provider answers.
    let mut reply = site.refresh(&refresh, &[]).await;
    if reply.status == 503 {
        reply = site.refresh(&refresh, &[]).await;
    }
    assert_eq!(site.provider.state().forms.len(), 2);
    site.provider.state().delay = Duration::ZERO;
    assert_eq!(site.refresh(&reply.pair()[1], &[]).await.status, 200);
}

#[tokio::test]
async fn a_clock_that_differs_or_an_unknown_key_is_an_outage_and_the_rotated_token_is_kept() {
    let site = Site::start("", "", "").await;
    let [_, mut refresh] = site.sign_in(&[]).await;
    let unpublished = Arc::new(Issuer::start().await);
    unpublished.add_key();
    let ours = Some(json!({"iss": site.provider.issuer.url()}));
    let ahead = Some(json!({"iat": unix_time() + 300}));
    let behind = Some(json!({"exp": unix_time() - 30}));
    for (claims, access_claims, signer, omitted) in [
        (ahead.clone(), None, None, vec![]),
        (None, ahead, None, vec![]),
        (behind.clone(), behind, None, vec![]),
        (
            ours.clone(),
            ours.clone(),
            Some(Arc::clone(&unpublished)),
            vec![],
        ),
        (None, ours, Some(unpublished), vec!["id_token"]),
    ] {
        let case = format!("{claims:?} {access_claims:?}");
        {
            let mut state = site.provider.state();
            state.claims = claims;
            state.access_claims = access_claims;
            state.signer = signer;
            state.omitted = omitted;
        }
        assert_eq!(site.refresh(&refresh, &[]).await.status, 503, "{case}");
        {
            let mut state = site.provider.state();
            state.claims = None;
            state.access_claims = None;
            state.signer = None;
        }
        [_, refresh] = site.refresh(&refresh, &[]).await.pair();
    }
}

#[tokio::test]
async fn every_refusal_of_the_refresh_token_is_invalid_grant_and_none_of_the_application_is() {
    let site = Site::start("", "", "").await;
    let dex = "Refresh token is invalid or has already been claimed by another client.";
    for (status, error, description, expected) in [
        (403, "mfa_required", "", "invalid_grant"),
        (400, "invalid_request", dex, "invalid_grant"),
        (400, "invalid_scope", "", "invalid_grant"),
        (
            400,
            "unauthorized_client",
            "token was already used",
            "invalid_grant",
        ),
        (
            400,
            "unauthorized_client",
            "Invalid client credentials",
            "temporarily_unavailable",
        ),
        (
            400,
            "invalid_request",
            "client_secret is missing.",
            "temporarily_unavailable",
        ),
        (
            400,
            "temporarily_unavailable",
            "",
            "temporarily_unavailable",
        ),
        (429, "too_many_requests", "", "temporarily_unavailable"),
        (404, "Realm does not exist", "", "temporarily_unavailable"),
        (408, "Request Timeout", "", "temporarily_unavailable"),
    ] {
        let [_, refresh] = site.sign_in(&[]).await;
        let body = json!({"error": error, "error_description": description});
        site.provider.state().failure = Some((status, body));
        let reply = site.refresh(&refresh, &[]).await;
        assert_eq!(reply.text("error"), expected, "{error}: {description}");
        site.provider.state().failure = None;
        let is_kept = site.refresh(&refresh, &[]).await.status == 200;
        assert_eq!(
            is_kept,
            expected != "invalid_grant",
            "{error}: {description}"
        );
    }
}

#[tokio::test]
async fn a_changed_scope_narrows_the_token_or_asks_for_a_new_sign_in() {
    let declared = by_person("read") + &by_person("old");
    let site = Site::start("# required\n", "", &declared).await;
    // The client repeats these at every refresh.
    let asked = [("scope", "read old new")];
    let [_, refresh] = site.sign_in(&asked).await;
    site.reconfigure("'old'", "'new'").await;
    let reply = site.refresh(&refresh, &asked).await;
    assert_eq!(reply.text("scope"), "read");

    site.reconfigure("# required", "required_scopes = ['new']")
        .await;
    let reply = site.refresh(&reply.pair()[1], &asked).await;
    assert_eq!(reply.text("error"), "invalid_grant");
    let [access, _] = site.sign_in(&asked).await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
}

#[tokio::test]
async fn an_access_token_ends_well_before_the_providers_refresh_token_lapses() {
    let site = Site::start("", "", "").await;
    for (seconds, lifetimes) in [(1800, 850..=900), (0, 3550..=3600)] {
        site.provider.state().reply = Some(json!({"refresh_expires_in": seconds}));
        let code = &site.authorize(&[]).await.parameters()["code"];
        let first = site.redeem(code, &[]).await;
        let second = site.refresh(&first.pair()[1], &[]).await;
        for reply in [first, second] {
            let lifetime = reply.json()["expires_in"].as_u64().unwrap();
            assert!(lifetimes.contains(&lifetime), "{seconds}: {lifetime}");
        }
    }
}

#[tokio::test]
async fn client_auth_says_how_the_secret_goes_to_the_token_endpoint() {
    for (source, is_in_form) in [("", false), ("client_auth = 'form'", true)] {
        let site = Site::start("", source, "").await;
        let [_, refresh] = site.sign_in(&[]).await;
        site.refresh(&refresh, &[]).await.pair();
        let forms = site.provider.state().forms.clone();
        let found: Vec<_> = forms
            .iter()
            .map(|form| form.contains_key("client_secret"))
            .collect();
        assert_eq!(found, [is_in_form; 2]);
    }
}

#[tokio::test]
async fn the_token_endpoint_takes_two_spellings_of_the_grants_route_and_no_other_route() {
    let site = Site::start("", "", "").await;
    let [_, refresh] = site.sign_in(&[]).await;
    for (second, status) in [
        ("https://MCP.example.com/mcp/", 200),
        ("https://mcp.example.com/x", 400),
    ] {
        let form = [
            ("grant_type", "refresh_token"),
            ("refresh_token", &refresh),
            ("client_id", &site.client),
            ("resource", RESOURCE),
            ("resource", second),
        ];
        let reply = send(http().post(site.url("/oauth/token")).form(&form)).await;
        assert_eq!(reply.status, status, "{second}");
    }
}

#[tokio::test]
async fn a_login_without_a_refresh_token_lapses_and_takes_no_clients_access_token_along() {
    let site = Site::start("", "", "").await;
    site.provider.state().omitted = vec!["refresh_token"];
    site.provider.state().lifetime = 1;
    let browser = &mut Browser::default();
    let [first, refresh] = site.connect(browser, &[]).await;
    let expiry = unix_time() + 1;
    eventually("the login has lapsed", async || unix_time() > expiry).await;

    site.provider.state().lifetime = 3600;
    let [second, _] = site.connect(browser, &[]).await;
    assert_eq!(site.provider.state().visits.len(), 2);
    assert_eq!(site.gateway.ping(&first).await.verdict(), SERVED);

    // Nothing shows that the first client's person had the present password.
    let reply = site.refresh(&refresh, &[]).await;
    assert_eq!(reply.json()["error"], "invalid_grant");
    assert_eq!(site.gateway.ping(&second).await.verdict(), SERVED);
}

#[tokio::test]
async fn tokens_of_a_replaced_application_keep_nobody_from_logging_in() {
    let site = Site::start("", "", "").await;
    let [_, old] = site.sign_in(&[]).await;
    // By itself, this answer could also mean that the gateway's secret is wrong.
    let refusal = json!({"error": "unauthorized_client"});
    site.provider.state().refresh_failure = Some((401, refusal));
    assert_eq!(site.refresh(&old, &[]).await.status, 503);

    let [access, _] = site.sign_in(&[]).await;

    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    let reply = site.refresh(&old, &[]).await;
    assert_eq!(reply.json()["error"], "invalid_grant");
}

#[tokio::test]
async fn a_changed_client_id_asks_for_a_new_sign_in_and_a_mistyped_one_does_not() {
    let site = Site::start("", "client_auth = 'form'", "").await;
    let [_, refresh] = site.sign_in(&[]).await;
    site.reconfigure("client_id = 'gateway'", "client_id = 'other'")
        .await;
    let refusal = Some((401, json!({"error": "unauthorized_client"})));
    site.provider.state().failure = refusal.clone();
    assert_eq!(site.refresh(&refresh, &[]).await.status, 503);

    // Now the provider knows the application, and refuses only the other one's token.
    site.provider.state().failure = None;
    site.provider.state().refresh_failure = refusal;
    let reply = site.refresh(&refresh, &[]).await;
    assert_eq!(reply.json()["error"], "invalid_grant");
}

/// Has the provider sign its access tokens with a key that it never publishes.
async fn hide_the_access_key(site: &Site) {
    let unpublished = Arc::new(Issuer::start().await);
    unpublished.add_key();
    let mut state = site.provider.state();
    state.access_claims = Some(json!({"iss": site.provider.issuer.url(), "scope": "admin"}));
    state.access_signer = Some(unpublished);
}

#[tokio::test]
async fn access_tokens_that_can_no_longer_be_verified_keep_nobody_from_logging_in() {
    let site = Site::start("", "", "").await;
    let [_, old] = site.sign_in(&[]).await;
    hide_the_access_key(&site).await;
    assert_eq!(site.refresh(&old, &[]).await.status, 503);

    let [access, _] = site.sign_in(&[]).await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.refresh(&old, &[]).await.status, 200);
}

#[tokio::test]
async fn access_tokens_that_stay_unverifiable_are_read_as_opaque_and_their_claims_do_not_count() {
    let settings = "token_ttl = '2s'\n[[sign_in.scope]]\nname = 'admin'\n";
    let site = Site::start("", "", settings).await;
    let [_, refresh] = site.sign_in(&[("scope", "admin")]).await;
    hide_the_access_key(&site).await;
    site.provider.state().withheld = vec!["admin"];
    assert_eq!(site.refresh(&refresh, &[]).await.status, 503);

    let end = unix_time() + 2;
    eventually("the fault has lasted", async || unix_time() > end).await;
    let reply = site.refresh(&refresh, &[]).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    assert!(reply.json()["scope"].is_null(), "{reply:?}");
}

#[tokio::test]
async fn the_first_access_token_counts_from_the_providers_answer() {
    let site = Site::start("", "", "").await;
    let code = &site.authorize(&[]).await.parameters()["code"];
    let later = unix_time() + 3;
    eventually("time has passed", async || unix_time() >= later).await;
    let reply = site.redeem(code, &[]).await;
    let lifetime = reply.json()["expires_in"].as_u64().unwrap();
    assert!((3500..=3598).contains(&lifetime), "{lifetime}");
}

#[tokio::test]
async fn a_code_that_is_older_than_token_ttl_serves_only_a_person_who_is_still_enabled() {
    let site = Site::start("", "", "token_ttl = '2s'").await;
    for (is_disabled, status) in [(false, 200), (true, 400)] {
        let code = &site.authorize(&[]).await.parameters()["code"];
        if is_disabled {
            site.provider.state().end_grants();
        }
        let later = unix_time() + 3;
        eventually("time has passed", async || unix_time() >= later).await;
        assert_eq!(site.redeem(code, &[]).await.status, status);
    }
}

#[tokio::test]
async fn only_the_person_who_refreshes_too_often_is_paced() {
    let site = Site::start("", "", "").await;
    let [_, mut alice] = site.sign_in(&[]).await;
    site.provider.state().user = "bob".into();
    let [_, bob] = site.sign_in(&[]).await;
    let calls = || site.provider.state().forms.len();
    let mut is_paced = false;
    for _ in 0..200 {
        let before = calls();
        [_, alice] = site.refresh(&alice, &[]).await.pair();
        is_paced = calls() == before;
        if is_paced {
            break;
        }
    }
    assert!(is_paced);
    let before = calls();
    site.refresh(&bob, &[]).await.pair();
    assert_eq!(calls(), before + 1);
}
