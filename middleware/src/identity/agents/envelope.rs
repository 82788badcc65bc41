//! The format of a delegated token: `sgx_`, and then a nonce and the AES-256-GCM-SIV ciphertext of
//! an [`Envelope`], in base64url.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::base::error::ConfigError;
#[cfg(feature = "sign-in")]
use crate::identity::principal::stored::Person;

pub(crate) const PREFIX: &str = "sgx_";

/// What a delegated token holds. A member that this release does not know could be a limit, so a
/// token with one is refused.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Envelope {
    pub root: Root,
    /// A digest of the user's issuer and subject, under which their revocations are kept.
    pub user: String,
    /// The URL of the one route that takes the token.
    #[serde(rename = "aud")]
    pub resource: String,
    /// When the first token of the chain was made, in Unix seconds.
    #[serde(rename = "iat")]
    pub began_at: u64,
    /// The id of the store that keeps the chain's revocations. It is empty without delegation.
    #[serde(default)]
    pub store: String,
    #[serde(rename = "exp")]
    pub expires_at: u64,
    /// One link for each token from the root's child to this one.
    pub links: Vec<Link>,
}

/// What a chain of delegated tokens was made from.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub(crate) enum Root {
    /// Any other token that the route takes.
    Token(String),
    /// The seat `name` of the source `source`, for a client that has proved by other means that it
    /// holds that seat.
    Seat { source: String, name: String },
    /// A person as their provider has just described them.
    #[cfg(feature = "sign-in")]
    Person {
        source: String,
        person: Box<Person>,
        scopes: Vec<String>,
        client: Option<String>,
        /// The gateway's client id at the provider.
        application: String,
    },
}

/// What one delegation added.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Link {
    pub id: String,
    /// `None` for a token that its root's holder uses themselves.
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scopes: Option<Vec<String>>,
}

pub(super) struct EnvelopeKeys {
    current: Arc<LessSafeKey>,
    previous: Option<Arc<LessSafeKey>>,
}

impl EnvelopeKeys {
    pub fn new(secret: &[u8]) -> Result<Self, ConfigError> {
        Ok(Self {
            current: derive(secret, "secret_file")?,
            previous: None,
        })
    }

    pub fn with_previous(&self, secret: &[u8]) -> Result<Self, ConfigError> {
        Ok(Self {
            current: Arc::clone(&self.current),
            previous: Some(derive(secret, "previous_secret_file")?),
        })
    }

    /// Returns the token that holds `envelope`, or `None` if the system has no randomness.
    pub fn seal(&self, envelope: &Envelope) -> Option<String> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).ok()?;
        let mut bytes = serde_json::to_vec(envelope).ok()?;
        let unique = Nonce::assume_unique_for_key(nonce);
        self.current
            .seal_in_place_append_tag(unique, Aad::empty(), &mut bytes)
            .ok()?;
        let mut token = PREFIX.to_owned();
        URL_SAFE_NO_PAD.encode_string([&nonce[..], &bytes].concat(), &mut token);
        Some(token)
    }

    /// Returns what `token` holds, if it was made under the current or the previous secret.
    pub fn open(&self, token: &str) -> Option<Envelope> {
        let sealed = URL_SAFE_NO_PAD.decode(token.strip_prefix(PREFIX)?).ok()?;
        let (nonce, ciphertext) = sealed.split_first_chunk()?;
        for key in std::iter::once(&self.current).chain(&self.previous) {
            let mut bytes = ciphertext.to_vec();
            let nonce = Nonce::assume_unique_for_key(*nonce);
            if let Ok(json) = key.open_in_place(nonce, Aad::empty(), &mut bytes) {
                return serde_json::from_slice(json).ok();
            }
        }
        None
    }
}

/// Derives the key of this format. Issued tokens depend on the label.
fn derive(secret: &[u8], setting: &'static str) -> Result<Arc<LessSafeKey>, ConfigError> {
    let mac = hmac::Key::new(hmac::HMAC_SHA256, secret);
    let bytes = hmac::sign(&mac, b"seatgate delegated token 1");
    match UnboundKey::new(&AES_256_GCM_SIV, bytes.as_ref()) {
        Ok(key) if secret.len() >= 32 => Ok(Arc::new(LessSafeKey::new(key))),
        _ => {
            let message = "the secret needs 32 bytes: make one with `openssl rand -base64 32`";
            Err(ConfigError::new(setting, message))
        }
    }
}
