use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::*;
use crate::identity::test_support::{identity, principal, user};

fn layer() -> AssertionLayer {
    AssertionLayer::new(
        AssertionKeys::new(&[7; 32]).unwrap(),
        "https://gate",
        "http://backend",
    )
    .unwrap()
}

fn claims(layer: &AssertionLayer, caller: &crate::identity::Identity) -> Value {
    let header = layer.header(caller).unwrap();
    let claims = header.to_str().unwrap().split('.').nth(1).unwrap();
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap()
}

#[test]
fn the_key_of_a_secret_is_frozen_and_only_its_public_half_is_shown() {
    let keys = AssertionKeys::new(&[7; 32])
        .unwrap()
        .overlap(&[7; 32])
        .unwrap();
    let x = "7Kn4LtFyjwQGBzP1w4MtBqZ5KB2Y3jc-0DHyEE7IkkA";
    let id = "PK83vP09qUqnQBJnfZ3nNB9e4Xg_Bp82F9Y6yb3a89k";
    let key =
        json!({"kty": "OKP", "crv": "Ed25519", "x": x, "kid": id, "alg": "EdDSA", "use": "sig"});
    assert_eq!(
        serde_json::from_str::<Value>(&keys.jwks()).unwrap(),
        json!({"keys": [key]})
    );
}

#[tokio::test(start_paused = true)]
async fn an_assertion_is_reused_for_half_its_lifetime() {
    let layer = layer().lifetime(Duration::from_secs(1000)).unwrap();
    let first = claims(&layer, &user("alice"));
    assert_eq!(
        first["exp"].as_u64().unwrap() - first["iat"].as_u64().unwrap(),
        1000
    );
    tokio::time::advance(Duration::from_secs(450)).await;
    assert_eq!(claims(&layer, &user("alice")), first);
    tokio::time::advance(Duration::from_secs(51)).await;
    assert!(
        claims(&layer, &user("alice"))["iat"].as_u64()
            >= Some(first["iat"].as_u64().unwrap() + 500)
    );
}

#[test]
fn another_token_of_the_same_person_gets_its_own_claims() {
    let layer = layer();
    let admin = identity(principal("alice").with_scopes(vec!["admin".into()]));
    assert_eq!(claims(&layer, &admin)["scopes"], json!(["admin"]));
    assert_eq!(claims(&layer, &user("alice"))["scopes"], json!([]));
}
