//! A stand-in for a remote MCP server with an authorization server of its own: RFC 9728, 8414, 7591, 7636, 8707,
//! 9207 and 7009.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};

use crate::sign_in::provider::{Form, challenge, form};
use crate::support::{Served, serve};

/// Whoever visits its login is `user`. Each refresh token is good once, and only for its own client.
pub struct ThirdParty {
    pub url: String,
    state: Arc<Mutex<State>>,
    _served: Served,
}

#[derive(Default)]
pub struct State {
    pub user: String,
    /// The `expires_in` of access tokens.
    pub lifetime: u64,
    /// Whether a refresh leaves the refresh token valid, and sends none.
    pub keeps_refresh_tokens: bool,
    /// The answer to every refresh.
    pub refresh_failure: Option<(u16, Value)>,
    /// Whether a proxy answers 504 for the token endpoint, which acts on each request all the same.
    pub is_silent: bool,
    /// Whether the token endpoint's replies break off.
    pub breaks_off: bool,
    /// Changes to each token reply, to the resource's metadata and to the server's.
    pub reply: Value,
    pub resource: Value,
    pub metadata: Value,
    /// How long the answer to a refresh takes. The token is spent at once.
    pub delay: Duration,
    /// How many requests have come.
    pub requests: usize,
    pub registrations: Vec<Value>,
    pub visits: Vec<Form>,
    /// Every refresh token that was sent.
    pub refreshed: Vec<String>,
    pub revoked: Vec<String>,
    /// The bearer token of every request to the MCP endpoint that had one.
    pub bearers: Vec<String>,
    /// By access token, its user.
    pub holders: HashMap<String, String>,
    /// By code or refresh token: the user, and their authorization request.
    pub grants: HashMap<String, (String, Form)>,
}

impl ThirdParty {
    pub async fn start() -> Self {
        let state = Arc::new(Mutex::new(State {
            lifetime: 3600,
            ..State::default()
        }));
        let served = serve(|url| {
            let url = url.to_owned();
            let state = Arc::clone(&state);
            Router::new().fallback(async move |request: Request| {
                let (head, body) = request.into_parts();
                let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
                let body = String::from_utf8_lossy(&body).into_owned();
                let response = state.lock().unwrap().answer(&url, &head, &body);
                if body.starts_with("grant_type=refresh_token") {
                    let delay = state.lock().unwrap().delay;
                    tokio::time::sleep(delay).await;
                }
                response
            })
        })
        .await;
        Self {
            url: served.url.clone(),
            state,
            _served: served,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    fn answer(&mut self, url: &str, head: &http::request::Parts, body: &str) -> Response {
        self.requests += 1;
        match head.uri.path() {
            "/mcp" => self.call(url, head, body),
            "/about" => {
                let usual = json!({"resource": format!("{url}/mcp"), "authorization_servers": [url], "scopes_supported": ["read"]});
                changed(usual, &self.resource)
            }
            "/.well-known/oauth-authorization-server" => {
                let usual = json!({
                    "issuer": url,
                    "authorization_endpoint": format!("{url}/authorize"),
                    "token_endpoint": format!("{url}/token"),
                    "registration_endpoint": format!("{url}/register"),
                    "revocation_endpoint": format!("{url}/revoke"),
                    "code_challenge_methods_supported": ["S256"],
                    "authorization_response_iss_parameter_supported": true,
                });
                changed(usual, &self.metadata)
            }
            "/register" => {
                self.registrations.push(serde_json::from_str(body).unwrap());
                Json(json!({"client_id": format!("client-{}", self.registrations.len())}))
                    .into_response()
            }
            "/authorize" => {
                let asked = form(head.uri.query().unwrap());
                let code = format!("code-{}", self.requests);
                let back = format!(
                    "{}?code={code}&state={}&iss={url}",
                    asked["redirect_uri"], asked["state"]
                );
                self.visits.push(asked.clone());
                self.grants.insert(code, (self.user.clone(), asked));
                Redirect::to(&back).into_response()
            }
            "/token" => {
                let mut response = StatusCode::METHOD_NOT_ALLOWED.into_response();
                if head.method == "POST" {
                    response = self.token(&form(body));
                }
                if self.is_silent {
                    response = StatusCode::GATEWAY_TIMEOUT.into_response();
                } else if self.breaks_off {
                    let chunks = [Ok("{"), Err(std::io::Error::other("broken"))];
                    *response.body_mut() = Body::from_stream(futures_util::stream::iter(chunks));
                }
                response
            }
            "/revoke" => {
                self.revoked.push(form(body)["token"].clone());
                StatusCode::OK.into_response()
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    }

    /// Answers any request with the user whose token it has.
    fn call(&mut self, url: &str, head: &http::request::Parts, body: &str) -> Response {
        let header = head.headers.get("authorization");
        let bearer = header.map(|value| value.to_str().unwrap().replace("Bearer ", ""));
        self.bearers.extend(bearer.clone());
        let Some(user) = bearer.and_then(|token| self.holders.get(&token)) else {
            let challenge =
                format!(r#"Bearer error="invalid_token", resource_metadata="{url}/about""#);
            return (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response();
        };
        let message: Value = serde_json::from_str(body).unwrap();
        Json(json!({"jsonrpc": "2.0", "id": message["id"], "result": {"user": user}}))
            .into_response()
    }

    fn token(&mut self, sent: &Form) -> Response {
        let is_refresh = sent["grant_type"] == "refresh_token";
        let key = &sent[if is_refresh { "refresh_token" } else { "code" }];
        if is_refresh {
            self.refreshed.push(key.clone());
            if let Some((status, body)) = &self.refresh_failure {
                return (StatusCode::from_u16(*status).unwrap(), Json(body.clone()))
                    .into_response();
            }
        }
        let is_valid = |(_, asked): &(String, Form)| {
            sent.get("client_id") == asked.get("client_id")
                && sent.get("resource") == asked.get("resource")
                && (is_refresh || challenge(&sent["code_verifier"]) == asked["code_challenge"])
        };
        let Some(grant) = self.grants.remove(key).filter(is_valid) else {
            return (
                StatusCode::BAD_REQUEST,
                Json(json!({"error": "invalid_grant"})),
            )
                .into_response();
        };
        let access = format!("third-access-{}", self.requests);
        self.holders.insert(access.clone(), grant.0.clone());
        let mut reply =
            json!({"access_token": access, "token_type": "Bearer", "expires_in": self.lifetime});
        let mut refresh = key.clone();
        if !(is_refresh && self.keeps_refresh_tokens) {
            refresh = format!("third-refresh-{}", self.requests);
            reply["refresh_token"] = refresh.clone().into();
        }
        self.grants.insert(refresh, grant);
        changed(reply, &self.reply)
    }
}

fn changed(mut usual: Value, changes: &Value) -> Response {
    for (name, value) in changes.as_object().into_iter().flatten() {
        usual[name] = value.clone();
    }
    Json(usual).into_response()
}
