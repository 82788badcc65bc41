//! Tests the OAuth client against a server on loopback that gives scripted replies.

use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use axum::Form;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::outbound::ProviderSettings;
use crate::outbound::outage::OutageKind;

type Received = (HeaderMap, HashMap<String, String>);

struct Scripted {
    url: Url,
    http: ProviderClient,
    credentials: ClientCredentials,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Scripted {
    async fn start(replies: Vec<(u16, Value)>) -> Self {
        let replies = Arc::new(Mutex::new(VecDeque::from(replies)));
        let received = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&received);
        let answer = async move |headers: HeaderMap, Form(form): Form<HashMap<String, String>>| {
            log.lock().push((headers, form));
            let (status, body) = replies.lock().pop_front().unwrap();
            (StatusCode::from_u16(status).unwrap(), body.to_string())
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/?key=hidden", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        let settings = ProviderSettings {
            timeout: Duration::from_secs(120),
            ..ProviderSettings::default()
        };
        Self {
            url: url.parse().unwrap(),
            http: ProviderClient::new(settings).unwrap(),
            credentials: ClientCredentials {
                id: "a:b".to_owned(),
                secret: Some("c d+".into()),
            },
            received,
        }
    }

    fn client(&self, auth: ClientAuth) -> OAuthClient<'_> {
        OAuthClient::new(&self.http, &self.credentials, auth)
    }
}

fn read(status: u16, body: &Value) -> Result<ProviderTokens, OAuthError> {
    let reply = Reply {
        url: "https://auth.example/token".parse().unwrap(),
        status: StatusCode::from_u16(status).unwrap(),
        headers: HeaderMap::new(),
        body: body.to_string().into(),
    };
    Success::of(&reply)?.tokens()
}

#[test]
fn the_challenge_is_that_of_rfc_7636() {
    assert_eq!(
        code::challenge("dBjftJeZ4CVP-mB92K27uhbUJU1p1r_wW1gFWFOEjXk"),
        "E9Melhoa2OwvFrEMTJguCHaoeK1t8URWbuGJSstw-cM"
    );
}

#[test]
fn a_lifetime_is_read_in_each_form_that_providers_send() {
    for (sent, expected) in [
        (json!(60), Some(60)),
        (json!("60"), Some(60)),
        (json!(60.5), Some(60)),
        (json!(0), None),
        (json!(-1), None),
        (json!("60abc"), None),
        (json!(null), None),
    ] {
        let tokens = read(200, &json!({"access_token": "a", "expires_in": sent})).unwrap();
        assert_eq!(tokens.lifetime, expected.map(Duration::from_secs), "{sent}");
    }
}

#[test]
fn scopes_are_separated_by_spaces_or_commas() {
    for sent in ["a:read b", "a:read,b"] {
        let tokens = read(200, &json!({"access_token": "a", "scope": sent})).unwrap();
        assert_eq!(tokens.scopes.unwrap(), ["a:read", "b"]);
    }
}

#[test]
fn a_refusal_is_told_from_an_outage() {
    for (status, body, is_refusal) in [
        (200, json!({"error": "bad_refresh_token"}), true),
        (401, json!({"error": "invalid_client"}), true),
        (500, json!({"error": "invalid_grant"}), true),
        (500, json!({"error": "server_error"}), false),
        (429, json!({"error": "too_many_requests"}), false),
        (200, json!({"access_token": ""}), false),
        (200, json!({"access_token": 7}), false),
        (200, json!("a login page"), false),
    ] {
        let error = read(status, &body).err().unwrap();
        assert_eq!(
            matches!(error, OAuthError::Refused(_)),
            is_refusal,
            "{status} {body}"
        );
    }
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn no_odd_member_loses_the_access_token(
        name in prop::sample::select(vec!["expires_in", "scope", "refresh_token", "id_token", "token_type"]),
        value in prop_oneof![
            any::<f64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            "(NaN|inf|-?[0-9e.]{0,30})".prop_map(Value::from),
            Just(json!(["a", {}])),
        ],
    ) {
        prop_assert_eq!(read(200, &json!({"access_token": "a", name: value})).unwrap().access, "a");
    }
}

#[tokio::test]
async fn the_secret_goes_in_the_header_or_the_form_and_never_both() {
    let provider = Scripted::start(vec![(200, json!({"access_token": "a"})); 2]).await;
    for auth in [ClientAuth::Basic, ClientAuth::Form] {
        provider
            .client(auth)
            .refresh(&provider.url, "r", &[])
            .await
            .unwrap();
    }
    let received = provider.received.lock();
    // This is `a%3Ab:c+d%2B` in base64.
    assert_eq!(received[0].0["authorization"], "Basic YSUzQWI6YytkJTJC");
    assert_eq!(received[0].0["accept"], "application/json");
    assert!(!received[0].1.contains_key("client_secret"));
    assert!(!received[1].0.contains_key("authorization"));
    assert_eq!(received[1].1["client_secret"], "c d+");
}

#[tokio::test]
async fn the_device_flow_outlasts_an_outage_and_ends_with_its_code() {
    let offer = |lifetime: u64| {
        let page = "https://auth.example/device";
        json!({"device_code": "d", "user_code": "u", "verification_url": page, "interval": 0, "expires_in": lifetime})
    };
    let provider = Scripted::start(vec![
        (200, offer(600)),
        (503, json!("down")),
        (200, json!({"access_token": "a"})),
        (200, offer(5)),
        (429, json!({"error": "slow_down"})),
    ])
    .await;
    let client = provider.client(ClientAuth::Form);
    let flow = client.start_device_flow(&provider.url, &[]).await.unwrap();
    let tokens = client
        .finish_device_flow(&provider.url, flow)
        .await
        .unwrap();
    assert_eq!(tokens.access, "a");

    let flow = client.start_device_flow(&provider.url, &[]).await.unwrap();
    let outcome = client.finish_device_flow(&provider.url, flow).await;
    assert!(matches!(outcome, Err(OAuthError::DeviceCodeExpired)));
}

#[tokio::test]
async fn an_outage_has_a_kind_and_a_source_without_the_query() {
    let provider = Scripted::start(Vec::new()).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/?key=hidden", listener.local_addr().unwrap());
    tokio::spawn(async move { drop(listener.accept().await) });
    let client = provider.client(ClientAuth::Form);
    let Err(OAuthError::Unavailable(outage)) = client.revoke(&url.parse().unwrap(), "t").await
    else {
        panic!("a closed connection is an outage");
    };
    assert_eq!(outage.kind(), OutageKind::Network);
    assert!(outage.source().unwrap().is::<reqwest::Error>());
    assert!(!format!("{outage} {outage:?}").contains("hidden"));
}
