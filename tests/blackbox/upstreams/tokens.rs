//! The backend acts as the caller.

use axum::response::IntoResponse;
use futures_util::future::join_all;
use http::StatusCode;

use super::*;
use crate::sign_in::{RESOURCE, Site};

const EXCHANGE: &str =
    "[route.upstream_token]\nkind = 'exchange'\naudience = 'billing'\nscopes = ['read']";
const PROVIDER: &str = "[route.upstream_token]\nkind = 'provider'";

async fn bearer(site: &Site, token: &str) -> String {
    assert_eq!(site.gateway.ping(token).await.verdict(), SERVED);
    site.upstream
        .last()
        .header("authorization")
        .replace("Bearer ", "")
}

#[tokio::test]
async fn each_callers_token_is_exchanged_once_for_all_their_calls_and_reaches_no_log_or_client() {
    let site = Site::start(EXCHANGE, "", "").await;
    let [alice, bob] = ["alice", "bob"].map(|user| site.provider.token(user, RESOURCE));
    join_all((0..10).map(|_| site.gateway.ping(&alice))).await;
    assert_eq!(
        [bearer(&site, &bob).await, bearer(&site, &alice).await],
        ["exchanged-id-bob-2", "exchanged-id-alice-1"]
    );
    let sent = site.provider.state().forms[0].clone();
    assert_eq!(
        [&sent["subject_token"], &sent["audience"], &sent["scope"]],
        [&alice, "billing", "read"]
    );
    assert_eq!(
        sent["grant_type"],
        "urn:ietf:params:oauth:grant-type:token-exchange"
    );
    let [signed_in, _] = site.sign_in(&[]).await;
    assert_eq!(bearer(&site, &signed_in).await, "exchanged-id-alice-4");

    site.upstream
        .script(|seen| Some((StatusCode::FORBIDDEN, seen.header("authorization")).into_response()));
    let shown = format!(
        "{:?}{}",
        site.gateway.ping(&alice).await,
        site.gateway.log()
    );
    assert!(
        shown.contains("[redacted]") && !shown.contains("exchanged-"),
        "{shown}"
    );
}

#[tokio::test]
async fn a_caller_for_whom_there_is_no_token_is_refused_and_the_backend_sees_nothing() {
    let site = Site::start(&format!("{EXCHANGE}\n{SEATS}"), "user_prefix = 'oidc:'", "").await;
    let seat = site.gateway.folder.mint("agent").await;
    eventually("the seat is known", async || {
        site.gateway.ping(&seat).await.verdict() == (403, "no-upstream-token")
    })
    .await;
    let own = site.provider.token("echo", RESOURCE);
    for (token, failure, verdict) in [
        (
            own.clone(),
            (200, json!({"access_token": own})),
            (403, "no-upstream-token"),
        ),
        (
            site.provider.token("alice", RESOURCE),
            (403, json!({"error": "access_denied"})),
            (403, "no-upstream-token"),
        ),
        (
            site.provider.token("carol", RESOURCE),
            (200, json!({"access_token": "r", "token_type": "N_A"})),
            (403, "no-upstream-token"),
        ),
        (
            site.provider.token("bob", RESOURCE),
            (503, json!({})),
            (503, "provider-unavailable"),
        ),
    ] {
        site.provider.state().failure = Some(failure);
        assert_eq!(
            (
                site.gateway.ping(&token).await.verdict(),
                site.upstream.count()
            ),
            (verdict, 0)
        );
    }
    let site = Site::start(PROVIDER, "", "").await;
    let reply = site
        .gateway
        .ping(&site.provider.token("alice", RESOURCE))
        .await;
    assert_eq!(
        (reply.verdict(), site.upstream.count()),
        ((403, "no-upstream-token"), 0)
    );
}

#[tokio::test]
async fn on_behalf_of_has_entras_form_and_its_claims_challenge_is_relayed() {
    let site = Site::start(
        "[route.upstream_token]\nkind = 'on-behalf-of'\nscopes = ['api://b/.default']",
        "",
        "",
    )
    .await;
    assert_eq!(
        bearer(&site, &site.provider.token("alice", RESOURCE)).await,
        "exchanged-id-alice-1"
    );
    let sent = site.provider.state().forms[0].clone();
    assert_eq!(
        [&sent["grant_type"], &sent["requested_token_use"]],
        [
            "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "on_behalf_of"
        ]
    );
    site.provider.state().failure = Some((
        400,
        json!({"error": "interaction_required", "claims": "{\"a\":1}"}),
    ));
    let reply = site
        .gateway
        .ping(&site.provider.token("bob", RESOURCE))
        .await;
    assert_eq!(
        (reply.verdict(), site.upstream.count()),
        ((401, "insufficient-claims"), 1)
    );
    assert!(
        ["claims=\"eyJhIjoxfQ==\"", "resource_metadata="]
            .iter()
            .all(|part| reply.header("www-authenticate").contains(part))
    );
}

#[tokio::test]
async fn the_providers_token_is_renewed_before_it_expires_or_when_refused_and_a_dead_grant_is_a_401()
 {
    let site = Site::start(PROVIDER, "", "").await;
    site.provider.state().lifetime = 30;
    let [token, _] = site.sign_in(&[]).await;
    site.provider.state().lifetime = 3600;
    // Another person, since one person's grants share their tokens.
    site.provider.state().user = "bob".into();
    let ([doomed, _], issued) = (site.sign_in(&[]).await, |at: usize| {
        site.provider.state().issued[at].clone()
    });
    assert_eq!(
        [bearer(&site, &doomed).await, bearer(&site, &token).await],
        [issued(1), issued(2)]
    );

    let refused = [issued(1), issued(2)].map(|token| format!("Bearer {token}"));
    site.upstream.script(move |seen| {
        refused
            .contains(&seen.header("authorization"))
            .then(|| StatusCode::UNAUTHORIZED.into_response())
    });
    assert_eq!(
        site.gateway.ping(&token).await.verdict(),
        (502, "upstream-refused")
    );
    assert_eq!(bearer(&site, &token).await, issued(3));
    site.provider.state().end_grants();
    // This call ends the grant. If it is slow, it is cut like any other open call of that grant.
    let ending = site.gateway.ping(&doomed).await;
    assert!(
        ending.status == 401 || ending.verdict() == (403, "call-interrupted"),
        "{ending:?}"
    );
    let reply = site.gateway.ping(&doomed).await;
    assert!(
        reply.status == 401
            && reply
                .header("www-authenticate")
                .contains("resource_metadata="),
        "{reply:?}"
    );
}

#[tokio::test]
async fn a_process_has_the_token_in_a_variable_cannot_leak_it_and_is_replaced_when_it_changes() {
    let spool = Spool::new();
    let site = Site::start_with(
        |_| format!("{}max = 1\n{EXCHANGE}\nenv = 'TOKEN'", spool.route()),
        "",
        "",
        "",
    )
    .await;
    let (alice, mut first) = spool
        .open(&Client::new(
            &site.gateway,
            site.provider.token("alice", RESOURCE),
        ))
        .await;
    assert_eq!(first.variables["TOKEN"], "exchanged-id-alice-1");
    let mut pending = alice.begin(work());
    let request = first.expect("tools/call").await;
    let alice = Client {
        token: site.provider.token("alice", RESOURCE),
        ..alice
    };
    first.serves(&alice).await;
    first
        .say(result(&request, json!({"text": "exchanged-id-alice-1"})))
        .await;
    assert_eq!(pending.next().await["result"]["text"], "[redacted]");
    assert_eq!(
        site.gateway.event("a server wrote").await["line"],
        "started with [redacted]"
    );

    pending.text().await;
    let mut pending = alice.begin(work());
    let mut second = spool.initialized().await;
    assert_eq!(second.variables["TOKEN"], "exchanged-id-alice-2");
    second.answer("tools/call", json!({})).await;
    assert_eq!(pending.next().await["result"], json!({}));
    first.ends().await;
}

#[tokio::test]
async fn two_clients_with_upstream_tokens_of_their_own_take_turns_at_one_process() {
    let spool = Spool::new();
    let site = Site::start_with(
        |_| format!("{}{EXCHANGE}\nenv = 'TOKEN'", spool.route()),
        "",
        "",
        "",
    )
    .await;
    let client = || Client::new(&site.gateway, site.provider.token("alice", RESOURCE));
    let (laptop, mut process) = spool.open(&client()).await;
    process.confirm(&laptop).await;
    let phone = client().join(json!({})).await;
    for client in [&phone, &laptop, &phone] {
        process.serves(client).await;
    }
    assert_eq!(spool.newcomer(), None);
}

#[tokio::test]
async fn a_call_finishes_when_its_person_signs_out_on_another_device() {
    let spool = Spool::new();
    let site = Site::start_with(|_| spool.route(), "", "", "").await;
    let folder = &site.gateway.folder;
    let [phone, _] = site.sign_in(&[]).await;
    let listed = folder.run(&["grant", "list", "--json"]).await.stdout;
    let listed: Value = serde_json::from_str(&listed).unwrap();
    let phones_grant = listed["grants"][0]["id"].as_str().unwrap();
    let [laptop, _] = site.sign_in(&[]).await;
    let mut running = Client::new(&site.gateway, laptop).begin(work());
    let mut process = spool.initialized().await;
    let request = process.expect("tools/call").await;
    let phone = Client::new(&site.gateway, phone);
    let mut cut = phone.begin(work());
    let phones_request = process.expect("tools/call").await;

    assert_eq!(
        folder
            .run(&["grant", "revoke", "--", phones_grant])
            .await
            .status,
        Some(0)
    );
    assert_eq!(
        cut.next().await["error"]["data"]["reason"],
        "call-interrupted"
    );
    let cancelled = process.expect("notifications/cancelled").await;
    assert_eq!(cancelled["params"]["requestId"], phones_request["id"]);
    process.say(result(&request, json!({"done": true}))).await;
    assert_eq!(running.next().await["result"]["done"], true);
    // A server may ignore a cancellation, so it is stopped once no other call needs it.
    process.ends().await;
}
