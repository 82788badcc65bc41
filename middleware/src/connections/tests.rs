//! The stored format, the form of a key, and what becomes of a refresh that a replica left behind.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::record::Stored;
use super::*;
use crate::base::clock;

const FORMAT_1: &str = include_str!("fixtures/connection-1.json");

fn owner() -> Owner<'static> {
    Owner::new("https://auth.example.com", "id-alice", "alice")
}

#[test]
fn the_first_format_opens_whole_and_keeps_its_key() {
    let stored: Stored = serde_json::from_str(FORMAT_1).unwrap();
    let fixture: Value = serde_json::from_str(FORMAT_1).unwrap();
    assert_eq!(serde_json::to_value(&stored).unwrap(), fixture);
    assert_eq!(
        stored.record_key(),
        "hC2avoKZvXjAwxkVBprkUlixEFBvr3DiMU_wysnOFjg"
    );
}

#[test]
fn no_two_owners_or_routes_share_a_record() {
    let key = |issuer, subject, route| Owner::new(issuer, subject, "alice").record_key(route);
    assert_ne!(key("a", "bc", "/r"), key("ab", "c", "/r"));
    assert_ne!(key("a", "b/", "r"), key("a", "b", "/r"));
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_refresh_is_repeated_only_with_a_token_that_does_not_rotate() {
    let mut stored: Stored = serde_json::from_str(FORMAT_1).unwrap();
    let grant = stored.grant.as_mut().unwrap();
    grant.refresh_began_at = Some(clock::unix());
    assert!(grant.is_locked());
    assert_eq!(stored.state(), ConnectionState::Connected);

    tokio::time::advance(Duration::from_secs(21)).await;
    assert_eq!(stored.state(), ConnectionState::Expired);
    stored.grant.as_mut().unwrap().keeps_refresh_token = true;
    assert_eq!(stored.state(), ConnectionState::Connected);
}

#[tokio::test]
async fn a_connection_outlives_its_access_token_and_a_change_of_the_secret() {
    let folder = tempfile::tempdir().unwrap();
    let open = |secret: &[u8], previous| {
        let store = RecordStore::open(folder.path().join("records.sqlite")).unwrap();
        let store = store.secret(secret, previous).unwrap();
        Connector::key("/tracker", "target").build(&store).unwrap()
    };
    let connector = open(&[1; 32], None);
    let mut stored: Stored = serde_json::from_str(FORMAT_1).unwrap();
    stored.binding.clone_from(&connector.0.binding);
    assert!(stored.is_expired());
    connector.put(stored).await.unwrap().log_warning();

    let rotated = open(&[2; 32], Some(&[1; 32][..]));
    assert!(rotated.connection(owner()).await.unwrap().is_some());

    // After the secret is lost, the person can connect again.
    let lost = open(&[3; 32], None);
    assert!(lost.connection(owner()).await.unwrap().is_none());
    let key = Key::parse("a-new-key").unwrap();
    lost.set_key(owner(), &key).await.unwrap().log_warning();
    assert!(lost.connection(owner()).await.unwrap().is_some());
}

#[tokio::test]
async fn a_warm_call_does_not_read_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let open = || {
        let store = RecordStore::open(folder.path().join("records.sqlite")).unwrap();
        let store = store.secret(&[1; 32], None).unwrap();
        Connector::key("/tracker", "target").build(&store).unwrap()
    };
    let connector = open();
    let key = Key::parse("first-key").unwrap();
    connector
        .set_key(owner(), &key)
        .await
        .unwrap()
        .log_warning();
    let lent = async || match connector.lend(owner(), false).await.unwrap() {
        Lookup::Found(lent) => lent.expose().to_owned(),
        Lookup::Absent(_) => panic!("there is no connection"),
    };
    assert_eq!(lent().await, "first-key");

    // Nobody is told of this write, so only a read of the store could show it.
    let other = open();
    let key = owner().record_key("/tracker");
    let mut read = other.read(&key).await.unwrap().unwrap();
    read.record.secret = "second-key".to_owned();
    assert!(other.0.records.replace_quietly(&read).await.unwrap());
    assert_eq!(lent().await, "first-key");
}

#[tokio::test]
async fn a_third_party_that_refuses_connections_leaves_the_refresh_token_usable() {
    // It is bound and does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let folder = tempfile::tempdir().unwrap();
    let store = RecordStore::open(folder.path().join("records.sqlite")).unwrap();
    let settings = OAuthSettings {
        upstream: Some(url.clone()),
        ..OAuthSettings::default()
    };
    let connector = Connector::oauth("/tracker", &url, settings)
        .public_url("https://mcp.example.com")
        .build(&store.secret(&[1; 32], None).unwrap())
        .unwrap();
    let fixture = FORMAT_1.replace("https://tracker.example.com", &url);
    let mut stored: Stored = serde_json::from_str(&fixture).unwrap();
    stored.binding.clone_from(&connector.0.binding);
    connector.put(stored).await.unwrap().log_warning();

    let refusal = connector.check(owner(), false).await.unwrap_err();
    assert_eq!(refusal.reason(), "provider-unavailable");
    let connection = connector.connection(owner()).await.unwrap().unwrap();
    assert!(connection.stored.grant.unwrap().retry_at > 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_key_that_is_accepted_can_stand_in_a_header(text in "\u{feff}?[ \t]?[a-c=\u{0}\n é]{0,8}\r?\n?") {
        if let Ok(key) = Key::parse(&text) {
            prop_assert!(http::HeaderValue::from_str(key.expose()).is_ok());
            prop_assert_eq!(key.expose(), key.expose().trim());
        }
    }
}
