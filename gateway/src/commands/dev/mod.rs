//! `seatgate dev`: creates a configuration and seats, and serves them on loopback.

mod backend;
mod folder;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::anyhow;
use seatgate::seat::{Registry, SeatError};
use secrecy::ExposeSecret;

use self::folder::Target;
use crate::assemble::seats;
use crate::client::mcp_config::{Entry, McpClientKind, render};
use crate::config::upstream::{Process, SandboxMode};
use crate::config::{DEV_DIR, FILE_NAME, Purpose};
use crate::error::UsageError;
use crate::secrets::read_secret;
use crate::server::Server;
use crate::upstream::http;

const WHOAMI_CALL: &str =
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"whoami"}}"#;

#[derive(clap::Args)]
pub struct Args {
    /// The MCP server to front [default: a built-in one with the tools whoami and echo]
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// The upstream's naming rules and headers
    #[arg(long, value_parser = ["memory-core"])]
    profile: Option<String>,
    /// A seat to mint, unless it has a token; may be repeated
    #[arg(long = "seat", value_name = "NAME", default_value = "agent")]
    seats: Vec<String>,
    /// A loopback address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where the configuration, registry and tokens are kept
    #[arg(long, default_value = DEV_DIR)]
    dir: PathBuf,
    /// A stdio server to front, with one process for each seat
    #[arg(last = true, conflicts_with = "upstream")]
    command: Vec<String>,
}

/// Prepares the folder, prints how to call the gateway, and serves until it is stopped.
///
/// # Errors
///
/// Fails if a flag is invalid, the folder cannot be used, or the gateway cannot start.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if !args.listen.ip().is_loopback() {
        return Err(UsageError::new(
            "`dev` serves on loopback only: for another address, use `seatgate serve`",
        )
        .into());
    }
    let is_built_in = args.upstream.is_none() && args.command.is_empty();
    let upstream = match &args.upstream {
        Some(url) => {
            http::parse_url(url).map_err(UsageError::new)?;
            Target::Url(url.clone())
        }
        None if is_built_in => Target::Url(backend::start().await?),
        None => Target::Command(&args.command),
    };
    let dir = std::path::absolute(&args.dir)?;
    let _claim = folder::claim(&dir)?;
    let flag = folder::prepare(&dir, args.listen, &upstream, args.profile.as_deref())?;
    let (mut config, mut cx) = flag.load(Purpose::Run)?;
    let registry = seats::registry(&config, &mut cx)?;
    let names: Vec<&str> = args
        .seats
        .iter()
        .map(|name| name.strip_prefix('@').unwrap_or(name))
        .collect();
    mint_missing(&registry, &names).await?;

    let seat = names.first().copied().unwrap_or_default();
    let token_file = registry
        .token_path(seat)
        .ok_or_else(|| anyhow!("the seat {seat:?} has no token file"))?;
    let token = read_secret(&token_file)
        .map_err(|cause| anyhow!("{cause}; `seatgate seat rotate` writes new tokens"))?;
    // curl reads the header from a file, which keeps the token out of its arguments and the shell's
    // history.
    let header_file = dir.join("curl.header");
    folder::write_private(
        &header_file,
        &format!("Authorization: Bearer {}\n", token.expose_secret()),
    )?;

    let server = Server::bind(flag).await?;
    config.listen = server.address()?;
    let url = config
        .route
        .first()
        .map(|route| config.resource_url(route))
        .unwrap_or_default();
    let client = McpClientKind::ClaudeCode;
    let backend = if is_built_in {
        "a built-in MCP server"
    } else {
        "your MCP server"
    };
    let curl = curl_line(&url, &header_file, is_built_in)?;
    let entry = render(client, &[Entry::of_seat(seat, None, &url, &token_file)?])?;
    println!(
        "Seatgate serves {url} in front of {backend}.\n\n\
         Call it as the seat {seat}:\n\n{curl}\n\n\
         Or add this to {}:\n\n{entry}\n",
        client.file(),
    );
    if let Some(process) = config.route.first().and_then(|it| it.process.as_ref()) {
        describe_process(process, &dir.join(FILE_NAME));
    }
    server.run().await?;
    Ok(ExitCode::SUCCESS)
}

/// Says which of the protections that `serve` gives a stdio server by default are off in `file`.
fn describe_process(process: &Process, file: &Path) {
    let file = file.display();
    if process.sandbox == Some(SandboxMode::Off) {
        say!(
            "The server is not confined, and can read all that you can: {file} has sandbox = \"off\"."
        );
    }
    if process.client_roots == Some(true) {
        say!("It is offered your client's roots: {file} has client_roots = true.");
    }
}

/// Mints those of the seats `names` that do not exist. A revoked seat is an error.
async fn mint_missing(registry: &Registry, names: &[&str]) -> anyhow::Result<()> {
    let seats = match registry.list().await {
        Err(SeatError::NoRegistry(_)) => Vec::new(),
        roster => roster?.seats,
    };
    if let Some(seat) = seats
        .iter()
        .find(|seat| seat.revoked && names.contains(&seat.name.as_str()))
    {
        return Err(anyhow!(
            "the seat {:?} was revoked: name another with --seat, or mint it again",
            seat.name
        ));
    }
    let has_token = |name: &str| seats.iter().any(|seat| seat.name == name);
    let missing: std::collections::BTreeSet<&str> = names
        .iter()
        .copied()
        .filter(|name| !has_token(name))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    match registry.mint(missing).await {
        Err(error @ SeatError::BadName(_)) => Err(UsageError::new(error.to_string()).into()),
        minted => Ok(minted.map(drop)?),
    }
}

/// Returns a shell command that shows who the caller is. It calls the built-in server's `whoami`
/// tool, or for any other server the gateway's `whoami` endpoint.
fn curl_line(url: &str, header_file: &Path, built_in: bool) -> anyhow::Result<String> {
    let header = shlex::try_quote(&format!("@{}", header_file.display()))?.into_owned();
    let url = if built_in {
        url.to_owned()
    } else {
        format!("{url}/whoami")
    };
    // Brackets are special to the shell, and to curl without -g.
    let target = if url.contains('[') {
        format!("-g {}", shlex::try_quote(&url)?)
    } else {
        shlex::try_quote(&url)?.into_owned()
    };
    let mut line = format!("curl -sS {target} -H {header}");
    if built_in {
        line.push_str(" -H 'Content-Type: application/json'");
        line.push_str(" -H 'Accept: application/json, text/event-stream'");
        line.push_str(&format!(" -d '{WHOAMI_CALL}'"));
    }
    Ok(line)
}
