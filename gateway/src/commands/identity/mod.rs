//! `seatgate identity`: manages the identity graph and the user pins.

mod graph;
mod pins;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use seatgate::graph::Error;
use seatgate::store::{ErrorKind, StoreError};

use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::changes::Changes;

/// The arguments of `seatgate identity`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    config: ConfigFlag,
    /// The graph's file, in place of the one that the configuration names
    #[arg(long, global = true, value_name = "FILE")]
    db: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    #[command(flatten)]
    Graph(graph::Action),
    #[command(flatten)]
    Pins(pins::Action),
}

/// What a subcommand works on.
enum Target {
    /// The graph that `--db` names. There is no configuration, and so no audit trail.
    File(PathBuf),
    Configured(Box<Config>, Context),
}

/// Runs `seatgate identity`.
///
/// # Errors
///
/// Fails if the graph or the pins are unavailable, or refuse the change.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut changes = Changes::default();
    let target = match args.db {
        Some(path) => Target::File(path),
        None => {
            let (config, cx) = args.config.load(Purpose::Check)?;
            changes = Changes::new(&config, &cx);
            Target::Configured(Box::new(config), cx)
        }
    };
    let lines = match &args.action {
        Action::Graph(action) => graph::run(action, &target, &mut changes).await,
        Action::Pins(action) => pins::run(action, &target, &mut changes).await,
    };
    writeln!(std::io::stdout(), "{}", lines.map_err(classify)?.join("\n"))?;
    Ok(changes.finish())
}

/// Turns an error that the operator's input caused into a usage error, which has its own exit status.
fn classify(error: anyhow::Error) -> anyhow::Error {
    let is_usage = match (error.downcast_ref(), error.downcast_ref::<StoreError>()) {
        (Some(Error::Unavailable(_) | Error::Collision(_)), _) | (None, None) => false,
        (Some(_), _) => true,
        (None, Some(error)) => matches!(error.kind(), ErrorKind::Damaged | ErrorKind::InvalidInput),
    };
    if is_usage {
        UsageError::new(error.to_string()).into()
    } else {
        error
    }
}

/// Refuses a `--db` that does not exist. A configured graph may still await its first start, but this is a typo.
fn require_graph(path: &Path) -> Result<(), UsageError> {
    if path.exists() {
        return Ok(());
    }
    Err(UsageError::new(format!(
        "there is no identity graph at {}: check the path",
        path.display()
    )))
}
