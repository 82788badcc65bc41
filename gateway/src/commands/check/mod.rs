//! `seatgate check`: builds everything that `serve` would, runs none of it, and says what it would do.

mod judge;
mod replay;
mod report;
mod rules;
mod scopes;
mod stores;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use tokio::runtime::{Builder, Runtime};

use crate::assemble::setup::Setup;
use crate::config::route::RulesMode;
use crate::config::{ConfigFlag, Purpose};
use crate::operator::health::ALLOW_THE_REST;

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
    /// The configuration to compare with [default: seatgate.toml beside the draft, else the recorded verdicts]
    #[arg(long, value_name = "FILE", requires = "replay")]
    current: Option<PathBuf>,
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
        return replay::run(config, cx, args.current.as_deref(), &args.replay, args.json);
    }
    let routes = Setup::build(&config, &mut cx)?.routes;
    let stores = if args.offline {
        Vec::new()
    } else {
        runtime()?.block_on(stores::read(&config, &mut cx))?
    };
    let seat_groups = if args.offline {
        BTreeSet::new()
    } else {
        runtime()?.block_on(rules::seat_groups(
            &config,
            &mut cx.for_purpose(Purpose::Check),
        ))
    };
    let names: Vec<&str> = routes.sources.iter().map(seatgate::Source::name).collect();
    say!("{} is valid", cx.name());
    for route in &config.route {
        let accepted = match &route.accept {
            Some(accept) => accept.join(", "),
            None => names.join(", "),
        };
        say!("  {} accepts {accepted}", config.resource_url(route));
        if let Some(why) = route.why_nothing_is_allowed() {
            say!("    warning: {why}; {ALLOW_THE_REST}");
        } else if route.rules_mode == RulesMode::Report {
            say!("    its rules only report, so they deny nothing");
        }
        let mut warnings = scopes::warnings(&config, &cx, route);
        warnings.extend(rules::warnings(&config, route, &seat_groups));
        for warning in warnings {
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
