//! `seatgate check`: builds everything that `serve` would, and runs none of it.

use std::process::ExitCode;

use crate::assemble::setup::Setup;
use crate::config::{ConfigFlag, Purpose};

pub fn run(flag: &ConfigFlag) -> anyhow::Result<ExitCode> {
    // Sources start background tasks. This runtime is never driven, so none of them reaches the network.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _entered = runtime.enter();
    let (config, mut cx) = flag.load(Purpose::Check)?;
    let routes = Setup::build(&config, &mut cx)?.routes;
    let names: Vec<&str> = routes.sources.iter().map(seatgate::Source::name).collect();
    println!("{} is valid", cx.name());
    for route in &config.route {
        let accepted = route.accept.as_ref().map_or_else(|| names.join(", "), |accept| accept.join(", "));
        println!("  {} accepts {accepted}", config.resource_url(route));
    }
    Ok(ExitCode::SUCCESS)
}
