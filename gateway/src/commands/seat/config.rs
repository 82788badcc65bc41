//! `seatgate seat config`.

use std::process::ExitCode;

use crate::assemble::seats;
use crate::client::mcp_config::{McpClientKind, entry};
use crate::config::route::choose_route;
use anyhow::{Context, bail};
use seatgate::seat::SeatError;

use crate::client::endpoint::Endpoint;
use crate::config::{ConfigFlag, Purpose};

#[derive(clap::Args)]
pub struct Args {
    /// The seat
    name: String,
    /// The MCP client whose format to print
    #[arg(long)]
    client: McpClientKind,
    /// The route to connect to, if several accept seats
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Permit plain http off loopback, as inside a cluster
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    config: ConfigFlag,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = args.config.load(Purpose::Check)?;
    let registry = seats::registry(&config, &mut cx)?;
    let routes = config.route.iter().enumerate().filter(|(_, route)| route.accepts("seats"));
    let url = config.resource_url(choose_route(routes, args.route.as_deref())?.1);
    Endpoint::parse_allowing(&url, args.allow_http)
        .map_err(|cause| cx.error("public_url", format!("`connect` would refuse this: {cause}")))?;

    let name = args.name.strip_prefix('@').unwrap_or(&args.name);
    let seats = match registry.list().await {
        Err(SeatError::NoRegistry(_)) => Vec::new(),
        roster => roster?.seats,
    };
    match seats.iter().find(|seat| seat.name == name) {
        None => bail!("there is no seat {name:?}: make it with `seatgate seat mint`"),
        Some(seat) if seat.revoked => bail!("the seat {name:?} is revoked, so no entry for it would work"),
        Some(_) => {}
    }
    let token_file = registry.token_path(name).context("[seats] has no tokens_dir")?;
    println!("{}", entry(args.client, name, &url, &token_file)?);
    eprintln!("Merge this into {}.", args.client.file());
    if !token_file.exists() {
        eprintln!("Put the seat's token into {}, which does not exist yet.", token_file.display());
    }
    Ok(ExitCode::SUCCESS)
}
