//! Faults that users of other gateways and clients have reported, beyond those in `known_faults`.

use serde_json::json;

use super::keys::listed;
use super::{NOT_CONNECTED, oauth_site};
use crate::support::*;

/// FastMCP made people connect every hour to GitHub, whose tokens have no expiry and no refresh token.
#[tokio::test]
async fn a_token_without_a_refresh_token_serves_for_as_long_as_the_third_party_says() {
    let (site, third_party) = oauth_site("").await;
    for (user, lifetime) in [
        ("alice", json!(null)),
        ("bob", json!(0)),
        ("carol", json!("5184000")),
    ] {
        third_party.state().reply = json!({"refresh_token": null, "expires_in": lifetime});
        let person = site.authorized(user, &third_party).await;
        assert_eq!(site.work(&person).await.json()["result"]["user"], user);
    }
    assert!(third_party.state().refreshed.is_empty());

    third_party.state().reply = json!({"refresh_token": null, "expires_in": 1});
    let dave = site.authorized("dave", &third_party).await;
    site.work_until(&dave, NOT_CONNECTED).await;
    let all = listed(&site.gateway.folder).await;
    assert_eq!(
        [0, 1, 2, 3].map(|index| &all[index]["status"]),
        ["connected", "connected", "connected", "expired"]
    );
}

/// Vercel's SDK added a slash to a resource without a path, and Codex took one off an issuer.
#[tokio::test]
async fn a_resource_and_an_issuer_are_used_as_the_server_writes_them() {
    let (site, third_party) = oauth_site("").await;
    let url = &third_party.url;
    third_party.state().resource =
        json!({"resource": url, "authorization_servers": [format!("{url}/")]});
    let alice = site.authorized("alice", &third_party).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
    assert_eq!(&third_party.state().visits[0]["resource"], url);
}

/// Amazon Q found no endpoints at a server that has no protected resource metadata.
#[tokio::test]
async fn a_server_without_resource_metadata_is_its_own_authorization_server() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().resource = json!({"resource": null});
    let alice = site.authorized("alice", &third_party).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
    assert!(!third_party.state().visits[0].contains_key("resource"));
}
