//! What `doctor` and `explain` learn from the providers.

use axum::{Json, Router};
use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::support::*;

#[tokio::test]
async fn doctor_passes_sound_providers() {
    let issuer = Issuer::start().await;
    let provider = Provider::start().await;
    let upstream = Upstream::start().await;
    let introspecting = format!("{}validate = \"introspect\"", provider.oidc("neo"));
    for (table, said) in [
        (issuer.table(), "key-0"),
        (introspecting, "accepts the client"),
        (provider.gitlab(), "asks for a token"),
        (provider.github(), "asks for a token"),
    ] {
        let output = folder(&upstream, "", &table).run(&["doctor"]).await;
        assert!(
            output.stdout.contains(said) && output.stdout.contains("clock agrees"),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn doctor_names_the_cause_and_the_fix() {
    let issuer = Issuer::start().await;
    let provider = Provider::start().await;
    let upstream = Upstream::start().await;
    let late = serve(|url| {
        let document = json!({"issuer": url});
        Router::new()
            .fallback(async move || ([("date", "Mon, 01 Jan 2024 00:00:00 GMT")], Json(document)))
    });
    let late = late.await;
    for (table, cause, fix) in [
        (
            format!("[[oidc]]\nissuer = \"{}/\"", issuer.url()),
            "final slash",
            "set issuer =",
        ),
        (
            provider.oidc("neo"),
            "refused the client",
            "client_secret_file",
        ),
        (
            format!("[[oidc]]\nissuer = \"{}\"", late.url),
            "clock skew",
            "NTP",
        ),
        (
            format!("[gitlab]\nurl = \"{}\"", provider.url("")),
            "404",
            "relative root",
        ),
    ] {
        let folder = folder(&upstream, "", &table);
        folder.write("client.secret", "wrong");
        let output = folder.run(&["doctor"]).await;
        assert!(
            output.status == Some(1)
                && output.stdout.contains(cause)
                && output.stdout.contains(fix),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn explain_names_the_cause_and_the_fix_but_never_the_token() {
    let issuer = Issuer::start().await;
    let gitlab = Provider::start().await;
    let upstream = Upstream::start().await;
    gitlab.issue("glpat-narrow", "alice", json!({"scope": "read_repository"}));
    let token = |changes| issuer.token_with("alice", AUDIENCE, changes);
    for (table, token, cause, fix) in [
        (
            issuer.table(),
            token(json!({"exp": unix_time() - 60})),
            "in the past",
            "get a new token",
        ),
        (
            issuer.table(),
            token(json!({"nbf": unix_time() + 600})),
            "clock skew",
            "NTP",
        ),
        (
            gitlab.gitlab(),
            "glpat-narrow".to_owned(),
            "insufficient_scope",
            "create a token with the scope",
        ),
    ] {
        let output = output(
            &mut folder(&upstream, "", &table).command(&["explain"]),
            &token,
        )
        .await;
        assert!(
            output.status == Some(1)
                && output.stdout.contains(cause)
                && output.stdout.contains(fix),
            "{output:?}"
        );
        assert!(!format!("{output:?}").contains(&token));
    }
}
