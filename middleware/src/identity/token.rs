//! Reads a request's bearer token, and classifies it by its shape, so that it is sent only to the
//! provider that issued it.

use std::fmt;
use std::net::IpAddr;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::base::digest::{are_equal, sha256};
use crate::base::headers::{Repeated, only};
use crate::base::scheduler::Scheduler;
use crate::base::share::Holder;
use crate::mcp::refusal::Refusal;

const LONGEST: usize = 48 * 1024;

/// The prefixes of GitLab's tokens. Only the first is for users' tokens. The others are listed so
/// that such tokens reach no other provider.
const GITLAB: [&str; 13] = [
    "glpat-", "gloas-", "gldt-", "glrt-", "glrtr-", "glcbt-", "glptt-", "glft-", "glimt-",
    "glagent-", "glsoat-", "glffct-", "glwt-",
];
const GITHUB: [&str; 6] = ["ghp_", "github_pat_", "gho_", "ghu_", "ghs_", "ghr_"];

/// A bearer token: at most 48 KiB of visible ASCII. `Debug` does not show it.
pub struct Token {
    text: SecretString,
    digest: [u8; 32],
    shape: OnceLock<Shape>,
    address: Option<IpAddr>,
    /// The scheduler of the layer that received the token, for the work of verifying it.
    scheduler: Option<Scheduler>,
}

/// The kind of token that a text looks like, before anything is verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Begins with `sgs_`.
    Seat,
    /// Begins with `sga_`: an access token from signing in here.
    Access,
    /// Begins with `sgx_`: a delegated token.
    Delegated,
    /// Begins with `sgr_` or `sgc_`: the refresh token or the code that goes with one.
    Refresh,
    /// 32 bytes in canonical base64url, as Memory Core's seat tokens and some providers' opaque ones are.
    Bare,
    /// Has a JOSE header. The issuer is unverified, and only picks the verifier.
    Jwt {
        issuer: Option<String>,
    },
    GitLab,
    GitHub,
    /// A placeholder such as `${TOKEN}`, or a token with a stray quote or a label before it.
    Mistyped,
    Unknown,
}

impl Token {
    /// Returns the secret text of the token. Keep it out of logs, errors and cache keys.
    pub fn expose(&self) -> &str {
        self.text.expose_secret()
    }

    /// Returns the SHA-256 of the token, to use as a cache or lookup key.
    pub fn digest(&self) -> &[u8; 32] {
        &self.digest
    }

    pub(crate) fn new(text: &str) -> Self {
        Self {
            text: text.into(),
            digest: sha256(text),
            shape: OnceLock::new(),
            address: None,
            scheduler: None,
        }
    }

    /// Notes the client's address, and the scheduler in which that address takes its turns.
    pub(crate) fn sent_from(mut self, address: Option<IpAddr>, scheduler: &Scheduler) -> Self {
        self.address = address;
        self.scheduler = Some(scheduler.clone());
        self
    }

    /// Notes that this token arrived inside `outer`, or in the same request, if there is one.
    pub(crate) fn sent_with(mut self, outer: Option<&Self>) -> Self {
        if let Some(outer) = outer {
            self.address = outer.address;
            self.scheduler.clone_from(&outer.scheduler);
        }
        self
    }

    /// Waits until the token's sender may have a signature checked.
    #[cfg(feature = "oidc")]
    pub(crate) async fn wait_for_turn(&self) {
        if let Some(scheduler) = &self.scheduler {
            let turn = scheduler.turn(self.sender(), crate::base::scheduler::SHORT);
            // Boxed, so that a token whose verdict is cached does not carry its state.
            Box::pin(turn).await;
        }
    }

    /// Returns the key of the sender's address, whose share the token's verification counts
    /// against.
    pub(crate) fn sender(&self) -> Holder {
        Holder::of_address(self.address)
    }

    /// Finds the token in `Authorization` or in one of the `others` headers. If several headers
    /// hold a token, it must be the same one.
    pub(crate) fn text_in<'a>(
        headers: &'a HeaderMap,
        others: &[HeaderName],
    ) -> Result<&'a [u8], Refusal> {
        let once = |name: &HeaderName| {
            let repeated = |Repeated| {
                Refusal::BadRequest(format!("send one {name} header, not several").into())
            };
            only(headers, name)
                .map(|value| value.map(HeaderValue::as_bytes))
                .map_err(repeated)
        };
        let mut found = once(&AUTHORIZATION)?.and_then(after_scheme).map(unwrapped);
        for name in others {
            let Some(text) = once(name)?.map(unwrapped).filter(|text| !text.is_empty()) else {
                continue;
            };
            if found
                .replace(text)
                .is_some_and(|earlier| !earlier.is_empty() && earlier != text)
            {
                let message = format!("{name} and another header hold different tokens: send one");
                return Err(Refusal::BadRequest(message.into()));
            }
        }
        found.ok_or(Refusal::MissingToken)
    }

    /// Returns whether this token is `text`, sent from `address`. It compares in constant time,
    /// because a proxy's connection carries several callers' tokens.
    pub(crate) fn is(&self, text: &[u8], address: Option<IpAddr>) -> bool {
        self.address == address && are_equal(self.expose().as_bytes(), text)
    }

    pub(crate) fn parse(text: &[u8]) -> Result<Self, Refusal> {
        let text = unwrapped(text);
        // `fold` has no early exit, so it is vectorised.
        let visible = || {
            text.iter()
                .fold(true, |all, byte| all & byte.is_ascii_graphic())
        };
        if text.is_empty() || text.len() > LONGEST || !visible() {
            return Err(Refusal::MalformedToken);
        }
        str::from_utf8(text)
            .map(Self::new)
            .map_err(|_| Refusal::MalformedToken)
    }

    /// Returns the token's shape. It is computed on first use, so that a cached token is never
    /// decoded.
    pub(crate) fn shape(&self) -> &Shape {
        self.shape.get_or_init(|| Shape::of(self.expose()))
    }

    /// Returns whether the shape says nothing about the token's issuer. Only such a token may go to
    /// the source of opaque tokens.
    pub(crate) fn is_opaque(&self) -> bool {
        matches!(self.shape(), Shape::Bare | Shape::Unknown)
    }
}

/// Returns what follows `Bearer`, if `value` begins with that word.
fn after_scheme(value: &[u8]) -> Option<&[u8]> {
    let (scheme, rest) = unquoted(value).unwrap_or(value).split_at_checked(6)?;
    if !scheme.eq_ignore_ascii_case(b"bearer") {
        return None;
    }
    if rest.is_empty() {
        return Some(rest);
    }
    [&b" "[..], b": ", b"%20"]
        .iter()
        .find_map(|gap| rest.strip_prefix(*gap))
}

fn unquoted(text: &[u8]) -> Option<&[u8]> {
    match text {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => Some(inner),
        _ => None,
    }
}

/// Strips the quotes of a `.env` file, and the extra `Bearer` that people paste into a field which
/// adds its own.
fn unwrapped(mut text: &[u8]) -> &[u8] {
    while let Some(inner) = unquoted(text.trim_ascii()).or_else(|| after_scheme(text.trim_ascii()))
    {
        text = inner;
    }
    text.trim_ascii()
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

impl Shape {
    fn of(text: &str) -> Self {
        let begins = |prefixes: &[&str]| prefixes.iter().any(|prefix| text.starts_with(prefix));
        if begins(&["sgs_"]) {
            Self::Seat
        } else if begins(&["sga_"]) {
            Self::Access
        } else if begins(&["sgx_"]) {
            Self::Delegated
        } else if begins(&["sgr_", "sgc_"]) {
            Self::Refresh
        } else if begins(&GITLAB) {
            Self::GitLab
        } else if begins(&GITHUB) {
            Self::GitHub
        } else if Self::is_mistyped(text) {
            Self::Mistyped
        } else if text.len() == 43 && URL_SAFE_NO_PAD.decode(text).is_ok() {
            Self::Bare
        } else {
            Self::of_jwt(text).unwrap_or(Self::Unknown)
        }
    }

    /// Returns whether `text` is a placeholder, or a token with a label or quote attached. The
    /// secret inside could be any provider's, so no provider gets it.
    fn is_mistyped(text: &str) -> bool {
        let known = || {
            ["sgs_", "sga_", "sgr_", "sgx_", "eyJ"]
                .iter()
                .chain(&GITLAB)
                .chain(&GITHUB)
        };
        let is_variable = |name: &str| {
            name.len() < 64
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        };
        let labelled = text.match_indices(['=', ':']).take(4).any(|(at, sign)| {
            let label = &text[..at];
            let rest = text[at + 1..].trim_start_matches('=');
            known().any(|prefix| rest.starts_with(prefix))
                || (sign == "=" && is_variable(label) && !rest.is_empty())
        });
        let glued = text
            .get(..6)
            .is_some_and(|start| start.eq_ignore_ascii_case("bearer"));
        labelled
            || glued
            || text.starts_with(['$', '%'])
            || text.contains(['"', '\'', '`', '<', '>', '{', '}'])
    }

    /// Recognizes a JWT by its decodable header. Counting dots is not enough, because some GitLab
    /// tokens have two as well.
    fn of_jwt(text: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Claims {
            iss: String,
        }
        fn read<T: DeserializeOwned>(part: &str) -> Option<T> {
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(part).ok()?).ok()
        }
        let mut parts = text.split('.');
        let (Some(header), Some(claims), Some(_), None) =
            (parts.next(), parts.next(), parts.next(), parts.next())
        else {
            return None;
        };
        read::<Value>(header)?["alg"].as_str()?;
        Some(Self::Jwt {
            issuer: read(claims).map(|Claims { iss }| iss),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(values: &[&[u8]]) -> Result<String, Refusal> {
        let headers = values
            .iter()
            .map(|value| (AUTHORIZATION, HeaderValue::from_bytes(value).unwrap()));
        Token::text_in(&headers.collect(), &[])
            .and_then(Token::parse)
            .map(|token| token.expose().to_owned())
    }

    #[test]
    fn only_one_header_with_one_token_within_the_limit_is_read() {
        let of_length = |length: usize| format!("Bearer {}", "a".repeat(length));
        assert!(read(&[of_length(LONGEST).as_bytes()]).is_ok());
        for malformed in [
            &of_length(LONGEST + 1),
            "Bearer",
            "Bearer  ",
            "Bearer a b",
            "Bearer é",
        ] {
            assert_eq!(read(&[malformed.as_bytes()]), Err(Refusal::MalformedToken));
        }
        for missing in ["", "Basic YTpi", "Bearerx y", "token"] {
            assert_eq!(read(&[missing.as_bytes()]), Err(Refusal::MissingToken));
        }
        assert!(matches!(
            read(&[b"Bearer a", b"Bearer a"]),
            Err(Refusal::BadRequest(_))
        ));
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn a_token_is_read_whole_in_any_case_and_spacing(
            scheme in "[bB][eE][aA][rR][eE][rR] {1,3}",
            token in "[A-Za-z0-9][!-~]{6,80}",
            quote in "[\"']?",
            again in "(Bearer |bearer%20)?",
            tail in "[ \t]{0,2}",
        ) {
            prop_assert_eq!(read(&[format!("{scheme}{quote}{again}{token}{quote}{tail}").as_bytes()]), Ok(token));
        }

        #[test]
        fn any_header_gives_a_refusal_or_its_token(
            start in "(Bearer |Bearer|Bear|)",
            rest in prop::collection::vec(prop_oneof![9 => 0x20..0x7f_u8, 1 => Just(b'\t'), 1 => 0x80_u8..], 0..12),
        ) {
            let value = [start.as_bytes(), &rest].concat();
            if let Ok(token) = read(&[&value]) {
                let text = str::from_utf8(&value).unwrap();
                let around = text.strip_prefix("Bearer").unwrap().rsplit_once(&token).unwrap();
                prop_assert!([around.0, around.1].concat().chars().all(|char| " \t\"':".contains(char)));
                prop_assert!(token.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }

        #[test]
        fn a_known_prefix_is_never_opaque_whatever_follows(
            prefix in prop::sample::select([&GITLAB[..], &GITHUB, &["sgs_", "sga_", "sgr_"]].concat()),
            rest in "[A-Za-z0-9_.-]{0,60}",
        ) {
            prop_assert!(!Token::new(&[prefix, &rest].concat()).is_opaque());
        }
    }
}
