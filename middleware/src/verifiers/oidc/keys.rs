//! Parses an issuer's published keys, and checks signatures with them.
//!
//! This uses aws-lc directly, because `jsonwebtoken` has no ES512 and parses the key again for
//! every token.

use aws_lc_rs::signature::{self, ParsedPublicKey, RsaParameters, RsaPublicKeyComponents};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde_json::Value;

/// Bounds the signature checks that a token without a key id can cause.
const MOST_TRIED: usize = 8;
/// 2048 bits.
const SHORTEST_MODULUS: usize = 256;
/// The first byte of an elliptic curve point in uncompressed form.
const UNCOMPRESSED: u8 = 4;

/// The accepted signature algorithms. None is symmetric, because an attacker could then use a
/// public key as the secret.
pub const ALGORITHMS: [&str; 10] = [
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA",
];

static RSA: [(&str, &RsaParameters); 6] = [
    ("RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
    ("RS384", &signature::RSA_PKCS1_2048_8192_SHA384),
    ("RS512", &signature::RSA_PKCS1_2048_8192_SHA512),
    ("PS256", &signature::RSA_PSS_2048_8192_SHA256),
    ("PS384", &signature::RSA_PSS_2048_8192_SHA384),
    ("PS512", &signature::RSA_PSS_2048_8192_SHA512),
];

/// A key set as it is published.
#[derive(Deserialize)]
pub struct Jwks {
    keys: Vec<Value>,
}

/// The keys of a set that can check a signature.
#[derive(Default)]
pub struct KeySet(Vec<Key>);

struct Key {
    id: Option<String>,
    /// The parsed key for each algorithm that it may check. Parsing an RSA key costs half as much
    /// as using it, so that is done once.
    prepared: Vec<(&'static str, ParsedPublicKey)>,
}

/// Returns the standard name of the algorithm `name`, if it is accepted.
pub fn algorithm(name: &str) -> Option<&'static str> {
    let name = if name == "Ed25519" { "EdDSA" } else { name };
    ALGORITHMS.into_iter().find(|known| *known == name)
}

impl KeySet {
    pub fn new(published: &Jwks) -> Self {
        Self(published.keys.iter().filter_map(Key::new).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether some key could have signed a token with the key id `kid`.
    pub fn has(&self, kid: Option<&str>) -> bool {
        self.named(kid).next().is_some()
    }

    pub fn ids(&self) -> Vec<&str> {
        self.0
            .iter()
            .map(|key| key.id.as_deref().unwrap_or("(no id)"))
            .collect()
    }

    /// Returns whether every key of `older` is still in this set, with the same algorithms.
    pub fn includes(&self, older: &Self) -> bool {
        older.0.iter().all(|old| {
            self.0
                .iter()
                .any(|key| key.id == old.id && key.material().eq(old.material()))
        })
    }

    /// Returns whether `signature` over `message` is valid under a key that fits `kid` and
    /// `algorithm`.
    pub fn signed(
        &self,
        kid: Option<&str>,
        algorithm: &str,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        let fitting = self
            .named(kid)
            .flat_map(|key| &key.prepared)
            .filter(|(name, _)| *name == algorithm);
        fitting
            .take(MOST_TRIED)
            .any(|(_, key)| key.verify_sig(message, signature).is_ok())
    }

    /// Returns the keys that fit `kid`. A token or a key without an id fits any.
    fn named(&self, kid: Option<&str>) -> impl Iterator<Item = &Key> {
        self.0
            .iter()
            .filter(move |key| kid.is_none() || key.id.is_none() || key.id.as_deref() == kid)
    }
}

impl Key {
    /// Parses one JWK. Returns `None` for a key that is for encryption, symmetric, too short,
    /// damaged or of an unknown type.
    fn new(jwk: &Value) -> Option<Self> {
        let member = |name: &str| jwk[name].as_str();
        // Some providers pad their base64.
        let bytes = |name: &str| {
            URL_SAFE_NO_PAD
                .decode(member(name)?.trim_end_matches('='))
                .ok()
        };
        let verifies = jwk["key_ops"]
            .as_array()
            .is_none_or(|uses| uses.iter().any(|op| op == "verify"));
        if member("use").is_some_and(|purpose| purpose != "sig") || !verifies {
            return None;
        }
        // Some leave out a coordinate's leading zeros, which half of P-521's have.
        let coordinate = |name: &str, size: usize| {
            let number = unsigned(bytes(name)?);
            Some([vec![0; size.checked_sub(number.len())?], number].concat())
        };
        let point = |size| {
            Some(
                [
                    vec![UNCOMPRESSED],
                    coordinate("x", size)?,
                    coordinate("y", size)?,
                ]
                .concat(),
            )
        };
        let possible = match (member("kty")?, member("crv")) {
            ("RSA", _) => {
                let n = unsigned(bytes("n")?);
                if n.len() < SHORTEST_MODULUS {
                    return None;
                }
                let key = RsaPublicKeyComponents {
                    n,
                    e: unsigned(bytes("e")?),
                };
                RSA.map(|(name, parameters)| (name, key.to_parsed_public_key(parameters)))
                    .into()
            }
            ("EC", Some("P-256")) => {
                vec![(
                    "ES256",
                    ParsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, point(32)?),
                )]
            }
            ("EC", Some("P-384")) => {
                vec![(
                    "ES384",
                    ParsedPublicKey::new(&signature::ECDSA_P384_SHA384_FIXED, point(48)?),
                )]
            }
            ("EC", Some("P-521")) => {
                vec![(
                    "ES512",
                    ParsedPublicKey::new(&signature::ECDSA_P521_SHA512_FIXED, point(66)?),
                )]
            }
            ("OKP", Some("Ed25519")) => {
                vec![(
                    "EdDSA",
                    ParsedPublicKey::new(&signature::ED25519, bytes("x")?),
                )]
            }
            _ => return None,
        };
        let mut prepared = Vec::new();
        for (name, key) in possible {
            let is_permitted = member("alg").is_none_or(|named| algorithm(named) == Some(name));
            if is_permitted && let Ok(key) = key {
                prepared.push((name, key));
            }
        }
        if prepared.is_empty() {
            return None;
        }
        Some(Self {
            id: member("kid").map(str::to_owned),
            prepared,
        })
    }

    /// Returns the key's algorithms and bytes, which tell it from another key with the same id.
    fn material(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.prepared
            .iter()
            .map(|(name, key)| (*name, key.as_ref()))
    }
}

/// Strips leading zero bytes. Java puts one before a modulus as its sign, and aws-lc would refuse
/// that.
fn unsigned(number: Vec<u8>) -> Vec<u8> {
    number.into_iter().skip_while(|&byte| byte == 0).collect()
}
