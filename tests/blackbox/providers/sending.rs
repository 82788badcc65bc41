//! Tokens as people really send them.

use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::gateway::SEATS;
use crate::support::*;

#[tokio::test]
async fn quotes_and_a_second_bearer_are_dropped_and_no_provider_sees_a_mistyped_token() {
    let gitlab = Provider::start().await;
    let upstream = Upstream::start().await;
    let folder = folder(
        &upstream,
        "",
        &format!("{SEATS}{}user_prefix = \"gl.\"", gitlab.gitlab()),
    );
    let seat = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let with = async |value: &str| {
        send(
            post(&gateway.mcp(), rpc("ping", json!({})))
                .header("authorization", value.replace('*', &seat)),
        )
        .await
    };
    for value in [
        "Bearer \"*\"",
        "Bearer '*'",
        "Bearer Bearer *",
        "Bearer \"bearer *\"",
        "\"Bearer *\"",
        "Bearer: *",
    ] {
        assert_eq!(with(value).await.verdict(), SERVED, "{value}");
    }
    for value in [
        "Bearer \"*",
        "Bearer <*>",
        "Bearer TOKEN=*",
        "Bearer env:TOKEN=*",
        "Bearer TOKEN=0123abcd",
        "Bearer Bearer*",
        "Bearer ${TOKEN}",
        "Bearer $TOKEN",
    ] {
        let reply = with(value).await;
        assert!(
            reply.verdict() == INVALID && reply.text.contains("stray quote"),
            "{value}: {reply:?}"
        );
    }
    assert_eq!((gitlab.requests.count(), upstream.count()), (0, 6));
}

#[tokio::test]
async fn a_token_header_stands_in_for_authorization_and_is_not_forwarded() {
    let upstream = Upstream::start().await;
    let folder = folder(&upstream, r#"token_headers = ["X-Api-Key"]"#, SEATS);
    let alice = folder.mint("alice").await;
    let bob = folder.mint("bob").await;
    let gateway = folder.serve().await;
    let with_key =
        |key: &str| post(&gateway.mcp(), rpc("ping", json!({}))).header("x-api-key", key);
    assert_eq!(
        (
            send(with_key(&alice).bearer_auth(&bob)).await.verdict(),
            upstream.count()
        ),
        ((400, "bad-request"), 0)
    );
    for request in [
        with_key(&alice),
        with_key(&format!("Bearer {alice}")),
        with_key(&alice).bearer_auth(&alice),
        with_key(&alice).basic_auth("proxy", Some("password")),
        with_key("").bearer_auth(&alice).header("x_api.key", &alice),
    ] {
        assert_eq!(send(request).await.verdict(), SERVED);
        let seen = upstream.last();
        assert!(
            seen.header("x-auth-user") == "alice"
                && seen.headers.values().all(|value| *value != alice)
        );
    }
    let refused = super::folder(&upstream, r#"token_headers = ["Mcp-Session-Id"]"#, SEATS)
        .run(&["check"])
        .await;
    assert!(
        refused.status == Some(2) && refused.stderr.contains("cannot carry a token"),
        "{refused:?}"
    );
}
