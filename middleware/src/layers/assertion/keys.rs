//! The key that signs assertions, and the keys that are published.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Serialize;
use serde_json::{Value, json};

use crate::base::digest::sha256;
use crate::base::error::ConfigError;

const SHORTEST_SECRET: usize = 32;

/// An Ed25519 signing key, and the public keys that backends are told to accept. A key is derived
/// from a secret, so replicas that share the secret share the key.
#[derive(Clone)]
pub struct AssertionKeys {
    signer: Arc<Ed25519KeyPair>,
    /// The first part of every JWT, already encoded.
    header: Arc<str>,
    published: Vec<Value>,
}

impl AssertionKeys {
    /// Derives the signing key from `secret`, which must be random.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn new(secret: &[u8]) -> Result<Self, ConfigError> {
        let signer = derive("secret_file", secret)?;
        let public = jwk(&signer);
        let header = format!(r#"{{"typ":"JWT","alg":"EdDSA","kid":{}}}"#, public["kid"]);
        Ok(Self {
            signer: Arc::new(signer),
            header: URL_SAFE_NO_PAD.encode(header).into(),
            published: vec![public],
        })
    }

    /// Also publishes the key of `secret`, without signing with it. Pass the next secret before a
    /// rotation, and the previous one after it.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn overlap(mut self, secret: &[u8]) -> Result<Self, ConfigError> {
        let public = jwk(&derive("overlap_secret_file", secret)?);
        if !self.published.contains(&public) {
            self.published.push(public);
        }
        Ok(self)
    }

    /// Returns the public keys as a JWK set. A [`Gate`](crate::Gate) serves it at
    /// `/.well-known/seatgate/jwks.json`.
    pub fn jwks(&self) -> String {
        json!({"keys": self.published}).to_string()
    }

    /// Returns `claims` as a signed JWT. This does not use `jsonwebtoken`, which signs only with a
    /// crypto provider that is installed for the whole process.
    pub(super) fn sign(&self, claims: &impl Serialize) -> Option<String> {
        let claims = URL_SAFE_NO_PAD.encode(serde_json::to_vec(claims).ok()?);
        let message = format!("{}.{claims}", self.header);
        let signature = URL_SAFE_NO_PAD.encode(self.signer.try_sign(message.as_bytes()).ok()?);
        Some(format!("{message}.{signature}"))
    }
}

impl fmt::Debug for AssertionKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssertionKeys")
            .field("published", &self.published)
            .finish_non_exhaustive()
    }
}

/// Derives a signing key from `secret`. Backends may pin the key, so the derivation must not
/// change.
fn derive(setting: &'static str, secret: &[u8]) -> Result<Ed25519KeyPair, ConfigError> {
    if secret.len() < SHORTEST_SECRET {
        let fix = "make one with `openssl rand -base64 32`";
        let message = format!(
            "the secret has {} bytes and needs {SHORTEST_SECRET}: {fix}",
            secret.len()
        );
        return Err(ConfigError::new(setting, message));
    }
    let seed = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, secret),
        b"seatgate assertion key 1",
    );
    Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).map_err(|error| {
        let message = format!("no key can be made of the secret: {error}");
        ConfigError::new(setting, message).caused_by(error)
    })
}

/// Returns the public half of `key` as a JWK, whose id is its RFC 7638 thumbprint.
fn jwk(key: &Ed25519KeyPair) -> Value {
    let x = URL_SAFE_NO_PAD.encode(key.public_key());
    let canonical = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#);
    let id = URL_SAFE_NO_PAD.encode(sha256(canonical));
    json!({"kty": "OKP", "crv": "Ed25519", "x": x, "kid": id, "alg": "EdDSA", "use": "sig"})
}
