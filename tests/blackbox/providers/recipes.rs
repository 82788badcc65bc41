//! Each recipe's configuration as the docs give it, with tokens as the provider's own documents show them.

use serde_json::{Value, json};

use super::stand_in::Provider;
use crate::support::*;

const URL: &str = "https://mcp.example.com/mcp";

/// The route of the page's first block, followed by the `nth` block under `heading`.
fn recipe(heading: &str, nth: usize, upstream: &Upstream) -> String {
    let page = include_str!("../../../docs/providers.md");
    let block = |text: &'static str, nth| {
        text.split("```toml\n")
            .nth(nth + 1)
            .unwrap()
            .split_once("```")
            .unwrap()
            .0
    };
    let section = page.split_once(&format!("\n## {heading}\n")).unwrap().1;
    block(page, 0).replace("http://127.0.0.1:3001/mcp", &upstream.url()) + block(section, nth)
}

/// The recipe's issuer stays as it is written, and is looked up at the stand-in.
async fn start(heading: &str, announced: Value) -> (Gateway, Upstream, impl Fn(Value) -> String) {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let config = recipe(heading, 0, &upstream);
    let name = config
        .split_once("\nissuer = \"")
        .unwrap()
        .1
        .split_once('"')
        .unwrap()
        .0
        .to_owned();
    issuer.announce(json!({"issuer": name}));
    issuer.announce(announced);
    let lines: Vec<&str> = config
        .lines()
        .filter(|line| !line.starts_with("discovery_url"))
        .collect();
    let gateway = Gateway::start(&format!(
        "{}\ndiscovery_url = \"{}\"",
        lines.join("\n"),
        issuer.url()
    ))
    .await;
    let sign = move |mut claims: Value| {
        claims["iss"] = name.clone().into();
        issuer.token_with("someone", URL, claims)
    };
    (gateway, upstream, sign)
}

#[tokio::test]
async fn each_issuers_recipe_admits_its_own_and_refuses_a_stranger() {
    let zitadel_roles = "urn:zitadel:iam:org:project:roles";
    for (heading, claims, user, stranger, refusal) in [
        (
            "Entra ID",
            json!({"aud": "APPLICATION-ID", "oid": "0-1", "tid": "t", "azp": "c", "scp": "mcp.access", "ver": "2.0"}),
            "0-1",
            json!({"scp": "other"}),
            "insufficient-scope",
        ),
        (
            "Auth0",
            json!({"sub": "auth0|1", "aud": [URL, "https://TENANT.auth0.com/userinfo"], "permissions": ["mcp:access"]}),
            "auth0|1",
            json!({"permissions": []}),
            "not-admitted",
        ),
        (
            "Okta",
            json!({"sub": "ada@example.com", "uid": "00u1", "cid": "0oa1", "scp": ["mcp", "offline_access"]}),
            "00u1",
            json!({"scp": ["openid"]}),
            "insufficient-scope",
        ),
        (
            "Zitadel",
            json!({"sub": "2710", "aud": ["CLIENT-ID", "PROJECT-ID"], "client_id": "CLIENT-ID", zitadel_roles: {"mcp": {"1": "example.com"}}}),
            "2710",
            json!({zitadel_roles: null}),
            "not-admitted",
        ),
        (
            "Google",
            json!({"sub": "1076", "aud": "CLIENT-ID", "azp": "CLIENT-ID", "hd": "example.com", "email": "ada@example.com", "email_verified": true, "at_hash": "x", "nonce": "n"}),
            "ada@example.com",
            json!({"sub": "1077", "hd": null, "email": "eve@example.net"}),
            "not-admitted",
        ),
        (
            "Cognito",
            json!({"aud": null, "client_id": "CLIENT-ID", "token_use": "access", "username": "ada", "scope": "openid", "cognito:groups": ["mcp"]}),
            "ada",
            json!({"client_id": "another", "aud": "CLIENT-ID"}),
            "wrong-audience",
        ),
        (
            "GitHub Actions",
            json!({"sub": "repo:acme/app:ref:refs/heads/main", "repository_owner_id": "65", "ref": "refs/heads/main"}),
            "repo:acme/app:ref:refs/heads/main",
            json!({"repository_owner_id": "66"}),
            "not-admitted",
        ),
    ] {
        let (gateway, upstream, sign) = start(heading, json!({})).await;
        let mut changed = claims.clone();
        changed
            .as_object_mut()
            .unwrap()
            .extend(stranger.as_object().unwrap().clone());
        assert_eq!(
            (
                gateway.ping(&sign(changed)).await.verdict().1,
                upstream.count()
            ),
            (refusal, 0),
            "{heading}"
        );
        assert_eq!(
            gateway.ping(&sign(claims)).await.verdict(),
            SERVED,
            "{heading}"
        );
        assert_eq!(upstream.last().header("x-auth-user"), user);
    }
}

#[tokio::test]
async fn ad_fs_signs_access_tokens_under_another_name_than_clients_discover() {
    let trust = "http://adfs.example.com/adfs/services/trust";
    let (gateway, upstream, sign) = start(
        "AD FS",
        json!({"issuer": "https://adfs.example.com/adfs", "access_token_issuer": trust}),
    )
    .await;
    let claims = json!({"sub": null, "upn": "ada@example.com", "primarysid": "S-1-5-21-1", "appid": "c", "scp": "openid", "group": ["Domain Users", "eng"]});
    assert_eq!(gateway.ping(&sign(claims)).await.verdict(), SERVED);
    assert_eq!(
        upstream.last().header("x-auth-groups"),
        "Domain%20Users,eng"
    );
    let metadata = send(http().get(format!(
        "{}/.well-known/oauth-protected-resource/mcp",
        gateway.url
    )))
    .await;
    assert_eq!(
        metadata.json()["authorization_servers"],
        json!(["https://adfs.example.com/adfs"])
    );
}

#[tokio::test]
async fn entras_step_up_names_whole_scope_uris_and_no_role() {
    let (gateway, _upstream, sign) = start("Entra ID", json!({})).await;
    let token = sign(
        json!({"aud": "APPLICATION-ID", "oid": "0-1", "scp": "notes.read profile", "roles": ["Admin"]}),
    );
    let reply = gateway.ping(&token).await;
    let expected = format!(r#"scope="{URL}/mcp.access {URL}/notes.read profile""#);
    assert!(
        reply.header("www-authenticate").ends_with(&expected) && !reply.text.contains("Admin"),
        "{reply:?}"
    );
}

#[tokio::test]
async fn oktas_challenge_names_a_scope() {
    let (gateway, ..) = start("Okta", json!({})).await;
    assert!(
        send(post(&gateway.mcp(), ""))
            .await
            .header("www-authenticate")
            .ends_with(r#"scope="mcp""#)
    );
}

#[tokio::test]
async fn the_kubernetes_recipe_never_calls_a_public_issuer() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let certificate = Certificate::new();
    let keys = issuer.key_set();
    let answer = async move |headers: http::HeaderMap| {
        assert_eq!(headers["authorization"], "Bearer pod");
        axum::Json(keys)
    };
    let api_server = certificate
        .serve(axum::Router::new().route("/openid/v1/jwks", axum::routing::get(answer)))
        .await;
    let (closed, _kept) = dead_port();
    let eks = format!("https://{closed}/id/0123");
    let config = recipe("Kubernetes service accounts", 0, &upstream)
        .replace("https://kubernetes.default.svc.cluster.local", &eks)
        .replace("https://kubernetes.default.svc", &api_server.url)
        .replace("/var/run/secrets/kubernetes.io/serviceaccount/", "");
    let folder = Folder::with_config(&config);
    folder.write("ca.crt", certificate.pem());
    folder.write("token", "pod");
    let claims = json!({"iss": eks, "aud": [URL], "kubernetes.io": {"namespace": "agents"}});
    let token = issuer.token_with("system:serviceaccount:agents:ci", URL, claims);
    assert_eq!(folder.serve().await.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn the_recipes_for_forges_and_a_local_token_admit_whom_they_name() {
    let forge = Provider::start().await;
    let upstream = Upstream::start().await;
    let gitlab = recipe("GitLab and GitHub", 0, &upstream)
        .replace("https://gitlab.example.com", &forge.url("/gitlab"));
    let github = format!(
        "{}url = \"{}\"",
        recipe("GitLab and GitHub", 1, &upstream),
        forge.url("/api/v3")
    );
    for (config, prefix) in [(gitlab, "glpat-"), (github, "ghp_")] {
        let gateway = Gateway::start(&config).await;
        forge.issue(
            &format!("{prefix}in"),
            "octocat",
            json!({"groups": ["acme/agents"]}),
        );
        forge.issue(&format!("{prefix}out"), "eve", json!({"id": 7}));
        assert_eq!(gateway.ping(&format!("{prefix}in")).await.verdict(), SERVED);
        assert_eq!(
            gateway.ping(&format!("{prefix}out")).await.verdict(),
            super::NOT_ADMITTED
        );
    }
    let folder = Folder::with_config(&recipe("A local bearer token", 0, &upstream));
    folder.write("local.token", "0123456789abcdef\n");
    assert_eq!(
        folder
            .serve()
            .await
            .ping("0123456789abcdef")
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(
        (
            upstream.count(),
            upstream.last().header("x-auth-user").as_str()
        ),
        (3, "me")
    );
}
