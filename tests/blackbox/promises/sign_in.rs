//! Signing in for one route, and the OAuth endpoints of GitLab and GitHub that this needs.

use std::sync::{Arc, Mutex};

use axum::extract::RawQuery;
use axum::response::Redirect;
use axum::routing::{get, post as on_post};
use axum::{Json, Router};
use serde_json::json;

use crate::providers::stand_in::Provider;
use crate::sign_in::provider::{challenge, form};
use crate::support::*;

const REDIRECT: &str = "http://127.0.0.1:7/callback";
const VERIFIER: &str = "a-verifier-that-has-at-least-forty-three-characters";

/// A forge at which whoever visits the login page gets the token that was last given to `log_in_with`.
///
/// The paths and fields are from GitLab's "OAuth 2.0 identity provider API" and GitHub's "Authorizing
/// OAuth apps". Every other request goes to `api`.
pub struct Forge {
    pub served: Served,
    next_token: Arc<Mutex<String>>,
}

impl Forge {
    pub async fn start(api: &Provider) -> Self {
        let next_token = Arc::<Mutex<String>>::default();
        let for_login = Arc::clone(&next_token);
        let login = get(async move |RawQuery(query): RawQuery| {
            let asked = form(&query.unwrap());
            let code = for_login.lock().unwrap().clone();
            Redirect::to(&format!(
                "{}?code={code}&state={}",
                asked["redirect_uri"], asked["state"]
            ))
        });
        let token = on_post(async |body: String| {
            Json(json!({"access_token": form(&body)["code"], "token_type": "bearer"}))
        });
        let router = Router::new()
            .route("/gitlab/oauth/authorize", login.clone())
            .route("/gitlab/oauth/token", token.clone())
            .route("/login/oauth/authorize", login)
            .route("/login/oauth/access_token", token)
            .fallback_service(api.requests.router());
        Self {
            served: serve(|_| router).await,
            next_token,
        }
    }

    pub fn log_in_with(&self, token: &str) {
        token.clone_into(&mut self.next_token.lock().unwrap());
    }
}

/// Registers a client, allows it in a new browser, and returns its access token for the route at `path`.
pub async fn sign_in(gateway: &Gateway, path: &str, scope: &str) -> String {
    let url = |path: &str| format!("{}{path}", gateway.url);
    let metadata = json!({"redirect_uris": [REDIRECT]});
    let registered = send(post(&url("/oauth/register"), metadata)).await.json();
    let client = registered["client_id"].as_str().unwrap();
    let request = [
        ("response_type", "code"),
        ("client_id", client),
        ("redirect_uri", REDIRECT),
        ("code_challenge", &challenge(VERIFIER)),
        ("code_challenge_method", "S256"),
        ("resource", &url(path)),
        ("scope", scope),
    ];
    let mut browser = crate::sign_in::Browser::default();
    let mut reply = browser
        .send(http().get(url("/oauth/authorize")).query(&request))
        .await;
    while !reply.header("location").starts_with(REDIRECT) {
        // A page asks for consent, or to confirm the account.
        let next = if reply.status == 200 {
            let decision = [("request", reply.field("request")), ("decision", "allow")];
            http().post(url("/oauth/authorize")).form(&decision)
        } else {
            assert_ne!(reply.header("location"), "", "{reply:?}");
            http().get(reply.header("location"))
        };
        reply = browser.send(next).await;
    }
    let redemption = [
        ("grant_type", "authorization_code"),
        ("client_id", client),
        ("code", &reply.parameters()["code"]),
        ("code_verifier", VERIFIER),
        ("redirect_uri", REDIRECT),
    ];
    let tokens = send(http().post(url("/oauth/token")).form(&redemption)).await;
    tokens.text("access_token")
}
