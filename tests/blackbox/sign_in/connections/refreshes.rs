//! Which refreshes that failed are repeated.

use serde_json::json;

use super::{NOT_CONNECTED, oauth_site};
use crate::support::*;

const UNAVAILABLE: (u16, &str) = (503, "provider-unavailable");

#[tokio::test]
async fn a_refresh_that_is_answered_with_a_failure_is_repeated() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let alice = site.authorized("alice", &third_party).await;
    for (sent, status) in [429, 500, 502].into_iter().enumerate() {
        third_party.state().refresh_failure = Some((status, json!({})));
        eventually("the refresh has failed", async || {
            assert_ne!(site.work(&alice).await.verdict(), NOT_CONNECTED);
            third_party.state().refreshed.len() > sent
        })
        .await;
    }
    third_party.state().refresh_failure = None;
    site.work_until(&alice, SERVED).await;
}

#[tokio::test]
async fn a_rotating_token_whose_reply_is_lost_is_never_sent_again() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let alice = site.authorized("alice", &third_party).await;
    third_party.state().breaks_off = true;
    eventually("the token has been sent", async || {
        site.work(&alice).await;
        !third_party.state().refreshed.is_empty()
    })
    .await;
    third_party.state().breaks_off = false;
    site.work_until(&alice, NOT_CONNECTED).await;
    assert!(site.work(&alice).await.text.contains("connect it again"));
    assert_eq!(third_party.state().refreshed.len(), 1);
}

#[tokio::test]
async fn a_token_that_does_not_rotate_is_sent_again_after_a_lost_reply() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    third_party.state().keeps_refresh_tokens = true;
    let alice = site.authorized("alice", &third_party).await;
    eventually("the token is known not to rotate", async || {
        site.work(&alice).await.verdict() == SERVED && !third_party.state().refreshed.is_empty()
    })
    .await;
    third_party.state().is_silent = true;
    site.work_until(&alice, UNAVAILABLE).await;
    third_party.state().is_silent = false;
    site.work_until(&alice, SERVED).await;
}

#[tokio::test]
async fn a_third_party_that_stays_silent_gets_nobody_elses_token() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let alice = site.authorized("alice", &third_party).await;
    let bob = site.authorized("bob", &third_party).await;
    third_party.state().is_silent = true;
    site.work_until(&alice, NOT_CONNECTED).await;
    site.work_until(&bob, UNAVAILABLE).await;
    assert_eq!(third_party.state().refreshed.len(), 1);

    third_party.state().is_silent = false;
    site.work_until(&bob, SERVED).await;
}
