//! Signed tokens, their keys, and the shapes that providers give them.

use std::sync::{Arc, Mutex};

use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

use super::*;
use crate::support::*;

async fn key_set(issuer: &Issuer) -> Value {
    send(http().get(format!("{}/jwks", issuer.url())))
        .await
        .json()
}

fn with_header(token: &str, header: Value) -> String {
    format!(
        "{}.{}",
        URL_SAFE_NO_PAD.encode(header.to_string()),
        token.split_once('.').unwrap().1
    )
}

#[tokio::test]
async fn a_token_with_a_bad_claim_or_signature_never_reaches_the_upstream() {
    let issuer = Issuer::start().await;
    let stranger = Issuer::start().await;
    let (gateway, upstream) = start(&issuer.table()).await;
    for (changes, reason) in [
        (json!({"exp": unix_time() - 1}), "expired-token"),
        (json!({"exp": null}), "invalid-token"),
        (json!({"exp": "never"}), "invalid-token"),
        (json!({"nbf": unix_time() + 600}), "invalid-token"),
        (json!({"iat": unix_time() + 600}), "invalid-token"),
        (
            json!({"iss": format!("{}/", issuer.url())}),
            "invalid-token",
        ),
        (json!({"aud": "other"}), "wrong-audience"),
        (json!({"aud": null}), "wrong-audience"),
        (json!({"sub": null}), "invalid-token"),
        (json!({"sub": " "}), "invalid-token"),
        (json!({"typ": "ID"}), "invalid-token"),
        (json!({"token_use": "id"}), "invalid-token"),
        (
            json!({"events": {"backchannel-logout": {}}}),
            "invalid-token",
        ),
        (json!({"cnf": {"jkt": "thumbprint"}}), "invalid-token"),
    ] {
        let reply = gateway
            .ping(&issuer.token_with("alice", AUDIENCE, changes.clone()))
            .await;
        assert_eq!(reply.verdict(), (401, reason), "{changes}");
    }
    let good = issuer.token("alice", AUDIENCE);
    for forged in [
        stranger.token_with("alice", AUDIENCE, json!({"iss": issuer.url()})),
        with_header(&good, json!({"alg": "none"})),
        with_header(&good, json!({"alg": "HS256", "kid": "key-0"})),
        with_header(&good, json!({"alg": "RS256", "kid": "key-0"})),
    ] {
        assert_eq!(gateway.ping(&forged).await.verdict(), INVALID);
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(gateway.ping(&good).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_key_published_a_second_ago_costs_one_shared_fetch() {
    let issuer = Issuer::start().await;
    let (gateway, _upstream) = start(&issuer.table()).await;
    assert_eq!(
        gateway
            .ping(&issuer.token("alice", AUDIENCE))
            .await
            .verdict(),
        SERVED
    );
    let before = issuer.key_fetches();
    issuer.add_key();
    let tokens: Vec<String> = (0..30)
        .map(|user| issuer.token(&format!("user{user}"), AUDIENCE))
        .collect();
    for reply in join_all(tokens.iter().map(|token| gateway.ping(token))).await {
        assert_eq!(reply.verdict(), SERVED);
    }
    assert_eq!(issuer.key_fetches(), before + 1);
}

#[tokio::test]
async fn made_up_key_ids_cannot_flood_the_provider() {
    let issuer = Issuer::start().await;
    let began = std::time::Instant::now();
    let (gateway, _upstream) = start(&issuer.table()).await;
    for kid in 0..50 {
        let token = with_header(
            &issuer.token("alice", AUDIENCE),
            json!({"alg": "ES256", "kid": kid.to_string()}),
        );
        assert_eq!(gateway.ping(&token).await.verdict(), INVALID);
    }
    assert!(
        issuer.key_fetches() as u64 <= 4 + began.elapsed().as_secs() / 5,
        "{}",
        issuer.key_fetches()
    );
}

#[tokio::test]
async fn a_failed_fetch_keeps_the_last_good_keys() {
    let issuer = Issuer::start().await;
    let (gateway, _upstream) = start(&issuer.table()).await;
    assert_eq!(
        gateway
            .ping(&issuer.token("alice", AUDIENCE))
            .await
            .verdict(),
        SERVED
    );
    let unseen = issuer.token("bob", AUDIENCE);
    issuer.set_down(true);
    issuer.add_key();
    assert_eq!(
        gateway
            .ping(&issuer.token("carol", AUDIENCE))
            .await
            .verdict(),
        UNAVAILABLE
    );
    assert_eq!(gateway.ping(&unseen).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_provider_that_is_down_at_start_is_picked_up_without_any_request() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    issuer.set_down(true);
    let gateway = folder(&upstream, "admin_listen = \"127.0.0.1:0\"", &issuer.table())
        .serve()
        .await;
    let ready = format!(
        "http://{}/readyz",
        gateway.event("listening").await["admin"].as_str().unwrap()
    );
    let token = issuer.token("alice", AUDIENCE);
    let reply = gateway.ping(&token).await;
    assert_eq!(reply.verdict(), UNAVAILABLE);
    assert!(
        reply.header("retry-after").parse::<u32>().is_ok()
            && reply.header("www-authenticate").is_empty()
    );
    assert_eq!(
        (send(http().get(&ready)).await.status, upstream.count()),
        (503, 0)
    );
    issuer.set_down(false);
    eventually("it is ready", async || {
        send(http().get(&ready)).await.status == 200
    })
    .await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_withdrawn_key_takes_its_cached_tokens_and_open_streams_along() {
    let issuer = Issuer::start().await;
    let old = issuer.token("alice", AUDIENCE);
    issuer.add_key();
    let published = Arc::new(Mutex::new(key_set(&issuer).await));
    let shown = Arc::clone(&published);
    let keys =
        serve(|_| Router::new().fallback(async move || Json(shown.lock().unwrap().clone()))).await;
    let (gateway, _upstream) = start(&format!(
        "{}jwks_url = \"{}\"\njwks_refresh = \"1s\"",
        issuer.table(),
        keys.url
    ))
    .await;
    let stream = http()
        .get(gateway.mcp())
        .header("accept", "text/event-stream")
        .bearer_auth(&old)
        .send()
        .await
        .unwrap();
    assert_eq!(stream.status(), 200);
    published.lock().unwrap()["keys"]
        .as_array_mut()
        .unwrap()
        .remove(0);
    ended(stream).await;
    assert_eq!(gateway.ping(&old).await.verdict(), INVALID);
    assert_eq!(
        gateway
            .ping(&issuer.token("alice", AUDIENCE))
            .await
            .verdict(),
        SERVED
    );
}

#[tokio::test]
async fn a_key_file_may_hold_keys_that_cannot_be_used() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let good = key_set(&issuer).await["keys"][0].clone();
    let keys = json!({"keys": [{"kty": "oct", "k": "c2VjcmV0"}, {"kty": "AKP"}, {"kty": "RSA", "use": "enc"}, 7, good]});
    let folder = folder(
        &upstream,
        "",
        "[[oidc]]\nissuer = \"urn:offline\"\njwks_file = \"keys.json\"",
    );
    folder.write(
        "keys.json",
        format!("\u{feff}{keys:#}\n").replace('\n', "\r\n"),
    );
    let token = issuer.token_with("alice", AUDIENCE, json!({"iss": "urn:offline"}));
    assert_eq!(folder.serve().await.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_cluster_issuer_is_reached_at_its_internal_url_with_its_ca_and_a_credential() {
    const CLUSTER: &str = "https://127.0.0.1:1/cluster";
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let certificate = Certificate::new();
    let guarded = |document: Value| {
        get(async move |headers: HeaderMap| {
            let known = headers
                .get("authorization")
                .is_some_and(|value| value == "Bearer pod-token");
            known
                .then_some(Json(document))
                .ok_or(StatusCode::UNAUTHORIZED)
        })
    };
    let api = Router::new()
        .route(
            "/.well-known/openid-configuration",
            guarded(json!({"issuer": CLUSTER, "jwks_uri": format!("{CLUSTER}/keys")})),
        )
        .route("/keys", guarded(key_set(&issuer).await));
    let api = certificate.serve(api).await;
    let table = format!(
        "[[oidc]]\nissuer = \"{CLUSTER}\"\ndiscovery_url = \"{}\"\nca_file = \"ca.pem\"\nbearer_file = \"token\"\n\
         user_claim = \"kubernetes.io.serviceaccount.name\"",
        api.url
    );
    let folder = folder(&upstream, "", &table);
    folder.write("token", "pod-token\n");
    let claims = json!({"iss": CLUSTER, "aud": [AUDIENCE], "kubernetes.io": {"serviceaccount": {"name": "planner"}}});
    let token = issuer.token_with("system:serviceaccount:agents:planner", AUDIENCE, claims);
    folder.write("ca.pem", Certificate::new().pem());
    assert_eq!(
        folder.serve().await.ping(&token).await.verdict(),
        UNAVAILABLE
    );
    folder.write("ca.pem", certificate.pem());
    assert_eq!(folder.serve().await.ping(&token).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-auth-user"), "planner");
}

#[tokio::test]
async fn each_providers_token_shape_works_by_configuration_alone() {
    let issuer = Issuer::start().await;
    let keycloak = json!({"aud": ["account", AUDIENCE], "typ": "Bearer", "preferred_username": "u", "azp": "app",
        "scope": "read write", "realm_access": {"roles": ["staff"]}});
    let entra = json!({"oid": "u", "appid": "app", "scp": "read write", "roles": ["staff"]});
    let auth0 = json!({"sub": "u", "azp": "app", "scope": "read write", "https://example.com/groups": "staff"});
    let okta = json!({"uid": "u", "cid": "app", "scp": ["read", "write"], "groups": ["staff"]});
    for (keys, claims) in [
        ("groups_claim = \"realm_access.roles\"", keycloak),
        (
            "user_claim = [\"oid\"]\ngroups_claim = [\"groups\", \"roles\"]",
            entra,
        ),
        ("groups_claim = \"https://example.com/groups\"", auth0),
        ("user_claim = [\"uid\", \"sub\"]", okta),
    ] {
        let (gateway, upstream) = start(&format!(
            "required_scopes = [\"write\"]\n{}{keys}",
            issuer.table()
        ))
        .await;
        assert_eq!(
            gateway
                .ping(&issuer.token_with("pairwise", AUDIENCE, claims))
                .await
                .verdict(),
            SERVED,
            "{keys}"
        );
        let stamps = ["user", "client", "scopes", "groups"]
            .map(|name| upstream.last().header(&format!("x-auth-{name}")));
        assert_eq!(stamps, ["u", "app", "read,write", "staff"], "{keys}");
    }
}

#[tokio::test]
async fn a_token_cached_on_one_route_is_judged_again_on_another() {
    let issuer = Issuer::start().await;
    let other = Upstream::start().await;
    let (gateway, _upstream) = start(&format!(
        "{}{}",
        other.route().replace("/mcp", "/other"),
        issuer.table()
    ))
    .await;
    let token = issuer.token("alice", AUDIENCE);
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    let reply =
        send(post(&format!("{}/other", gateway.url), rpc("ping", json!({}))).bearer_auth(&token))
            .await;
    assert_eq!(
        (reply.verdict(), other.count()),
        ((401, "wrong-audience"), 0)
    );
}
