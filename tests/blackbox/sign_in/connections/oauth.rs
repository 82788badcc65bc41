//! `kind = "oauth"`: discovery, refusals, outages, revocation and the operator's view.

use serde_json::json;

use super::{NOT_CONNECTED, PUBLIC, ThirdParty, oauth_site};
use crate::support::*;

#[tokio::test]
async fn a_remote_server_is_connected_by_discovery_alone() {
    let (site, third_party) = oauth_site("").await;
    let alice = site.authorized("alice", &third_party).await;
    let bob = site.authorized("bob", &third_party).await;
    let before = third_party.state().requests;
    assert_eq!(site.work(&alice).await.json()["result"]["user"], "alice");
    assert_eq!(site.work(&bob).await.json()["result"]["user"], "bob");

    let state = third_party.state();
    assert_eq!(state.requests, before + 2);
    assert_eq!(state.registrations.len(), 1);
    let visit = &state.visits[0];
    assert_eq!(
        visit["redirect_uri"],
        format!("{PUBLIC}/oauth/connected/mcp")
    );
    assert_eq!(visit["resource"], format!("{}/mcp", third_party.url));
    assert_eq!(visit["scope"], "read");
    assert!(!site.gateway.log().contains("third-"));
}

#[tokio::test]
async fn an_application_comes_before_a_document_and_that_before_registration() {
    let document = format!("{PUBLIC}/oauth/client/mcp");
    for (keys, client_id) in [("client_id = 'ours'", "ours"), ("", &document)] {
        let (site, third_party) = oauth_site(keys).await;
        third_party.state().metadata = json!({"client_id_metadata_document_supported": true});
        let alice = site.authorized("alice", &third_party).await;
        assert_eq!(site.work(&alice).await.verdict(), SERVED);
        assert_eq!(third_party.state().visits[0]["client_id"], client_id);
        assert!(third_party.state().registrations.is_empty());
        if keys.is_empty() {
            let served = send(http().get(site.url(&document))).await;
            assert_eq!(served.text("client_id"), document);
        }
    }
}

#[tokio::test]
async fn metadata_cannot_lead_the_gateway_to_another_private_host_or_resource() {
    let inside = ThirdParty::start().await;
    let by_name = inside.url.replace("127.0.0.1", "localhost");
    for (resource, metadata, expected) in [
        (
            json!({"authorization_servers": [by_name]}),
            json!({}),
            "not https",
        ),
        (
            json!({"authorization_servers": [by_name.replace("http:", "https:")]}),
            json!({}),
            "no public address",
        ),
        (
            json!({}),
            json!({"token_endpoint": format!("{by_name}/token")}),
            "not https",
        ),
        (json!({}), json!({"issuer": by_name}), "not https"),
        (
            json!({"resource": format!("{}/mcp", inside.url)}),
            json!({}),
            "another resource",
        ),
    ] {
        let (site, third_party) = oauth_site("").await;
        third_party.state().resource = resource;
        third_party.state().metadata = metadata;
        let (mut browser, page) = site.until_asked("alice").await;
        let reply = site
            .submit(&mut browser, &page, &[("decision", "allow")])
            .await;
        assert!(reply.is_error_page(), "{reply:?}");
        let event = site.gateway.event("could not connect their account").await;
        assert!(event.to_string().contains(expected), "{event}");
    }
    assert_eq!(inside.state().requests, 0);
}

#[tokio::test]
async fn metadata_that_names_another_issuer_counts_only_as_that_issuers_own() {
    let (site, third_party) = oauth_site("").await;
    let named = ThirdParty::start().await;
    third_party.state().metadata = json!({"issuer": named.url});
    site.authorized("alice", &named).await;
    assert!(third_party.state().visits.is_empty());
    assert_eq!(named.state().holders.len(), 1);
}

#[tokio::test]
async fn a_code_without_the_right_iss_is_not_redeemed_and_the_person_can_try_again() {
    let (site, third_party) = oauth_site("").await;
    let (mut browser, mut page) = site.until_asked("alice").await;
    for wrong in ["&iss=https://other.example&was=", "&was="] {
        let callback = site.authorize_there(&mut browser, &page).await;
        page = browser
            .send(http().get(callback.replace("&iss=", wrong)))
            .await;
        assert!(page.is_error_page(), "{page:?}");
    }
    assert!(third_party.state().holders.is_empty());
    let callback = site.authorize_there(&mut browser, &page).await;
    let reply = browser.send(http().get(callback)).await;
    let alice = site.person(browser, &reply).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
}

#[tokio::test]
async fn an_outage_removes_nothing_and_a_refusal_leads_to_the_account_page() {
    let (site, third_party) = oauth_site("").await;
    third_party.state().lifetime = 1;
    let mut alice = site.authorized("alice", &third_party).await;
    let until = async |verdict| {
        eventually("the verdict changes", async || {
            site.work(&alice).await.verdict() == verdict
        })
        .await;
    };
    third_party.state().refresh_failure = Some((503, json!({})));
    until((503, "provider-unavailable")).await;
    third_party.state().refresh_failure = None;
    until(SERVED).await;

    third_party.state().grants.clear();
    until(NOT_CONNECTED).await;
    let refreshes = third_party.state().refreshed.len();
    assert!(site.work(&alice).await.text.contains("Tracker refused"));
    assert_eq!(third_party.state().refreshed.len(), refreshes);

    third_party.state().lifetime = 3600;
    let page = site.account_of(&mut alice).await;
    assert!(page.text.contains("refused your key or token"));
    let callback = site.authorize_there(&mut alice.browser, &page).await;
    alice.browser.send(http().get(callback)).await;
    assert_eq!(site.work(&alice).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_token_that_the_upstream_refuses_is_refreshed_once() {
    let (site, third_party) = oauth_site("").await;
    let alice = site.authorized("alice", &third_party).await;
    third_party.state().holders.clear();
    assert!(site.work(&alice).await.text.contains("Repeat the call"));
    assert_eq!(site.work(&alice).await.verdict(), SERVED);

    third_party.state().holders.clear();
    for _ in 0..3 {
        assert_eq!(site.work(&alice).await.verdict(), NOT_CONNECTED);
    }
    assert_eq!(third_party.state().refreshed.len(), 1);
}

#[tokio::test]
async fn a_removal_and_a_block_revoke_the_tokens_at_the_third_party() {
    let (site, third_party) = oauth_site("").await;
    let mut alice = site.authorized("alice", &third_party).await;
    site.authorized("bob", &third_party).await;
    let revoked_users = || {
        let state = third_party.state();
        let grants = state
            .revoked
            .iter()
            .filter_map(|token| state.grants.get(token));
        Vec::from_iter(grants.map(|(user, _)| user.clone()))
    };
    let page = site.account_of(&mut alice).await;
    site.submit(&mut alice.browser, &page, &[("action", "remove")])
        .await;
    assert_eq!(revoked_users(), ["alice"]);

    let folder = &site.gateway.folder;
    let output = folder.run(&["user", "block", "bob"]).await;
    assert!(
        output.stdout.contains("the third party has revoked it"),
        "{output:?}"
    );
    assert_eq!(revoked_users(), ["alice", "bob"]);
    assert!(
        !folder
            .run(&["connection", "list"])
            .await
            .stdout
            .contains("bob")
    );
}

#[tokio::test]
async fn doctor_and_explain_print_the_redirect_uri_and_change_nothing() {
    let (site, third_party) = oauth_site("").await;
    let uri = format!("{PUBLIC}/oauth/connected/mcp");
    let folder = &site.gateway.folder;
    let bob = site.unconnected("bob").await;
    // Doctor follows the public URL, so its copy of the configuration has one that the test holds.
    let (address, _held) = dead_port();
    let local = format!("http://{address}");
    folder.write(
        "doctor.toml",
        folder.read("seatgate.toml").replace(PUBLIC, &local),
    );
    let report = folder
        .run(&["doctor", "--config", "doctor.toml"])
        .await
        .stdout;
    assert!(
        report.contains(&format!("redirect URI: {}", uri.replace(PUBLIC, &local))),
        "{report}"
    );
    assert!(
        report.contains("a client that the gateway registers"),
        "{report}"
    );
    assert!(third_party.state().registrations.is_empty());

    site.authorized("alice", &third_party).await;
    let report = folder
        .run(&["explain", "--as", "alice", "--tool", "work"])
        .await;
    assert!(
        report.stdout.contains("have connected one") && report.stdout.contains(&uri),
        "{report:?}"
    );
    let report = output(&mut folder.command(&["explain"]), &bob.token).await;
    assert!(report.stdout.contains("have connected none"), "{report:?}");
}
