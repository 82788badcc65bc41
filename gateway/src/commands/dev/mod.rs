//! `seatgate dev`: a working gateway from nothing.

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

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if !args.listen.ip().is_loopback() {
        return Err(UsageError::new(
            "`dev` serves on loopback only: for another address, use `seatgate serve`",
        )
        .into());
    }
    let is_built_in = args.upstream.is_none() && args.command.is_empty();
    let upstream = match &args.upstream {
        Some(url) => Target::Url(
            http::parse_url(url)
                .map(|_| url.clone())
                .map_err(UsageError::new)?,
        ),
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
    // curl reads the header from a file, which keeps the token out of its arguments and the shell's history.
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
    println!(
        "Seatgate serves {url} in front of {}.\n\nCall it as the seat {seat}:\n\n{}\n\nOr add this to {}:\n\n{}\n",
        if is_built_in {
            "a built-in MCP server"
        } else {
            "your MCP server"
        },
        curl_line(&url, &header_file, is_built_in)?,
        client.file(),
        render(client, &[Entry::of_seat(seat, None, &url, &token_file)?])?,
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

/// Another server's tools are not known, so there the gateway itself is asked who calls.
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
    let call = format!(
        " -H 'Content-Type: application/json' -H 'Accept: application/json, text/event-stream' -d '{WHOAMI_CALL}'"
    );
    Ok(format!(
        "curl -sS {target} -H {header}{}",
        if built_in { &call } else { "" }
    ))
}
