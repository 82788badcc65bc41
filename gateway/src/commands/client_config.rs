//! `seatgate client-config`: prints the entries that people put into their MCP clients.

use std::process::ExitCode;

use crate::client::endpoint::Endpoint;
use crate::client::mcp_config::{Entry, McpClientKind, render};
use crate::config::route::choose_routes;
use crate::config::{ConfigFlag, Purpose};

/// The arguments of `seatgate client-config`.
#[derive(clap::Args)]
pub struct Args {
    /// The MCP client whose format to print
    #[arg(long)]
    client: McpClientKind,
    /// Only this route [default: all that people can sign in to]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Go through `seatgate connect` and a stored login, as the entries do without [sign_in]
    #[arg(long)]
    connect: bool,
    #[command(flatten)]
    config: ConfigFlag,
}

/// Runs `seatgate client-config`.
///
/// # Errors
///
/// Fails if people cannot sign in to any of the chosen routes.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (config, cx) = args.config.load(Purpose::Check)?;
    let mut signs_in_at = None;
    if let Some(table) = &config.sign_in {
        signs_in_at = Some(table.source(&config, &cx)?);
    }
    let mut sources: Vec<&str> = config.oidc.iter().map(|it| it.name.as_str()).collect();
    sources.extend(signs_in_at);
    if sources.is_empty() {
        let fix = "add [sign_in] or [[oidc]], or use `seatgate seat config`";
        return Err(cx
            .error("", format!("people cannot sign in here: {fix}"))
            .into());
    }
    Endpoint::parse(&config.public_url()).map_err(|cause| cx.error("public_url", cause))?;
    let routes = config
        .route
        .iter()
        .enumerate()
        .filter(|(_, route)| sources.iter().any(|name| route.accepts(name)));
    let mut entries = Vec::new();
    let mut logins = Vec::new();
    for (_, route) in choose_routes(routes, args.route.as_deref())? {
        let takes_urls = args.client.takes_urls();
        let connects =
            args.connect || !takes_urls || !signs_in_at.is_some_and(|name| route.accepts(name));
        entries.push(Entry::of_person(
            &route.path,
            &config.resource_url(route),
            connects,
        ));
        if connects {
            logins.push(config.resource_url(route));
        }
    }
    say!("{}", render(args.client, &entries)?);
    eprintln!("Merge this into {}.", args.client.file());
    if !logins.is_empty() {
        eprintln!(
            "Each person first runs: seatgate login {}",
            logins.join(" ")
        );
    }
    Ok(ExitCode::SUCCESS)
}
