//! Faults that other gateways have had with their users' accounts at third parties.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::{NOT_CONNECTED, Person, Site, ThirdParty, oauth_site, set_key};
use crate::support::*;

/// Calls until the third party has been sent `count` refresh tokens, and then until one is served.
async fn work_through_refreshes(
    site: &Site,
    person: &Person,
    third_party: &ThirdParty,
    count: usize,
) {
    eventually("the token has been refreshed", async || {
        let reply = site.work(person).await;
        assert_ne!(reply.verdict(), NOT_CONNECTED, "{reply:?}");
        reply.verdict() == SERVED && third_party.state().refreshed.len() >= count
    })
    .await;
}

#[tokio::test]
async fn a_caller_never_gets_another_accounts_token_or_a_shared_one() {
    let (site, third_party) = oauth_site("").await;
    let alice = site.authorized("alice", &third_party).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
    let bob = site.unconnected("bob").await;
    assert_eq!(site.work(&bob).await.verdict(), NOT_CONNECTED);

    // Without pins, nothing else keeps a new account with Alice's name from her connection.
    site.reconfigure("[audit]", "user_pins = 'off'\n[audit]")
        .await;
    let claims = json!({"preferred_username": "alice"});
    let token = site
        .provider
        .issuer
        .token_with("id-namesake", crate::sign_in::RESOURCE, claims);
    let reply = site
        .gateway
        .call(&token, tool_call("work", json!({})))
        .await;
    assert_eq!(reply.verdict(), NOT_CONNECTED);
    assert_eq!(third_party.state().bearers.len(), 1);
}

#[tokio::test]
async fn two_replicas_spend_each_refresh_token_once() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 2;
    third_party.state().delay = Duration::from_millis(300);
    let alice = site.authorized("alice", &third_party).await;
    let second = site.gateway.folder.serve().await;
    eventually("there have been three refreshes", async || {
        let gateways = [&site.gateway, &second].repeat(4);
        let calls = gateways
            .iter()
            .map(|it| it.call(&alice.token, tool_call("work", json!({}))));
        for reply in join_all(calls).await {
            assert_ne!(reply.verdict(), NOT_CONNECTED, "{reply:?}");
        }
        third_party.state().refreshed.len() >= 3
    })
    .await;
    let sent = third_party.state().refreshed.clone();
    assert_eq!(BTreeSet::from_iter(&sent).len(), sent.len(), "{sent:?}");
}

#[tokio::test]
async fn a_new_refresh_token_is_kept_although_the_rest_of_its_reply_is_useless() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let alice = site.authorized("alice", &third_party).await;
    third_party.state().reply = json!({"access_token": "two\nlines"});
    eventually("a refresh has failed", async || {
        site.work(&alice).await.status == 503
    })
    .await;
    third_party.state().reply = json!({});
    work_through_refreshes(&site, &alice, &third_party, 2).await;
}

#[tokio::test]
async fn new_tokens_are_kept_although_the_client_hangs_up() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    third_party.state().delay = Duration::from_secs(1);
    let alice = site.authorized("alice", &third_party).await;
    tokio::select! {
        () = work_through_refreshes(&site, &alice, &third_party, usize::MAX) => {}
        () = eventually("a refresh has begun", async || !third_party.state().refreshed.is_empty()) => {}
    }
    third_party.state().lifetime = 3600;
    work_through_refreshes(&site, &alice, &third_party, 2).await;
}

#[tokio::test]
async fn a_reply_without_a_refresh_token_leaves_the_stored_one() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    third_party.state().keeps_refresh_tokens = true;
    let alice = site.authorized("alice", &third_party).await;
    work_through_refreshes(&site, &alice, &third_party, 2).await;
}

#[tokio::test]
async fn a_connection_outlives_its_access_token_and_the_next_sign_in_asks_nothing() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let mut alice = site.authorized("alice", &third_party).await;
    let expired_at = unix_time() + 2;
    eventually("the access token has expired", async || {
        unix_time() >= expired_at
    })
    .await;
    third_party.state().lifetime = 3600;
    let [token, _] = site.connect(&mut alice.browser, &[]).await;
    assert_eq!(
        site.gateway.ping(&token).await.json()["result"]["user"],
        "alice"
    );
}

#[tokio::test]
async fn a_refresh_token_goes_only_to_the_server_and_client_that_it_came_from() {
    let (site, first) = oauth_site("").await;
    first.state().lifetime = 1;
    let alice = site.authorized("alice", &first).await;

    // After a reload the gateway registers again, and after the next the upstream names another issuer.
    site.reconfigure("'Tracker'", "'Tracker 2'").await;
    site.authorized("bob", &first).await;
    assert_eq!(first.state().registrations.len(), 2);
    let refreshes = first.state().refreshed.len();
    work_through_refreshes(&site, &alice, &first, refreshes + 1).await;

    let second = ThirdParty::start().await;
    first.state().resource = json!({"authorization_servers": [second.url]});
    site.reconfigure("'Tracker 2'", "'Tracker 3'").await;
    site.authorized("carol", &second).await;
    let refreshes = first.state().refreshed.len();
    work_through_refreshes(&site, &alice, &first, refreshes + 1).await;

    let named = format!("kind = 'oauth'\nissuer = '{}'", second.url);
    site.reconfigure("kind = 'oauth'", &named).await;
    assert_eq!(site.work(&alice).await.verdict(), NOT_CONNECTED);
    assert!(second.state().refreshed.is_empty());
}

#[tokio::test]
async fn the_token_for_the_gateway_never_goes_upstream() {
    let site = Site::start(
        "upstream_token = { kind = 'key', header = 'X-Key' }",
        "",
        "",
    )
    .await;
    let mut alice = site.unconnected("alice").await;
    assert_eq!(site.work(&alice).await.verdict(), NOT_CONNECTED);
    let page = site.account_of(&mut alice).await;
    let pasted = [("decision", "allow"), ("secret", alice.token.as_str())];
    assert_eq!(
        site.submit(&mut alice.browser, &page, &pasted).await.status,
        400
    );

    let jwt = site.provider.token("alice", crate::sign_in::RESOURCE);
    set_key(&site.gateway.folder, "/mcp", "alice", &jwt).await;
    assert_eq!(
        site.gateway.ping(&jwt).await.verdict(),
        (403, "not-connected")
    );
    assert_eq!(site.upstream.count(), 0);

    set_key(&site.gateway.folder, "/mcp", "alice", "alices-key").await;
    eventually("the key is used", async || {
        site.gateway.ping(&jwt).await.verdict() == SERVED
    })
    .await;
    assert!(!format!("{:?}", site.upstream.last().headers).contains(&jwt));
}

#[tokio::test]
async fn a_connection_that_one_person_began_cannot_be_finished_by_another() {
    let (site, third_party) = oauth_site("").await;
    let mut alice = site.unconnected("alice").await;
    let mut bob = site.unconnected("bob").await;
    // Bob has a visit of his own open, so only the `state` tells the two apart.
    let page = site.account_of(&mut bob).await;
    site.submit(&mut bob.browser, &page, &[("decision", "allow")])
        .await;

    let page = site.account_of(&mut alice).await;
    let callback = site.authorize_there(&mut alice.browser, &page).await;
    let before = third_party.state().requests;
    assert!(
        bob.browser
            .send(http().get(&callback))
            .await
            .is_error_page()
    );
    assert!(send(http().get(&callback)).await.is_error_page());
    assert_eq!(third_party.state().requests, before);
    assert_eq!(site.work(&alice).await.verdict(), NOT_CONNECTED);
    assert_eq!(site.work(&bob).await.verdict(), NOT_CONNECTED);

    assert_eq!(alice.browser.send(http().get(&callback)).await.status, 303);
    assert!(
        alice
            .browser
            .send(http().get(&callback))
            .await
            .is_error_page()
    );
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
}
