//! The key that signs assertions, and the keys that are published.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::crypto::{CryptoProvider, aws_lc};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde::Serialize;
use serde_json::{Value, json};

use crate::base::digest::sha256;
use crate::base::error::ConfigError;

const SHORTEST_SECRET: usize = 32;

/// An Ed25519 signing key, and the public keys that backends are told to accept. A key is derived from a
/// secret, so replicas that share the secret share the key.
#[derive(Clone)]
pub struct AssertionKeys {
    signer: Arc<EncodingKey>,
    header: Arc<Header>,
    published: Vec<Value>,
}

impl AssertionKeys {
    /// Signs with the key of `secret`, which has at least 32 random bytes.
    ///
    /// It makes aws-lc `jsonwebtoken`'s provider, unless the program has installed one before.
    pub fn new(secret: &[u8]) -> Result<Self, ConfigError> {
        let signer = derive("secret_file", secret)?;
        let public = jwk(&signer);
        let header = Header {
            kid: public["kid"].as_str().map(str::to_owned),
            ..Header::new(Algorithm::EdDSA)
        };
        let document = signer
            .to_pkcs8()
            .map_err(|error| unusable("secret_file", error))?;
        // With two backends compiled in, it would choose none, and panic.
        if CryptoProvider::try_get_default().is_none() {
            let _ = aws_lc::DEFAULT_PROVIDER.install_default();
        }
        let signer = Arc::new(EncodingKey::from_ed_der(document.as_ref()));
        Ok(Self {
            signer,
            header: Arc::new(header),
            published: vec![public],
        })
    }

    /// Also publishes the key of `secret`, without signing with it: the next one before a rotation, and the
    /// previous one after it.
    pub fn overlap(mut self, secret: &[u8]) -> Result<Self, ConfigError> {
        let public = jwk(&derive("overlap_secret_file", secret)?);
        if !self.published.contains(&public) {
            self.published.push(public);
        }
        Ok(self)
    }

    /// The public keys as a JWK set. A [`Gate`](crate::Gate) serves it at `/.well-known/seatgate/jwks.json`.
    pub fn jwks(&self) -> String {
        json!({"keys": self.published}).to_string()
    }

    pub(super) fn sign(&self, claims: &impl Serialize) -> Option<String> {
        jsonwebtoken::encode(&self.header, claims, &self.signer).ok()
    }
}

impl fmt::Debug for AssertionKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssertionKeys")
            .field("published", &self.published)
            .finish_non_exhaustive()
    }
}

/// Backends may pin the key, so the derivation must not change.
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
    Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).map_err(|error| unusable(setting, error))
}

fn unusable(setting: &'static str, error: impl fmt::Display) -> ConfigError {
    ConfigError::new(
        setting,
        format!("no key can be made of the secret: {error}"),
    )
}

/// Its id is its RFC 7638 thumbprint.
fn jwk(key: &Ed25519KeyPair) -> Value {
    let x = URL_SAFE_NO_PAD.encode(key.public_key());
    let canonical = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#);
    let id = URL_SAFE_NO_PAD.encode(sha256(canonical));
    json!({"kty": "OKP", "crv": "Ed25519", "x": x, "kid": id, "alg": "EdDSA", "use": "sig"})
}
