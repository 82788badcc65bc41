//! `connect` inside a cluster, and across a server's restart.

use axum::response::IntoResponse;
use serde_json::json;

use super::peer::{Peer, request};
use crate::support::*;

#[tokio::test]
async fn plain_http_off_loopback_takes_a_flag_which_the_refusal_names_and_the_entry_gets() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!(
        "public_url = \"http://mcp.mcp.svc:8080\"\n{}[seats]\n",
        upstream.route()
    ));
    folder.mint("alice").await;
    // This machine, under an address that does not count as loopback.
    let url = upstream.url().replace("127.0.0.1", "[::ffff:127.0.0.1]");
    let connect = ["connect", &url, "--token-file", "tokens/alice.token"];
    let config = ["seat", "config", "alice", "--client", "cursor"];
    for args in [&connect[..], &config] {
        let refused = folder.run(args).await;
        assert!(
            refused.status == Some(2) && refused.stderr.contains("--allow-http"),
            "{refused:?}"
        );
    }
    assert_eq!(upstream.count(), 0);
    assert!(
        output(folder.command(&config).arg("--allow-http"), "")
            .await
            .stdout
            .contains("\"--allow-http\"")
    );
    let mut peer = Peer::start(
        folder
            .command(&connect)
            .arg("--allow-http")
            .env("HTTP_PROXY", dead_port().0),
    );
    assert_eq!(
        peer.ask(request(1, "ping", json!({}))).await["result"],
        json!({})
    );
}

#[tokio::test]
async fn a_400_for_a_lost_session_starts_a_new_one() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    peer.initialize().await;
    let lost = json!({"jsonrpc": "2.0", "error": {"code": -32000, "message": "Bad Request: No valid session ID provided"}});
    let refusal = move || (http::StatusCode::BAD_REQUEST, axum::Json(lost.clone())).into_response();
    server.script(move |seen| (seen.header("mcp-session-id") == "session-1").then(&refusal));
    assert_eq!(
        peer.ask(request(1, "tools/list", json!({}))).await["result"],
        json!({})
    );
}

#[tokio::test]
async fn a_servers_own_self_signed_certificate_can_be_the_ca_file() {
    let certificate = Certificate::of_openssl(&["127.0.0.1"], 2100);
    let folder = Folder::new();
    let server = certificate.serve(Backend::default().router()).await;
    folder.write("ca.pem", certificate.pem());
    folder.write("token", "first");
    let mut command = folder.command(&["connect", &server.url, "--token-file", "token"]);
    let mut peer = Peer::start(command.env("SSL_CERT_FILE", "ca.pem"));
    assert_eq!(
        peer.ask(request(1, "ping", json!({}))).await["result"],
        json!({})
    );
}
