//! A stand-in for an OpenID provider's login and token endpoint: OpenID Connect Core 3.1 and 12,
//! RFC 7636, RFC 8693, and Entra ID's on-behalf-of flow.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Redirect, Response};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use http::StatusCode;
use serde_json::{Value, json};

use crate::support::{Issuer, Seen, Upstream, unix_time};

pub type Form = HashMap<String, String>;

/// Whoever visits its login is `user`. Each refresh token is good once.
pub struct Provider {
    pub issuer: Arc<Issuer>,
    state: Arc<Mutex<State>>,
    /// Serves the login, the token endpoint and the others that discovery names.
    pub server: Upstream,
}

#[derive(Default)]
pub struct State {
    pub user: String,
    /// Scopes that this user does not get.
    pub withheld: Vec<&'static str>,
    /// Changes to the ID token.
    pub claims: Option<Value>,
    /// Changes to the access token, or to what introspection says of it. `null` removes a claim.
    pub access_claims: Option<Value>,
    /// Changes to the answer of userinfo.
    pub profile: Option<Value>,
    /// Whether access tokens are opaque, and not JWTs.
    pub is_opaque: bool,
    /// Members that token replies lack, such as `scope` and `id_token`.
    pub omitted: Vec<&'static str>,
    /// The answer to every token request.
    pub failure: Option<(u16, Value)>,
    /// The answer to every refresh.
    pub refresh_failure: Option<(u16, Value)>,
    pub lifetime: u64,
    /// Changes to each token reply.
    pub reply: Option<Value>,
    /// How long the body of a token reply takes. The refresh token is spent at once.
    pub delay: Duration,
    /// Signs the tokens in place of the issuer, with keys that it does not publish.
    pub signer: Option<Arc<Issuer>>,
    /// Does the same for access tokens alone.
    pub access_signer: Option<Arc<Issuer>>,
    /// Whether a new refresh token ends the user's earlier ones, as at Dex.
    pub keeps_one_refresh_token: bool,
    /// Every authorization request.
    pub visits: Vec<Form>,
    /// Every token that the gateway has revoked.
    pub revoked: Vec<String>,
    /// Every token request.
    pub forms: Vec<Form>,
    /// Every access token.
    pub issued: Vec<String>,
    /// By code or refresh token: the user, and their authorization request.
    grants: HashMap<String, (String, Form)>,
    /// By access token: the user, and the token as a JWT.
    holders: HashMap<String, (String, String)>,
}

impl Provider {
    pub async fn start() -> Self {
        let issuer = Arc::new(Issuer::start().await);
        let server = Upstream::start().await;
        let login = server.url() + "/login";
        let token = server.url() + "/token";
        let scopes = ["openid", "profile", "offline_access", "admin"];
        issuer.announce(
            json!({"authorization_endpoint": login, "token_endpoint": token, "scopes_supported": scopes}),);
        issuer.announce(json!({"userinfo_endpoint": server.url() + "/userinfo", "introspection_endpoint": server.url() + "/introspect"}),
        );
        issuer.announce(json!({"revocation_endpoint": server.url() + "/revoke"}));
        let state = Arc::new(Mutex::new(State {
            user: "alice".into(),
            lifetime: 3600,
            ..State::default()
        }));
        let shared = Arc::clone(&state);
        let signer = Arc::clone(&issuer);
        server.script(move |seen| Some(shared.lock().unwrap().answer(seen, &signer)));
        Self {
            issuer,
            state,
            server,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn token(&self, user: &str, audience: &str) -> String {
        self.issuer.token_with(
            &format!("id-{user}"),
            audience,
            json!({"preferred_username": user}),
        )
    }
}

impl State {
    /// As when the user is disabled.
    pub fn end_grants(&mut self) {
        self.grants.clear();
    }

    fn answer(&mut self, seen: &Seen, issuer: &Issuer) -> Response {
        if seen.uri.path().ends_with("/login") {
            let asked = form(seen.uri.query().unwrap());
            let back = format!(
                "{}?code=c-{1}&state={1}",
                asked["redirect_uri"], asked["state"]
            );
            self.visits.push(asked.clone());
            self.grants
                .insert(format!("c-{}", asked["state"]), (self.user.clone(), asked));
            return Redirect::to(&back).into_response();
        }
        let sent = form(str::from_utf8(&seen.body).unwrap());
        if seen.uri.path().ends_with("/userinfo") {
            return self.user_info(seen.header("authorization").trim_start_matches("Bearer "));
        }
        if seen.uri.path().ends_with("/introspect") {
            return self.introspect(&sent["token"]);
        }
        if seen.uri.path().ends_with("/revoke") {
            self.grants.remove(&sent["token"]);
            self.revoked.push(sent["token"].clone());
            return StatusCode::OK.into_response();
        }
        let signer = self.signer.clone();
        let issuer = signer.as_deref().unwrap_or(issuer);
        self.forms.push(sent.clone());
        let is_client = seen.header("authorization")
            == format!("Basic {}", STANDARD.encode("gateway:hush"))
            || sent
                .get("client_secret")
                .is_some_and(|secret| secret == "hush");
        let mut failure = self.failure.clone();
        if sent.contains_key("refresh_token") {
            failure = failure.or(self.refresh_failure.clone());
        }
        let (status, body) = match failure {
            Some(failure) => failure,
            None if !is_client => (401, json!({"error": "invalid_client"})),
            None => self
                .tokens(&sent, issuer)
                .map_or((400, json!({"error": "invalid_grant"})), |tokens| {
                    (200, tokens)
                }),
        };
        self.issued
            .extend(body["access_token"].as_str().map(str::to_owned));
        let delay = self.delay;
        let text = futures_util::stream::once(async move {
            tokio::time::sleep(delay).await;
            Ok::<_, std::convert::Infallible>(body.to_string())
        });
        let status = StatusCode::from_u16(status).unwrap();
        let kind = [("content-type", "application/json")];
        (status, kind, Body::from_stream(text)).into_response()
    }

    fn user_info(&self, token: &str) -> Response {
        let Some((user, _)) = self.holders.get(token) else {
            return StatusCode::UNAUTHORIZED.into_response();
        };
        let usual = json!({"sub": format!("id-{user}"), "preferred_username": user});
        Json(amended(usual, &self.profile)).into_response()
    }

    fn introspect(&self, token: &str) -> Response {
        match self.holders.get(token).and_then(|(_, jwt)| claims_of(jwt)) {
            Some(claims) => Json(amended(claims, &Some(json!({"active": true})))).into_response(),
            None => Json(json!({"active": false})).into_response(),
        }
    }

    fn tokens(&mut self, sent: &Form, issuer: &Issuer) -> Option<Value> {
        let number = self.forms.len();
        if let Some(subject) = sent.get("subject_token").or(sent.get("assertion")) {
            let claims = claims_of(subject)?;
            let token = format!("exchanged-{}-{number}", claims["sub"].as_str()?);
            return Some(
                json!({"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}),
            );
        }
        let (user, asked) = self
            .grants
            .remove(sent.get("code").or(sent.get("refresh_token"))?)?;
        if sent.contains_key("code")
            && challenge(sent.get("code_verifier")?) != asked["code_challenge"]
        {
            return None;
        }
        let scope = asked["scope"]
            .split(' ')
            .filter(|scope| !self.withheld.contains(scope))
            .collect::<Vec<_>>()
            .join(" ");
        let subject = format!("id-{user}");
        let id_claims =
            json!({"preferred_username": user, "nonce": asked["nonce"], "auth_time": unix_time()});
        let id_token = issuer.token_with(&subject, "gateway", amended(id_claims, &self.claims));
        let access_claims = json!({"preferred_username": user, "scope": scope});
        let access_issuer = self.access_signer.as_deref().unwrap_or(issuer);
        let jwt = access_issuer.token_with(
            &subject,
            "provider",
            amended(access_claims, &self.access_claims),
        );
        let access = if self.is_opaque {
            format!("opaque-{number}")
        } else {
            jwt.clone()
        };
        self.holders.insert(access.clone(), (user.clone(), jwt));
        if self.keeps_one_refresh_token {
            self.grants
                .retain(|key, (holder, _)| key.starts_with("c-") || *holder != user);
        }
        self.grants.insert(format!("r-{number}"), (user, asked));
        let mut reply = json!({
            "access_token": access, "token_type": "Bearer", "expires_in": self.lifetime, "scope": scope,
            "refresh_token": format!("r-{number}"), "id_token": id_token,
        });
        reply
            .as_object_mut()?
            .retain(|member, _| !self.omitted.contains(&member.as_str()));
        Some(amended(reply, &self.reply))
    }
}

fn amended(mut claims: Value, changes: &Option<Value>) -> Value {
    if let Some(Value::Object(changes)) = changes {
        claims.as_object_mut().unwrap().extend(changes.clone());
    }
    claims
}

fn claims_of(jwt: &str) -> Option<Value> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(jwt.split('.').nth(1)?).ok()?).ok()
}

pub fn form(text: &str) -> Form {
    url::form_urlencoded::parse(text.as_bytes())
        .into_owned()
        .collect()
}

pub fn challenge(verifier: &str) -> String {
    URL_SAFE_NO_PAD.encode(digest(&SHA256, verifier.as_bytes()))
}
