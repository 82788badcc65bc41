use jsonwebtoken::jwk::JwkSet;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::{Value, json};

use super::Stage;
use crate::support::*;

impl Stage {
    async fn assertion(&self, token: &str) -> String {
        let ping =
            post(&self.gateway.mcp(), rpc("ping", json!({}))).header("x-auth-assertion", "forged");
        assert_eq!(send(ping.bearer_auth(token)).await.verdict(), SERVED);
        self.upstream.last().header("x-auth-assertion")
    }

    async fn key_set(&self) -> Reply {
        send(http().get(format!(
            "{}/.well-known/seatgate/jwks.json",
            self.gateway.url
        )))
        .await
    }

    /// As a backend that has just fetched the keys would.
    async fn verify(&self, assertion: &str) -> Option<Value> {
        let keys: JwkSet = serde_json::from_value(self.key_set().await.json()).unwrap();
        let key = keys.find(&jsonwebtoken::decode_header(assertion).unwrap().kid.unwrap())?;
        let mut validation = Validation::new(Algorithm::EdDSA);
        validation.set_audience(&[self.upstream.url()]);
        Some(
            jsonwebtoken::decode(assertion, &DecodingKey::from_jwk(key).unwrap(), &validation)
                .unwrap()
                .claims,
        )
    }
}

#[tokio::test]
async fn the_upstream_gets_the_whole_identity_signed() {
    let stage = Stage::start("assertion = true\n[assertion]\nlifetime = \"10m\"\n").await;
    let assertion = stage.assertion(&stage.alice).await;
    let claims = stage.verify(&assertion).await.unwrap();
    let seen = stage.upstream.last();
    assert_eq!(
        (&claims["sub"], &claims["generation"]),
        (&json!("alice"), &json!(1))
    );
    for name in ["name", "subject", "issuer", "source", "plane"] {
        assert_eq!(
            claims[name],
            seen.header(&format!("x-auth-{name}")),
            "{name}"
        );
    }
    assert_eq!(
        claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(),
        600
    );
    assert_eq!(
        stage
            .verify(&stage.assertion(&stage.bob).await)
            .await
            .unwrap()["sub"],
        "bob"
    );
}

#[tokio::test]
async fn a_route_without_assertions_passes_none_on_and_publishes_no_keys() {
    let stage = Stage::start("").await;
    assert_eq!(stage.assertion(&stage.alice).await, "");
    assert_eq!(stage.key_set().await.status, 404);
}

#[tokio::test]
async fn keys_rotate_with_overlap() {
    let folder = Folder::new();
    // `openssl rand -base64 64` makes two lines.
    folder.write("old", format!("{0}\n{0}", "o".repeat(32)));
    folder.write(
        "old-as-saved",
        format!("\u{feff}{0}\r\n{0}\r\n", "o".repeat(32)),
    );
    folder.write("new", "n".repeat(32));
    let keys = |signing: &str, more: &str| {
        format!("assertion = true\n[assertion]\nsecret_file = \"{signing}\"\n{more}")
    };
    let stage = Stage::in_folder(folder, &keys("old", "")).await;
    let by_old = stage.assertion(&stage.alice).await;
    let signer = |assertion: &str| jsonwebtoken::decode_header(assertion).unwrap().kid;

    stage.reconfigure(&keys("old", "overlap_secret_file = \"new\""));
    eventually("the next key is out", async || {
        stage.key_set().await.json()["keys"][1].is_object()
    })
    .await;
    assert_eq!(
        signer(&stage.assertion(&stage.alice).await),
        signer(&by_old)
    );

    stage.reconfigure(&keys("new", "overlap_secret_file = \"old-as-saved\""));
    eventually("it signs", async || {
        signer(&stage.assertion(&stage.alice).await) != signer(&by_old)
    })
    .await;
    let by_new = stage.assertion(&stage.alice).await;
    assert!(stage.verify(&by_old).await.is_some() && stage.verify(&by_new).await.is_some());

    stage.reconfigure(&keys("new", ""));
    eventually("the old key is gone", async || {
        stage.verify(&by_old).await.is_none()
    })
    .await;
    assert!(stage.verify(&by_new).await.is_some());
}
