//! One person, and several routes.

use aws_lc_rs::digest::{SHA256, digest};

use super::*;

/// Besides `/mcp`: one that takes the same tokens, and one that does not.
async fn three_routes() -> Team {
    let team = Team::start("").await;
    let route = |path: &str| team.upstream.route().replace("/mcp", path);
    team.reload(
        "",
        &format!(
            "{}audiences = ['{AUDIENCE}']\n{}",
            route("/docs/mcp"),
            route("/docs-mcp")
        ),
    )
    .await;
    team
}

#[tokio::test]
async fn one_command_prints_every_routes_entry_under_a_name_of_its_own() {
    let team = three_routes().await;
    for (line, prefix) in [
        ("seat config ci", "seatgate-ci"),
        ("client-config", "seatgate"),
    ] {
        let entries: Value =
            serde_json::from_str(&team.run(&format!("{line} --client cursor")).await).unwrap();
        assert_eq!(entries["mcpServers"].as_object().unwrap().len(), 3);
        assert!(
            entries["mcpServers"][format!("{prefix}-docs-mcp")]["args"][1]
                .as_str()
                .unwrap()
                .ends_with("/docs/mcp")
        );
    }
    team.folder.write(
        "new.toml",
        team.config(
            "public_url = 'https://mcp.example.com'",
            "[sign_in]\nclient_id = 'a'",
        ),
    );
    let entries: Value =
        serde_json::from_str(&team.run("client-config -c new.toml --client vscode").await).unwrap();
    assert_eq!(
        entries,
        json!({"servers": {"seatgate-mcp": {"type": "http", "url": "https://mcp.example.com/mcp"}}})
    );
}

#[tokio::test]
async fn one_login_serves_the_routes_that_take_its_token_and_goes_to_no_other_url() {
    let team = three_routes().await;
    let url = team.gateway.mcp();
    let mut login =
        serde_json::from_str::<Value>(include_str!("../local/fixtures/login-v1.json")).unwrap();
    (login["url"], login["access_token"]) = (url.as_str().into(), team.token("alice", &[]).into());
    (login["renew_at"], login["expires_at"]) = (Value::Null, Value::Null);
    let name: String = digest(&SHA256, url.as_bytes()).as_ref()[..16]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    team.folder.write(
        &format!(".local/state/seatgate/logins/{name}.json"),
        login.to_string(),
    );
    assert!(
        team.run(&format!("login {}/docs/mcp", team.gateway.url))
            .await
            .contains("takes the login for")
    );
    let connect = async |path: &str| {
        let initialize = rpc(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}),
        );
        output(
            &mut team
                .folder
                .command(&["connect", &format!("{}{path}", team.gateway.url)]),
            &format!("{initialize}\n"),
        )
        .await
    };
    for path in ["/docs-mcp", "/elsewhere"] {
        assert!(connect(path).await.stderr.contains("no login is stored"));
    }
    assert_eq!(
        (
            team.upstream.count(),
            team.line("--verdict deny").await["route"].as_str()
        ),
        (0, Some("/docs-mcp"))
    );
    assert!(!team.folder.read("audit.jsonl").contains("not-found"));
    connect("/docs/mcp").await;
    assert_eq!(team.upstream.last().header("x-auth-user"), "alice");
}
