//! The way through the browser.

use super::*;

#[tokio::test]
async fn a_client_with_only_the_url_finds_us_first_and_its_person_is_who_the_providers_token_names()
{
    let site = Site::start("", "", "").await;
    let resource = send(http().get(site.url("/.well-known/oauth-protected-resource/mcp")))
        .await
        .json();
    assert_eq!(
        resource["authorization_servers"],
        json!([PUBLIC, site.provider.issuer.url()])
    );
    let server = send(http().get(site.url("/.well-known/oauth-authorization-server")))
        .await
        .json();
    assert_eq!(
        (
            &server["issuer"],
            &server["code_challenge_methods_supported"]
        ),
        (&json!(PUBLIC), &json!(["S256"]))
    );

    // A client of revision 2025-03-26 names no resource.
    let back = site.authorize(&[("resource", "")]).await.parameters();
    assert_eq!([&back["state"], &back["iss"]], ["s 1", PUBLIC]);
    let reply = site.redeem(&back["code"], &[]).await;
    assert!(reply.header("cache-control") == "no-store" && reply.json().get("id_token").is_none());
    for token in [
        reply.text("access_token"),
        site.provider.token("alice", RESOURCE),
    ] {
        assert_eq!(site.gateway.ping(&token).await.verdict(), SERVED);
        let seen = [
            "x-auth-user",
            "x-auth-subject",
            "x-auth-issuer",
            "authorization",
        ]
        .map(|name| site.upstream.last().header(name));
        assert_eq!(seen, ["alice", "id-alice", site.provider.issuer.url(), ""]);
    }
}

#[tokio::test]
async fn consent_is_asked_every_time_before_the_provider_and_a_no_goes_back_to_the_client() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let callback = site.allow(browser, &[]).await;
    assert!(
        site.arrive(browser, &callback)
            .await
            .parameters()
            .contains_key("code")
    );
    let page = site.consent_page(browser, &[("prompt", "none")]).await;
    assert!(
        [
            "Notes",
            "127.0.0.1",
            "chose its own name",
            "your own computer"
        ]
        .iter()
        .all(|text| page.text.contains(text))
    );
    let reply = browser.send(site.decision(&page, "deny")).await;
    assert!(reply.header("location").starts_with(REDIRECT));
    assert_eq!(
        [&reply.parameters()["error"], &reply.parameters()["iss"]],
        ["access_denied", PUBLIC]
    );
}

#[tokio::test]
async fn the_form_and_the_callback_work_only_in_the_browser_that_began_and_a_state_only_once() {
    let site = Site::start("", "", "").await;
    let own = &mut Browser::default();
    let other = &mut Browser::default();
    let page = site.consent_page(own, &[]).await;
    site.consent_page(other, &[]).await;
    assert!(
        other
            .send(site.decision(&page, "allow"))
            .await
            .is_error_page()
    );
    assert!(
        own.send(
            site.decision(&page, "allow")
                .header("origin", "https://evil.example")
        )
        .await
        .is_error_page()
    );

    let to_provider = own.send(site.decision(&page, "allow")).await;
    let cookie = to_provider.header("set-cookie");
    let asked = to_provider.parameters();
    assert!(
        cookie.starts_with("__Host-")
            && ["Secure", "HttpOnly", "SameSite=Lax"]
                .iter()
                .all(|flag| cookie.contains(flag))
    );
    assert!(
        asked["code_challenge_method"] == "S256" && asked["code_challenge"] != challenge(VERIFIER)
    );
    let callback = site.callback(&to_provider).await;
    let mut copy = own.clone();
    assert!(
        other.send(http().get(&callback)).await.is_error_page()
            && site.provider.state().forms.is_empty()
    );
    assert!(
        site.arrive(own, &callback)
            .await
            .parameters()
            .contains_key("code")
    );
    assert!(
        copy.send(http().get(site.callback(&to_provider).await))
            .await
            .is_error_page()
    );
    assert_eq!(site.provider.state().forms.len(), 1);
}

#[tokio::test]
async fn an_answer_of_another_issuer_or_with_anothers_id_token_makes_no_grant() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let callback = site.allow(browser, &[]).await + "&iss=https://evil.example";
    assert!(
        browser.send(http().get(callback)).await.is_error_page()
            && site.provider.state().forms.is_empty()
    );
    for claims in [
        json!({"nonce": "other"}),
        json!({"aud": "other"}),
        json!({"exp": 1}),
        json!({"iss": "https://evil.example"}),
    ] {
        site.provider.state().claims = Some(claims.clone());
        assert!(site.authorize(&[]).await.is_error_page(), "{claims}");
    }
}

#[tokio::test]
async fn pkce_is_required_and_other_bad_requests_get_the_rfcs_error_with_our_issuer() {
    let site = Site::start("", "", "").await;
    for (change, error) in [
        (("code_challenge", ""), "invalid_request"),
        (("code_challenge_method", ""), "invalid_request"),
        (("code_challenge_method", "plain"), "invalid_request"),
        (("response_type", "token"), "unsupported_response_type"),
        (("resource", "https://other.example/mcp"), "invalid_target"),
    ] {
        let back = site
            .consent_page(&mut Browser::default(), &[change])
            .await
            .parameters();
        assert_eq!(
            [&back["error"], &back["iss"], &back["state"]],
            [error, PUBLIC, "s 1"],
            "{change:?}"
        );
    }
}

#[tokio::test]
async fn pages_escape_what_others_wrote_and_can_be_neither_framed_nor_scripted() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let client = site
        .register(json!({"client_name": "<img src=x>", "redirect_uris": [REDIRECT]}))
        .await
        .text("client_id");
    let consent = site.consent_page(browser, &[("client_id", &client)]).await;
    let callback = site
        .allow(browser, &[])
        .await
        .replace("code=", "error=x&error_description=<img%20src=x>&was=");
    for page in [consent, browser.send(http().get(callback)).await] {
        assert!(
            page.text.contains("img src=x") && !page.text.contains("<img"),
            "{page:?}"
        );
        let policy = page.header("content-security-policy");
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        assert!(
            !policy.contains("form-action"),
            "it would stop Chrome's redirect"
        );
    }
}

#[tokio::test]
async fn someone_who_is_not_admitted_learns_as_whom_they_signed_in() {
    let site = Site::start("", "allow_users = ['bob']", "").await;
    let page = site.authorize(&[]).await;
    assert!(
        page.status == 403 && page.is_error_page() && page.text.contains("signed in as alice"),
        "{page:?}"
    );
    assert!(
        !site
            .gateway
            .folder
            .run(&["grant", "list"])
            .await
            .stdout
            .contains("alice")
    );
}

#[tokio::test]
async fn a_person_sees_and_disconnects_only_their_own_clients_and_no_upstream_sees_our_cookies() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let [alices, _] = site.sign_in(&[]).await;
    site.provider.state().user = "bob".into();
    let [bobs, _] = site.sign_in(&[]).await;
    let listed = site
        .gateway
        .folder
        .run(&["grant", "list", "--json", "--user", "alice"])
        .await
        .stdout;
    let listed: serde_json::Value = serde_json::from_str(&listed).unwrap();
    let url = site.url("/oauth/grants");
    let foreign = listed["grants"][0]["id"].as_str().unwrap();
    let callback = site.callback(&browser.send(http().get(&url)).await).await;
    browser.send(http().get(callback)).await;
    let page = browser.send(http().get(&url)).await;
    assert!(
        page.text.contains("bob") && !page.text.contains(foreign),
        "{page:?}"
    );

    let disconnect =
        |key: &str, grant: &str| http().post(&url).form(&[("key", key), ("grant", grant)]);
    assert!(
        browser
            .send(disconnect("guess", page.field("grant")))
            .await
            .is_error_page()
    );
    browser.send(disconnect(page.field("key"), foreign)).await;
    let ping = post(&site.gateway.mcp(), rpc("ping", json!({})))
        .header("cookie", browser.cookies() + "; theme=dark");
    assert_eq!(send(ping.bearer_auth(&bobs)).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("cookie"), "theme=dark");
    browser
        .send(disconnect(page.field("key"), page.field("grant")))
        .await;
    assert_eq!(site.refusal(&bobs).await, "revoked-token");
    assert_eq!(site.gateway.ping(&alices).await.verdict(), SERVED);
}
