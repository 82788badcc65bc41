//! Derives keys from the gateway's secret, and uses them to mint tokens, sign client ids, and
//! encrypt cookies and the provider's tokens.

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::digest::{sha256, sha256_half};
use crate::base::error::ConfigError;

pub(super) const ACCESS: &str = "sga_";
pub(super) const REFRESH: &str = "sgr_";
pub(super) const CODE: &str = "sgc_";

pub(super) type GrantId = [u8; 16];

/// The MAC and encryption keys. Stored grants and issued client ids depend on the labels and byte
/// layouts in this file, so none may change.
pub(super) struct Keys {
    mac: hmac::Key,
    seal: LessSafeKey,
    /// The keys of the previous secret, during a rotation. They only verify and decrypt.
    pub previous: Option<Box<Self>>,
}

/// A decoded token. Its 60 bytes are the grant's id (16), the expiry (8), random bytes (24) and a
/// MAC (12).
pub(super) struct TokenParts {
    pub grant: GrantId,
    pub expires_at: u64,
    bytes: [u8; 60],
}

impl TokenParts {
    /// Decodes a token that begins with `prefix`, without checking its MAC.
    pub fn of(prefix: &str, token: &str) -> Option<Self> {
        let mut bytes = [0; 60];
        let length = URL_SAFE_NO_PAD
            .decode_slice(token.strip_prefix(prefix)?, &mut bytes)
            .ok()?;
        if length != bytes.len() {
            return None;
        }
        let (grant, rest) = bytes.split_first_chunk()?;
        Some(Self {
            grant: *grant,
            expires_at: u64::from_be_bytes(*rest.first_chunk()?),
            bytes,
        })
    }
}

impl Keys {
    pub fn new(secret: &[u8]) -> Result<Self, ConfigError> {
        let derive =
            |label: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), label.as_bytes());
        let seal = UnboundKey::new(&AES_256_GCM_SIV, derive("seatgate sign-in seal 1").as_ref());
        let seal = match seal {
            Ok(seal) if secret.len() >= 32 => seal,
            _ => {
                let message = "the secret needs 32 bytes: make one with `openssl rand -base64 32`";
                return Err(ConfigError::new("secret_file", message));
            }
        };
        let mac = hmac::Key::new(hmac::HMAC_SHA256, derive("seatgate sign-in mac 1").as_ref());
        Ok(Self {
            mac,
            seal: LessSafeKey::new(seal),
            previous: None,
        })
    }

    /// Creates a random token. Its MAC only saves a store lookup for junk: a token is valid only if
    /// its digest is in its grant.
    pub fn mint(&self, prefix: &str, grant: &GrantId, expires_at: u64) -> String {
        self.assemble(prefix, grant, expires_at, &random::<24>())
    }

    /// Creates the token that follows from `seed`, which contains another token. Every replica
    /// derives the same one.
    pub fn derive(&self, prefix: &str, grant: &GrantId, expires_at: u64, seed: &str) -> String {
        self.assemble(
            prefix,
            grant,
            expires_at,
            &self.tag("successor", seed.as_bytes()).as_ref()[..24],
        )
    }

    /// Decodes `token`, if it begins with `prefix` and its MAC is valid.
    pub fn minted(&self, prefix: &str, token: &str) -> Option<TokenParts> {
        let parts = TokenParts::of(prefix, token)?;
        let (signed, tag) = parts.bytes.split_at(48);
        self.all()
            .any(|keys| is_same(tag, &keys.tag(prefix, signed).as_ref()[..12]))
            .then_some(parts)
    }

    /// Returns a MAC of `text` that is valid only for `purpose`.
    pub fn sign(&self, purpose: &str, text: &str) -> String {
        encode(&self.tag(purpose, text.as_bytes()).as_ref()[..24])
    }

    /// Returns a number that changes when the current or the previous secret does.
    pub fn fingerprint(&self) -> u128 {
        sha256_half(
            self.all()
                .map(|keys| keys.sign("fingerprint", ""))
                .collect::<String>(),
        )
    }

    pub fn has_signed(&self, purpose: &str, text: &str, signature: &str) -> bool {
        self.all()
            .any(|keys| is_same(signature, keys.sign(purpose, text)))
    }

    /// Encrypts `value`, so that only [`open`](Self::open) with the same `purpose` can read it.
    pub fn seal(&self, purpose: &str, value: &impl Serialize) -> String {
        let nonce = random::<NONCE_LEN>();
        let mut bytes = serde_json::to_vec(value).unwrap_or_default();
        match self.seal.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(purpose),
            &mut bytes,
        ) {
            Ok(()) => encode([&nonce[..], &bytes].concat()),
            Err(_) => String::new(),
        }
    }

    /// Decrypts what [`seal`](Self::seal) encrypted for `purpose`, under the current or the
    /// previous secret.
    pub fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &str) -> Option<T> {
        self.all().find_map(|keys| {
            let mut bytes = decode(sealed)?;
            let (nonce, rest) = bytes.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            serde_json::from_slice(
                keys.seal
                    .open_in_place(nonce, Aad::from(purpose), rest)
                    .ok()?,
            )
            .ok()
        })
    }

    fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.previous.as_deref())
    }

    fn assemble(&self, prefix: &str, grant: &GrantId, expires_at: u64, secret: &[u8]) -> String {
        let signed = [&grant[..], &expires_at.to_be_bytes(), secret].concat();
        [
            prefix,
            &encode([&signed[..], &self.tag(prefix, &signed).as_ref()[..12]].concat()),
        ]
        .concat()
    }

    fn tag(&self, purpose: &str, bytes: &[u8]) -> hmac::Tag {
        hmac::sign(&self.mac, &[purpose.as_bytes(), b"\0", bytes].concat())
    }
}

pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // aws-lc ends the process if the system has no randomness, and so never returns an error.
    let _ = aws_lc_rs::rand::fill(&mut bytes);
    bytes
}

pub(super) fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub(super) fn decode(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).ok()
}

/// Returns the SHA-256 of `text` in base64url. Tokens are stored in this form, and it is PKCE's
/// S256.
pub(super) fn digest(text: &str) -> String {
    encode(sha256(text))
}

/// Compares two byte strings in constant time.
pub(super) fn is_same(one: impl AsRef<[u8]>, other: impl AsRef<[u8]>) -> bool {
    constant_time::verify_slices_are_equal(one.as_ref(), other.as_ref()).is_ok()
}
