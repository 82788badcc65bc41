//! A provider's bad days, and floods.

use std::time::Instant;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::support::*;

const ALICE: &str = "glpat-alice";

async fn with_gitlab(keys: &str) -> (Gateway, Upstream, Provider) {
    let gitlab = Provider::start().await;
    gitlab.issue(ALICE, "alice", json!({}));
    let (gateway, upstream) = start(&format!("{}{keys}", gitlab.gitlab())).await;
    (gateway, upstream, gitlab)
}

/// Many requests on one connection, so that a flood needs few sockets.
fn multiplexed() -> reqwest::Client {
    client().http2_prior_knowledge().build().unwrap()
}

async fn whoami(client: &reqwest::Client, gateway: &Gateway, token: &str) -> Reply {
    send(
        client
            .get(format!("{}/whoami", gateway.mcp()))
            .bearer_auth(token),
    )
    .await
}

#[tokio::test]
async fn an_outage_is_a_503_and_is_not_remembered() {
    let provider = Provider::start().await;
    for table in [provider.gitlab(), provider.github(), provider.oidc("neo")] {
        let (gateway, upstream) = start(&table).await;
        assert_eq!(gateway.ping("junk").await.verdict(), INVALID);
        for status in [429, 500, 503, 404] {
            let token = format!("token{status}");
            provider.issue(&token, "alice", json!({}));
            provider.fail(status, &[]);
            let reply = gateway.ping(&token).await;
            assert_eq!(
                (reply.verdict(), reply.header("retry-after")),
                (UNAVAILABLE, "2"),
                "{status} {table}"
            );
            provider.recover();
            assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        }
        assert_eq!(upstream.count(), 4);
    }
}

#[tokio::test]
async fn a_silent_provider_is_a_503() {
    let (gateway, upstream, gitlab) = with_gitlab("timeout = \"200ms\"").await;
    let _held = gitlab.brake.write().await;
    assert_eq!(
        (gateway.ping(ALICE).await.verdict(), upstream.count()),
        (UNAVAILABLE, 0)
    );
}

#[tokio::test]
async fn a_token_never_follows_a_redirect() {
    let ((gateway, _upstream, gitlab), elsewhere) =
        (with_gitlab("").await, Provider::start().await);
    gitlab.fail(307, &[("location", &elsewhere.url("/gitlab/api/v4/user"))]);
    assert_eq!(
        (
            gateway.ping(ALICE).await.verdict(),
            elsewhere.requests.count()
        ),
        (UNAVAILABLE, 0)
    );
}

#[tokio::test]
async fn retry_after_is_passed_on_and_obeyed_without_stopping_known_callers() {
    let (gateway, _upstream, gitlab) = with_gitlab("cache_ttl = \"0s\"").await;
    assert_eq!(gateway.ping(ALICE).await.verdict(), SERVED);
    gitlab.fail(
        429,
        &[
            ("retry-after", "600"),
            ("ratelimit-name", "throttle_unauthenticated_api"),
        ],
    );
    assert_eq!(
        gateway.ping("glpat-junk").await.header("retry-after"),
        "600"
    );
    gitlab.recover();
    assert_eq!(
        (
            gateway.ping("glpat-more").await.verdict(),
            gitlab.requests.count()
        ),
        (UNAVAILABLE, 2)
    );
    assert_eq!(gateway.ping(ALICE).await.verdict(), SERVED);
}

#[tokio::test]
async fn stale_grace_is_opt_in_and_never_outlives_a_no() {
    for (grace, in_outage) in [("0s", UNAVAILABLE), ("1h", SERVED)] {
        let (gateway, _upstream, gitlab) =
            with_gitlab(&format!("cache_ttl = \"0s\"\nstale_grace = \"{grace}\"")).await;
        assert_eq!(gateway.ping(ALICE).await.verdict(), SERVED);
        gitlab.fail(503, &[]);
        assert_eq!(gateway.ping(ALICE).await.verdict(), in_outage);
        gitlab.revoke(ALICE);
        gitlab.recover();
        eventually("the token is refused", async || {
            gateway.ping(ALICE).await.verdict() == INVALID
        })
        .await;
        gitlab.fail(503, &[]);
        assert_ne!(gateway.ping(ALICE).await.verdict(), SERVED);
    }
}

#[tokio::test]
async fn a_thousand_concurrent_first_requests_cause_one_verification() {
    let (gateway, _upstream, gitlab) = with_gitlab("timeout = \"1m\"").await;
    let clients: Vec<_> = (0..10).map(|_| multiplexed()).collect();
    let held = gitlab.brake.write().await;
    let requests = join_all((0..1000).map(|index| whoami(&clients[index % 10], &gateway, ALICE)));
    let release = async {
        eventually("the provider is asked", async || {
            gitlab.requests.count() > 0
        })
        .await;
        // These queue behind the others on each connection, so those have arrived when these are answered.
        join_all(clients.iter().map(|client| send(client.get(gateway.mcp())))).await;
        drop(held);
    };
    let (replies, ()) = tokio::join!(requests, release);
    assert!(replies.iter().all(|reply| reply.verdict() == SERVED));
    assert_eq!(gitlab.requests.count(), 1);
}

#[tokio::test]
async fn known_callers_are_served_during_ten_thousand_junk_tokens() {
    let began = Instant::now();
    // Without a cache, the known caller needs the provider for every request.
    let (gateway, upstream, gitlab) = with_gitlab("cache_ttl = \"0s\"\ntimeout = \"1m\"").await;
    assert_eq!(gateway.ping(ALICE).await.verdict(), SERVED);
    let gateway = &gateway;
    let client = &multiplexed();
    let flood = stream::iter(0..10_000).for_each_concurrent(64, |index| async move {
        let reply = whoami(client, gateway, &format!("glpat-junk{index}")).await;
        assert!(
            [INVALID, UNAVAILABLE].contains(&reply.verdict()),
            "{reply:?}"
        );
        if index % 100 == 0 {
            assert_eq!(gateway.ping(ALICE).await.verdict(), SERVED);
        }
    });
    flood.await;
    assert_eq!(upstream.count(), 101);
    // The known caller's calls, the burst, those in flight when it ran out, and five a second.
    let allowed = 101 + 150 + 16 + 5 * (began.elapsed().as_secs() + 1);
    assert!(
        gitlab.requests.count() as u64 <= allowed,
        "{} calls",
        gitlab.requests.count()
    );
    gitlab.issue("glpat-newcomer", "bob", json!({}));
    eventually("a new caller gets in", async || {
        gateway.ping("glpat-newcomer").await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn a_grace_that_is_set_during_the_outage_serves_known_callers() {
    let provider = Provider::start().await;
    for table in [provider.gitlab(), provider.oidc("neo")] {
        provider.recover();
        provider.issue("known", "alice", json!({}));
        let (gateway, upstream) = start(&(table + "cache_ttl = \"1ms\"\n")).await;
        assert_eq!(gateway.ping("known").await.verdict(), SERVED);
        provider.fail(503, &[]);
        eventually("the outage was felt", async || {
            gateway.ping("known").await.verdict() == UNAVAILABLE
        })
        .await;
        let more = format!(
            "stale_grace = \"1h\"\n{}",
            upstream.route().replace("/mcp", "/new")
        );
        gateway.folder.write(
            "seatgate.toml",
            gateway.folder.read("seatgate.toml") + &more,
        );
        gateway.event("reloaded the configuration").await;
        assert_eq!(gateway.ping("known").await.verdict(), SERVED);
    }
}
