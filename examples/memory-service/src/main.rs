//! A multi-tenant MCP service with the Seatgate layers mounted inside it. See
//! examples/memory-service/README.md.

mod arguments;
mod memories;
mod server;
mod tools;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use seatgate::graph::{BindLayer, Graph, ReplyPolicy, Seed};
use seatgate::seat::{Registry, SeatError, SeatVerifier};
use seatgate::{Gate, Source, stdio};
use serde_json::json;
use tokio::net::TcpListener;
use tracing_subscriber::EnvFilter;

use crate::memories::Memories;
use crate::server::Server;

/// Memories and a mailbox for several tenants, over MCP.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Serve one caller on stdin and stdout: NEO_AGENT_IDENTITY, else the login of `gh`
    #[arg(long)]
    stdio: bool,
    /// Where to serve HTTP
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    listen: SocketAddr,
    /// The folder for the data, the seat registry and the tokens
    #[arg(long, default_value = ".seatgate/memory-service")]
    dir: PathBuf,
    /// A seat to create, if it is new
    #[arg(long = "seat", value_name = "NAME", default_values = ["alice", "bob", "carol"])]
    seats: Vec<String>,
    /// `blocked`, where direct messages need consent, or `open`; NEO_MAILBOX_DEFAULT_REPLY_POLICY
    /// overrides it
    #[arg(long, value_name = "POLICY", default_value = "blocked")]
    reply_policy: ReplyPolicy,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .init();

    let policy = options.reply_policy.unless_overridden()?;
    let graph_file = options.dir.join("graph.sqlite");
    let graph = Graph::open(&graph_file)?.reply_policy(policy);
    let memories = Memories::open(&options.dir.join("memories.sqlite"))?;
    let registry = if options.stdio {
        None
    } else {
        Some(mint_seats(&options).await?)
    };
    // The demo seats get their nodes now, so that they can receive mail before their first request.
    let identities: Vec<_> = options
        .seats
        .iter()
        .map(|name| json!({"login": name}))
        .collect();
    serde_json::from_value::<Seed>(json!({"identity": identities}))?.apply(graph_file)?;

    let server = Server {
        graph,
        memories,
        stdio_tenant: None,
    };
    match registry {
        Some(registry) => serve_http(server, &registry, options.listen).await,
        None => serve_stdio(server).await,
    }
}

async fn serve_stdio(server: Server) -> anyhow::Result<()> {
    let tenant = BindLayer::new(&server.graph)
        .bind_stdio(stdio::Caller::resolve().await?)
        .await?;
    let server = Server {
        stdio_tenant: Some(tenant),
        ..server
    };
    server
        .serve(rmcp::transport::stdio())
        .await?
        .waiting()
        .await?;
    Ok(())
}

async fn serve_http(
    server: Server,
    registry: &Registry,
    address: SocketAddr,
) -> anyhow::Result<()> {
    // To take OIDC or GitLab tokens, give the gate another source. Nothing behind it changes.
    let seats = Source::new("seats", SeatVerifier::new(registry)?);
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}: choose another --listen"))?;
    let url = format!("http://{}/mcp", listener.local_addr()?);
    let bind = BindLayer::new(&server.graph).auto_provision(["seats"]);
    let gate = Gate::builder(&url, seats).graph(bind)?.build()?;

    // The tools keep nothing between calls, so there are no sessions. The gate has checked `Host`.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    let mcp = StreamableHttpService::new(
        move || Ok(server.clone()),
        NeverSessionManager::default().into(),
        config,
    );
    let app = axum::Router::new().fallback_service(mcp).layer(gate);

    println!("listening on {url}");
    Ok(axum::serve(listener, app).await?)
}

async fn mint_seats(options: &Options) -> anyhow::Result<Registry> {
    let registry = Registry::file(options.dir.join("registry.json"), "memory-service")?;
    let registry = registry.tokens_dir(options.dir.join("tokens"));
    // Whether a seat exists is read from the registry, since its token file may have been moved
    // away. A revoked seat is still listed, and so is not minted again.
    let seats = match registry.list().await {
        Err(SeatError::NoRegistry(_)) => Vec::new(),
        roster => roster?.seats,
    };
    for name in &options.seats {
        if !seats
            .iter()
            .any(|seat| seat.name == name.trim_start_matches('@'))
        {
            registry.mint([name]).await?;
        }
        if let Some(file) = registry.token_path(name).filter(|file| file.exists()) {
            println!("the token of {name} is in {}", file.display());
        }
    }
    Ok(registry)
}
