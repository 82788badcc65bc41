//! Memory Core's variables in place of a file.

use serde_json::json;
use tokio::process::Command;

use super::stand_in::{Provider, SECRET};
use super::*;
use crate::support::*;

const PUBLIC: &str = "https://mcp.invalid/mc";
const CLIENT: [(&str, &str); 3] = [
    ("NEO_OAUTH_CLIENT_ID", "gateway"),
    ("NEO_OAUTH_CLIENT_SECRET", SECRET),
    ("NEO_PUBLIC_URL", PUBLIC),
];

fn command(
    folder: &Folder,
    name: &str,
    upstream: &Upstream,
    variables: &[(&str, &str)],
) -> Command {
    let mut command = folder.command(&[name]);
    command
        .env("SEATGATE_UPSTREAM", upstream.url())
        .env("SEATGATE_LISTEN", "127.0.0.1:0");
    command.envs(variables.iter().copied());
    command
}

async fn serve_with(folder: Folder, variables: &[(&str, &str)]) -> (Gateway, Upstream) {
    let upstream = Upstream::start().await;
    (
        folder
            .start(&mut command(&folder, "serve", &upstream, variables))
            .await,
        upstream,
    )
}

#[tokio::test]
async fn the_documented_oidc_set_up_works_with_its_final_slash() {
    let keycloak = Provider::start().await;
    let signer = Issuer::start().await;
    let issuer = keycloak.url("/realms/neo");
    let with_slash = format!("{issuer}/");
    let variables = [
        &CLIENT[..],
        &[
            ("NEO_AUTH_ISSUER_URL", &with_slash),
            ("NEO_MCP_ALLOWED_HOSTS", "a, mc-server"),
        ],
    ];
    let (gateway, upstream) = serve_with(Folder::new(), &variables.concat()).await;
    for (audience, verdict) in [
        (PUBLIC, SERVED),
        ("https://mcp.invalid/mc/mcp", SERVED),
        ("https://mcp.invalid/", (401, "wrong-audience")),
    ] {
        let token = signer.token_with("alice", audience, json!({"iss": issuer}));
        keycloak.issue(
            &token,
            "alice",
            json!({"iss": issuer, "aud": ["account", audience]}),
        );
        let request = post(&gateway.mcp(), rpc("ping", json!({})))
            .header("host", "mc-server")
            .bearer_auth(token);
        assert_eq!(send(request).await.verdict(), verdict, "{audience}");
    }
    assert_eq!(
        (
            upstream.count(),
            upstream.last().header("x-preferred-username").as_str()
        ),
        (2, "alice")
    );
    let metadata = send(http().get(format!(
        "{}/.well-known/oauth-protected-resource/mc/mcp",
        gateway.url
    )))
    .await;
    assert_eq!(metadata.json()["authorization_servers"], json!([issuer]));
}

#[tokio::test]
async fn keycloak_is_found_by_host_port_and_realm() {
    let keycloak = Provider::start().await;
    keycloak.issue("opaque", "alice", json!({"aud": PUBLIC}));
    let url = keycloak.url("");
    let place = [
        ("NEO_AUTH_HOST", "127.0.0.1"),
        ("NEO_AUTH_PORT", url.rsplit(':').next().unwrap()),
        ("NEO_AUTH_REALM", "form"),
    ];
    let (gateway, _upstream) = serve_with(Folder::new(), &[CLIENT, place].concat()).await;
    assert_eq!(gateway.ping("opaque").await.verdict(), SERVED);
}

#[tokio::test]
async fn both_pat_modes_keep_their_allowlist_and_name_what_is_ignored() {
    let forge = Provider::start().await;
    forge.issue("alices", "alice", json!({}));
    forge.issue("eves", "eve", json!({}));
    for (mode, variable, path) in [
        ("gitlab-pat", "NEO_AUTH_GITLAB_API_BASE_URL", "/gitlab"),
        ("github-pat", "NEO_AUTH_GITHUB_API_BASE_URL", "/api/v3"),
    ] {
        let variables = [
            ("NEO_AUTH_MODE", mode),
            (variable, &forge.url(path)),
            ("NEO_AUTH_ALLOWED_USERS", "bob, alice"),
            ("NEO_AUTH_PAT_CACHE_TTL_SECONDS", "60"),
            ("NEO_AUTH_PAT_DISK_CACHE_PATH", "cache"),
        ];
        let (gateway, upstream) = serve_with(Folder::new(), &variables).await;
        assert_eq!(
            (gateway.ping("eves").await.verdict(), upstream.count()),
            (NOT_ADMITTED, 0)
        );
        assert_eq!(gateway.ping("alices").await.verdict(), SERVED);
        gateway.event("NEO_AUTH_PAT_DISK_CACHE_PATH").await;
    }
}

#[tokio::test]
async fn memory_cores_seat_registry_and_local_token_work_unchanged() {
    let token = "A".repeat(43);
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, token.as_bytes());
    let hash: String = digest
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    let row = json!({"tokenHash": hash, "agentIdentityNodeId": "AGENT_IDENTITY:@ada", "mintedAt": "2026-01-01T00:00:00.000Z"});
    let registry =
        json!({"planeId": "prod", "generation": 1, "rows": [row], "previousGenerationHashes": []});
    for (variables, user) in [
        (
            [("NEO_AUTH_MODE", "seat-token"), ("NEO_PLANE_ID", "prod")],
            "ada",
        ),
        (
            [
                ("NEO_AUTH_MODE", "local-bearer"),
                ("NEO_AUTH_LOCAL_BEARER_TOKEN", &token),
            ],
            "local",
        ),
    ] {
        let folder = Folder::new();
        folder.write(
            ".neo-ai-data/seat-tokens/registry.json",
            registry.to_string(),
        );
        let (gateway, upstream) = serve_with(folder, &variables).await;
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED, "{user}");
        assert_eq!(upstream.last().header("x-preferred-username"), user);
    }
}

#[tokio::test]
async fn tenants_are_kept_apart_unless_a_variable_says_otherwise() {
    let token = "A".repeat(43);
    let local = [
        ("NEO_AUTH_MODE", "local-bearer"),
        ("NEO_AUTH_LOCAL_BEARER_TOKEN", token.as_str()),
    ];
    for (variable, served) in [
        (("SEATGATE_TENANTS", ""), 0),
        (("SEATGATE_TRUST_TOOLS", "new_tool, get_node"), 1),
        (("SEATGATE_TENANTS", "shared"), 2),
    ] {
        let (gateway, upstream) = serve_with(Folder::new(), &[local[0], local[1], variable]).await;
        for tool in ["get_node", "search_nodes"] {
            gateway.call(&token, tool_call(tool, json!({}))).await;
        }
        assert_eq!(upstream.count(), served, "{variable:?}");
    }
}

#[tokio::test]
async fn a_setting_whose_loss_would_admit_more_callers_is_an_error() {
    let upstream = Upstream::start().await;
    let pin = "NEO_AUTH_PIN_FIRST_PROVIDER_SUBJECT";
    for (variables, named) in [
        (
            &[("NEO_AUTH_TRUST_PROXY_IDENTITY", "true")][..],
            "NEO_AUTH_ISSUER_URL",
        ),
        (&[("NEO_AUTH_MODE", "none")], "seat-token"),
        (&[("SEATGATE_TENANTS", "team")], "SEATGATE_TENANTS"),
        (
            &[
                ("NEO_AUTH_MODE", "github-pat"),
                ("NEO_AUTH_PROVIDER_BOOTSTRAP_PAT", "ghp_secret"),
            ],
            pin,
        ),
        (&[("NEO_AUTH_MODE", "gitlab-pat"), (pin, "YES")], pin),
        (&[("NEO_AUTH_MODE", "gitlab-pat")], "NEO_AUTH_ALLOWED_USERS"),
        (
            &[
                ("NEO_AUTH_MODE", "seat-token"),
                ("NEO_AUTH_ALLOWED_USERS", "ada"),
            ],
            "NEO_AUTH_ALLOWED_USERS",
        ),
    ] {
        let output = output(
            &mut command(&Folder::new(), "check", &upstream, variables),
            "",
        )
        .await;
        assert!(
            output.status == Some(2) && output.stderr.contains(named),
            "{output:?}"
        );
        assert!(!output.stderr.contains("ghp_secret"));
    }
}

#[tokio::test]
async fn an_allowed_user_with_an_id_is_that_account_under_any_login() {
    let forge = Provider::start().await;
    forge.issue("renamed", "alice-2", json!({"id": 42}));
    forge.issue("new-holder", "alice", json!({"id": 420}));
    forge.issue("seeded-and-listed", "neo-gpt", json!({"id": 7}));
    forge.issue("renamed-to-seeded", "tobiu", json!({"id": 8}));
    for (mode, variable, path) in [
        ("gitlab-pat", "NEO_AUTH_GITLAB_API_BASE_URL", "/gitlab"),
        ("github-pat", "NEO_AUTH_GITHUB_API_BASE_URL", "/api/v3"),
    ] {
        let variables = [
            ("NEO_AUTH_MODE", mode),
            (variable, &forge.url(path)),
            ("NEO_AUTH_ALLOWED_USERS", "alice:42, neo-gpt:7, bob:8"),
        ];
        let (gateway, upstream) = serve_with(Folder::new(), &variables).await;
        assert_eq!(gateway.ping("new-holder").await.verdict(), NOT_ADMITTED);
        assert_eq!(
            gateway.ping("renamed-to-seeded").await.verdict().1,
            "unusable-identity"
        );
        assert_eq!(upstream.count(), 0);
        assert_eq!(gateway.ping("renamed").await.verdict(), SERVED);
        assert_eq!(gateway.ping("seeded-and-listed").await.verdict(), SERVED);
    }
}
