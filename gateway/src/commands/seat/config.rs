//! `seatgate seat config`: prints a seat's entries for an MCP client.

use std::process::ExitCode;

use anyhow::{Context, bail};
use seatgate::seat::SeatError;

use crate::assemble::seats;
use crate::client::endpoint::Endpoint;
use crate::client::mcp_config::{Entry, McpClientKind, render};
use crate::config::route::choose_routes;
use crate::config::{ConfigFlag, Purpose};

/// The arguments of `seatgate seat config`.
#[derive(clap::Args)]
pub struct Args {
    /// The seat
    name: String,
    /// The MCP client whose format to print
    #[arg(long)]
    client: McpClientKind,
    /// Only this route [default: all that accept seats]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Permit plain http off loopback, as inside a cluster
    #[arg(long)]
    allow_http: bool,
    #[command(flatten)]
    config: ConfigFlag,
}

/// Runs `seatgate seat config`.
///
/// # Errors
///
/// Fails if the seat is unknown or revoked, or no chosen route accepts seats.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = args.config.load(Purpose::Check)?;
    let registry = seats::registry(&config, &mut cx)?;
    let routes = config
        .route
        .iter()
        .enumerate()
        .filter(|(_, route)| route.accepts("seats"));
    let are_several = routes.clone().count() > 1;
    let routes = choose_routes(routes, args.route.as_deref())?;
    Endpoint::parse_allowing(&config.public_url(), args.allow_http).map_err(|cause| {
        cx.error(
            "public_url",
            format!("`connect` would refuse this: {cause}"),
        )
    })?;

    let name = args.name.strip_prefix('@').unwrap_or(&args.name);
    let seats = match registry.list().await {
        Err(SeatError::NoRegistry(_)) => Vec::new(),
        roster => roster?.seats,
    };
    match seats.iter().find(|seat| seat.name == name) {
        None => bail!("there is no seat {name:?}: make it with `seatgate seat mint`"),
        Some(seat) if seat.revoked => {
            bail!("the seat {name:?} is revoked, so no entry for it would work")
        }
        Some(_) => {}
    }
    let token_file = registry
        .token_path(name)
        .context("[seats] has no tokens_dir")?;
    let mut entries = Vec::new();
    for (_, route) in routes {
        let path = are_several.then_some(route.path.as_str());
        let url = config.resource_url(route);
        entries.push(Entry::of_seat(name, path, &url, &token_file)?);
    }
    say!("{}", render(args.client, &entries)?);
    eprintln!("Merge this into {}.", args.client.file());
    if !token_file.exists() {
        eprintln!(
            "Put the seat's token into {}, which does not exist yet.",
            token_file.display()
        );
    }
    Ok(ExitCode::SUCCESS)
}
