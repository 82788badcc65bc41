//! What a browser holds, and what its habits lead to. tests/interop has the same in Chromium.

use super::*;

impl Site {
    /// Logs in at the account page, and returns that page.
    async fn open_account(&self, browser: &mut Browser) -> Reply {
        let url = self.url("/oauth/account");
        let callback = self.callback(&browser.send(http().get(&url)).await).await;
        browser.send(http().get(callback)).await;
        browser.send(http().get(url)).await
    }

    /// Sends a form of the account page or of a page's header.
    fn action(&self, page: &Reply, action: &str) -> reqwest::RequestBuilder {
        let fields = [("key", page.field("key")), ("action", action)];
        http().post(self.url("/oauth/account")).form(&fields)
    }

    async fn grant_count(&self) -> usize {
        let listed = self.gateway.folder.run(&["grant", "list", "--json"]).await;
        let listed: serde_json::Value = serde_json::from_str(&listed.stdout).unwrap();
        listed["grants"].as_array().unwrap().len()
    }
}

#[tokio::test]
async fn the_account_is_confirmed_unless_the_person_has_just_logged_in() {
    let site = Site::start("", "", "").await;
    let now = jiff::Timestamp::now().as_second();
    for (auth_time, is_confirmed) in [
        (None, true),
        (Some(now - 600), true),
        (Some(now + 50), false),
    ] {
        site.provider.state().claims = Some(json!({"auth_time": auth_time}));
        let browser = &mut Browser::default();
        let callback = site.allow(browser, &[]).await;
        let reply = browser.send(http().get(callback)).await;
        assert_eq!(reply.status == 200, is_confirmed, "{auth_time:?}");
        assert_eq!(reply.text.contains("signed you in as alice"), is_confirmed);
    }
    assert_eq!(site.grant_count().await, 1);
}

#[tokio::test]
async fn consent_counts_only_for_the_account_that_its_page_named() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let unnamed = site.consent_page(browser, &[]).await;
    let account = site.open_account(browser).await;
    let for_alice = site.consent_page(browser, &[]).await;
    site.provider.state().user = "bob".into();
    let to_provider = browser.send(site.action(&account, "switch")).await;
    browser
        .send(http().get(site.callback(&to_provider).await))
        .await;

    for page in [unnamed, for_alice] {
        let reply = browser.send(site.decision(&page, "allow")).await;
        assert!(reply.text.contains("now signed in as bob"), "{reply:?}");
    }
    assert_eq!(site.grant_count().await, 0);
}

#[tokio::test]
async fn a_request_that_is_answered_again_makes_one_grant() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    site.open_account(browser).await;
    let first = site.consent_page(browser, &[]).await;
    let reloaded = site.consent_page(browser, &[]).await;

    let mut codes = Vec::new();
    for page in [&first, &first, &reloaded] {
        let reply = browser.send(site.decision(page, "allow")).await;
        codes.push(reply.parameters()["code"].clone());
    }
    assert!(codes.iter().all(|code| *code == codes[0]));
    let [access, _] = site.redeem(&codes[0], &[]).await.pair();

    let again = browser.send(site.decision(&first, "allow")).await;
    for page in [again, site.consent_page(browser, &[]).await] {
        assert!(page.text.contains("already allowed"), "{page:?}");
    }
    assert_eq!(site.grant_count().await, 1);
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
}

#[tokio::test]
async fn tabs_that_open_before_any_has_a_cookie_all_finish() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let mut pages = Vec::new();
    for state in ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10"] {
        let mut tab = Browser::default();
        pages.push((
            state,
            site.consent_page(&mut tab, &[("state", state)]).await,
        ));
        browser.0.append(&mut tab.0);
    }
    let mut callbacks = Vec::new();
    for (state, page) in pages {
        let to_provider = browser.send(site.decision(&page, "allow")).await;
        callbacks.push((state, site.callback(&to_provider).await));
    }
    for (state, callback) in callbacks {
        let back = site.arrive(browser, &callback).await.parameters();
        assert!(back["state"] == state && back.contains_key("code"));
    }
}

#[tokio::test]
async fn abandoned_logins_leave_few_cookies_and_the_newest_still_works() {
    let site = Site::start("", "", "").await;
    for length in [40, 1024] {
        let browser = &mut Browser::default();
        let mut callback = String::new();
        let mut state = String::new();
        for number in 0..40 {
            state = format!("{number:0length$}");
            callback = site.allow(browser, &[("state", &state)]).await;
            assert!(browser.cookies().len() < 4300, "{}", browser.cookies());
        }
        let (_, sent) = callback.split_once("&state=").unwrap();
        assert!(sent.len() <= 1024, "providers limit the state: {sent}");
        let back = site.arrive(browser, &callback).await.parameters();
        assert!(back["state"] == state && back.contains_key("code"));
    }
}

#[tokio::test]
async fn a_reloaded_callback_does_not_send_its_code_to_the_provider_again() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let callback = site.allow(browser, &[]).await;
    browser.send(http().get(&callback)).await;

    let code = &site.arrive(browser, &callback).await.parameters()["code"];
    site.redeem(code, &[]).await.pair();
    let page = browser.send(http().get(&callback)).await;

    assert!(page.text.contains("already allowed"), "{page:?}");
    let forms = &site.provider.state().forms;
    assert_eq!(forms.iter().filter(|it| it.contains_key("code")).count(), 1);
}

#[tokio::test]
async fn a_copy_of_the_cookies_is_worthless_after_a_sign_out_or_a_new_login() {
    let site = Site::start("", "", "").await;
    for action in ["sign-out", "switch"] {
        let browser = &mut Browser::default();
        let page = site.open_account(browser).await;
        let mut copy = browser.clone();
        let account = || http().get(site.url("/oauth/account"));
        assert_eq!(copy.send(account()).await.status, 200);

        let reply = browser.send(site.action(&page, action)).await;
        if action == "switch" {
            assert!(reply.parameters().contains_key("prompt"));
            browser.send(http().get(site.callback(&reply).await)).await;
        }

        assert_eq!(copy.send(account()).await.status, 303, "{action}");
    }
}

#[tokio::test]
async fn the_login_after_a_sign_out_asks_the_provider_for_a_new_one() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let page = site.open_account(browser).await;
    browser.send(site.action(&page, "sign-out")).await;

    let page = site.consent_page(browser, &[]).await;
    let to_provider = browser.send(site.decision(&page, "allow")).await;

    assert!(to_provider.parameters()["prompt"].contains("login"));
}

#[tokio::test]
async fn account_forms_need_this_browsers_key_and_the_gateways_origin() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let own = site.open_account(browser).await;
    let others = site.open_account(&mut Browser::default()).await;

    for action in ["sign-out", "switch", "sign-in"] {
        let foreign = site
            .action(&own, action)
            .header("origin", "https://other.example");
        for request in [site.action(&others, action), foreign] {
            let reply = browser.send(request).await;
            assert!(reply.is_error_page() && reply.header("set-cookie").is_empty());
        }
    }
    let page = browser.send(http().get(site.url("/oauth/account"))).await;
    assert_eq!(page.status, 200);
}

#[tokio::test]
async fn stale_duplicate_and_foreign_cookies_do_no_harm() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    site.open_account(browser).await;
    let mut line = b"theme=\xff; ".to_vec();
    for name in browser.0.keys() {
        line.extend(format!("{name}=!stale; ").bytes());
    }
    line.extend(browser.cookies().bytes());

    let request = http().get(site.url("/oauth/account"));
    let page = send(request.header("cookie", line)).await;

    assert!(page.status == 200 && page.text.contains("alice"));
}

#[tokio::test]
async fn a_resource_may_be_spelled_in_two_ways_but_names_one_route() {
    let second = "[[route]]\npath = '/other'\nupstream = 'http://127.0.0.1:1/'\n";
    let site = Site::start(second, "", "").await;
    let challenge = challenge(VERIFIER);
    for (also, status) in [
        ("https://MCP.example.com/mcp/", 200),
        (PUBLIC, 200),
        ("https://mcp.example.com/other", 303),
        ("https://other.example/mcp", 303),
    ] {
        let query = [
            ("response_type", "code"),
            ("client_id", &site.client),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
            ("resource", RESOURCE),
            ("resource", also),
        ];
        let reply = send(http().get(site.url("/oauth/authorize")).query(&query)).await;
        assert_eq!(reply.status, status, "{also}");
        if status == 303 {
            assert_eq!(reply.parameters()["error"], "invalid_target");
        } else {
            assert!(reply.text.contains("value=\"allow\""));
        }
    }
}

#[tokio::test]
async fn an_operator_signs_out_someone_who_has_a_session_and_no_grant() {
    let site = Site::start("", "", "").await;
    let alice = &mut Browser::default();
    site.open_account(alice).await;
    site.provider.state().user = "bob".into();
    let bob = &mut Browser::default();
    site.open_account(bob).await;

    let revoke = ["grant", "revoke", "--user", "alice"];
    assert_eq!(site.gateway.folder.run(&revoke).await.status, Some(0));

    let account = || http().get(site.url("/oauth/account"));
    assert_eq!(alice.send(account()).await.status, 303);
    assert_eq!(bob.send(account()).await.status, 200);
    assert_ne!(site.gateway.folder.run(&revoke).await.status, Some(0));
}

#[tokio::test]
async fn a_listed_clients_name_is_the_operators_even_if_its_id_is_a_url() {
    let id = "https://app.example.com/client.json";
    let table = format!("[[sign_in.client]]\nid = '{id}'\nredirects = ['{REDIRECT}']");
    let site = Site::start("", "", &table).await;
    let browser = &mut Browser::default();
    let page = site.consent_page(browser, &[("client_id", id)]).await;
    assert!(page.text.contains("has listed this"), "{page:?}");
    assert!(!page.text.contains("published by"));
}

#[tokio::test]
async fn an_unblock_brings_back_no_session() {
    let site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    site.open_account(browser).await;

    let folder = &site.gateway.folder;
    let blocked = folder.run(&["user", "block", "--unseen", "alice"]).await;
    let unblocked = folder.run(&["user", "unblock", "alice"]).await;
    assert_eq!([blocked.status, unblocked.status], [Some(0); 2]);
    eventually("the block is lifted", async || {
        let token = site.provider.token("alice", RESOURCE);
        site.gateway.ping(&token).await.verdict() == SERVED
    })
    .await;

    let page = browser.send(http().get(site.url("/oauth/account"))).await;
    assert_eq!(page.status, 303);
}
