//! Callers in many groups.

use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::*;
use crate::support::*;

fn many() -> Vec<String> {
    (0..200)
        .map(|n| format!("0000{n:04}-aaaa-bbbb-cccc-dddddddddddd"))
        .chain(["team-a".into(), "guests".into()])
        .collect()
}

/// The groups and their mark, which the headers and the assertion must agree on.
fn told(seen: &Seen) -> (Vec<String>, String) {
    let assertion = seen.header("x-auth-assertion");
    let claims: Value = serde_json::from_slice(
        &URL_SAFE_NO_PAD
            .decode(assertion.split('.').nth(1).unwrap())
            .unwrap(),
    )
    .unwrap();
    let groups: Vec<String> = serde_json::from_value(claims["groups"].clone()).unwrap();
    assert_eq!(groups.join(","), seen.header("x-auth-groups"));
    assert_eq!(
        claims["groups_partial"].as_str().unwrap_or_default(),
        seen.header("x-auth-groups-partial")
    );
    (groups, seen.header("x-auth-groups-partial"))
}

#[tokio::test]
async fn by_default_the_stamp_fits_any_server_and_says_when_it_is_not_whole() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&format!("assertion = true\n{}", issuer.table())).await;
    for (groups, count, mark) in [
        (json!(many()), 110, "truncated"),
        (json!(["a"]), 1, ""),
        (json!(null), 0, "unknown"),
    ] {
        assert_eq!(
            gateway
                .ping(&issuer.token_with("ada", AUDIENCE, json!({"groups": groups})))
                .await
                .verdict(),
            SERVED
        );
        let seen = upstream.last();
        assert_eq!((told(&seen).0.len(), told(&seen).1.as_str()), (count, mark));
        let lines = || {
            seen.headers
                .iter()
                .map(|(name, value)| name.as_str().len() + value.len() + 4)
        };
        assert!(lines().max().unwrap() < 8000 && lines().sum::<usize>() < 12_000);
    }
}

#[tokio::test]
async fn forward_groups_chooses_the_stamp_and_rules_see_the_rest() {
    let issuer = Issuer::start().await;
    let rules = all_but("groups = [\"guests\"]\nmethods = [\"tools/call\"]");
    for (globs, count, mark) in [
        (r#"["Team-*"]"#, 1, "filtered"),
        ("[]", 0, "filtered"),
        (r#"["*"]"#, 202, ""),
    ] {
        let (gateway, upstream) = start(&format!(
            "assertion = true\nforward_groups = {globs}\n{rules}{}",
            issuer.table()
        ))
        .await;
        let token = issuer.token_with("ada", AUDIENCE, json!({"groups": many()}));
        assert!(!reaches(&gateway, &upstream, &token).await);
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        let (groups, partial) = told(&upstream.last());
        assert_eq!((groups.len(), partial.as_str()), (count, mark));
    }
}

#[tokio::test]
async fn a_backend_that_refuses_the_head_is_explained() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&issuer.table()).await;
    for (status, page) in [
        (431, ""),
        (400, "<title>400 Request Header Or Cookie Too Large</title>"),
    ] {
        upstream.script(move |_| {
            Some((http::StatusCode::from_u16(status).unwrap(), page).into_response())
        });
        let reply = gateway.ping(&issuer.token("ada", AUDIENCE)).await;
        assert!(
            reply.verdict() == (431, "headers-too-large") && reply.text.contains("forward_groups"),
            "{reply:?}"
        );
    }
}
