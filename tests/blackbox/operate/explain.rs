//! `explain` and `doctor`, and the common mistakes that they must name along with the fix.

use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};

use crate::gateway::{SEATS, route_to};
use crate::support::*;

const AUDIENCE: &str = "audiences = [\"mcp\"]\n";

async fn explain(folder: &Folder, token: &str, args: &[&str]) -> Output {
    let output = output(&mut folder.command(&[&["explain"], args].concat()), token).await;
    assert!(!format!("{output:?}").contains(token.trim()), "{output:?}");
    output
}

/// Asserts that the token is refused at `step`, and returns all that is said about that step.
async fn refused_at(step: &str, reason: &str, folder: &Folder, token: &str) -> String {
    let output = explain(folder, token, &["--json"]).await;
    let report: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let last = report["steps"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (output.status, &report["reason"]),
        (Some(1), &json!(reason)),
        "{report:#}"
    );
    assert_eq!(
        (&last["step"], &last["verdict"]),
        (&json!(step), &json!("refused")),
        "{report:#}"
    );
    assert!(
        last["notes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|note| note["fix"].is_string()),
        "{report:#}"
    );
    last["notes"].to_string()
}

/// The checks that failed, as text.
async fn failures(folder: &Folder) -> String {
    let output = folder.run(&["doctor", "--json"]).await;
    let report: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let failed: Vec<&Value> = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|check| check["status"] == "failed")
        .collect();
    assert!(failed.iter().all(|check| check["fix"].is_string()));
    assert_eq!(
        (output.status, &report["ok"]),
        (
            Some(i32::from(!failed.is_empty())),
            &json!(failed.is_empty())
        )
    );
    failed.iter().map(|check| format!("{check}\n")).collect()
}

#[track_caller]
fn mentions(text: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{words:?} are not all in {text}"
    );
}

#[tokio::test]
async fn explain_walks_every_step_and_never_calls_the_upstream() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&(upstream.route() + SEATS));
    let token = folder.mint("alice").await;
    for pasted in [
        format!("\u{feff}{token}\r\n"),
        format!("Authorization: Bearer {token}"),
    ] {
        let output = explain(&folder, &pasted, &["--route", "/mcp"]).await;
        assert_eq!(output.status, Some(0), "{output:?}");
        mentions(
            &output.stdout,
            &[
                "ok       authenticate",
                "ok       stamp",
                "Admitted to /mcp as \"alice\"",
            ],
        );
    }
    mentions(
        &refused_at("authenticate", "invalid-token", &folder, "glpat-0123456789").await,
        &["[gitlab]", "accept"],
    );
    let spoof = explain(
        &folder,
        &token,
        &["--tool", "post", "--arguments", r#"{"from": 1}"#],
    )
    .await;
    assert_eq!(spoof.status, Some(1));
    mentions(&spoof.stdout, &["refused  guard", "'from'"]);
    for args in [
        ["--route", "/other"].as_slice(),
        &["--tool", "post", "--arguments", "{"],
    ] {
        assert_eq!(explain(&folder, &token, args).await.status, Some(2));
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_wrong_audience_an_expired_token_and_a_skewed_clock_are_explained() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&(issuer.table() + &upstream.route() + AUDIENCE));
    let said = refused_at(
        "audience",
        "wrong-audience",
        &folder,
        &issuer.token("alice", "account"),
    )
    .await;
    mentions(&said, &["mcp", "account", "`audiences`"]);

    let expired = issuer.token_with("alice", "mcp", json!({"exp": unix_time() - 3600}));
    mentions(
        &refused_at("authenticate", "expired-token", &folder, &expired).await,
        &["expected", "received", "expired"],
    );

    let early = issuer.token_with("alice", "mcp", json!({"nbf": unix_time() + 1800}));
    mentions(
        &refused_at("authenticate", "invalid-token", &folder, &early).await,
        &["expected", "received", "clock"],
    );
}

#[tokio::test]
async fn an_issuer_with_a_slash_too_many_is_named_by_both() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let table = issuer
        .table()
        .replace(issuer.url(), &format!("{}/", issuer.url()));
    let folder = Folder::with_config(&(table + &upstream.route() + AUDIENCE));
    mentions(
        &refused_at(
            "authenticate",
            "invalid-token",
            &folder,
            &issuer.token("alice", "mcp"),
        )
        .await,
        &["slash"],
    );
    mentions(&failures(&folder).await, &["slash", "issuer"]);
}

#[tokio::test]
async fn a_token_of_another_plane_is_explained() {
    let upstream = Upstream::start().await;
    let [here, there] = ["test", "staging"]
        .map(|plane| Folder::with_config(&(upstream.route() + &SEATS.replace("test", plane))));
    here.mint("alice").await;
    mentions(
        &refused_at(
            "authenticate",
            "wrong-plane",
            &here,
            &there.mint("alice").await,
        )
        .await,
        &["test", "staging"],
    );
}

#[tokio::test]
async fn a_gitlab_token_without_its_scope_is_explained() {
    let answer = json!({"error": "insufficient_scope", "scope": "read_user api read_api"});
    let gitlab =
        serve(|_| Router::new().fallback(async || (StatusCode::FORBIDDEN, Json(answer)))).await;
    let folder = Folder::with_config(&format!(
        "{}[gitlab]\nurl = \"{}\"\nallow_anyone = true",
        Upstream::start().await.route(),
        gitlab.url
    ));
    let output = explain(&folder, "glpat-xxxxxxxxxxxxxxxxxxxx", &[]).await;
    assert_eq!(output.status, Some(1));
    mentions(
        &output.stdout,
        &["refused  authenticate", "read_user", "fix:"],
    );
}

#[tokio::test]
async fn doctor_names_a_bad_client_secret_a_providers_clock_and_a_secret_that_anyone_can_read() {
    let keys = Issuer::start().await;
    let upstream = Upstream::start().await;
    let provider = serve(|url| {
        let discovery = json!({"issuer": url, "jwks_uri": format!("{}/jwks", keys.url()), "introspection_endpoint": format!("{url}/introspect")});
        let date = [("date", "Mon, 01 Jan 2024 00:00:00 GMT")];
        Router::new()
            .route("/.well-known/openid-configuration", get(async move || (date, Json(discovery))))
            .route("/introspect", post(async move || (StatusCode::UNAUTHORIZED, date, Json(json!({"error": "invalid_client"})))))
    })
    .await;
    let table = format!(
        "[[oidc]]\nissuer = \"{}\"\nclient_id = \"gateway\"\nclient_secret_file = \"client.secret\"\n",
        provider.url
    );
    let folder = Folder::with_config(&(table + &upstream.route()));
    folder.write("client.secret", "hunter2");
    std::fs::set_permissions(
        folder.path("client.secret"),
        std::os::unix::fs::PermissionsExt::from_mode(0o644),
    )
    .unwrap();
    let failed = failures(&folder).await;
    mentions(&failed, &["client_secret", "clock", "chmod 600"]);
    assert!(!failed.contains("hunter2"));
}

#[tokio::test]
async fn doctor_names_an_upstream_that_is_down_misaddressed_or_deaf_to_the_stamp() {
    let ((dead, _reserved), upstream, empty) = (
        dead_port(),
        Upstream::start().await,
        serve(|_| Router::new()).await,
    );
    for (route, words) in [
        (
            route_to(&format!("http://{dead}/mcp")),
            ["cannot be reached", "start the MCP server"],
        ),
        (route_to(&empty.url), ["404", "exact path"]),
        (
            upstream.route() + "profile = \"memory-core\"\n",
            ["200", "NEO_AUTH_TRUST_PROXY_IDENTITY"],
        ),
    ] {
        let folder = Folder::with_config(&(route + SEATS));
        folder.mint("alice").await;
        mentions(&failures(&folder).await, &words);
    }
}

#[tokio::test]
async fn doctor_walks_discovery_through_the_public_url() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let config = issuer.table() + &upstream.route();
    let gateway = Gateway::start(&config).await;
    let through = |url: &str| Folder::with_config(&format!("public_url = \"{url}\"\n{config}"));
    let output = through(&gateway.url).run(&["doctor"]).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    mentions(
        &output.stdout,
        &[
            "challenge",
            "describes the route",
            "sign-in",
            "Nothing to fix",
        ],
    );

    // An ingress that passes on the endpoint, and not the well-known path.
    let ingress = serve(|url| {
        let challenge =
            format!("Bearer resource_metadata=\"{url}/.well-known/oauth-protected-resource/mcp\"");
        let headers = [
            ("www-authenticate", challenge),
            ("x-seatgate-reason", "missing-token".to_owned()),
        ];
        Router::new().route("/mcp", post(async || (StatusCode::UNAUTHORIZED, headers)))
    });
    let ingress = ingress.await;
    mentions(
        &failures(&through(&ingress.url)).await,
        &["have the ingress send this URL"],
    );
    mentions(
        &failures(&through(&upstream.url())).await,
        &["not the gateway's 401"],
    );
}

#[tokio::test]
async fn completions_know_the_commands() {
    let output = Folder::new().run(&["completions", "bash"]).await;
    mentions(&output.stdout, &["explain", "--arguments", "rotate"]);
}
