//! Parses a JWT and checks its signature.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::keys::{ALGORITHMS, KeySet, algorithm};
use crate::mcp::refusal::Refusal;
use crate::verifiers::remote::invalid;

/// A JWT whose signature has not been checked.
pub struct Jwt<'a> {
    pub kid: Option<String>,
    /// The `typ` header, in lower case and without `application/`.
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    pub kind: String,
    algorithm: &'static str,
    signed: &'a str,
    claims: &'a str,
    signature: Vec<u8>,
}

/// The members of a JWT's header that are read. Keys that a header offers (`jwk`, `jku`, `x5u`) are
/// ignored.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    typ: Option<String>,
    crit: Option<Value>,
}

impl<'a> Jwt<'a> {
    /// Splits `text`, and refuses an algorithm, extension or `typ` that is not accepted.
    pub fn parse(text: &'a str) -> Result<Self, Refusal> {
        Self::parse_as(text, "at+jwt")
    }

    /// Splits `text` as [`parse`](Self::parse) does. A `typ` that says what the JWT is for must be
    /// `expected`, so that one kind of JWT never passes for another.
    pub fn parse_as(text: &'a str, expected: &str) -> Result<Self, Refusal> {
        let (signed, signature) = text.rsplit_once('.').ok_or_else(damaged)?;
        let (header, claims) = signed.split_once('.').ok_or_else(damaged)?;
        let header: Header = decode(header).ok_or_else(damaged)?;
        let signature = URL_SAFE_NO_PAD.decode(signature).map_err(|_| damaged())?;
        let Some(algorithm) = algorithm(&header.alg) else {
            let received: String = header.alg.chars().take(20).collect();
            let expected = ALGORITHMS.join(", ");
            let fix = r#"have the provider sign with one of these, or set validate = "introspect""#;
            tracing::debug!(
                expected,
                ?received,
                fix,
                "a token's algorithm is not accepted"
            );
            return Err(Refusal::InvalidToken(
                "its algorithm is not accepted".into(),
            ));
        };
        if header.crit.is_some() {
            return Err(invalid(
                "it needs a JWT extension",
                "have the provider leave out the `crit` header",
            ));
        }
        let kind = header.typ.unwrap_or_default().to_ascii_lowercase();
        let kind = kind.trim_start_matches("application/").to_owned();
        if kind.ends_with("+jwt") && kind != expected {
            return Err(invalid(
                "it is not an access token",
                "send the access token",
            ));
        }
        Ok(Self {
            kid: header.kid,
            kind,
            algorithm,
            signed,
            claims,
            signature,
        })
    }

    /// Returns the claims, if one of `keys` signed them.
    pub fn verified(&self, keys: &KeySet) -> Result<Value, Refusal> {
        if !keys.signed(
            self.kid.as_deref(),
            self.algorithm,
            self.signed.as_bytes(),
            &self.signature,
        ) {
            let fix = "check that the token is whole, and that the keys are this issuer's";
            return Err(invalid("its signature is wrong", fix));
        }
        self.unverified()
    }

    /// Returns the claims without checking the signature.
    pub fn unverified(&self) -> Result<Value, Refusal> {
        decode(self.claims).ok_or_else(damaged)
    }
}

fn decode<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?).ok()
}

fn damaged() -> Refusal {
    invalid(
        "it is not a well-formed JWT",
        "check that it was copied whole",
    )
}
