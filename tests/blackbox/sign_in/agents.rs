//! The tokens that people make for their agents on the account page.

use axum::response::IntoResponse;

use super::*;
use crate::agents::{EXCHANGE, delegate, listen, start_call};

const USUAL: [(&str, &str); 3] = [
    ("name", "nightly"),
    ("tool", "read"),
    ("expires_in", "3600"),
];

/// Logs in on the account page of `gateway`, whose public URL is `public`.
pub async fn open_account(gateway: &Gateway, public: &str) -> Browser {
    let mut browser = Browser::default();
    let mut url = format!("{}/oauth/account", gateway.url);
    loop {
        let reply = browser.send(http().get(&url)).await;
        if reply.status == 200 {
            return browser;
        }
        url = reply.header("location").to_owned();
        assert_ne!(url, "", "{reply:?}");
        if let Some(path) = url.strip_prefix(public) {
            url = format!("{}{path}", gateway.url);
        }
    }
}

pub async fn agent_form(gateway: &Gateway, browser: &mut Browser, resource: &str) -> Reply {
    let url = format!("{}/oauth/agents", gateway.url);
    browser
        .send(http().get(url).query(&[("resource", resource)]))
        .await
}

/// Fills in the form on `page`, still without cookies.
pub fn filled(gateway: &Gateway, page: &Reply, fields: Changes<'_>) -> reqwest::RequestBuilder {
    let hidden = ["key", "owner", "form", "resource"].map(|name| (name, page.field(name)));
    let url = format!("{}/oauth/agents", gateway.url);
    http().post(url).form(&changed(&hidden, fields))
}

pub fn token_on(page: &Reply) -> String {
    let start = page.text.split_once("<code id=\"token\">");
    let (_, rest) = start.unwrap_or_else(|| panic!("no token: {page:?}"));
    rest.split('<').next().unwrap().to_owned()
}

async fn start(route: &str, sign_in: &str) -> Site {
    Site::start(route, "", &format!("{sign_in}\n[agents]\nmax_ttl = '2d'\n")).await
}

/// Logs in, and makes a token with the tool `read`.
async fn make(site: &Site) -> (Browser, String) {
    let mut browser = open_account(&site.gateway, PUBLIC).await;
    let form = agent_form(&site.gateway, &mut browser, RESOURCE).await;
    let token = token_on(&browser.send(filled(&site.gateway, &form, &USUAL)).await);
    (browser, token)
}

async fn account(site: &Site, browser: &mut Browser) -> Reply {
    browser.send(http().get(site.url("/oauth/account"))).await
}

async fn comes_to(site: &Site, token: &str, verdict: (u16, &str)) {
    let call = tool_call("read", json!({}));
    let has_it = async || site.gateway.call(token, &call).await.verdict() == verdict;
    eventually(&format!("the agent gets {verdict:?}"), has_it).await;
}

#[tokio::test]
async fn a_person_ticks_from_their_own_tools_sees_the_token_once_and_revokes_it() {
    let rules = "rule = [{ effect = 'allow' }, { effect = 'deny', tools = ['purge'] }]";
    let site = start(rules, "").await;
    site.upstream.script(|seen| {
        let tools = ["read", "write", "purge", "*", "<b>"].map(|name| json!({"name": name}));
        let reply = json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": {"tools": tools}});
        (seen.json()["method"] == "tools/list").then(|| axum::Json(reply).into_response())
    });
    let gateway = &site.gateway;
    let mut browser = open_account(gateway, PUBLIC).await;
    let form = agent_form(gateway, &mut browser, RESOURCE).await;
    let offers = |tool: &str| {
        form.text
            .contains(&format!(r#"name="tool" value="{tool}""#))
    };
    assert_eq!(
        ["read", "write", "purge", "*", "<b>"].map(offers),
        [true, true, false, false, false]
    );

    let shown = browser.send(filled(gateway, &form, &USUAL)).await;
    assert_eq!(shown.header("cache-control"), "no-store");
    let token = token_on(&shown);
    assert!(shown.text.contains(&format!("Bearer {token}")));
    assert_eq!(
        browser.send(filled(gateway, &form, &USUAL)).await.status,
        303
    );
    comes_to(&site, &token, SERVED).await;
    let seen = site.upstream.last();
    assert_eq!(
        [seen.header("x-auth-user"), seen.header("x-auth-actor")],
        ["alice", "nightly"]
    );
    let before = site.upstream.count();
    let refused = gateway.call(&token, tool_call("write", json!({}))).await;
    assert_eq!(
        (refused.verdict(), site.upstream.count()),
        ((200, "not-delegated"), before)
    );

    let is_used = async || {
        !account(&site, &mut browser)
            .await
            .text
            .contains("No use recorded")
    };
    eventually("the page shows the last use", is_used).await;
    let page = account(&site, &mut browser).await;
    assert_eq!(page.text.matches("<h3>nightly</h3>").count(), 1);
    assert!(!page.text.contains(&token) && !gateway.folder.read("audit.log").contains(&token));

    let child = delegate(gateway, &token, &[("name", "helper"), ("tool", "*")]).await;
    let stream = listen(gateway, &child).await;
    assert_eq!(
        site.upstream.last().header("x-auth-actor"),
        "nightly/helper"
    );
    let revocation = ["key", "owner", "revoke"].map(|name| (name, page.field(name)));
    browser
        .send(http().post(site.url("/oauth/agents")).form(&revocation))
        .await;
    ended(stream).await;
    for token in [&token, &child] {
        assert_eq!(site.refusal(token).await, "revoked-token");
    }
    let metadata = send(http().get(site.url("/.well-known/oauth-authorization-server"))).await;
    assert!(metadata.text.contains(EXCHANGE));
}

#[tokio::test]
async fn only_the_persons_own_browser_makes_or_revokes_a_token_and_only_within_the_limits() {
    let site = start("", "").await;
    let gateway = &site.gateway;
    let (mut browser, token) = make(&site).await;
    let form = agent_form(gateway, &mut browser, RESOURCE).await;
    for (change, status) in [
        (("name", ""), 400),
        (("name", "a/b"), 400),
        (("tool", ""), 400),
        (("expires_in", ""), 400),
        (("expires_in", "172801"), 400),
        (("key", "forged"), 400),
        (("owner", "another"), 303),
        (("resource", "https://other.example.com/mcp"), 303),
    ] {
        let fields = [&USUAL[..], &[change]].concat();
        let reply = browser.send(filled(gateway, &form, &fields)).await;
        assert_eq!(reply.status / 100, status / 100, "{change:?}");
    }
    let foreign = filled(gateway, &form, &USUAL).header("origin", "https://other.example.com");
    assert!(browser.send(foreign).await.is_error_page());
    assert!(
        send(filled(gateway, &form, &USUAL).bearer_auth(&token))
            .await
            .is_error_page()
    );
    let page = account(&site, &mut browser).await;
    assert_eq!(page.text.matches("name=\"revoke\"").count(), 1);

    site.provider.state().user = "bob".to_owned();
    let mut bobs = open_account(gateway, PUBLIC).await;
    let bobs_form = agent_form(gateway, &mut bobs, RESOURCE).await;
    bobs.send(filled(
        gateway,
        &bobs_form,
        &[("revoke", page.field("revoke"))],
    ))
    .await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_login_that_is_over_15_minutes_old_makes_no_token() {
    let site = start("", "").await;
    let mut browser = open_account(&site.gateway, PUBLIC).await;
    let form = agent_form(&site.gateway, &mut browser, RESOURCE).await;
    let store = rusqlite::Connection::open(site.gateway.folder.path("grants.sqlite")).unwrap();
    let age = "UPDATE records SET value = json_set(value, '$.began_at', ?1) \
               WHERE key LIKE 's:%'";
    assert_eq!(store.execute(age, [unix_time() as i64 - 901]).unwrap(), 1);

    let reply = browser.send(filled(&site.gateway, &form, &USUAL)).await;

    assert!(
        reply.status == 403 && reply.text.contains("Sign in again"),
        "{reply:?}"
    );
    assert!(
        !account(&site, &mut browser)
            .await
            .text
            .contains("nightly</h3>")
    );
}

#[tokio::test]
async fn the_agent_follows_what_the_provider_says_about_its_person() {
    let rules = "rule = [{ effect = 'allow', groups = ['staff'] }]";
    let site = start(rules, "token_ttl = '1s'").await;
    let set_groups = |groups| site.provider.state().claims = Some(json!({"groups": [groups]}));
    set_groups("staff");
    let (_, token) = make(&site).await;
    let child = delegate(&site.gateway, &token, &[]).await;
    comes_to(&site, &child, SERVED).await;

    set_groups("alumni");
    comes_to(&site, &child, (200, "denied-by-policy")).await;
    set_groups("staff");
    site.provider.state().failure = Some((503, json!({})));
    comes_to(&site, &token, (503, "provider-unavailable")).await;
    site.provider.state().failure = None;
    comes_to(&site, &child, SERVED).await;

    // No request is sent, so the open stream alone has the provider asked.
    let stream = listen(&site.gateway, &child).await;
    site.provider.state().end_grants();
    ended(stream).await;
    open_account(&site.gateway, PUBLIC).await;
    for token in [&token, &child] {
        assert_eq!(site.refusal(token).await, "revoked-token");
    }
}

#[tokio::test]
async fn an_agents_running_call_ends_when_its_person_gets_a_scope_that_denies_it() {
    let rules = "rule = [{ effect = 'allow' }, { effect = 'deny', scopes = ['suspended'] }]";
    let site = start(rules, "token_ttl = '1s'").await;
    let set_scope = |scope| {
        site.provider.state().access_claims = Some(json!({"aud": RESOURCE, "scope": scope}));
    };
    set_scope("openid");
    let mut browser = open_account(&site.gateway, PUBLIC).await;
    let form = agent_form(&site.gateway, &mut browser, RESOURCE).await;
    let fields = [USUAL[0], ("tool", "stream"), USUAL[2]];
    let token = token_on(&browser.send(filled(&site.gateway, &form, &fields)).await);
    let call = start_call(&site.gateway, &token).await;

    set_scope("openid suspended");

    assert!(ended(call).await.contains("open"));
    let again = tool_call("stream", json!({}));
    let again = site.gateway.call(&token, again).await;
    assert_eq!(again.verdict(), (200, "denied-by-policy"));
}

#[tokio::test]
async fn a_lapsed_login_suspends_the_agent_until_the_next() {
    let site = start("", "token_ttl = '1s'").await;
    site.provider.state().reply = Some(json!({"refresh_expires_in": 60}));
    let (_, token) = make(&site).await;
    // From its next answer on, the provider's refresh tokens are about to lapse.
    site.provider.state().reply = Some(json!({"refresh_expires_in": 1}));
    let asked = site.provider.state().forms.len();
    let has_asked = async || {
        site.gateway.ping(&token).await.status == 200 && site.provider.state().forms.len() > asked
    };
    eventually("the provider is asked again", has_asked).await;
    site.provider.state().end_grants();

    comes_to(&site, &token, (401, "invalid-token")).await;
    assert!(site.gateway.ping(&token).await.text.contains("suspended"));
    site.provider.state().reply = None;
    open_account(&site.gateway, PUBLIC).await;
    comes_to(&site, &token, SERVED).await;

    site.reconfigure("[agents]\nmax_ttl = '2d'", "").await;
    assert_eq!(site.refusal(&token).await, "invalid-token");
}

#[tokio::test]
async fn a_token_from_signing_in_delegates_with_its_client_and_ends_with_its_grant() {
    let site = start("[route.upstream_token]\nkind = 'provider'", "").await;
    let [access, refresh] = site.sign_in(&[]).await;
    site.gateway.ping(&access).await;
    let parents = site.upstream.last();
    let child = delegate(&site.gateway, &access, &[("name", "helper")]).await;

    assert_eq!(site.gateway.ping(&child).await.verdict(), SERVED);
    for name in ["x-auth-client", "authorization"] {
        assert_ne!(parents.header(name), "");
        assert_eq!(site.upstream.last().header(name), parents.header(name));
    }
    site.post("/oauth/revoke", &[("token", &refresh)], &[])
        .await;
    assert_eq!(site.refusal(&child).await, "revoked-token");
}

#[tokio::test]
async fn explain_who_judges_an_agents_token_by_its_own_tools() {
    let site = start("", "").await;
    let (_, token) = make(&site).await;
    comes_to(&site, &token, SERVED).await;
    let folder = &site.gateway.folder;
    eventually("the call is recorded", async || {
        folder.read("audit.log").contains("tools/call")
    })
    .await;
    for (tool, verdict) in [("read", "allowed"), ("write", "denied")] {
        let said = folder
            .run(&["explain", "--who", "--json", "--tool", tool])
            .await;
        let report: serde_json::Value = serde_json::from_str(&said.stdout).expect(&said.stderr);
        let callers = report["routes"][0]["callers"].as_array().unwrap();
        let found: Vec<serde_json::Value> = callers
            .iter()
            .map(|caller| json!([caller["user"], caller["actor"], caller["verdict"]]))
            .collect();
        let expected = json!([["alice", null, "allowed"], ["alice", "nightly", verdict]]);
        assert_eq!(json!(found), expected);
    }
}

#[tokio::test]
async fn the_operators_list_tells_an_agents_token_from_a_sign_in() {
    let site = start("", "").await;
    make(&site).await;
    site.sign_in(&[]).await;
    let folder = &site.gateway.folder;
    let text = folder.run(&["grant", "list"]).await.stdout;
    assert!(text.contains("alice via nightly"), "{text}");
    let listed = folder.run(&["grant", "list", "--json"]).await.stdout;
    let listed: serde_json::Value = listed.parse().unwrap();
    let grants = listed["grants"].as_array().unwrap().iter();
    let shown: Vec<_> = grants
        .map(|it| json!([it["kind"], it["user"], it["actor"], it["tools"]]))
        .collect();
    for expected in [
        json!(["agent", "alice", "nightly", ["read"]]),
        json!(["sign-in", "alice", null, null]),
    ] {
        assert!(shown.contains(&expected), "{shown:?}");
    }
}
