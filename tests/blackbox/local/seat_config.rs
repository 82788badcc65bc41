use serde_json::{Value, json};

use super::peer::{Peer, seated_gateway};
use crate::support::Folder;

const ROUTE: &str = "[[route]]\nupstream = \"http://unused.invalid\"\npath = ";

#[tokio::test]
async fn each_clients_entry_has_its_documented_shape_and_works_from_any_folder() {
    let (gateway, upstream) = seated_gateway().await;
    let folder = &gateway.folder;
    folder.write(
        "public.toml",
        format!(
            "public_url = \"{}\"\n{}[seats]",
            gateway.url,
            upstream.route()
        ),
    );
    for (client, table, kind) in [
        ("claude-code", "mcpServers", json!("stdio")),
        ("claude-desktop", "mcpServers", Value::Null),
        ("vscode", "servers", json!("stdio")),
        ("cursor", "mcpServers", json!("stdio")),
        ("codex", "mcp_servers", Value::Null),
        ("gemini", "mcpServers", Value::Null),
    ] {
        let done = folder
            .run(&[
                "seat",
                "config",
                "@alice",
                "--client",
                client,
                "--config",
                "public.toml",
            ])
            .await;
        assert!(
            done.status == Some(0) && !format!("{done:?}").contains("sgs_"),
            "{done:?}"
        );
        let config: Value = match client {
            "codex" => toml::from_str(&done.stdout).unwrap(),
            _ => serde_json::from_str(&done.stdout).unwrap(),
        };
        let entry = &config[table]["seatgate-alice"];
        assert_eq!(entry["type"], kind);
        assert!(std::path::Path::new(entry["command"].as_str().unwrap()).is_file());
        let args: Vec<&str> = entry["args"]
            .as_array()
            .unwrap()
            .iter()
            .map(|arg| arg.as_str().unwrap())
            .collect();
        let elsewhere = Folder::new();
        let before = upstream.count();
        let mut peer = Peer::start(&mut elsewhere.command(&args));
        peer.initialize().await;
        peer.end().await;
        assert!(upstream.count() > before && upstream.last().header("x-auth-user") == "alice");
    }
}

#[tokio::test]
async fn an_entry_that_could_not_work_is_not_printed() {
    let folder = Folder::with_config(&format!("{ROUTE}\"/a\"\n{ROUTE}\"/b\"\n[seats]"));
    let refused = async |args: &[&str], status, text| {
        let done = folder
            .run(&[&["seat", "config", "--client", "cursor"], args].concat())
            .await;
        assert!(
            done.status == Some(status) && done.stdout.is_empty() && done.stderr.contains(text),
            "{done:?}"
        );
    };
    refused(&["alice", "--route", "/b"], 1, "seat mint").await;
    folder.mint("alice").await;
    refused(
        &["alice", "--route", "/c"],
        2,
        "--route with one of: /a, /b",
    )
    .await;
    folder.run(&["seat", "revoke", "alice"]).await;
    refused(&["alice", "--route", "/b"], 1, "revoked").await;
    folder.configure(&format!(
        "public_url = \"http://mcp.invalid\"\n{ROUTE}\"/a\"\n[seats]"
    ));
    refused(&["alice"], 2, "use https").await;
}
