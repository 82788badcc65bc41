//! The stored form of a [`Record`]: a JSON envelope that the store can read without knowing the record's type.
//!
//! | Member | Holds |
//! |---|---|
//! | `version` | The [`Record::VERSION`] of the release that wrote it |
//! | `expiresAt`, `owner` | The record's expiry in Unix seconds, and its owner. Either may be null. |
//! | `value` | The record, unless it is sealed |
//! | `sealed` | A sealed record: its nonce and AES-256-GCM-SIV ciphertext in base64url, bound to its key |

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use arc_swap::ArcSwap;
use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Record;
use crate::base::error::ConfigError;
use crate::store::records::{Metadata, RecordFormat};
use crate::store::{ErrorKind, StoreError};

const LARGEST_RECORD: usize = 1 << 20;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Envelope {
    version: u64,
    expires_at: Option<u64>,
    owner: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sealed: Option<String>,
}

/// Encodes and decodes envelopes.
#[derive(Default)]
pub(super) struct Envelopes {
    /// The key from the current secret, and then the one from the previous secret, if there is one.
    keys: ArcSwap<Vec<LessSafeKey>>,
}

/// The state of a stored record, for `diagnose`.
pub(super) enum Health {
    Good,
    Expired,
    UnderPreviousSecret,
    Unreadable,
}

/// The content of a sealed record.
struct Unsealed {
    json: Vec<u8>,
    is_under_previous_secret: bool,
}

impl Envelopes {
    pub fn set_secrets(&self, secret: &[u8], previous: Option<&[u8]>) -> Result<(), ConfigError> {
        let mut keys = vec![derive_key(secret, "secret_file")?];
        if let Some(previous) = previous {
            keys.push(derive_key(previous, "previous_secret_file")?);
        }
        self.keys.store(Arc::new(keys));
        Ok(())
    }

    pub fn encode<R: Record>(&self, key: &str, record: &R) -> Result<Bytes, StoreError> {
        let invalid = |why: &str| {
            let message = format!("cannot store a record of the kind {}: {why}", R::KIND);
            StoreError::new(ErrorKind::InvalidInput, message)
        };
        let json = serde_json::value::to_raw_value(record)
            .map_err(|error| invalid("it has no JSON form").caused_by(error))?;
        if key.len() + json.get().len() > LARGEST_RECORD {
            return Err(invalid("it is larger than 1MiB"));
        }
        let expires_at = record.expires_at().map(|time| {
            let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            since_epoch.as_secs()
        });
        let mut envelope = Envelope {
            version: R::VERSION,
            expires_at,
            owner: record.owner(),
            value: None,
            sealed: None,
        };
        if R::SEALED {
            let sealed = self.seal(key, json.get().into());
            envelope.sealed = Some(sealed.ok_or_else(|| invalid("the store has no secret"))?);
        } else {
            envelope.value = Some(json);
        }
        Ok(envelope.to_bytes())
    }

    /// Decodes a record, or returns `None` if it has expired.
    pub fn decode<R: Record>(&self, key: &str, text: &[u8]) -> Result<Option<R>, StoreError> {
        // The parser's own error is dropped, because it could quote a secret.
        let unreadable = |why: &str| {
            let message = format!("a record of the kind {} {why}", R::KIND);
            StoreError::new(ErrorKind::Damaged, message)
        };
        let damaged = || unreadable("is damaged: revoke it");
        let envelope = Envelope::parse(text).ok_or_else(damaged)?;
        if envelope.metadata().is_expired() {
            return Ok(None);
        }
        if envelope.version > R::VERSION {
            return Err(unreadable("was written by a later release: upgrade"));
        }
        let record = match (&envelope.sealed, &envelope.value) {
            (Some(sealed), _) => {
                let Some(unsealed) = self.unseal(key, sealed) else {
                    return Err(unreadable(
                        "is sealed under another secret: set previous_secret_file to that one",
                    ));
                };
                serde_json::from_slice(&unsealed.json)
            }
            // Otherwise whoever can write to the store could forge a sealed kind of record without the secret.
            (None, _) if R::SEALED => return Err(damaged()),
            (None, Some(json)) => serde_json::from_str(json.get()),
            // A record whose JSON is `null`, such as a unit struct, reads back as a missing value.
            (None, None) => serde_json::from_str("null"),
        };
        record.map(Some).map_err(|_| damaged())
    }

    pub fn health(&self, key: &str, text: &[u8]) -> Health {
        let Some(envelope) = Envelope::parse(text) else {
            return Health::Unreadable;
        };
        if envelope.metadata().is_expired() {
            return Health::Expired;
        }
        let Some(sealed) = &envelope.sealed else {
            return Health::Good;
        };
        match self.unseal(key, sealed) {
            Some(unsealed) if unsealed.is_under_previous_secret => Health::UnderPreviousSecret,
            Some(_) => Health::Good,
            None => Health::Unreadable,
        }
    }

    /// Encrypts `json` under the current secret, so that it opens only for `key`. `None` if there is no secret.
    fn seal(&self, key: &str, mut json: Vec<u8>) -> Option<String> {
        let mut nonce = [0; NONCE_LEN];
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        let keys = self.keys.load();
        keys.first()?
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(key),
                &mut json,
            )
            .ok()?;
        Some(URL_SAFE_NO_PAD.encode([&nonce[..], &json].concat()))
    }

    fn unseal(&self, key: &str, sealed: &str) -> Option<Unsealed> {
        let bytes = URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (nonce, ciphertext) = bytes.split_first_chunk()?;
        for (index, cipher) in self.keys.load().iter().enumerate() {
            let mut buffer = ciphertext.to_vec();
            let nonce = Nonce::assume_unique_for_key(*nonce);
            if let Ok(json) = cipher.open_in_place(nonce, Aad::from(key), &mut buffer) {
                return Some(Unsealed {
                    json: json.to_vec(),
                    is_under_previous_secret: index > 0,
                });
            }
        }
        None
    }
}

impl RecordFormat for Envelopes {
    fn key_prefix(&self) -> &'static str {
        ""
    }

    fn metadata(&self, text: &[u8]) -> Option<Metadata> {
        Some(Envelope::parse(text)?.metadata())
    }

    /// Seals a record that needs the previous secret again, under the current one.
    fn rewritten(&self, key: &str, text: &[u8]) -> Option<Bytes> {
        let mut envelope = Envelope::parse(text)?;
        let unsealed = self.unseal(key, envelope.sealed.as_deref()?)?;
        if !unsealed.is_under_previous_secret {
            return None;
        }
        envelope.sealed = Some(self.seal(key, unsealed.json)?);
        Some(envelope.to_bytes())
    }
}

impl Envelope {
    fn parse(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok()
    }

    fn to_bytes(&self) -> Bytes {
        // Numbers, strings and JSON text always serialize.
        serde_json::to_vec(self).unwrap_or_default().into()
    }

    fn metadata(&self) -> Metadata {
        Metadata {
            expires_at: self.expires_at,
            owner: self.owner.clone(),
        }
    }
}

/// Derives the encryption key from a secret. Stored records depend on the label, so it must never change.
fn derive_key(secret: &[u8], setting: &'static str) -> Result<LessSafeKey, ConfigError> {
    let secret_key = hmac::Key::new(hmac::HMAC_SHA256, secret);
    let derived = hmac::sign(&secret_key, b"seatgate record seal 1");
    match UnboundKey::new(&AES_256_GCM_SIV, derived.as_ref()) {
        Ok(key) if secret.len() >= 32 => Ok(LessSafeKey::new(key)),
        _ => Err(ConfigError::new(
            setting,
            "the secret needs 32 bytes: make one with `openssl rand -base64 32`",
        )),
    }
}
