use std::os::unix::fs::PermissionsExt;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::timeout;
use url::Url;

use super::peer::{Peer, request, seated_gateway};
use super::provider::{Form, Provider};
use crate::support::{Folder, Output, PATIENCE, http, send};

/// Runs `login`, and comes back to its redirect URI with the right state and `query`, after a visit
/// with the wrong state. Returns the authorization request too.
async fn sign_in(provider: &Provider, folder: &Folder, query: &[(&str, &str)]) -> (Output, Form) {
    sign_in_with(provider, folder, query, &[]).await
}

pub async fn sign_in_with(
    provider: &Provider,
    folder: &Folder,
    query: &[(&str, &str)],
    flags: &[&str],
) -> (Output, Form) {
    let flow = async {
        let args = [
            "login",
            &provider.server.url(),
            "--client-id",
            "cli",
            "--no-browser",
        ];
        let mut child = folder.command(&args).args(flags).spawn().unwrap();
        let mut prompt = BufReader::new(child.stderr.take().unwrap());
        let mut stderr = String::new();
        while !stderr.contains("/auth?") {
            assert!(prompt.read_line(&mut stderr).await.unwrap() > 0, "{stderr}");
        }
        let asked: Form = Url::parse(stderr.lines().last().unwrap())
            .unwrap()
            .query_pairs()
            .into_owned()
            .collect();
        let back = |state: &str| {
            http()
                .get(&asked["redirect_uri"])
                .query(&[("state", state)])
        };
        assert_eq!(
            send(back("forged").query(&[("code", "forged")]))
                .await
                .status,
            400
        );
        assert_eq!(send(back(&asked["state"]).query(query)).await.status, 200);
        prompt.read_to_string(&mut stderr).await.unwrap();
        let done = child.wait_with_output().await.unwrap();
        (
            Output {
                status: done.status.code(),
                stdout: String::from_utf8(done.stdout).unwrap(),
                stderr,
            },
            asked,
        )
    };
    timeout(PATIENCE, flow).await.unwrap()
}

async fn by_device(provider: &Provider, folder: &Folder, flags: &[&str]) -> Output {
    folder
        .run(
            &[
                &[
                    "login",
                    &provider.server.url(),
                    "--client-id",
                    "cli",
                    "--device",
                ],
                flags,
            ]
            .concat(),
        )
        .await
}

#[tokio::test]
async fn the_browser_flow_uses_pkce_and_the_resource_and_stores_a_private_file_for_connect() {
    let provider = Provider::start().await;
    let folder = Folder::new();
    let (done, asked) = sign_in(
        &provider,
        &folder,
        &[("code", "c"), ("iss", &provider.issuer)],
    )
    .await;
    assert!(
        done.status == Some(0) && done.stdout.contains("as alice"),
        "{done:?}"
    );
    assert!(
        !format!("{done:?}").contains("access-1") && !format!("{done:?}").contains("refresh-1")
    );

    let exchange = provider.state().forms.remove(0);
    let url = provider.server.url();
    assert_eq!([&asked["resource"], &exchange["resource"]], [&url, &url]);
    assert_eq!(
        [
            &asked["scope"],
            &asked["code_challenge_method"],
            &exchange["code"]
        ],
        ["openid offline_access mcp:tools", "S256", "c"]
    );
    assert_eq!(
        asked["code_challenge"],
        URL_SAFE_NO_PAD.encode(digest(&SHA256, exchange["code_verifier"].as_bytes()))
    );
    assert!(asked["redirect_uri"].starts_with("http://127.0.0.1:"));

    let path = provider.login_path(&folder);
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o600, 0o700));
    let mut peer = Peer::start(&mut folder.command(&["connect", &url]));
    assert_eq!(
        peer.ask(request(1, "ping", json!({}))).await["result"],
        json!({})
    );
}

#[tokio::test]
async fn a_denial_or_a_redirect_from_another_issuer_stores_nothing_and_spends_no_code() {
    let provider = Provider::start().await;
    let folder = Folder::new();
    provider.state().discovery["authorization_response_iss_parameter_supported"] = true.into();
    for (query, text) in [
        (
            &[("error", "access_denied"), ("iss", &provider.issuer)][..],
            "refused: access_denied",
        ),
        (
            &[("code", "c"), ("iss", "https://other.invalid")],
            "did not come from",
        ),
        (&[("code", "c")], "did not come from"),
    ] {
        let (done, _) = sign_in(&provider, &folder, query).await;
        assert!(
            done.status == Some(1) && done.stderr.contains(text),
            "{done:?}"
        );
    }
    assert!(provider.state().forms.is_empty() && !provider.login_path(&folder).exists());
}

#[tokio::test]
async fn the_device_flow_shows_the_code_and_polls_until_it_is_entered() {
    let provider = Provider::start().await;
    let folder = Folder::new();
    let done = by_device(
        &provider,
        &folder,
        &["--scope", "api://a/b", "--resource", "api://a"],
    )
    .await;
    assert!(
        done.status == Some(0) && done.stderr.contains("/enter") && done.stderr.contains("AB CD"),
        "{done:?}"
    );
    let forms = provider.state().forms.clone();
    assert_eq!((forms.len(), forms[0]["scope"].as_str()), (3, "api://a/b"));
    assert!(forms.iter().all(|form| form["resource"] == "api://a"));
    assert!(folder.read(&provider.login_file()).contains("refresh-1"));
}

#[tokio::test]
async fn a_token_that_the_gateway_refuses_does_not_replace_the_stored_login() {
    let provider = Provider::start().await;
    let folder = Folder::new();
    folder.write(&provider.login_file(), "earlier");
    provider.state().admits = false;
    let (done, _) = sign_in(&provider, &folder, &[("code", "c")]).await;
    assert!(
        done.status == Some(1) && done.stderr.contains("not admitted"),
        "{done:?}"
    );
    assert_eq!(folder.read(&provider.login_file()), "earlier");
}

#[tokio::test]
async fn metadata_that_could_misdirect_a_token_stops_the_login() {
    for (key, value, text) in [
        (
            "resource",
            json!("https://other.invalid/mcp"),
            "calls itself https://other.invalid/mcp",
        ),
        (
            "authorization_servers",
            json!(["http://auth.invalid"]),
            "use https",
        ),
        (
            "issuer",
            json!("https://other.invalid"),
            "calls itself https://other.invalid",
        ),
        (
            "token_endpoint",
            json!("http://auth.invalid/token"),
            "use https",
        ),
        (
            "authorization_endpoint",
            json!("file:///etc/passwd"),
            "not a web address",
        ),
        ("code_challenge_methods_supported", json!(["plain"]), "PKCE"),
    ] {
        let provider = Provider::start().await;
        {
            let state = &mut *provider.state();
            let document = if state.resource.get(key).is_some() {
                &mut state.resource
            } else {
                &mut state.discovery
            };
            document[key] = value;
        }
        let done = Folder::new()
            .run(&[
                "login",
                &provider.server.url(),
                "--client-id",
                "cli",
                "--no-browser",
            ])
            .await;
        assert!(
            done.status == Some(1) && done.stderr.contains(text),
            "{key}: {done:?}"
        );
    }
}

#[tokio::test]
async fn among_several_providers_the_user_chooses() {
    let provider = Provider::start().await;
    let other = Provider::start().await;
    let folder = Folder::new();
    provider.state().resource["authorization_servers"] = json!([other.issuer, provider.issuer]);
    let done = by_device(&provider, &folder, &[]).await;
    assert!(
        done.status == Some(2) && done.stderr.contains("--issuer"),
        "{done:?}"
    );
    assert_eq!(
        by_device(&provider, &folder, &["--issuer", &provider.issuer])
            .await
            .status,
        Some(0)
    );
    assert!(other.state().forms.is_empty());
}

#[tokio::test]
async fn a_route_for_seats_alone_points_to_the_token_file() {
    let (gateway, _upstream) = seated_gateway().await;
    let done = gateway
        .folder
        .run(&["login", &gateway.mcp(), "--client-id", "cli"])
        .await;
    assert!(
        done.status == Some(1) && done.stderr.contains("--token-file"),
        "{done:?}"
    );
}
