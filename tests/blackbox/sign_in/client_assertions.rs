//! Clients that authenticate by `private_key_jwt`.

use axum::Json;
use futures_util::future::join_all;
use serde_json::Value;

use super::*;

pub const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

/// Returns claims with a new `jti` and a short life, and then these `changes`.
pub fn fresh_claims(mut usual: Value, changes: Value) -> Value {
    usual["jti"] = REQUESTS.fetch_add(1, Ordering::Relaxed).to_string().into();
    usual["exp"] = (unix_time() + 300).into();
    for (name, value) in changes.as_object().unwrap() {
        usual[name] = value.clone();
    }
    usual
}

/// Returns an assertion of the client `id`, whose keys are those of `signer`.
pub fn assertion(signer: &Issuer, id: &str, changes: Value) -> String {
    signer.token_with(id, PUBLIC, fresh_claims(json!({"iss": id}), changes))
}

/// The parameters that present `assertion`, with no `client_id`.
pub fn presenting(assertion: &str) -> [(&str, &str); 3] {
    [
        ("client_id", ""),
        ("client_assertion_type", ASSERTION_TYPE),
        ("client_assertion", assertion),
    ]
}

/// A site with the listed client `reports`, and that client's keys.
async fn site() -> (Site, Issuer) {
    let keys = Issuer::start().await;
    let table = format!(
        "[[sign_in.client]]\nid = 'reports'\nredirects = ['{REDIRECT}']\njwks_url = '{}/jwks'",
        keys.url()
    );
    (Site::start("", "", &table).await, keys)
}

async fn code_of(site: &Site, client: &str) -> String {
    site.authorize(&[("client_id", client)]).await.parameters()["code"].clone()
}

#[tokio::test]
async fn only_a_fresh_assertion_of_the_client_for_this_server_is_accepted() {
    let (site, keys) = site().await;
    let metadata = send(http().get(site.url("/.well-known/oauth-authorization-server"))).await;
    assert!(metadata.text.contains("private_key_jwt") && metadata.text.contains("ES256"));
    let code = code_of(&site, "reports").await;
    let now = unix_time();
    let mut bad: Vec<String> = [
        json!({"iss": "other"}),
        json!({"aud": "https://other.example.com"}),
        json!({"aud": [PUBLIC, "https://other.example.com"]}),
        json!({"aud": RESOURCE}),
        json!({"aud": []}),
        json!({"exp": now - 1}),
        json!({"exp": now + 86_400}),
        json!({"exp": 1e300}),
        json!({"exp": null}),
        json!({"exp": "soon"}),
        json!({"nbf": now + 200}),
        json!({"jti": null}),
    ]
    .map(|changes| assertion(&keys, "reports", changes))
    .into();
    bad.push(assertion(&keys, "unknown", json!({})));
    bad.push(assertion(&site.provider.issuer, "reports", json!({})));
    let claims = fresh_claims(json!({"iss": "reports"}), json!({}));
    bad.push(keys.typed_token("at+jwt", "reports", PUBLIC, claims));
    let good = assertion(&keys, "reports", json!({}));
    // The header is {"alg":"none"}.
    bad.push(format!(
        "eyJhbGciOiJub25lIn0.{}.",
        good.split('.').nth(1).unwrap()
    ));
    bad.push("not a JWT".into());
    for (number, text) in bad.iter().enumerate() {
        let reply = site.redeem(&code, &presenting(text)).await;
        let error = (reply.status, reply.text("error"));
        assert_eq!(error, (401, "invalid_client".into()), "{number}");
    }

    for (change, error) in [
        (("client_id", "other"), "invalid_client"),
        (("client_assertion_type", "saml"), "invalid_client"),
        (("client_assertion_type", ""), "invalid_request"),
        (("client_secret", "hush"), "invalid_request"),
    ] {
        let changes = [&presenting(&good)[..], &[change]].concat();
        let reply = site.redeem(&code, &changes).await;
        assert_eq!(reply.text("error"), error, "{change:?}");
    }
    let bare = site.redeem(&code, &[("client_id", "reports")]).await;
    assert_eq!(bare.text("error"), "invalid_client");

    let [access, mut refresh] = site.redeem(&code, &presenting(&good)).await.pair();
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("x-auth-client"), "reports");
    for audience in [format!("{PUBLIC}/"), format!("{PUBLIC}/oauth/token")] {
        let text = assertion(&keys, "reports", json!({"aud": [audience]}));
        [_, refresh] = site.refresh(&refresh, &presenting(&text)).await.pair();
    }
}

#[tokio::test]
async fn an_assertion_works_once_on_all_replicas() {
    let (site, keys) = site().await;
    let replica = site.gateway.folder.serve().await;
    let text = assertion(&keys, "reports", json!({}));
    let form = [&presenting(&text)[1..], &[("token", "unknown")]].concat();
    let attempts = [&site.gateway, &replica].repeat(4).into_iter().map(|at| {
        let url = format!("{}/oauth/revoke", at.url);
        send(http().post(url).form(&form))
    });
    let replies = join_all(attempts).await;
    let mut statuses: Vec<u16> = replies.iter().map(|reply| reply.status).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 401, 401, 401, 401, 401, 401, 401]);
}

#[tokio::test]
async fn a_new_key_works_at_once_and_wrong_signatures_cause_few_fetches() {
    let (site, keys) = site().await;
    let revoke = async |signer: &Issuer| {
        let text = assertion(signer, "reports", json!({}));
        let token = [("token", "unknown")];
        let reply = site.post("/oauth/revoke", &token, &presenting(&text)).await;
        reply.status
    };
    assert_eq!(revoke(&keys).await, 200);
    keys.add_key();
    assert_eq!(revoke(&keys).await, 200);

    let started = unix_time();
    for _ in 0..20 {
        assert_eq!(revoke(&site.provider.issuer).await, 401);
    }
    let periods = (unix_time() - started) as usize / 5 + 2;
    assert!(keys.key_fetches() <= 2 + periods);
    keys.set_down(true);
    assert_ne!(revoke(&site.provider.issuer).await, 200);
    assert_eq!(revoke(&keys).await, 200);
}

#[tokio::test]
async fn keys_that_cannot_be_fetched_are_an_outage() {
    let (site, keys) = site().await;
    let code = code_of(&site, "reports").await;
    keys.set_down(true);
    let redeem = async || {
        let text = assertion(&keys, "reports", json!({}));
        site.redeem(&code, &presenting(&text)).await
    };
    assert_eq!(redeem().await.text("error"), "temporarily_unavailable");
    keys.set_down(false);
    eventually("the code works", async || redeem().await.status == 200).await;
}

#[tokio::test]
async fn a_document_says_how_its_client_authenticates_and_a_grant_keeps_that() {
    let certificate = Certificate::new();
    let keys = Issuer::start().await;
    let key_set = keys.key_set();
    let elsewhere = format!("{}/jwks", keys.url());
    let document = async move |headers: http::HeaderMap, uri: http::Uri| {
        let site = format!("https://{}", headers["host"].to_str().unwrap());
        let mut document = json!({
            "client_id": format!("{site}{uri}"),
            "client_name": "Editor",
            "redirect_uris": [REDIRECT],
            "token_endpoint_auth_method": "private_key_jwt",
        });
        match uri.path() {
            "/jwks" => document = key_set,
            "/inline" => document["jwks"] = key_set,
            "/elsewhere" => document["jwks_uri"] = elsewhere.into(),
            _ => document["jwks_uri"] = format!("{site}/jwks").into(),
        }
        if uri == "/either" {
            document["token_endpoint_auth_methods_supported"] = json!(["none", "private_key_jwt"]);
        }
        Json(document)
    };
    let host = certificate.serve(axum::Router::new().fallback(document));
    let host = host.await;
    let name = &host.url["https://".len()..];
    let hosts = format!("client_document_hosts = ['{name}']");
    let site = Site::start_with(Upstream::route, "", &hosts, &certificate.pem()).await;

    for path in ["/strict", "/inline", "/either"] {
        let id = format!("{}{path}", host.url);
        let public = [("client_id", id.as_str())];
        let bare = site.redeem(&code_of(&site, &id).await, &public).await;
        let expected = if path == "/either" { 200 } else { 401 };
        assert_eq!(bare.status, expected, "{path}: {bare:?}");

        let code = code_of(&site, &id).await;
        let forged = assertion(&site.provider.issuer, &id, json!({}));
        assert_eq!(site.redeem(&code, &presenting(&forged)).await.status, 401);
        let text = assertion(&keys, &id, json!({}));
        let [_, refresh] = site.redeem(&code, &presenting(&text)).await.pair();
        assert_eq!(site.refresh(&refresh, &public).await.status, 401, "{path}");
    }

    // Keys at a host that is not listed are not fetched, so this client signs in as an unknown one.
    let id = format!("{}/elsewhere", host.url);
    let text = assertion(&keys, &id, json!({}));
    let code = code_of(&site, &id).await;
    let [access, _] = site.redeem(&code, &presenting(&text)).await.pair();
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("x-auth-client"), "");
    // The one fetch is the test's own.
    assert_eq!(keys.key_fetches(), 1);
}

#[tokio::test]
async fn a_mistake_in_a_clients_keys_is_named() {
    let site = Site::start("", "", "").await;
    let folder = Folder::new();
    folder.write("client.secret", "hush");
    let keys = site.provider.issuer.key_set();
    folder.write(
        "keys.json",
        format!("\u{feff}{keys:#}").replace('\n', "\r\n"),
    );
    for (lines, cause) in [
        ("jwks_file = 'keys.json'", ""),
        ("jwks_file = 'client.secret'", "no usable key"),
        ("jwks_url = 'http://app.example.com/keys'", "must look like"),
        (
            "jwks_file = 'keys.json'\nsecret_file = 'client.secret'",
            "in one way",
        ),
        ("", "a secret or keys"),
    ] {
        let config = site.gateway.folder.read("seatgate.toml");
        let client = format!("\n[[sign_in.client]]\nid = 'reports'\n{lines}");
        folder.write("seatgate.toml", config + &client);
        let output = folder.run(&["check"]).await;
        assert_eq!(output.status == Some(0), cause.is_empty(), "{output:?}");
        assert!(output.stderr.contains(cause), "{output:?}");
        assert!(!output.stderr.contains("hush"), "{output:?}");
    }
}
