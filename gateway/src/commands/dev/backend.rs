//! The MCP server that `seatgate dev` fronts when it is given none.

use std::sync::Arc;

use http::request::Parts;
use rmcp::handler::server::common::Extension;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{schemars, tool, tool_router};
use tokio::net::TcpListener;

/// Starts the server on a free loopback port, and returns its URL.
pub(super) async fn start() -> std::io::Result<String> {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let mcp = StreamableHttpService::new(
        || Ok(Demo),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/mcp", listener.local_addr()?);
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route_service("/mcp", mcp)).into_future(),
    );
    Ok(url)
}

struct Demo;

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[schemars(crate = "rmcp::schemars")]
struct Echo {
    /// What to say back.
    text: String,
}

#[tool_router(server_handler)]
impl Demo {
    #[tool(description = "Returns the user id that the gateway stamped on this call")]
    fn whoami(&self, Extension(request): Extension<Parts>) -> Result<String, String> {
        let user = request
            .headers
            .get("x-auth-user")
            .and_then(|user| user.to_str().ok());
        user.map(str::to_owned)
            .ok_or_else(|| "This call did not come through the gateway.".to_owned())
    }

    #[tool(description = "Returns its text")]
    fn echo(&self, Parameters(Echo { text }): Parameters<Echo>) -> String {
        text
    }
}
