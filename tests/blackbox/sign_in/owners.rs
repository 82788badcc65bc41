//! A seat ends when the provider refuses its owner.

use super::*;

async fn site() -> Site {
    let sign_in = "token_ttl = '1s'\n[seats]\nuser_prefix = 'seat:'\n";
    Site::start("", "", sign_in).await
}

async fn mint(site: &Site, name: &str, owner: &str) -> String {
    let args = ["seat", "mint", name, "--owner", owner, "--print"];
    let output = site.gateway.folder.run(&args).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout.trim().to_owned()
}

async fn comes_to(site: &Site, token: &str, status: u16) {
    eventually(&format!("the seat gets {status}"), async || {
        site.gateway.ping(token).await.status == status
    })
    .await;
}

#[tokio::test]
async fn a_seat_outlasts_its_owners_grants_but_not_the_providers_refusal() {
    let site = site().await;
    let [_, refresh] = site.sign_in(&[]).await;
    let seat = mint(&site, "nightly", "alice").await;
    let others = mint(&site, "other", "bob").await;
    site.post("/oauth/revoke", &[("token", &refresh)], &[])
        .await;
    let asked = site.provider.state().forms.len();
    eventually("the provider is asked again", async || {
        let reply = site.gateway.ping(&seat).await;
        reply.status == 200 && site.provider.state().forms.len() > asked
    })
    .await;

    site.provider.state().refresh_failure = Some((503, json!({})));
    comes_to(&site, &seat, 503).await;
    site.provider.state().refresh_failure = None;
    comes_to(&site, &seat, 200).await;

    site.provider.state().end_grants();
    comes_to(&site, &seat, 401).await;
    // A reload forgets the verdict, so this shows what the store holds.
    site.reconfigure("'1s'", "'2s'").await;
    assert_eq!(site.refusal(&seat).await, "invalid-token");
    assert_eq!(site.gateway.ping(&others).await.verdict(), SERVED);

    site.sign_in(&[]).await;
    comes_to(&site, &seat, 200).await;
}

#[tokio::test]
async fn an_owner_who_first_signs_in_after_the_mint_is_judged_too() {
    let site = site().await;
    let seat = mint(&site, "nightly", "alice").await;
    comes_to(&site, &seat, 200).await;
    site.sign_in(&[]).await;
    site.provider.state().end_grants();
    comes_to(&site, &seat, 401).await;
    site.reconfigure("'1s'", "'2s'").await;
    assert_eq!(site.refusal(&seat).await, "invalid-token");
}
