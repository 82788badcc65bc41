//! How long the pages' forms last, on a paused clock.

use http::Response;
use serde_json::json;
use tokio::time::advance;

use super::*;
use crate::identity::principal::stored::ProviderAnswer;
use crate::sign_in::login::{StoredSession, TokenSet};
use crate::sign_in::storage::{session_key, to_text};
use crate::store::backend::Swap;

const BASE: &str = "https://mcp.example.com";
const MINUTE: Duration = Duration::from_secs(60);

impl Site {
    /// Sends a GET, or a POST if there is a `form`, from a browser that also has `cookie`.
    async fn browse(&self, url: &str, form: Option<String>, cookie: &str) -> Response<String> {
        let request = Request::builder()
            .method(if form.is_some() { "POST" } else { "GET" })
            .uri(url)
            .header("cookie", "__Host-seatgate-oauth-browser-a=secret")
            .header("cookie", cookie)
            .body(form.unwrap_or_default().into())
            .unwrap();
        let endpoints = self.sign_in.endpoints([&self.gate]).unwrap();
        let (head, body) = endpoints.answer(request).await.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Response::from_parts(head, String::from_utf8(body.into()).unwrap())
    }

    /// Stores a session of the grant's person that lasts for `lifetime`, and returns its cookie.
    async fn session(&self, grant: &Grant, lifetime: Duration) -> String {
        let grants = self.sign_in.grants();
        let keys = &self.sign_in.0.keys;
        let answer = ProviderAnswer::of(grant.person.clone());
        let set = TokenSet::new("openid".into(), keys, &ProviderTokens::default(), answer);
        let mut loaded = grants.login_or_new(&grant.owner(), ISSUER).await.unwrap();
        loaded.login.put(set);
        let session = StoredSession::new(grant.owner(), clock::unix() + lifetime.as_secs());
        let insertion = Swap {
            key: session_key(&digest("id")),
            old: None,
            new: Some(to_text(&session)),
        };
        let swaps = vec![loaded.swap(), insertion];
        assert!(grants.records().write_all_quietly(swaps).await.unwrap());
        let value = keys.seal(
            &format!("session {BASE}"),
            &json!({"owner": grant.owner(), "id": "id"}),
        );
        let name = format!("__Host-seatgate-oauth-session-{}", &digest(BASE)[..8]);
        format!("{name}={value}")
    }
}

/// Returns the text of `page` from `start` to the next quotation mark.
fn after<'a>(page: &'a Response<String>, start: &str) -> &'a str {
    let body = page.body();
    let (_, rest) = body.split_once(start).expect(body);
    rest.split_once('"').unwrap().0
}

#[tokio::test(start_paused = true)]
async fn an_old_consent_page_grants_nothing_and_can_be_started_again_for_a_day() {
    let site = Site::new("");
    let link = format!(
        "/oauth/authorize?client_id=app&response_type=code&code_challenge_method=S256&code_challenge={}",
        digest(VERIFIER)
    );
    let consent = site.browse(&link, None, "").await;
    let request = after(&consent, r#"name="request" value=""#);
    advance(16 * MINUTE).await;

    let form = format!("request={request}&decision=allow");
    let expired = site.browse("/oauth/authorize", Some(form), "").await;

    assert!(expired.body().contains("This sign-in has expired"));
    let again = after(&expired, r#"class="button primary" href=""#);
    assert_eq!(site.browse(again, None, "").await.status(), 200);
    advance(24 * 60 * MINUTE).await;
    let page = site.browse(again, None, "").await;
    assert!(page.status() == 400 && !page.body().contains("Start again"));
    assert!(page.body().contains("Back to the application"));
}

#[tokio::test(start_paused = true)]
async fn disconnect_works_for_as_long_as_the_session_and_says_so_afterwards() {
    for (minutes, is_disconnected) in [(16, true), (31, false)] {
        let site = Site::new("");
        let (grant, code) = site.grant();
        site.sign_in.grants().insert(&grant).await.unwrap();
        let tokens = site.redeem(&code).await;
        let cookie = site.session(&grant, 30 * MINUTE).await;
        let page = site.browse("/oauth/account", None, &cookie).await;
        let key = after(&page, r#"name="key" value=""#);
        advance(minutes * MINUTE).await;

        let form = format!("key={key}&grant={}", grant.id);
        let mut page = site.browse("/oauth/account", Some(form), &cookie).await;

        let mut words = "Nothing was disconnected";
        if is_disconnected {
            let next = page.headers()["location"].to_str().unwrap().to_owned();
            page = site.browse(&next, None, &cookie).await;
            words = "App is disconnected from /mcp.";
        }
        assert!(page.body().contains(words), "{}", page.body());
        let user = site.user(tokens["access_token"].as_str().unwrap()).await;
        assert_eq!(user.is_err(), is_disconnected);
    }
}
