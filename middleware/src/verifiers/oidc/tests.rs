#[cfg(feature = "rules")]
mod fewer_claims;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::base::clock;
use crate::identity::unknown::ClaimKind;

const ISSUER: &str = "urn:issuer";

fn base64(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

fn verifier(key: Value) -> OidcVerifier {
    OidcVerifier::builder(ISSUER, ["mcp"])
        .jwks(json!({"keys": [key]}).to_string())
        .build()
        .unwrap()
}

/// It lasts ten minutes.
fn token(header: Value, sign: impl FnOnce(&[u8]) -> Vec<u8>) -> Token {
    let now = clock::now()
        .duration_since(std::time::UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let claims = json!({"iss": ISSUER, "aud": "mcp", "sub": "alice", "exp": now + 600});
    let signed = format!(
        "{}.{}",
        base64(header.to_string()),
        base64(claims.to_string())
    );
    Token::new(&format!("{signed}.{}", base64(sign(signed.as_bytes()))))
}

fn edwards() -> (OidcVerifier, impl Fn(Value) -> Token) {
    let key = Ed25519KeyPair::generate().unwrap();
    let verifier = verifier(json!({"kty": "OKP", "crv": "Ed25519", "x": base64(key.public_key())}));
    (verifier, move |header| {
        token(header, |bytes| key.sign(bytes).as_ref().to_vec())
    })
}

async fn is_valid(verifier: &OidcVerifier, token: &Token) -> bool {
    matches!(verifier.verify(token).await, Verdict::Valid(_))
}

fn rules(user: &str) -> ClaimRules {
    OidcVerifier::builder(ISSUER, ["mcp"])
        .user_claim([user])
        .rules()
        .unwrap()
}

#[tokio::test]
async fn an_rsa_key_checks_only_the_algorithm_that_it_names() {
    let key = RsaKeyPair::generate(KeySize::Rsa2048).unwrap();
    let signed = |alg: &str, padding: &'static dyn signature::RsaEncoding| {
        token(json!({"alg": alg}), |bytes| {
            let mut signature = vec![0; key.public_modulus_len()];
            key.sign(padding, &SystemRandom::new(), bytes, &mut signature)
                .unwrap();
            signature
        })
    };
    let rs256 = signed("RS256", &signature::RSA_PKCS1_SHA256);
    let ps384 = signed("PS384", &signature::RSA_PSS_SHA384);
    let with_sign_byte = base64(
        [
            &[0],
            key.public_key().modulus().big_endian_without_leading_zero(),
        ]
        .concat(),
    );
    let any = verifier(json!({"kty": "RSA", "n": with_sign_byte, "e": "AQAB"}));
    let pinned = verifier(json!({"kty": "RSA", "alg": "RS256", "n": with_sign_byte, "e": "AQAB"}));
    assert!(is_valid(&any, &rs256).await && is_valid(&any, &ps384).await);
    assert!(is_valid(&pinned, &rs256).await && !is_valid(&pinned, &ps384).await);
}

#[tokio::test]
async fn every_algorithm_checks_what_another_library_signed() {
    use jsonwebtoken::jwk::Jwk;
    use jsonwebtoken::{Algorithm, EncodingKey};

    let pkcs8 = RsaKeyPair::generate(KeySize::Rsa2048)
        .unwrap()
        .as_der()
        .unwrap();
    // The PKCS #1 key follows a header of fixed length.
    let rsa = EncodingKey::from_rsa_der(&pkcs8.as_ref()[26..]);
    let curve = |kind| {
        EncodingKey::from_ec_der(
            EcdsaKeyPair::generate_pkcs8(kind, &SystemRandom::new())
                .unwrap()
                .as_ref(),
        )
    };
    // That library has no ES512, which a black-box test signs.
    for name in keys::ALGORITHMS
        .into_iter()
        .filter(|name| !matches!(*name, "EdDSA" | "ES512"))
    {
        let algorithm: Algorithm = name.parse().unwrap();
        let key = match name {
            "ES256" => curve(&signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => curve(&signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            _ => rsa.clone(),
        };
        let verifier = verifier(json!(Jwk::from_encoding_key(&key, algorithm).unwrap()));
        let sign = |bytes: &[u8]| {
            URL_SAFE_NO_PAD
                .decode(jsonwebtoken::crypto::sign(bytes, &key, algorithm).unwrap())
                .unwrap()
        };
        assert!(
            is_valid(&verifier, &token(json!({"alg": name}), sign)).await,
            "{name}"
        );
        assert!(
            !is_valid(&verifier, &token(json!({"alg": name}), |_| sign(b"other"))).await,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_header_that_marks_another_kind_of_token_is_refused() {
    let (verifier, token) = edwards();
    assert!(
        is_valid(
            &verifier,
            &token(json!({"alg": "EdDSA", "typ": "application/at+JWT"}))
        )
        .await
    );
    assert!(
        !is_valid(
            &verifier,
            &token(json!({"alg": "EdDSA", "typ": "logout+jwt"}))
        )
        .await
    );
    assert!(!is_valid(&verifier, &token(json!({"alg": "EdDSA", "crit": ["b64"]}))).await);
}

#[tokio::test(start_paused = true)]
async fn a_verdict_is_cached_until_its_token_expires() {
    let (verifier, token) = edwards();
    let token = token(json!({"alg": "EdDSA"}));
    assert!(is_valid(&verifier, &token).await && is_valid(&verifier, &token).await);
    assert_eq!(
        (verifier.status().cache_misses, verifier.status().cache_hits),
        (1, 1)
    );
    tokio::time::advance(Duration::from_secs(700)).await;
    assert!(verifier.recall(&token).is_none());
    assert!(matches!(
        verifier.verify(&token).await,
        Verdict::Invalid(Refusal::ExpiredToken)
    ));
}

#[test]
fn an_unverified_address_is_nobodys_user_id() {
    let claims =
        |verified| json!({"aud": "mcp", "sub": "1", "email": "a@b", "email_verified": verified});
    assert_eq!(
        rules("email")
            .principal(ISSUER, &claims(json!(true)), None)
            .unwrap()
            .login(),
        "a@b"
    );
    for unverified in [json!(false), json!("false"), Value::Null] {
        assert!(
            rules("email")
                .principal(ISSUER, &claims(unverified), None)
                .is_err()
        );
    }
}

#[test]
fn an_address_without_a_word_on_it_counts_only_by_choice() {
    let builder = OidcVerifier::builder(ISSUER, ["mcp"]).user_claim(["email"]);
    let rules = builder.assume_email_verified(true).rules().unwrap();
    let claims =
        |verified| json!({"aud": "mcp", "sub": "1", "email": "a@b", "email_verified": verified});
    assert!(rules.principal(ISSUER, &claims(Value::Null), None).is_ok());
    assert!(
        rules
            .principal(ISSUER, &claims(json!(false)), None)
            .is_err()
    );
}

#[test]
fn a_user_id_falls_back_only_where_no_other_token_could_give_another() {
    let rules = OidcVerifier::builder(ISSUER, ["mcp"])
        .service_clients(["job"])
        .rules()
        .unwrap();
    let known = Some(true);
    let unknown = Some(false);
    let refused = None;
    for (mut claims, sends_usernames, expected) in [
        (json!({"sub": "1"}), Some(false), known),
        (json!({"sub": "1"}), None, unknown),
        (json!({"sub": "1", "azp": "app"}), Some(true), refused),
        (
            json!({"sub": "1", "preferred_username": ["eve"]}),
            Some(true),
            refused,
        ),
        (json!({"sub": "system:serviceaccount:a:b"}), None, known),
        (json!({"sub": "app", "client_id": "app"}), Some(true), known),
        (json!({"sub": "app@clients", "azp": "app"}), None, known),
        (
            json!({"sub": "1", "oid": "1", "tid": "t", "azp": "app"}),
            Some(true),
            known,
        ),
        (json!({"sub": "1", "azp": "job"}), Some(true), known),
        (json!({"client_id": "job"}), Some(true), known),
        (json!({"client_id": "app"}), Some(true), unknown),
    ] {
        claims["aud"] = "mcp".into();
        let principal = rules.principal(ISSUER, &claims, sends_usernames).ok();
        assert_eq!(
            principal.map(|it| it.unknown(ClaimKind::Login).is_none()),
            expected,
            "{claims}"
        );
    }
}

#[test]
fn an_issuers_url_tells_whether_it_sends_usernames() {
    for (issuer, expected) in [
        ("https://id.example.test/auth/realms/neo", Some(true)),
        ("https://tenant.eu.auth0.com/", Some(false)),
        ("https://login.example.test/oauth2/aus1a2b", Some(false)),
        ("accounts.google.com", Some(false)),
        ("https://notauth0.com/", None),
        ("urn:issuer", None),
    ] {
        assert_eq!(
            well_known::IssuerUrl::of(issuer).sends_usernames(),
            expected,
            "{issuer}"
        );
    }
}

#[test]
fn only_a_whole_number_can_be_a_user_id() {
    let named = |id| rules("id").principal(ISSUER, &json!({"aud": "mcp", "id": id}), None);
    assert_eq!(named(json!(7)).unwrap().login(), "7");
    // Rounding would give two people one id.
    assert!(named(json!(1e30)).is_err());
}

#[test]
fn a_key_that_is_replaced_under_its_id_counts_as_withdrawn() {
    let set = |kid: &str, key: &Ed25519KeyPair| {
        let key =
            json!({"kty": "OKP", "crv": "Ed25519", "kid": kid, "x": base64(key.public_key())});
        keys::KeySet::new(&serde_json::from_value(json!({"keys": [key]})).unwrap())
    };
    let old = Ed25519KeyPair::generate().unwrap();
    let new = Ed25519KeyPair::generate().unwrap();
    assert!(set("1", &old).includes(&set("1", &old)));
    assert!(!set("1", &new).includes(&set("1", &old)));
    assert!(!set("2", &old).includes(&set("1", &old)));
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<f64>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "\\PC{0,8}".prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, |inner| {
        prop::collection::vec(inner, 0..3).prop_map(Value::from)
    })
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn claims_of_any_type_give_a_refusal_or_a_named_principal(
        name in "sub|exp|nbf|iat|scope|groups|typ|name|azp",
        value in any_json(),
    ) {
        let mut claims = json!({"aud": "mcp", "sub": "alice"});
        claims[name] = value;
        if let Ok(principal) = rules("sub").principal(ISSUER, &claims, None) {
            prop_assert!(principal.names_someone());
        }
    }

    #[test]
    fn no_changed_character_leaves_a_token_valid(at in any::<prop::sample::Index>(), other in "[!-~]") {
        let (verifier, token) = edwards();
        let good = token(json!({"alg": "EdDSA"}));
        let mut text = good.expose().to_owned();
        let at = at.index(text.len());
        text.replace_range(at..=at, &other);
        let verified = Jwt::parse(&text).and_then(|jwt| jwt.verified(&verifier.0.issuer.keys.load()));
        prop_assert_eq!(verified.is_ok(), text == good.expose());
    }
}

#[test]
fn at_okta_the_subject_is_the_lasting_id_by_default() {
    let issuer = "https://login.example.test/oauth2/default";
    let rules = OidcVerifier::builder(issuer, ["mcp"]).rules().unwrap();
    let claims = json!({"aud": "mcp", "sub": "pat@example.test", "uid": "00u1", "cid": "app"});
    let principal = rules.principal(issuer, &claims, Some(false)).unwrap();
    assert_eq!(
        (principal.login(), principal.subject()),
        ("pat@example.test", "00u1")
    );
}

#[test]
fn only_zitadels_own_shape_of_object_is_read_as_groups() {
    let rules = OidcVerifier::builder(ISSUER, ["mcp"]).rules().unwrap();
    for (groups, is_known) in [
        (json!({"guests": {"2134": "example.test"}}), true),
        (json!([{"group": {"name": "guests"}}]), false),
        (json!({"value": {"name": "guests"}}), false),
        (json!({"value": {}}), false),
        (json!([{}]), false),
        (json!("a|guests"), false),
    ] {
        let claims = json!({"aud": "mcp", "sub": "1", "groups": groups});
        assert_eq!(
            rules
                .principal(ISSUER, &claims, None)
                .unwrap()
                .groups_known(),
            is_known,
            "{groups}"
        );
    }
}
