//! The `client_credentials` grant.

use super::client_assertions::{assertion, presenting};
use super::*;

const GRANT: (&str, &str) = ("grant_type", "client_credentials");

async fn run(folder: &Folder, args: &[&str]) {
    let output = folder.run(args).await;
    assert_eq!(output.status, Some(0), "{output:?}");
}

#[tokio::test]
async fn a_seats_name_and_token_get_a_token_for_one_route_that_ends_with_the_seat() {
    let upstream = Upstream::start().await;
    let second = upstream.route().replacen("\"/mcp\"", "\"/other\"", 1);
    let config = format!("{}{second}[seats]\n[agents]\n", upstream.route());
    let folder = Folder::with_config(&config);
    let secret = folder.mint("nightly").await;
    let others = folder.mint("other").await;
    let gateway = folder.serve().await;
    let resource = gateway.mcp();
    let endpoint = || http().post(format!("{}/oauth/token", gateway.url));
    let usual = [
        GRANT,
        ("client_id", "nightly"),
        ("client_secret", &secret),
        ("resource", &resource),
    ];
    let ask = async |changes: Changes<'_>| {
        let mut form: BTreeMap<_, _> = usual.into_iter().collect();
        form.extend(changes.iter().copied());
        send(endpoint().form(&form)).await
    };

    let basic = endpoint().basic_auth("nightly", Some(&secret));
    let by_basic = send(basic.form(&[GRANT, ("resource", &resource)])).await;
    // Clients ask for the scopes that a route advertises, and a seat needs none.
    let by_form = ask(&[("scope", "mcp")]).await;
    for reply in [&by_basic, &by_form] {
        assert!(reply.json()["refresh_token"].is_null());
        assert_eq!(reply.json()["expires_in"], 900);
        let token = reply.text("access_token");
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
        assert_eq!(upstream.last().header("x-auth-user"), "nightly");
    }
    let token = by_form.text("access_token");
    for (change, error) in [
        (("client_secret", others.as_str()), "invalid_client"),
        (("client_secret", token.as_str()), "invalid_client"),
        (("client_secret", "wrong"), "invalid_client"),
        (("client_secret", ""), "invalid_client"),
        (("client_id", "other"), "invalid_client"),
        (("resource", "https://other.example.com"), "invalid_target"),
        (("resource", ""), "invalid_target"),
    ] {
        assert_eq!(ask(&[change]).await.text("error"), error, "{change:?}");
    }

    let elsewhere = post(&format!("{}/other", gateway.url), rpc("ping", json!({})));
    assert_eq!(send(elsewhere.bearer_auth(&token)).await.status, 401);
    assert_eq!(upstream.count(), 2);
    run(&folder, &["seat", "revoke", "nightly"]).await;
    eventually("the token ends", async || {
        gateway.ping(&token).await.verdict() == (401, "revoked-token")
    })
    .await;
    assert_eq!(ask(&[]).await.text("error"), "invalid_client");
}

#[tokio::test]
async fn only_a_listed_client_with_keys_acts_as_the_seat_of_its_id() {
    let keys = Issuer::start().await;
    let tables = format!(
        "[[sign_in.client]]\nid = 'reports'\njwks_url = '{}/jwks'\n\
         [[sign_in.client]]\nid = 'editor'\nsecret_file = 'client.secret'\n\
         [seats]\nuser_prefix = 'seat:'\n",
        keys.url()
    );
    let site = Site::start("", "", &tables).await;
    let metadata = send(http().get(site.url("/.well-known/oauth-authorization-server"))).await;
    assert!(metadata.text.contains("client_credentials"));
    let folder = &site.gateway.folder;
    folder.mint("editor").await;
    let ask = async || {
        let text = assertion(&keys, "reports", json!({}));
        site.post("/oauth/token", &[GRANT], &presenting(&text))
            .await
    };
    eventually("the registry is read", async || ask().await.status == 400).await;
    assert_eq!(ask().await.text("error"), "unauthorized_client");
    let with_secret = [("client_id", "editor"), ("client_secret", "hush")];
    let reply = site.post("/oauth/token", &[GRANT], &with_secret).await;
    assert_eq!(reply.text("error"), "unauthorized_client");
    let registered = site.post("/oauth/token", &[GRANT], &[]).await;
    assert_eq!(registered.text("error"), "invalid_client");

    run(folder, &["seat", "mint", "reports", "--owner", "bob"]).await;
    eventually("the seat is known", async || ask().await.status == 200).await;
    let token = ask().await.text("access_token");
    assert_eq!(site.gateway.ping(&token).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("x-auth-user"), "seat:reports");

    run(folder, &["user", "block", "bob"]).await;
    eventually("the token ends with the seat's owner", async || {
        site.gateway.ping(&token).await.verdict() == (401, "revoked-token")
    })
    .await;
    assert_eq!(site.refusal(&token).await, "revoked-token");
    assert_eq!(ask().await.text("error"), "unauthorized_client");
}
