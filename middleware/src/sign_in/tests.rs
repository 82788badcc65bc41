mod pages;
mod storage;

use std::time::Duration;

use http::Request;
use http_body_util::BodyExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;
use tokio::time::sleep;

use super::clients::Client;
use super::grant::{Code, Grant};
use super::keys::{ACCESS, CODE, REFRESH, digest, encode};
use super::login::Login;
use super::redirects::{Redirect, Redirects};
use super::*;
use crate::base::clock;
use crate::identity::principal::stored::Person;
use crate::outbound::tokens::ProviderTokens;
use crate::{OidcVerifier, Principal, Refusal, Source};

const ISSUER: &str = "http://127.0.0.1:1";
const URL: &str = "https://mcp.example.com/mcp";
const VERIFIER: &str = "a-verifier-that-has-at-least-forty-three-characters";
const ID: [u8; 16] = [1; 16];

struct Site {
    sign_in: SignIn,
    gate: Gate,
    folder: Option<tempfile::TempDir>,
}

impl Site {
    /// Its store begins as `sql` makes it.
    fn new(sql: &str) -> Self {
        Self::with(sql, |builder| builder)
    }

    fn with(sql: &str, change: impl FnOnce(SignInBuilder) -> SignInBuilder) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("grants.sqlite");
        rusqlite::Connection::open(&path)
            .unwrap()
            .execute_batch(sql)
            .unwrap();
        let mut site = Self::on(Grants::open(path).unwrap(), change);
        site.folder = Some(folder);
        site
    }

    fn on(grants: Grants, change: impl FnOnce(SignInBuilder) -> SignInBuilder) -> Self {
        let oidc = OidcVerifier::builder(ISSUER, [URL])
            .groups_claim(["permissions"])
            .build()
            .unwrap();
        let builder = SignIn::builder("https://mcp.example.com", &oidc, "gateway").client(
            "app",
            "App",
            &["https://app.example.com/".into()],
            None,
        );
        let sign_in = change(builder).build(grants, &[7; 32]).unwrap();
        let gate = Gate::builder(URL, Source::new("oidc", oidc).also(sign_in.clone()))
            .build()
            .unwrap();
        Self {
            sign_in,
            gate,
            folder: None,
        }
    }

    /// Returns a grant of format 1 as the callback left it, and its code.
    fn grant(&self) -> (Grant, String) {
        let keys = &self.sign_in.0.keys;
        let now = clock::unix();
        let code = keys.mint(CODE, &ID, now + 60);
        let mut grant = Grant {
            version: 1,
            id: encode(ID),
            provider: ISSUER.into(),
            client: Client {
                id: "app".into(),
                name: "App".into(),
                ..Client::default()
            },
            resource: URL.into(),
            created_at: now,
            expires_at: now + 900,
            code: Code {
                digest: digest(&code),
                challenge: digest(VERIFIER),
                is_spent: false,
            },
            ..Grant::default()
        };
        [
            grant.person.issuer,
            grant.person.subject,
            grant.person.login,
        ] = [ISSUER, "7", "alice"].map(String::from);
        grant.person.scopes = Some(Default::default());
        grant.tokens = keys.seal(
            &grant.seal_purpose(),
            &ProviderTokens {
                access: "providers".into(),
                ..Default::default()
            },
        );
        (grant, code)
    }

    async fn post(&self, path: &str, body: String) -> Value {
        let endpoints = self.sign_in.endpoints([&self.gate]).unwrap();
        let response = endpoints
            .answer(Request::post(path).body(body.into()).unwrap())
            .await;
        serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap()
    }

    async fn redeem(&self, code: &str) -> Value {
        self.post(
            "/oauth/token",
            format!(
                "client_id=app&grant_type=authorization_code&code={code}&code_verifier={VERIFIER}"
            ),
        )
        .await
    }

    async fn user(&self, token: &str) -> Result<String, Refusal> {
        Ok(self.gate.authenticate(token).await?.user_id().to_owned())
    }
}

#[tokio::test(start_paused = true)]
async fn a_code_lasts_a_minute() {
    for (seconds, works) in [(50, true), (61, false)] {
        let site = Site::new("");
        let (grant, code) = site.grant();
        site.sign_in.grants().insert(&grant).await.unwrap();
        sleep(Duration::from_secs(seconds)).await;
        assert_eq!(site.redeem(&code).await["access_token"].is_string(), works);
    }
}

#[tokio::test(start_paused = true)]
async fn an_access_token_lasts_its_ttl() {
    let site = Site::new("");
    let (grant, code) = site.grant();
    site.sign_in.grants().insert(&grant).await.unwrap();
    let token = site.redeem(&code).await["access_token"]
        .as_str()
        .unwrap()
        .to_owned();
    for (seconds, verdict) in [
        (3500, Ok("alice".to_owned())),
        (102, Err(Refusal::ExpiredToken)),
    ] {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        assert_eq!(site.user(&token).await, verdict);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replaced_refresh_token_yields_the_newest_for_the_grace_and_then_ends_the_grant() {
    for (token_ttl, configured, grace) in
        [(3600, None, 3600), (60, None, 120), (3600, Some(30), 30)]
    {
        let site = Site::with("", |mut builder| {
            if let Some(seconds) = configured {
                builder = builder.refresh_grace(Duration::from_secs(seconds));
            }
            builder.token_ttl(Duration::from_secs(token_ttl))
        });
        let server = &site.sign_in.0;
        let (mut grant, _) = site.grant();
        grant.expires_at = clock::unix() + 86_400;
        let mut issue = |after: Option<&str>| {
            let access = (clock::unix() + 7200, Vec::new());
            grant.issue(&server.keys, &ID, access, after, grace)
        };
        let [_, first] = issue(None);
        let [_, second] = issue(Some(&first));
        let [access, third] = issue(Some(&second));
        server.grants.insert(&grant).await.unwrap();
        let (_, link) = server.linked(&grant.id).await.unwrap().unwrap();
        let form = format!("client_id=app&grant_type=refresh_token&refresh_token={first}");

        tokio::time::advance(Duration::from_secs(grace - 10)).await;
        // There is no provider here, so its answer is made recent.
        let renew = |login: &mut Login| login.sets[0].answered_at = clock::unix();
        server
            .grants
            .update_login(&link.owner, renew)
            .await
            .unwrap();
        assert_eq!(
            site.post("/oauth/token", form.clone()).await["refresh_token"],
            third
        );
        tokio::time::advance(Duration::from_secs(12)).await;
        assert_eq!(
            site.post("/oauth/token", form).await["error"],
            "invalid_grant"
        );
        assert_eq!(site.user(&access).await, Err(Refusal::RevokedToken));
    }
}

#[tokio::test]
async fn a_store_of_format_1_opens_whole_with_its_tokens_and_clients() {
    let fixture = include_str!("fixtures/grants-1.sql");
    let noted = |name: &str| {
        fixture
            .lines()
            .find_map(|line| line.strip_prefix(&format!("-- {name}: ")))
            .unwrap()
    };
    let site = Site::new(fixture);
    assert_eq!(
        site.sign_in.grants().list().await.unwrap()[0].client_name,
        "App"
    );
    assert_eq!(site.user(noted("access")).await.unwrap(), "alice");
    assert_eq!(
        site.sign_in
            .provider_tokens(noted("access"), None)
            .await
            .unwrap()
            .access,
        "providers"
    );
    let revoke = |client: &str| {
        site.post(
            "/oauth/revoke",
            format!("client_id={client}&token={}", noted("refresh")),
        )
    };
    assert_eq!(
        revoke(noted("client")).await["error"],
        "invalid_grant",
        "a known client, and not the grant's"
    );
    revoke("app").await;
    assert_eq!(site.user(noted("access")).await, Err(Refusal::RevokedToken));
}

#[tokio::test]
async fn a_released_grant_loses_the_scope_that_its_person_gave_themselves() {
    let fixture = include_str!("fixtures/grants-1.sql");
    let access = fixture
        .lines()
        .find_map(|line| line.strip_prefix("-- access: "))
        .unwrap();
    let identity = Site::new(fixture).gate.authenticate(access).await.unwrap();
    assert!(identity.scopes().is_empty() && !identity.scopes_known());

    let declare =
        |builder: SignInBuilder| builder.scope(Scope::new("mcp").granted_by(GrantedBy::Person));
    let identity = Site::with(fixture, declare)
        .gate
        .authenticate(access)
        .await
        .unwrap();
    assert_eq!(identity.scopes(), ["mcp"]);
}

#[tokio::test]
async fn a_released_grant_is_read_again_from_the_providers_stored_token() {
    for (audience, scopes, groups) in [
        (URL, vec!["mcp"], vec!["enter"]),
        ("https://other.example.com", vec![], vec![]),
    ] {
        let site = Site::new("");
        site.sign_in.endpoints([&site.gate]).unwrap();
        let (mut grant, _) = site.grant();
        let claims = serde_json::json!({
            "iss": ISSUER, "aud": audience, "sub": "7", "preferred_username": "alice",
            "scope": "mcp read-only", "permissions": ["enter"],
        });
        let tokens = ProviderTokens {
            access: format!(
                "{}.{}.",
                encode(r#"{"alg":"RS256"}"#),
                encode(claims.to_string())
            ),
            ..Default::default()
        };
        let keys = &site.sign_in.0.keys;
        grant.tokens = keys.seal(&grant.seal_purpose(), &tokens);
        grant.person =
            Person::of(&Principal::new(ISSUER, "7", "alice").with_groups(vec!["enter".into()]));
        grant.person.scopes = None;
        let now = clock::unix();
        let [access, _] = grant.issue(
            keys,
            &ID,
            (now + 600, vec!["admin".into(), "mcp".into()]),
            None,
            120,
        );
        site.sign_in.grants().insert(&grant).await.unwrap();

        let identity = site.gate.authenticate(&access).await.unwrap();
        assert_eq!(identity.scopes(), scopes);
        assert_eq!(identity.groups(), groups);
        assert_eq!(identity.groups_known(), audience == URL);
        assert_eq!(identity.provider_scopes().unwrap(), ["mcp", "read-only"]);
    }
}

#[tokio::test]
async fn a_grant_of_a_later_format_admits_nobody_and_hides_no_other() {
    let fixture = include_str!("fixtures/grants-1.sql");
    let site = Site::new(&fixture.replace(r#""version":1"#, r#""version":3"#));
    let access = fixture
        .lines()
        .find_map(|line| line.strip_prefix("-- access: "))
        .unwrap();
    assert_eq!(site.user(access).await, Err(Refusal::StoreUnavailable));
    site.sign_in
        .grants()
        .insert(&Grant {
            id: "other".into(),
            ..site.grant().0
        })
        .await
        .unwrap();
    assert_eq!(site.sign_in.grants().list().await.unwrap().len(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_allowed_redirect_leads_to_loopback_or_the_listed_address(
        text in "( |https?:|HTTP:|javascript:)[/\\\\]{0,3}(localhost|127.0.0.1|app.example.com|evil.example|@|:80|\\.|/|/back|/\\.\\.|%2e|#|\\?|\t){1,5}",
    ) {
        let allowed = Redirects::new(vec!["https://app.example.com/back".into()]).unwrap();
        if let Some(Redirect(url)) = Redirect::parse(&text).filter(|redirect| allowed.allow(redirect)) {
            let host = url.host_str().unwrap().trim_end_matches('.');
            prop_assert!(text == "https://app.example.com/back" || host.ends_with("localhost") || host.starts_with("127."), "{text}");
        }
    }

    #[test]
    fn a_token_with_one_character_changed_or_of_another_kind_is_not_ours(at in 4..84_usize, other in "[A-Za-z0-9_-]") {
        let keys = Keys::new(&[7; 32]).unwrap();
        let token = keys.mint(ACCESS, &ID, 9);
        let changed = [&token[..at], &other, &token[at + 1..]].concat();
        prop_assert_eq!(keys.minted(ACCESS, &changed).is_some(), changed == token);
        prop_assert!(keys.minted(REFRESH, &token.replacen(ACCESS, REFRESH, 1)).is_none());
    }
}
