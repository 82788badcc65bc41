//! Issuers as they are deployed: their keys, certificates and documents.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P521_SHA512_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use super::*;
use crate::support::*;

#[tokio::test]
async fn an_es512_token_is_accepted_also_when_the_key_lacks_its_leading_zeros() {
    let keys = std::iter::repeat_with(|| {
        EcdsaKeyPair::generate(&ECDSA_P521_SHA512_FIXED_SIGNING).unwrap()
    });
    let key = keys
        .into_iter()
        .find(|key| key.public_key().as_ref()[1] == 0)
        .unwrap();
    let (x, y) = key.public_key().as_ref()[2..].split_at(65);
    let encode = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
    let upstream = Upstream::start().await;
    let folder = folder(
        &upstream,
        "",
        "[[oidc]]\nissuer = \"urn:issuer\"\njwks_file = \"keys.json\"",
    );
    folder.write(
        "keys.json",
        json!({"keys": [{"kty": "EC", "crv": "P-521", "x": encode(x), "y": encode(y)}]})
            .to_string(),
    );
    let claims =
        json!({"iss": "urn:issuer", "sub": "ada", "aud": AUDIENCE, "exp": unix_time() + 3600});
    let signed = format!(
        "{}.{}",
        encode(br#"{"alg":"ES512"}"#),
        encode(claims.to_string().as_bytes())
    );
    let signature = encode(
        key.sign(&SystemRandom::new(), signed.as_bytes())
            .unwrap()
            .as_ref(),
    );
    assert_eq!(
        folder
            .serve()
            .await
            .ping(&format!("{signed}.{signature}"))
            .await
            .verdict(),
        SERVED
    );
}

#[tokio::test]
async fn the_oauth_document_is_used_where_a_firewall_answers_for_openids() {
    let signer = Issuer::start().await;
    let front = serve(|url| {
        let document = json!({"issuer": url, "jwks_uri": format!("{}/jwks", signer.url())});
        let found = Router::new().route(
            "/.well-known/oauth-authorization-server",
            get(async || Json(document)),
        );
        found.fallback(async || http::StatusCode::FORBIDDEN)
    });
    let front = front.await;
    let (gateway, _upstream) = start(&format!("[[oidc]]\nissuer = \"{}\"", front.url)).await;
    let token = signer.token_with("ada", AUDIENCE, json!({"iss": front.url}));
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_self_signed_ca_certificate_is_trusted_for_its_names_and_its_time_only() {
    let signer = Issuer::start().await;
    let backend = Backend::default();
    let good = Certificate::of_openssl(&["127.0.0.1"], 2100);
    let cases = [
        (&["127.0.0.1"][..], 2100, true, true),
        (&[], 2100, true, true),
        (&["other.example"], 2100, true, false),
    ];
    for (names, year, is_listed, works) in cases.into_iter().chain([
        (&["127.0.0.1"][..], 2020, true, false),
        (&["127.0.0.1"], 2100, false, false),
    ]) {
        let tried = Certificate::of_openssl(names, year);
        let keys = signer.key_set();
        let app = backend.router().route("/jwks", get(async || Json(keys)));
        let at_good = good.serve(app.clone()).await;
        let at_tried = tried.serve(app).await;
        for (issuer, upstream, failure) in [(&at_tried, &at_good, 503), (&at_good, &at_tried, 502)]
        {
            let folder = Folder::with_config(&format!(
                "[[route]]\npath = \"/mcp\"\nupstream = \"{}\"\nupstream_ca_file = \"ca.pem\"\naudiences = [\"{AUDIENCE}\"]\n\
                 {}jwks_url = \"{}/jwks\"\nca_file = \"ca.pem\"",
                upstream.url,
                signer.table(),
                issuer.url
            ));
            folder.write(
                "ca.pem",
                good.pem()
                    + &if is_listed {
                        tried.pem()
                    } else {
                        String::new()
                    },
            );
            let before = backend.count();
            let status = folder
                .serve()
                .await
                .ping(&signer.token("ada", AUDIENCE))
                .await
                .status;
            assert_eq!(
                (status, backend.count() - before),
                if works { (200, 1) } else { (failure, 0) },
                "{names:?} {year}"
            );
        }
    }
}

#[tokio::test]
async fn an_issuer_that_people_can_sign_in_at_comes_first() {
    let cluster = Issuer::start().await;
    let company = Issuer::start().await;
    cluster
        .announce(json!({"authorization_endpoint": "urn:kubernetes:programmatic_authorization"}));
    company.announce(json!({"authorization_endpoint": "https://auth.example/a", "token_endpoint": "https://auth.example/t"}));
    let first = cluster.table().replace("\"oidc\"", "\"cluster\"") + "user_prefix = \"k8s.\"\n";
    let (gateway, _upstream) = start(&(first + &company.table())).await;
    assert_eq!(
        gateway.ping(&cluster.token("ci", AUDIENCE)).await.verdict(),
        SERVED
    );
    let metadata = send(http().get(format!(
        "{}/.well-known/oauth-protected-resource/mcp",
        gateway.url
    )))
    .await;
    assert_eq!(
        metadata.json()["authorization_servers"],
        json!([company.url(), cluster.url()])
    );
}
