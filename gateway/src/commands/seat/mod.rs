//! `seatgate seat`. Tokens go to their files, and never to the terminal.

pub mod config;
mod list;

use crate::operator::{in_force, journal};
use std::fmt::Write as _;
use std::io::Write as _;
use std::process::ExitCode;
use std::time::Duration;

use seatgate::seat::{Minted, SeatError};

use crate::assemble::seats;
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Registry(Operation),
    /// Print a seat's entry for an MCP client
    Config(config::Args),
}

#[derive(clap::Subcommand)]
enum Operation {
    /// Give each seat its token of the current generation, in tokens_dir/NAME.token
    Mint {
        /// Letters, digits, `.`, `_` and `-`
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        config: ConfigFlag,
    },
    /// Replace one seat's token, or without a name open the next generation, with a new token for every seat
    Rotate {
        /// The seat
        name: Option<String>,
        /// How long its old token still works, such as 10m [default: not at all]
        #[arg(long, value_name = "TIME", requires = "name", value_parser = humantime::parse_duration)]
        overlap: Option<Duration>,
        /// Give it a token even if it is revoked
        #[arg(long, requires = "name", conflicts_with = "overlap")]
        reinstate: bool,
        #[command(flatten)]
        config: ConfigFlag,
    },
    /// Withdraw a seat's token, and end its open streams
    Revoke {
        /// The seat
        name: String,
        #[command(flatten)]
        config: ConfigFlag,
    },
    /// Show every seat and its state
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        config: ConfigFlag,
    },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let operation = match args.command {
        Command::Registry(operation) => operation,
        Command::Config(args) => return config::run(args).await,
    };
    let (Operation::Mint { config, .. }
    | Operation::Rotate { config, .. }
    | Operation::Revoke { config, .. }
    | Operation::List { config, .. }) = &operation;
    let names = match &operation {
        Operation::Mint { names, .. } => names.as_slice(),
        Operation::Revoke { name, .. }
        | Operation::Rotate {
            name: Some(name), ..
        } => std::slice::from_ref(name),
        _ => &[],
    };
    if names.iter().any(|name| name.trim().starts_with("sgs_")) {
        return Err(UsageError::new(
            "that is a token: give the seat's name, which `seat list` shows",
        )
        .into());
    }
    let (config, mut cx) = match operation {
        // A gateway refuses to reload until a new registry exists, and it is `mint` that makes it.
        Operation::Mint { .. } => config.load(Purpose::Run)?,
        _ => in_force::load(config, Purpose::Run).await?,
    };
    let registry = seats::registry(&config, &mut cx)?;

    let (event, report) = match &operation {
        Operation::Mint { names, .. } => (
            Some("seat-mint"),
            registry.mint(names).await.map(|seats| minted(&seats)),
        ),
        Operation::Rotate {
            name: Some(name),
            reinstate: true,
            ..
        } => (
            Some("seat-reinstate"),
            registry.reinstate(name).await.map(|seat| minted(&[seat])),
        ),
        Operation::Rotate {
            name: Some(name),
            overlap,
            ..
        } => {
            let old = overlap.map_or("no longer works".to_owned(), |time| {
                format!("works for {}", humantime::format_duration(time))
            });
            let seat = registry
                .rotate_seat(name, overlap.unwrap_or_default())
                .await;
            (
                Some("seat-rotate"),
                seat.map(|seat| format!("{}its old token {old}\n", minted(&[seat]))),
            )
        }
        Operation::Rotate { .. } => (
            Some("seat-rotate"),
            registry.rotate().await.map(|seats| minted(&seats)),
        ),
        Operation::Revoke { name, .. } => (
            Some("seat-revoke"),
            registry
                .revoke(name)
                .await
                .map(|()| format!("revoked {name}\n")),
        ),
        Operation::List { json, .. } => (None, list::report(&registry, *json).await),
    };
    if let Some(event) = event
        && report.is_ok()
    {
        journal::record_seats(
            &config,
            &cx,
            &registry,
            event,
            &Vec::from_iter(names.iter().map(String::as_str)),
        )
        .await;
    }
    let report = report.map_err(|error| match error {
        SeatError::BadName(_) => UsageError::new(error.to_string()).into(),
        SeatError::WrongPlane(..) => cx.error("seats.plane", error).into(),
        _ => anyhow::Error::from(error),
    })?;
    std::io::stdout().write_all(report.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn minted(seats: &[Minted]) -> String {
    if seats.is_empty() {
        return "opened the next generation, with no tokens: every seat is revoked\n".to_owned();
    }
    seats.iter().fold(String::new(), |mut lines, seat| {
        let path = seat
            .path()
            .map(|path| path.display().to_string())
            .unwrap_or_default();
        let _ = writeln!(
            lines,
            "minted {} in generation {}: {path}",
            seat.name().escape_debug(),
            seat.generation()
        );
        lines
    })
}
