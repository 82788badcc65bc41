//! One stand-in for GitLab, GitHub and an introspecting issuer, each with its documented replies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::RwLock;

use super::AUDIENCE;
use crate::support::{Backend, Seen, Served, serve};

/// Basic authentication has to form-encode it.
pub const SECRET: &str = "s3cret+/:%";

/// Scripts of its [`Backend`] cannot be used; [`fail`](Self::fail) takes their place.
pub struct Provider {
    served: Served,
    pub requests: Backend,
    /// No reply goes out while a test holds this for writing.
    pub brake: Arc<RwLock<()>>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// What is known of each token: introspection's claims, or the user with `groups`, `scope` and `app`.
    /// At GitLab, `invited` are the groups that invited one of the user's, and `visible` those of their
    /// projects. At GitHub, `headers` go with every reply. `fails` maps the end of a path to a status and a message.
    tokens: HashMap<String, Value>,
    failure: Option<(u16, Vec<(&'static str, String)>)>,
}

impl Provider {
    pub async fn start() -> Self {
        let requests = Backend::default();
        let brake = Arc::<RwLock<()>>::default();
        let state = Arc::<Mutex<State>>::default();
        let served = serve(|url| {
            let url = url.to_owned();
            let state = Arc::clone(&state);
            let backend = requests.clone();
            let brake = Arc::clone(&brake);
            requests.script(move |seen| Some(state.lock().unwrap().answer(&url, seen)));
            Router::new().fallback(async move |request: Request| {
                let response = backend.answer(request).await;
                drop(brake.read().await);
                response
            })
        });
        Self {
            served: served.await,
            requests,
            brake,
            state,
        }
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.served.url)
    }

    /// Under a relative URL root.
    pub fn gitlab(&self) -> String {
        format!("[gitlab]\nurl = \"{}\"\n", self.url("/gitlab/"))
    }

    pub fn github(&self) -> String {
        format!("[github]\nurl = \"{}\"\n", self.url("/api/v3"))
    }

    /// The realm `neo` takes Basic authentication, and `form` a form.
    pub fn oidc(&self, realm: &str) -> String {
        let issuer = self.url(&format!("/realms/{realm}"));
        format!(
            "[[oidc]]\nissuer = \"{issuer}\"\nclient_id = \"gateway\"\nclient_secret_file = \"client.secret\"\n"
        )
    }

    /// Issues a token to the active user `name`, with `changes` in which `null` removes a member.
    pub fn issue(&self, token: &str, name: &str, changes: Value) {
        let mut facts = json!({
            "id": 42, "username": name, "login": name, "state": "active", "scope": "read_api",
            "active": true, "aud": AUDIENCE, "sub": format!("id-{name}"), "preferred_username": name,
        });
        let members = facts.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());
        self.state
            .lock()
            .unwrap()
            .tokens
            .insert(token.to_owned(), facts);
    }

    pub fn revoke(&self, token: &str) {
        self.state.lock().unwrap().tokens.remove(token);
    }

    /// Answers everything with `status` and plain text.
    pub fn fail(&self, status: u16, headers: &[(&'static str, &str)]) {
        let headers = headers
            .iter()
            .map(|(name, value)| (*name, (*value).to_owned()))
            .collect();
        self.state.lock().unwrap().failure = Some((status, headers));
    }

    pub fn recover(&self) {
        self.state.lock().unwrap().failure = None;
    }
}

impl State {
    fn answer(&self, url: &str, seen: &Seen) -> Response {
        if let Some((status, headers)) = &self.failure {
            let headers = axum::response::AppendHeaders(headers.clone());
            return (
                StatusCode::from_u16(*status).unwrap(),
                headers,
                "Retry later\n",
            )
                .into_response();
        }
        let path = seen.uri.path();
        if let Some((realm, path)) = path
            .strip_prefix("/realms/")
            .and_then(|rest| rest.split_once('/'))
        {
            return self.issuer(&format!("{url}/realms/{realm}"), path, seen);
        }
        let user = self
            .tokens
            .get(seen.header("authorization").trim_start_matches("Bearer "));
        let names = |member: &str| -> Vec<&str> {
            let names = user
                .and_then(|user| user[member].as_array())
                .into_iter()
                .flatten();
            names.filter_map(Value::as_str).collect()
        };
        let groups = |entry: fn(&str) -> Option<Value>| -> Vec<Value> {
            names("groups").into_iter().filter_map(entry).collect()
        };
        let no_scope = || {
            reply(
                403,
                json!({"error": "insufficient_scope", "scope": "api read_api"}),
            )
        };
        let mut faults = user
            .and_then(|user| user["fails"].as_object())
            .into_iter()
            .flatten();
        if let Some((_, fault)) = faults.find(|(end, _)| path.ends_with(*end)) {
            return reply(
                fault[0].as_u64().unwrap() as u16,
                json!({"message": fault[1]}),
            );
        }
        let mut response = match (path, user) {
            ("/gitlab/api/v4/user" | "/api/v3/user", None) => {
                reply(401, json!({"message": "401 Unauthorized"}))
            }
            (_, Some(user)) if user["state"] == "blocked" => reply(
                403,
                json!({"message": "403 Forbidden - Your account has been blocked."}),
            ),
            (_, Some(user)) if user["scope"] == "read_repository" => no_scope(),
            ("/gitlab/api/v4/user" | "/api/v3/user", Some(user)) => reply(200, user.clone()),
            ("/gitlab/api/v4/groups", Some(user)) if user["scope"] == "read_user" => no_scope(),
            ("/gitlab/api/v4/groups", Some(_)) => {
                let query = seen.uri.query().unwrap();
                let mut paths = names("groups");
                if !query.contains("min_access_level") {
                    assert!(
                        query.contains("all_available=false"),
                        "an administrator would get every group"
                    );
                    paths.extend([names("invited"), names("visible")].concat());
                }
                page(
                    seen,
                    &paths
                        .iter()
                        .map(|path| json!({"full_path": path}))
                        .collect::<Vec<_>>(),
                )
            }
            (_, Some(user)) if path.ends_with(&format!("/members/all/{}", user["id"])) => {
                let group = path.split('/').nth(5).unwrap().replace("%2F", "/");
                if [names("groups"), names("invited")]
                    .concat()
                    .contains(&group.as_str())
                {
                    reply(200, json!({"id": user["id"], "access_level": 30}))
                } else {
                    reply(404, json!({"message": "404 Not found"}))
                }
            }
            ("/gitlab/oauth/token/info", Some(user)) if user["app"].is_string() => reply(
                200,
                json!({"scope": ["read_user"], "expires_in": 7200, "application": {"uid": user["app"]}}),
            ),
            ("/gitlab/oauth/token/info", _) => reply(401, json!({"error": "invalid_token"})),
            ("/api/v3/user/orgs", Some(_)) => page(
                seen,
                &groups(|name| (!name.contains('/')).then(|| json!({"login": name}))),
            ),
            ("/api/v3/user/teams", Some(_)) => page(
                seen,
                &groups(|name| {
                    name.split_once('/')
                        .map(|(org, slug)| json!({"slug": slug, "organization": {"login": org}}))
                }),
            ),
            _ => reply(404, json!({"error": "404 Not Found"})),
        };
        for (name, value) in user
            .and_then(|user| user["headers"].as_object())
            .into_iter()
            .flatten()
        {
            let name: http::HeaderName = name.parse().unwrap();
            response
                .headers_mut()
                .insert(name, value.as_str().unwrap().parse().unwrap());
        }
        response
    }

    fn issuer(&self, issuer: &str, path: &str, seen: &Seen) -> Response {
        const INTROSPECT: &str = "protocol/openid-connect/token/introspect";
        let takes_basic = !issuer.ends_with("/form");
        let form: HashMap<_, _> = url::form_urlencoded::parse(&seen.body)
            .into_owned()
            .collect();
        let by_basic = seen.header("authorization")
            == format!("Basic {}", STANDARD.encode("gateway:s3cret%2B%2F%3A%25"));
        let by_form = form
            .get("client_secret")
            .is_some_and(|secret| secret == SECRET);
        match path {
            ".well-known/openid-configuration" => reply(
                200,
                json!({
                    "issuer": issuer,
                    "introspection_endpoint": format!("{issuer}/{INTROSPECT}"),
                    "introspection_endpoint_auth_methods_supported":
                        ["client_secret_post", if takes_basic { "client_secret_basic" } else { "private_key_jwt" }],
                }),
            ),
            INTROSPECT if by_form || (by_basic && takes_basic) => reply(
                200,
                self.tokens
                    .get(&form["token"])
                    .cloned()
                    .unwrap_or(json!({"active": false})),
            ),
            INTROSPECT => reply(401, json!({"error": "invalid_client"})),
            _ => reply(404, json!({})),
        }
    }
}

fn reply(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

/// GitLab counts pages in a header, and GitHub links them.
fn page(seen: &Seen, all: &[Value]) -> Response {
    let query: HashMap<_, _> = url::form_urlencoded::parse(seen.uri.query().unwrap().as_bytes())
        .into_owned()
        .collect();
    let (size, page): (usize, usize) = (
        query["per_page"].parse().unwrap(),
        query["page"].parse().unwrap(),
    );
    let next = (all.len() > size * page).then_some(page + 1);
    let header = if seen.uri.path().starts_with("/gitlab") {
        (
            "x-next-page",
            next.map(|next| next.to_string()).unwrap_or_default(),
        )
    } else {
        (
            "link",
            next.map_or("</?page=1>; rel=\"first\"".to_owned(), |next| {
                format!("</?page={next}>; rel=\"next\"")
            }),
        )
    };
    (
        [header],
        Json(all.chunks(size).nth(page - 1).unwrap_or_default()),
    )
        .into_response()
}
