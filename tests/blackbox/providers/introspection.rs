//! RFC 7662.

use serde_json::json;

use super::stand_in::{Provider, SECRET};
use super::*;
use crate::support::*;

#[tokio::test]
async fn the_client_authenticates_as_discovery_says() {
    for (realm, by_basic) in [("neo", true), ("form", false)] {
        let provider = Provider::start().await;
        provider.issue("opaque", "alice", json!({}));
        let (gateway, upstream) = start(&format!(
            "{}validate = \"introspect\"",
            provider.oidc(realm)
        ))
        .await;
        assert_eq!(gateway.ping("opaque").await.verdict(), SERVED, "{realm}");
        assert_eq!(upstream.last().header("x-auth-user"), "alice");
        assert_eq!(
            provider
                .requests
                .last()
                .header("authorization")
                .starts_with("Basic "),
            by_basic
        );
    }
}

#[tokio::test]
async fn only_an_active_reply_for_this_audience_that_names_someone_admits() {
    let provider = Provider::start().await;
    let (gateway, upstream) = start(&provider.oidc("neo")).await;
    let cases = [
        (json!({"active": false}), "invalid-token"),
        (json!({"active": null}), "invalid-token"),
        (json!({"active": "true"}), "invalid-token"),
        (json!({"aud": null}), "wrong-audience"),
        (json!({"aud": ["account"]}), "wrong-audience"),
        (
            json!({"sub": null, "preferred_username": null}),
            "invalid-token",
        ),
        // Her other tokens have it, and would give her another id.
        (json!({"preferred_username": null}), "invalid-token"),
        // Only `username` tells this client's users apart.
        (
            json!({"sub": null, "preferred_username": null, "client_id": "app"}),
            "invalid-token",
        ),
        (json!({"exp": unix_time() - 5}), "expired-token"),
        (json!({"iss": "urn:other"}), "invalid-token"),
        (json!({"token_type": "refresh_token"}), "invalid-token"),
    ];
    for (index, (changes, reason)) in cases.into_iter().enumerate() {
        provider.issue(&format!("token{index}"), "alice", changes.clone());
        assert_eq!(
            gateway.ping(&format!("token{index}")).await.verdict(),
            (401, reason),
            "{changes}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn the_user_is_the_username_or_else_a_client_that_acts_for_itself() {
    let provider = Provider::start().await;
    let (gateway, upstream) = start(&provider.oidc("neo")).await;
    for (changes, user, subject) in [
        (json!({"aud": ["account", AUDIENCE]}), "alice", "id-alice"),
        (
            json!({"preferred_username": null, "sub": "app", "client_id": "app"}),
            "app",
            "app",
        ),
        (
            json!({"sub": null, "preferred_username": null, "username": null, "client_id": "app"}),
            "client.app",
            "client_id:app",
        ),
    ] {
        let token = format!("{user}+{subject}");
        provider.issue(&token, "alice", changes);
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        assert_eq!(
            [
                upstream.last().header("x-auth-user"),
                upstream.last().header("x-auth-subject")
            ],
            [user, subject]
        );
    }
    provider.issue("as-client", "Client.app", json!({}));
    provider.issue("as-subject", "mallory", json!({"sub": "client_id:app"}));
    for token in ["as-client", "as-subject"] {
        assert_eq!(
            gateway.ping(token).await.verdict(),
            (403, "unusable-identity")
        );
    }
    provider.issue("no-subject", "bo", json!({"sub": null, "client_id": "app"}));
    assert_eq!(
        (gateway.ping("no-subject").await.verdict(), upstream.count()),
        (INVALID, 3)
    );

    let (gateway, upstream) =
        start(&(provider.oidc("neo") + "subject_claim = \"preferred_username\"")).await;
    assert_eq!(gateway.ping("no-subject").await.verdict(), SERVED);
    assert_eq!(
        upstream.last().header("x-auth-subject"),
        "preferred_username:bo"
    );
}

#[tokio::test]
async fn a_revoked_jwt_stops_and_its_stream_ends_when_every_token_is_introspected() {
    let provider = Provider::start().await;
    let signer = Issuer::start().await;
    let token = signer.token_with(
        "alice",
        AUDIENCE,
        json!({"iss": provider.url("/realms/neo")}),
    );
    provider.issue(&token, "alice", json!({}));
    let (gateway, _upstream) = start(&format!(
        "{}validate = \"introspect\"\ncache_ttl = \"300ms\"",
        provider.oidc("neo")
    ))
    .await;
    let stream = http()
        .get(gateway.mcp())
        .header("accept", "text/event-stream")
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    assert_eq!(stream.status(), 200);
    provider.revoke(&token);
    ended(stream).await;
    assert_eq!(gateway.ping(&token).await.verdict(), INVALID);
}

#[tokio::test]
async fn a_bad_client_secret_is_the_operators_problem_and_not_the_callers() {
    let provider = Provider::start().await;
    let upstream = Upstream::start().await;
    provider.issue("opaque-token", "alice", json!({}));
    let folder = folder(&upstream, "", &provider.oidc("neo"));
    folder.write("client.secret", format!("{SECRET}-old"));
    let gateway = folder.serve().await;
    assert_eq!(gateway.ping("opaque-token").await.verdict(), UNAVAILABLE);
    eventually("the log names the fix", async || {
        gateway.log().contains("client_secret_file")
    })
    .await;
    assert!(!gateway.log().contains("s3cret") && !gateway.log().contains("opaque-token"));
}
