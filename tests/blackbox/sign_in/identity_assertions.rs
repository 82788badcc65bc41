//! The `jwt-bearer` grant with a provider's identity assertion (ID-JAG).

use serde_json::Value;

use super::client_assertions::fresh_claims;
use super::*;

const ID_JAG: &str = "oauth-id-jag+jwt";
const ON: &str = "identity_assertions = true";
const CLIENTS: &str = "[[sign_in.client]]\nid = 'editor'\nsecret_file = 'client.secret'\n\
                       [[sign_in.client]]\nid = 'public'\nredirects = ['http://127.0.0.1/']\n";

fn signed(issuer: &Issuer, kind: &str, changes: Value) -> String {
    let usual = json!({
        "preferred_username": "alice",
        "client_id": "editor",
        "resource": RESOURCE,
        "scope": "mcp read-only",
    });
    issuer.typed_token(kind, "id-alice", PUBLIC, fresh_claims(usual, changes))
}

impl Site {
    fn id_jag(&self, changes: Value) -> String {
        signed(&self.provider.issuer, ID_JAG, changes)
    }

    async fn present(&self, assertion: &str, changes: Changes<'_>) -> Reply {
        let usual = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
            ("assertion", assertion),
        ];
        let client = [("client_id", "editor"), ("client_secret", "hush")];
        let changes = [&client, changes].concat();
        self.post("/oauth/token", &usual, &changes).await
    }
}

#[tokio::test]
async fn an_assertion_gets_one_token_for_its_person_and_client() {
    let site = Site::start("", ON, CLIENTS).await;
    let metadata = send(http().get(site.url("/.well-known/oauth-authorization-server"))).await;
    assert_eq!(
        metadata.json()["authorization_grant_profiles_supported"],
        json!(["urn:ietf:params:oauth:grant-profile:id-jag"])
    );
    let assertion = site.id_jag(json!({"groups": ["staff"]}));
    let reply = site.present(&assertion, &[]).await;
    assert!(reply.json()["refresh_token"].is_null());
    assert_eq!(reply.text("scope"), "mcp read-only");
    let token = reply.text("access_token");
    assert_eq!(site.gateway.ping(&token).await.verdict(), SERVED);
    let stamped = ["user", "subject", "client"]
        .map(|name| site.upstream.last().header(&format!("x-auth-{name}")));
    assert_eq!(stamped, ["alice", "id-alice", "editor"]);
    let again = site.present(&assertion, &[]).await;
    assert_eq!(again.text("error"), "invalid_grant");

    // An assertion is no access token, even one that names the route as its audience.
    let misused = site.id_jag(json!({"aud": RESOURCE}));
    assert_eq!(site.refusal(&misused).await, "invalid-token");

    site.gateway.folder.run(&["user", "block", "alice"]).await;
    eventually("the token ends", async || {
        site.gateway.ping(&token).await.verdict() == (403, "user-blocked")
    })
    .await;
    let blocked = site.present(&site.id_jag(json!({})), &[]).await;
    assert_eq!(blocked.text("error"), "invalid_grant");
}

#[tokio::test]
async fn each_fault_gets_its_error() {
    let oidc = format!("{ON}\nallow_users = ['alice']");
    let site = Site::start("required_scopes = ['mcp']", &oidc, CLIENTS).await;
    let issuer = &site.provider.issuer;
    let stranger = Issuer::start().await;
    let mut not_granted = [
        json!({"aud": RESOURCE}),
        json!({"aud": [PUBLIC, "https://other.example.com"]}),
        json!({"client_id": "public"}),
        json!({"client_id": null}),
        json!({"resource": null}),
        json!({"exp": unix_time() - 1}),
        json!({"jti": null}),
        json!({"sub": null}),
        json!({"preferred_username": "mallory"}),
        json!({"cnf": {"jkt": "a"}}),
        json!({"act": {"sub": "agent"}}),
    ]
    .map(|changes| site.id_jag(changes))
    .to_vec();
    not_granted.push(signed(issuer, "JWT", json!({})));
    not_granted.push(signed(issuer, "at+jwt", json!({})));
    not_granted.push(signed(&stranger, ID_JAG, json!({})));
    not_granted.push(signed(&stranger, ID_JAG, json!({"iss": issuer.url()})));
    for (number, assertion) in not_granted.iter().enumerate() {
        let reply = site.present(assertion, &[]).await;
        let error = (reply.status, reply.text("error"));
        assert_eq!(error, (400, "invalid_grant".into()), "{number}");
    }
    assert_eq!(stranger.key_fetches(), 0);

    let other = "https://mcp.example.com/other";
    let public = [("client_id", "public"), ("client_secret", "")];
    for (claims, changes, error) in [
        (json!({"resource": other}), &[][..], "invalid_target"),
        (json!({}), &[("resource", other)], "invalid_target"),
        (json!({"scope": "read-only"}), &[], "invalid_scope"),
        (json!({}), &[("scope", "admin")], "invalid_scope"),
        (json!({}), &[("client_secret", "wrong")], "invalid_client"),
        (json!({"client_id": "public"}), &public, "invalid_client"),
        (json!({}), &[("assertion", "")], "invalid_request"),
    ] {
        let reply = site.present(&site.id_jag(claims), changes).await;
        assert_eq!(reply.text("error"), error, "{changes:?}");
    }
    let listed = site.id_jag(json!({"resource": [other, RESOURCE], "aud": [PUBLIC]}));
    assert_eq!(site.present(&listed, &[]).await.status, 200);
}

#[tokio::test]
async fn a_client_can_narrow_its_scopes_but_neither_gain_one_nor_shed_a_denial() {
    let rules = "[[route.rule]]\neffect = 'allow'\n\
                 [[route.rule]]\neffect = 'deny'\ntools = ['write']\nscopes = ['read-only']\n";
    let site = Site::start(rules, ON, CLIENTS).await;
    let asked = [("scope", "mcp admin")];
    let reply = site.present(&site.id_jag(json!({})), &asked).await;
    assert_eq!(reply.text("scope"), "mcp");
    let token = reply.text("access_token");
    for tool in ["write", "read"] {
        site.gateway.call(&token, tool_call(tool, json!({}))).await;
        assert_eq!(site.upstream.count(), usize::from(tool == "read"));
    }
}

#[tokio::test]
async fn only_an_issuer_that_is_marked_has_its_assertions_accepted() {
    let site = Site::start("", "", CLIENTS).await;
    let reply = site.present(&site.id_jag(json!({})), &[]).await;
    assert_eq!(reply.text("error"), "unsupported_grant_type");

    let second = Issuer::start().await;
    let table = format!(
        "[[oidc]]\nname = 'second'\nissuer = '{}'\nuser_prefix = 'second:'\n{ON}\n",
        second.url()
    );
    let first = format!("{table}[sign_in]\nsource = 'oidc'");
    site.reconfigure("[sign_in]", &first).await;
    let reply = site.present(&site.id_jag(json!({})), &[]).await;
    assert_eq!(reply.text("error"), "invalid_grant");
    let reply = site.present(&signed(&second, ID_JAG, json!({})), &[]).await;
    site.gateway.ping(&reply.text("access_token")).await;
    assert_eq!(site.upstream.last().header("x-auth-user"), "second:alice");

    let alone = Folder::with_config(&(site.upstream.route() + &table));
    let checked = alone.run(&["check"]).await;
    assert!(checked.stderr.contains("add [sign_in]"), "{checked:?}");
}

#[tokio::test]
async fn a_token_ends_when_its_source_gets_another_issuer() {
    let site = Site::start("", ON, CLIENTS).await;
    let reply = site.present(&site.id_jag(json!({})), &[]).await;
    let token = reply.text("access_token");
    let stream = crate::agents::listen(&site.gateway, &token).await;

    let next = Provider::start().await;
    let [from, to] = [&site.provider, &next].map(|provider| provider.issuer.table());
    site.reconfigure(&from, &to).await;

    assert_eq!(site.refusal(&token).await, "invalid-token");
    ended(stream).await;
}

#[tokio::test]
async fn a_revocation_succeeds_only_where_it_ends_the_token() {
    let site = Site::start("", ON, CLIENTS).await;
    let reply = site.present(&site.id_jag(json!({})), &[]).await;
    let token = reply.text("access_token");
    let form = [("token", token.as_str())];
    let reply = site.post("/oauth/revoke", &form, &[]).await;
    assert_eq!(reply.text("error"), "unsupported_token_type");

    site.reconfigure("[sign_in]", "[agents]\n[sign_in]").await;
    assert_eq!(site.post("/oauth/revoke", &form, &[]).await.status, 200);
    assert_eq!(site.refusal(&token).await, "revoked-token");
}
