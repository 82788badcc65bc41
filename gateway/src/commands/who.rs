//! `seatgate who`: the callers of the gateway that runs here.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;

use crate::config::{ConfigFlag, Purpose};
use crate::control::{self, Caller, Question};
use crate::operator::table::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (_, cx) = args.config.load(Purpose::Check)?;
    let answers = control::ask::<Vec<Caller>>(&cx.identity(), &Question::Callers).await;
    let answers = answers.context("cannot ask the running gateway")?;
    ensure!(
        !answers.is_empty(),
        "no gateway runs here with {}: run this on its machine or in its container, with the same --config",
        cx.name()
    );
    let callers: Vec<Caller> = answers.into_iter().flatten().collect();
    let row = |Caller {
                   user,
                   source,
                   url,
                   calls,
                   streams,
                   last_seen,
               }| {
        [
            user,
            source,
            url,
            calls.to_string(),
            streams.to_string(),
            last_seen.to_string(),
        ]
    };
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
