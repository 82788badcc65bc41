//! Only a token of the current generation admits, as its own seat, and any other gets the right refusal.
//!
//! Tokens are random, so an input is an edit of one: which token, whether to mend the checksum afterwards,
//! where to cut, how much, and then the bytes to put there.

#![no_main]

use std::sync::LazyLock;

use http::Request;
use http::header::AUTHORIZATION;
use http::request::Parts;
use libfuzzer_sys::fuzz_target;
use seatgate::seat::{Minted, Registry, SeatError, SeatTokenLayer, SeatVerifier};
use seatgate::{Body, Identity};
use seatgate_fuzz::{RUNTIME, call, reason, reflect};
use tempfile::TempDir;
use tower::ServiceBuilder;

/// Holds the separator, and a character that has to be escaped.
const PLANE: &str = "my plane_1";
const LABEL: &str = "my~20plane_1";
const GENERATION: u64 = 2;

static SEATS: LazyLock<Seats> =
    LazyLock::new(|| RUNTIME.block_on(Seats::mint()).expect("a registry"));

fuzz_target!(|bytes: &[u8]| {
    let [which, mend, at, length, insert @ ..] = bytes else {
        return;
    };
    let mut token = SEATS.tokens[usize::from(*which) % SEATS.tokens.len()]
        .0
        .expose_token()
        .to_owned();
    let start = token.len().min(usize::from(*at));
    let insert: String = insert
        .iter()
        .filter(|byte| byte.is_ascii_graphic())
        .map(|&byte| char::from(byte))
        .collect();
    token.replace_range(
        start..token.len().min(start + usize::from(*length)),
        &insert,
    );
    if let Some((body, _)) = token.rsplit_once('_').filter(|_| mend % 2 == 1) {
        token = with_checksum(body);
    }

    let request = Request::builder()
        .header(AUTHORIZATION, format!("Bearer {token}"))
        .body(Body::default());
    let service = ServiceBuilder::new()
        .layer(&SEATS.layer)
        .service_fn(reflect);
    let response = call(service, request.expect("a request"));
    let caller = response
        .extensions()
        .get::<Parts>()
        .map(|head| head.extensions.get::<Identity>().expect("a caller"));
    match SEATS
        .tokens
        .iter()
        .find(|(seat, _)| seat.expose_token() == token)
    {
        Some((seat, None)) => {
            let stamp =
                caller.map(|caller| (caller.user_id(), caller.plane(), caller.generation()));
            assert_eq!(stamp, Some((seat.name(), Some(PLANE), Some(GENERATION))));
        }
        known => {
            assert!(caller.is_none(), "{token} was admitted");
            assert_eq!(response.status(), 401);
            if token.starts_with("sgs_") {
                let expected = known
                    .and_then(|(_, reason)| *reason)
                    .unwrap_or_else(|| model(&token));
                assert_eq!(reason(&response), Some(expected), "for {token}");
            }
        }
    }
});

struct Seats {
    layer: SeatTokenLayer,
    /// Each with the reason for which it is refused, if it is.
    tokens: Vec<(Minted, Option<&'static str>)>,
    _folder: TempDir,
}

impl Seats {
    async fn mint() -> Result<Self, Box<dyn std::error::Error>> {
        let folder = tempfile::tempdir()?;
        let registry = Registry::file(folder.path().join("ours.json"), PLANE)?;
        let foreign = Registry::file(folder.path().join("theirs.json"), "my plane")?;
        let mut tokens = Vec::new();
        let mut note = |minted: Result<Vec<Minted>, SeatError>, reason| {
            minted.map(|seats| tokens.extend(seats.into_iter().map(|seat| (seat, reason))))
        };
        note(
            registry.mint(["planner", "coder"]).await,
            Some("stale-generation"),
        )?;
        note(registry.rotate().await, None)?;
        note(registry.mint(["gone"]).await, Some("revoked-token"))?;
        note(foreign.mint(["planner"]).await, Some("wrong-plane"))?;
        registry.revoke("gone").await?;
        Ok(Self {
            layer: SeatTokenLayer::new(SeatVerifier::new(&registry)?)?,
            tokens,
            _folder: folder,
        })
    }
}

/// The reason for refusing a token that has the prefix and was never minted.
fn model(token: &str) -> &'static str {
    let parts: Vec<&str> = token.split('_').collect();
    let [_, label @ .., generation, secret, _] = &parts[..] else {
        return "malformed-token";
    };
    let is_whole = with_checksum(&parts[..parts.len() - 1].join("_")) == token;
    match generation.parse::<u64>() {
        _ if !is_whole || label.is_empty() || secret.len() != 64 => "malformed-token",
        Err(_) => "malformed-token",
        Ok(_) if label.join("_") != LABEL => "wrong-plane",
        Ok(..GENERATION) => "stale-generation",
        Ok(_) => "unknown-token",
    }
}

fn with_checksum(body: &str) -> String {
    format!("{body}_{:08x}", crc32fast::hash(body.as_bytes()))
}
