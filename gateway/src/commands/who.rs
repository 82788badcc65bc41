//! `seatgate who`: the callers of the gateway that runs here.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::json;

use crate::config::{ConfigFlag, Purpose};
use crate::control::{self, ActiveCaller, Question};
use crate::operator::table::{acting, table};

/// The arguments of `seatgate who`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Prints the callers of every gateway that runs here with this configuration. The file on disk need not be valid.
///
/// # Errors
///
/// Fails if none runs, or one cannot be asked.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let answers: Vec<Vec<ActiveCaller>> =
        control::ask(&args.config.identity()?, &Question::Callers)
            .await
            .context("cannot ask the running gateway")?;
    if answers.is_empty() {
        let (_, cx) = args.config.load(Purpose::Check)?;
        bail!(
            "no gateway runs here with {}: run this on its machine or in its container, with the same --config",
            cx.name()
        );
    }
    let callers: Vec<ActiveCaller> = answers.into_iter().flatten().collect();
    let text = if args.json {
        format!("{:#}\n", json!({"callers": callers}))
    } else if callers.is_empty() {
        "Nobody is connected, or has called in the last five minutes.\n".to_owned()
    } else {
        table(
            ["USER", "SOURCE", "ROUTE", "CALLS", "STREAMS", "LAST CALL"],
            callers.into_iter().map(row),
        )
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn row(caller: ActiveCaller) -> [String; 6] {
    [
        acting(&caller.user, caller.actor.as_deref()),
        caller.source,
        caller.url,
        caller.calls.to_string(),
        caller.streams.to_string(),
        caller.last_seen.to_string(),
    ]
}
