//! The `Authorization` header yields the token that RFC 6750 says, the stamp is that token's alone, and a
//! token that is known to be someone else's is never shown to the source of opaque tokens.
//!
//! An input is lines of `name:value`. Two names stand for headers that mutation would hardly find:
//! `jwt` has its `|`-separated parts encoded as a token, and `long` is padded to near the longest token.

#![no_main]

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use libfuzzer_sys::fuzz_target;
use percent_encoding::percent_decode;
use seatgate::{AuthenticateLayer, Body, Principal, StampLayer, Token, Verdict, Verifier};
use seatgate_fuzz::{Anyone, call, reason, reflect};
use tower::ServiceBuilder;

const LONGEST_TOKEN: usize = 48 * 1024;
const LONGEST_USER: usize = 1024;
const PREFIXES: [&str; 23] = [
    "sgs_",
    "sga_",
    "sgr_",
    "sgc_",
    "glpat-",
    "gloas-",
    "gldt-",
    "glrt-",
    "glrtr-",
    "glcbt-",
    "glptt-",
    "glft-",
    "glimt-",
    "glagent-",
    "glsoat-",
    "glffct-",
    "glwt-",
    "ghp_",
    "github_pat_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
];

static ANYONE: LazyLock<AuthenticateLayer> =
    LazyLock::new(|| AuthenticateLayer::new(Anyone).expect("a layer"));
static OPAQUE: LazyLock<AuthenticateLayer> =
    LazyLock::new(|| AuthenticateLayer::new(Opaque).expect("a layer"));

fuzz_target!(|bytes: &[u8]| {
    let headers: HeaderMap = bytes
        .split(|&byte| byte == b'\n')
        .take(32)
        .filter_map(header)
        .collect();
    let send = |layer: &AuthenticateLayer| {
        let mut request = Request::new(Body::default());
        *request.headers_mut() = headers.clone();
        call(
            ServiceBuilder::new()
                .layer(layer)
                .layer(StampLayer::default())
                .service_fn(reflect),
            request,
        )
    };
    let response = send(&ANYONE);
    let expected = model(&headers);
    let admitted = expected.and_then(|token| {
        if token.len() > LONGEST_USER {
            Err("unusable-identity")
        } else {
            Ok(token)
        }
    });
    assert_eq!(reason(&response), admitted.err());
    assert_eq!(
        response.extensions().get::<Parts>().is_some(),
        admitted.is_ok()
    );
    if let (Ok(token), Some(forwarded)) = (admitted, response.extensions().get::<Parts>()) {
        check_stamp(&forwarded.headers, token);
    }
    if let Ok(token) = expected {
        let is_known = PREFIXES
            .iter()
            .any(|prefix| token.starts_with(prefix.as_bytes()))
            || is_jwt(token);
        // Any other may be taken for a mistyped one.
        let is_plain = token.iter().all(u8::is_ascii_alphanumeric)
            && !token.to_ascii_lowercase().starts_with(b"bearer");
        if is_known || is_plain {
            assert_eq!(reason(&send(&OPAQUE)), is_known.then_some("invalid-token"));
        }
    }
});

/// Admits whatever it is shown.
struct Opaque;

impl Verifier for Opaque {
    fn kind(&self) -> &'static str {
        "opaque"
    }

    async fn verify(&self, _: &Token) -> Verdict {
        Verdict::NotMine
    }

    fn takes_opaque_tokens(&self) -> bool {
        true
    }

    async fn verify_opaque(&self, _: &Token) -> Verdict {
        Verdict::Valid(Principal::new("urn:fuzz", "someone", "someone"))
    }
}

fn header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let colon = line.iter().position(|&byte| byte == b':')?;
    let (name, value) = match (&line[..colon], &line[colon + 1..]) {
        (b"jwt", parts) => {
            let parts: Vec<String> = parts
                .split(|&byte| byte == b'|')
                .map(|part| URL_SAFE_NO_PAD.encode(part))
                .collect();
            (
                AUTHORIZATION,
                format!("Bearer {}", parts.join(".")).into_bytes(),
            )
        }
        (b"long", start) => (AUTHORIZATION, [start, &[b'a'; LONGEST_TOKEN - 4]].concat()),
        (name, value) => (HeaderName::from_bytes(name).ok()?, value.to_vec()),
    };
    Some((name, HeaderValue::from_bytes(&value).ok()?))
}

/// The token, or the reason for refusing the request.
fn model(headers: &HeaderMap) -> Result<&[u8], &'static str> {
    let value = match headers.get_all(AUTHORIZATION).iter().collect::<Vec<_>>()[..] {
        [] => return Err("missing-token"),
        [value] => value.as_bytes(),
        _ => return Err("bad-request"),
    };
    let Some(mut token) = without_scheme(without_quotes(value).unwrap_or(value)) else {
        return Err("missing-token");
    };
    loop {
        token = token.trim_ascii();
        let Some(inner) = without_quotes(token).or_else(|| without_scheme(token)) else {
            break;
        };
        token = inner;
    }
    let is_sound = (1..=LONGEST_TOKEN).contains(&token.len())
        && token.iter().all(|byte| (33..127).contains(byte));
    if is_sound {
        Ok(token)
    } else {
        Err("malformed-token")
    }
}

fn without_quotes(text: &[u8]) -> Option<&[u8]> {
    [b"\"", b"'"]
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn without_scheme(text: &[u8]) -> Option<&[u8]> {
    let lower = text.to_ascii_lowercase();
    let start = ["bearer ", "bearer: ", "bearer%20"]
        .into_iter()
        .find(|start| lower.starts_with(start.as_bytes()));
    start
        .or((lower == b"bearer").then_some("bearer"))
        .map(|start| &text[start.len()..])
}

fn is_jwt(token: &[u8]) -> bool {
    let [header, _, _] = token.split(|&byte| byte == b'.').collect::<Vec<_>>()[..] else {
        return false;
    };
    let header = URL_SAFE_NO_PAD.decode(header).unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&header)
        .is_ok_and(|header| header["alg"].is_string())
}

/// Names are compared as CGI and its heirs see them, where any punctuation becomes `_`.
fn check_stamp(headers: &HeaderMap, token: &[u8]) {
    let mut users = 0;
    for (name, value) in headers {
        let expected = match name
            .as_str()
            .replace(|char: char| !char.is_ascii_alphanumeric(), "-")
            .as_str()
        {
            "x-auth-user" => {
                users += 1;
                token
            }
            "x-auth-name" | "x-auth-subject" => token,
            "x-auth-issuer" => b"urn:fuzz",
            "x-auth-source" => b"anyone",
            "authorization" | "remote-user" | "x-forwarded-user" | "x-preferred-username" => {
                panic!("{name} passed")
            }
            other if other.starts_with("x-auth-") => panic!("{name} passed"),
            _ => continue,
        };
        assert_eq!(
            percent_decode(value.as_bytes()).collect::<Vec<_>>(),
            expected,
            "in {name}"
        );
    }
    assert_eq!(users, 1);
}
