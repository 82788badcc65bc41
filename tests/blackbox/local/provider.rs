//! A stand-in for a protected MCP endpoint and its provider, on one port.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use aws_lc_rs::digest::{SHA256, digest};
use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};

use crate::support::{Folder, Seen, Upstream};

pub type Form = HashMap<String, String>;

/// Its tokens are `access-N` and `refresh-N`, and only the newest of each works.
pub struct Provider {
    pub server: Upstream,
    pub issuer: String,
    state: Arc<Mutex<State>>,
}

pub struct State {
    pub resource: Value,
    pub discovery: Value,
    pub issued: usize,
    /// Every request to the token and device endpoints.
    pub forms: Vec<Form>,
    pub down: bool,
    pub admits: bool,
    /// Members that replace those of each grant.
    pub granted: Value,
}

impl Provider {
    pub async fn start() -> Self {
        let server = Upstream::start().await;
        let origin = server.url().replace("/backend", "");
        let issuer = format!("{origin}/realm");
        let state = Arc::new(Mutex::new(State {
            resource: json!({"resource": server.url(), "authorization_servers": [issuer]}),
            discovery: json!({
                "issuer": issuer,
                "authorization_endpoint": format!("{issuer}/auth"),
                "device_authorization_endpoint": format!("{issuer}/device"),
                "token_endpoint": format!("{issuer}/token"),
                "scopes_supported": ["openid", "email", "offline_access"],
            }),
            issued: 0,
            forms: Vec::new(),
            down: false,
            admits: true,
            granted: json!({}),
        }));
        let shared = Arc::clone(&state);
        server.script(move |seen| shared.lock().unwrap().answer(seen, &origin));
        Self {
            server,
            issuer,
            state,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The name is part of the stored format.
    pub fn login_file(&self) -> String {
        let hash = digest(&SHA256, self.server.url().as_bytes());
        let name: String = hash.as_ref()[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!(".local/state/seatgate/logins/{name}.json")
    }

    pub fn login_path(&self, folder: &Folder) -> PathBuf {
        folder.path(&self.login_file())
    }
}

impl State {
    fn answer(&mut self, seen: &Seen, origin: &str) -> Option<Response> {
        let form: Form = url::form_urlencoded::parse(&seen.body)
            .into_owned()
            .collect();
        let is_newest = seen.header("authorization") == format!("Bearer access-{}", self.issued);
        let challenge =
            format!(r#"Bearer resource_metadata="{origin}/metadata", scope="mcp:tools""#);
        Some(match seen.uri.path() {
            "/metadata" => Json(&self.resource).into_response(),
            "/realm/.well-known/openid-configuration" => Json(&self.discovery).into_response(),
            "/realm/device" => {
                self.forms.push(form);
                let page = format!("{origin}/enter");
                let offer = json!({"device_code": "d", "user_code": "AB\u{1b}CD", "verification_uri": page, "expires_in": 60, "interval": 0});
                Json(offer).into_response()
            }
            "/realm/token" => self.token(form),
            "/backend" if is_newest => return None,
            "/backend" => {
                (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
            }
            "/backend/whoami" if self.admits => Json(json!({"userId": "alice"})).into_response(),
            "/backend/whoami" => {
                let refusal = Json(json!({"error": {"message": "Your account is not admitted"}}));
                (
                    StatusCode::FORBIDDEN,
                    [("x-seatgate-reason", "not-admitted")],
                    refusal,
                )
                    .into_response()
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        })
    }

    fn token(&mut self, form: Form) -> Response {
        let refuse =
            |error| (StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response();
        self.forms.push(form.clone());
        if self.down {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        if form
            .get("refresh_token")
            .is_some_and(|token| *token != format!("refresh-{}", self.issued))
        {
            return refuse("invalid_grant");
        }
        if form.contains_key("device_code") && self.forms.len() == 2 {
            return refuse("authorization_pending");
        }
        self.issued += 1;
        let access = format!("access-{}", self.issued);
        let refresh = format!("refresh-{}", self.issued);
        let mut grant = json!({"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expires_in": 3600});
        grant
            .as_object_mut()
            .unwrap()
            .extend(self.granted.as_object().unwrap().clone());
        grant
            .to_string()
            .replace("access-N", &access)
            .into_response()
    }
}
