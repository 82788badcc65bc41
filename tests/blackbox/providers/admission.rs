//! Issuers at which anyone can get a token, and `require_claims`.

use serde_json::json;

use super::*;
use crate::support::*;

/// `check` is offline, so no host here is called.
async fn check(table: &str) -> Output {
    folder(&Upstream::start().await, "", table)
        .run(&["check"])
        .await
}

#[tokio::test]
async fn a_public_issuer_needs_to_say_who_may_enter() {
    for (issuer, is_public) in [
        ("https://tenant.eu.auth0.com/", true),
        ("https://accounts.google.com", true),
        ("https://GitLab.com:443/", true),
        ("https://token.actions.githubusercontent.com", true),
        ("https://agent.buildkite.com", true),
        ("https://login.microsoftonline.com/consumers/v2.0", true),
        (
            "https://login.microsoftonline.com/9188040D-6c67-4c5b-b112-36a304b66dad/v2.0",
            true,
        ),
        (
            "https://login.microsoftonline.com/11111111-2222-3333-4444-555555555555/v2.0",
            false,
        ),
        ("https://token.actions.githubusercontent.com/acme", false),
        ("https://auth0.com.example.test/", false),
    ] {
        let output = check(&format!("[[oidc]]\nissuer = \"{issuer}\"")).await;
        assert_eq!(
            output.status,
            Some(if is_public { 2 } else { 0 }),
            "{issuer} {output:?}"
        );
        assert_eq!(
            output.stderr.contains("require_claims"),
            is_public,
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn what_every_stranger_has_does_not_say_who_may_enter() {
    let google = "[[oidc]]\nissuer = \"https://accounts.google.com\"\n";
    let actions = "[[oidc]]\nissuer = \"https://token.actions.githubusercontent.com\"\n";
    for (table, keys, error) in [
        (
            google,
            "allow_clients = [\"app\"]",
            "anyone can get a token",
        ),
        (
            "[github]\n",
            "allow_clients = [\"app\"]",
            "anyone can get a token",
        ),
        (
            google,
            "require_claims = { email_verified = true }",
            "anyone can get a token",
        ),
        (
            actions,
            "require_claims = { ref = \"refs/heads/main\", environment = \"prod\" }",
            "anyone can get a token",
        ),
        (
            actions,
            "require_claims = { ref = \"refs/heads/main\", repository_owner_id = 65 }",
            "",
        ),
        (
            google,
            "require_claims = { hd = [] }",
            "no token could match",
        ),
        (google, "require_claims = { org.id = \"1\" }", "in quotes"),
        (google, "require_claims = { hd = \"example.test\" }", ""),
        (google, "allow_clients = [\"app\"]\nallow_anyone = true", ""),
    ] {
        let output = check(&format!("{table}{keys}")).await;
        assert_eq!(
            output.status,
            Some(if error.is_empty() { 0 } else { 2 }),
            "{keys} {output:?}"
        );
        assert!(output.stderr.contains(error), "{keys} {output:?}");
    }
}

#[tokio::test]
async fn a_stranger_who_signs_up_at_auth0_is_not_admitted() {
    assert_eq!(check(recipe("Auth0")).await.status, Some(0));
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&recipe_at("Auth0", &issuer)).await;
    let token =
        |permissions| issuer.token_with("auth0|1", AUDIENCE, json!({"permissions": permissions}));
    for none in [json!([]), json!(null)] {
        assert_eq!(
            (gateway.ping(&token(none)).await.verdict(), upstream.count()),
            (NOT_ADMITTED, 0)
        );
    }
    assert_eq!(
        gateway.ping(&token(json!(["mcp:access"]))).await.verdict(),
        SERVED
    );
}

#[tokio::test]
async fn every_required_claim_must_equal_or_list_its_value_also_after_a_reload() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let required = r#"require_claims = { hd = ["a.test", "b.test"], "org.id" = 7, mfa = true }"#;
    let gateway = folder(&upstream, "", &(issuer.table() + required))
        .serve()
        .await;
    let token = |hd, id, mfa| {
        issuer.token_with(
            "pat",
            AUDIENCE,
            json!({"hd": hd, "org": {"id": id}, "mfa": mfa}),
        )
    };
    for refused in [
        token(json!(null), json!(7), json!(true)),
        token(json!("a.test.evil"), json!(7), json!(true)),
        token(json!("a.test"), json!(77), json!(true)),
        token(json!("a.test"), json!(7), json!("false")),
    ] {
        assert_eq!(
            (gateway.ping(&refused).await.verdict(), upstream.count()),
            (NOT_ADMITTED, 0)
        );
    }
    let good = token(json!("b.test"), json!(["6", "7"]), json!("true"));
    assert_eq!(gateway.ping(&good).await.verdict(), SERVED);

    gateway.folder.write(
        "seatgate.toml",
        gateway
            .folder
            .read("seatgate.toml")
            .replace("b.test", "c.test"),
    );
    gateway.signal(rustix::process::Signal::HUP);
    eventually("it is refused", async || {
        gateway.ping(&good).await.verdict() == NOT_ADMITTED
    })
    .await;
}
