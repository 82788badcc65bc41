//! `seatgate seat`. Tokens go to their files, and never to the terminal.

pub mod config;
mod list;

use std::fmt::Write as _;
use std::io::{ErrorKind, Write as _};
use std::process::ExitCode;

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
    /// Open the next generation, with a new token for every seat that is not revoked
    Rotate {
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
    | Operation::Rotate { config }
    | Operation::Revoke { config, .. }
    | Operation::List { config, .. }) = &operation;
    let names = match &operation {
        Operation::Mint { names, .. } => names.as_slice(),
        Operation::Revoke { name, .. } => std::slice::from_ref(name),
        _ => &[],
    };
    if names.iter().any(|name| name.trim().starts_with("sgs_")) {
        return Err(UsageError::new("that is a token: give the seat's name, which `seat list` shows").into());
    }
    let (config, mut cx) = config.load(Purpose::Run)?;
    let registry = seats::registry(&config, &mut cx)?;

    let report = match operation {
        Operation::Mint { names, .. } => registry.mint(names).await.map(|seats| minted(&seats)),
        Operation::Rotate { .. } => registry.rotate().await.map(|seats| minted(&seats)),
        Operation::Revoke { name, .. } => registry.revoke(&name).await.map(|()| format!("revoked {name}\n")),
        Operation::List { json, .. } => list::report(&registry, json).await,
    };
    let report = report.map_err(|error| match error {
        SeatError::BadName(_) => UsageError::new(error.to_string()).into(),
        SeatError::WrongPlane(..) => cx.error("seats.plane", error).into(),
        _ => anyhow::Error::from(error),
    })?;
    match std::io::stdout().write_all(report.as_bytes()) {
        // The work is done, whether or not `head` reads all about it.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn minted(seats: &[Minted]) -> String {
    if seats.is_empty() {
        return "opened the next generation, with no tokens: every seat is revoked\n".to_owned();
    }
    seats.iter().fold(String::new(), |mut lines, seat| {
        let path = seat.path().map(|path| path.display().to_string()).unwrap_or_default();
        let _ = writeln!(
            lines,
            "minted {} in generation {}: {path}",
            seat.name().escape_debug(),
            seat.generation()
        );
        lines
    })
}
