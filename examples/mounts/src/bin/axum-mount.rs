//! The layers in an existing axum service: `cargo run -p seatgate-mounts --bin axum-mount`.

use axum::routing::{get, post};
use axum::{Extension, Router};
use seatgate::seat::{Registry, SeatTokenLayer, SeatVerifier};
use seatgate::{Gate, Identity, Message, Source};
use serde_json::json;
use tokio::net::TcpListener;
use tower::Layer;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/mcp", listener.local_addr()?);

    let folder = tempfile::tempdir()?;
    let registry =
        Registry::file(folder.path().join("registry.json"), "demo")?.tokens_dir(folder.path());
    registry.mint(["ada"]).await?;
    let seats = SeatVerifier::new(&registry)?;

    let gate = Gate::builder(&url, Source::new("seats", seats.clone())).build()?;
    let app = Router::new()
        // One layer alone is enough for a route that is not MCP.
        .route("/profile", get(profile).layer(SeatTokenLayer::new(seats)?))
        .route("/health", get(async || "ok\n"))
        // The gate takes what is left: /mcp, /mcp/whoami and the OAuth metadata. Any other path is
        // 404.
        .fallback_service(gate.layer(post(mcp).with_state(())));

    println!("{url}\n{}", folder.path().join("ada.token").display());
    Ok(axum::serve(listener, app).await?)
}

async fn profile(caller: Identity) -> String {
    format!("{}\n", caller.user_id())
}

/// Stands in for an MCP service, such as rmcp's `StreamableHttpService`.
async fn mcp(caller: Identity, Extension(message): Extension<Message>) -> String {
    let result = json!({"content": [{"type": "text", "text": caller.user_id()}]});
    format!(
        r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#,
        message.id().unwrap_or("null")
    )
}
