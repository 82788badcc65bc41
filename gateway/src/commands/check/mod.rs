//! `seatgate check`: builds everything that `serve` would, runs none of it, and says what it would do.

mod replay;
mod report;
mod scopes;
mod stores;

use std::path::PathBuf;
use std::process::ExitCode;

use tokio::runtime::{Builder, Runtime};

use crate::assemble::setup::Setup;
use crate::config::route::RulesMode;
use crate::config::{ConfigFlag, Purpose};
use crate::operator::health::{ALLOW_THE_REST, ALLOWS_NOTHING};

/// The arguments of `seatgate check`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    /// Read no store, and so reach no Redis
    #[arg(long)]
    offline: bool,
    /// Say who would lose or gain what, of the calls in these audit files; - is stdin
    #[arg(long, value_name = "FILE", num_args = 1..)]
    replay: Vec<PathBuf>,
    /// Print the replay as JSON
    #[arg(long, requires = "replay")]
    json: bool,
}

/// Runs `seatgate check`.
///
/// # Errors
///
/// Fails on a mistake in the configuration, or if a store is damaged.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // Sources start background tasks. This runtime is never driven, so none of them reaches the network.
    let idle = runtime()?;
    let _entered = idle.enter();
    let (config, mut cx) = args.config.load(Purpose::Check)?;
    if !args.replay.is_empty() {
        return replay::run(config, cx, &args.replay, args.json);
    }
    let routes = Setup::build(&config, &mut cx)?.routes;
    let stores = if args.offline {
        Vec::new()
    } else {
        runtime()?.block_on(stores::read(&config, &mut cx))?
    };
    let names: Vec<&str> = routes.sources.iter().map(seatgate::Source::name).collect();
    say!("{} is valid", cx.name());
    for route in &config.route {
        let accepted = match &route.accept {
            Some(accept) => accept.join(", "),
            None => names.join(", "),
        };
        say!("  {} accepts {accepted}", config.resource_url(route));
        if route.allows_nothing() {
            say!("    warning: {ALLOWS_NOTHING}; {ALLOW_THE_REST}");
        } else if route.rules_mode == RulesMode::Report {
            say!("    its rules only report, so they deny nothing");
        }
        for warning in scopes::warnings(&config, &cx, route) {
            say!("    warning: {warning}");
        }
    }
    for line in stores {
        say!("  {line}");
    }
    Ok(ExitCode::SUCCESS)
}

fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}
