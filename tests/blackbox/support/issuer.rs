//! A stand-in for an OIDC provider that issues JWTs.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::StatusCode;
use serde_json::{Value, json};

use super::{Served, serve};

pub struct Issuer {
    served: Served,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    keys: Mutex<Vec<EcdsaKeyPair>>,
    /// Members that replace those of the discovery document.
    discovery: Mutex<serde_json::Map<String, Value>>,
    down: AtomicBool,
    key_fetches: AtomicUsize,
}

impl Issuer {
    pub async fn start() -> Self {
        let state = Arc::<State>::default();
        let served = serve(|url| {
            let discovery = json!({"issuer": url, "jwks_uri": format!("{url}/jwks")});
            let for_discovery = Arc::clone(&state);
            let for_keys = Arc::clone(&state);
            Router::new()
                .route(
                    "/.well-known/openid-configuration",
                    get(async move || for_discovery.answer(for_discovery.amended(discovery))),
                )
                .route(
                    "/jwks",
                    get(async move || for_keys.answer(for_keys.key_set())),
                )
        });
        let issuer = Self {
            served: served.await,
            state,
        };
        issuer.add_key();
        issuer
    }

    pub fn url(&self) -> &str {
        &self.served.url
    }

    /// An `[[oidc]]` table for this issuer, to which a test can append keys.
    pub fn table(&self) -> String {
        format!("[[oidc]]\nname = \"oidc\"\nissuer = \"{}\"\n", self.url())
    }

    /// A token of `subject` for `audience` that lasts an hour.
    pub fn token(&self, subject: &str, audience: &str) -> String {
        self.token_with(subject, audience, json!({}))
    }

    /// The same with `changes` to its claims, where `null` removes one.
    pub fn token_with(&self, subject: &str, audience: &str, changes: Value) -> String {
        self.typed_token("JWT", subject, audience, changes)
    }

    /// The same with `kind` as the `typ` of its header.
    pub fn typed_token(&self, kind: &str, subject: &str, audience: &str, changes: Value) -> String {
        let mut claims =
            json!({"iss": self.url(), "sub": subject, "aud": audience, "exp": unix_time() + 3600});
        let members = claims.as_object_mut().unwrap();
        members.extend(changes.as_object().unwrap().clone());
        members.retain(|_, value| !value.is_null());

        let keys = self.state.keys.lock().unwrap();
        let header = json!({"alg": "ES256", "typ": kind, "kid": format!("key-{}", keys.len() - 1)});
        let signed = format!(
            "{}.{}",
            URL_SAFE_NO_PAD.encode(header.to_string()),
            URL_SAFE_NO_PAD.encode(claims.to_string())
        );
        let signature = keys
            .last()
            .unwrap()
            .sign(&SystemRandom::new(), signed.as_bytes())
            .unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    /// Publishes another key, and signs with it from now on.
    pub fn add_key(&self) {
        self.state
            .keys
            .lock()
            .unwrap()
            .push(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap());
    }

    pub fn announce(&self, members: Value) {
        self.state
            .discovery
            .lock()
            .unwrap()
            .extend(members.as_object().unwrap().clone());
    }

    pub fn key_set(&self) -> Value {
        self.state.key_set()
    }

    /// While it is down, it answers 503.
    pub fn set_down(&self, down: bool) {
        self.state.down.store(down, Ordering::SeqCst);
    }

    pub fn key_fetches(&self) -> usize {
        self.state.key_fetches.load(Ordering::SeqCst)
    }
}

impl State {
    fn amended(&self, mut document: Value) -> Value {
        document
            .as_object_mut()
            .unwrap()
            .extend(self.discovery.lock().unwrap().clone());
        document
    }

    fn answer(&self, document: Value) -> Result<Json<Value>, StatusCode> {
        if self.down.load(Ordering::SeqCst) {
            Err(StatusCode::SERVICE_UNAVAILABLE)
        } else {
            Ok(Json(document))
        }
    }

    fn key_set(&self) -> Value {
        self.key_fetches.fetch_add(1, Ordering::SeqCst);
        let keys = self.keys.lock().unwrap();
        let public = keys.iter().enumerate().map(|(index, key)| {
            let (x, y) = key.public_key().as_ref()[1..].split_at(32);
            let x = URL_SAFE_NO_PAD.encode(x);
            let y = URL_SAFE_NO_PAD.encode(y);
            json!({"kty": "EC", "crv": "P-256", "kid": format!("key-{index}"), "x": x, "y": y})
        });
        json!({"keys": public.collect::<Vec<_>>()})
    }
}

pub fn unix_time() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs()
}
