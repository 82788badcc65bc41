//! `seatgate seat`: mints, rotates, revokes and lists seats. Tokens go to their files, unless `--print` is given.

pub mod config;
mod list;
mod mint;

use std::io::Write as _;
use std::process::ExitCode;
use std::time::Duration;

use seatgate::seat::{SeatChange, SeatError, SeatOutcome};

use crate::assemble::seats;
use crate::config::{ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::changes::Changes;
use crate::operator::{connections, in_force};

/// The arguments of `seatgate seat`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give each seat its token of the current generation, in tokens_dir/NAME.token
    Mint(mint::Args),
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
    /// Withdraw each seat's token, and end its open streams
    Revoke {
        /// The seats
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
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
    /// Print a seat's entry for an MCP client
    Config(config::Args),
}

/// Runs `seatgate seat`.
///
/// # Errors
///
/// Fails if there is no `[seats]`, or the registry is unavailable or refuses the change.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::Mint(args) => mint::run(args).await,
        Command::Rotate {
            name,
            overlap,
            reinstate,
            config,
        } => {
            refuse_tokens(name.as_slice())?;
            let overlap = overlap.unwrap_or_default();
            let change = match name {
                None => SeatChange::RotateAll,
                Some(name) if reinstate => SeatChange::Reinstate(name),
                Some(name) => SeatChange::Rotate { name, overlap },
            };
            apply(change, &config).await
        }
        Command::Revoke { names, config } => {
            refuse_tokens(&names)?;
            apply(SeatChange::Revoke(names), &config).await
        }
        Command::List { json, config } => {
            let (config, mut cx) = in_force::load(&config, Purpose::Check).await?;
            let report = list::report(&seats::registry(&config, &mut cx)?, json).await;
            let report = report.map_err(|error| classify(error.into(), &cx))?;
            std::io::stdout().write_all(report.as_bytes())?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Config(args) => config::run(args).await,
    }
}

/// Refuses a token in place of a name, before an error could repeat it.
fn refuse_tokens(names: &[String]) -> Result<(), UsageError> {
    if names.iter().any(|name| name.trim().starts_with("sgs_")) {
        return Err(UsageError::new(
            "that is a token: give the seat's name, which `seat list` shows",
        ));
    }
    Ok(())
}

async fn apply(change: SeatChange, flag: &ConfigFlag) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(flag, Purpose::Run).await?;
    let mut changes = Changes::new(&config, &cx);
    let outcome = changes.seats(change.clone(), &config, &mut cx).await;
    let outcome = outcome.map_err(|error| classify(error, &cx))?;
    describe(&change, &outcome);
    if let SeatChange::Revoke(names) = &change
        && let Err(error) =
            connections::remove_of_ended_seats(names, &mut changes, &config, &mut cx).await
    {
        changes.fail(format!(
            "the seats are revoked, but their keys are not removed, so run this again: {error}"
        ));
    }
    for name in outcome.unknown {
        changes.fail(SeatError::UnknownSeat(name));
    }
    Ok(changes.finish())
}

/// Turns an error that the arguments or the configuration caused into a usage error, which has its own exit status.
fn classify(error: anyhow::Error, cx: &Context) -> anyhow::Error {
    match error.downcast_ref() {
        Some(SeatError::BadName(_) | SeatError::BadTerms(_)) => {
            UsageError::new(error.to_string()).into()
        }
        Some(SeatError::WrongPlane(..)) => cx.error("seats.plane", error).into(),
        _ => error,
    }
}

fn describe(change: &SeatChange, outcome: &SeatOutcome) {
    for seat in &outcome.minted {
        say!(
            "minted {} in generation {}: {}",
            seat.name().escape_debug(),
            seat.generation(),
            seat.path().unwrap_or("".as_ref()).display()
        );
    }
    for name in &outcome.revoked {
        say!("revoked {}", name.escape_debug());
    }
    match change {
        SeatChange::RotateAll if outcome.minted.is_empty() => {
            say!("opened the next generation, with no tokens: every seat is revoked");
        }
        SeatChange::Rotate { overlap, .. } if overlap.is_zero() => {
            say!("its old token no longer works");
        }
        SeatChange::Rotate { overlap, .. } => {
            let time = humantime::format_duration(*overlap);
            say!("its old token works for {time}");
        }
        _ => {}
    }
}
