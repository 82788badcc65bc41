//! `seatgate explain`: one token, or a made-up caller, through a route's real gate, with nothing behind it.

mod access;
mod caller;
mod steps;

use std::convert::Infallible;
use std::io::{IsTerminal, Read, stdin};
use std::process::ExitCode;

use http::{Request, Response};
use seatgate::{Body, Decision, Identity, Refusal};
use serde_json::json;
use serde_json::value::RawValue;
use tower::{Layer, ServiceExt, service_fn};

use self::caller::MadeUp;
use self::steps::{Recorder, Step};
use crate::assemble::routes::{Route, Routes};
use crate::assemble::simulation::{self, Simulation, TOKEN};
use crate::config::route::choose_routes;
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;
use crate::operator::health;

const LONGEST_INPUT: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flag: ConfigFlag,
    #[command(flatten)]
    caller: caller::Args,
    /// The route to try [default: the first, or all where --as has no --tool]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Try a call of this tool, not a ping. The upstream is never called
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// The tool's arguments
    #[arg(long, value_name = "JSON", requires = "tool")]
    arguments: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut config, mut cx) = args.flag.load(Purpose::Check)?;
    let message = message(&args)?;
    let simulation = args
        .caller
        .user
        .is_some()
        .then(|| Simulation::new(&mut config));
    let token = if simulation.is_some() {
        TOKEN.to_owned()
    } else {
        token()?
    };
    let recorder = Recorder::install();
    let routes = Routes::build_for(&config, simulation.as_ref(), &mut cx)?;
    let chosen = choose_routes(config.route.iter().enumerate(), args.route.as_deref())?;
    let (index, settings) = chosen[0];
    let mut made_up = None;
    if let Some(simulation) = simulation {
        let caller =
            made_up.insert(MadeUp::new(&args.caller, simulation, &routes, &config, &mut cx).await?);
        if args.tool.is_none() {
            return access::report(caller, &routes, &chosen, &config, &mut cx, args.json).await;
        }
        caller
            .enter(&config, settings, &[])
            .map_err(anyhow::Error::msg)?;
    }
    let route = &routes.all[index];
    let response = pass(route, &token, message, String::new()).await?;
    let refusal = response.extensions().get::<Refusal>();
    let user = response
        .extensions()
        .get::<Identity>()
        .map(Identity::user_id);
    let decision = response.extensions().get::<Decision>();
    let rule = decision.and_then(Decision::rule);
    let cause = decision.and_then(Decision::cause);
    let would_deny = decision.is_some_and(Decision::is_only_reported);
    let how_to_get = match (&made_up, decision) {
        (Some(caller), Some(decision)) => caller.how_to_get(&config, decision.needed_scopes()),
        _ => None,
    };
    let steps = recorder.finish(refusal.is_some());
    let mut faults = health::running(&cx, Some(&route.path))
        .await
        .unwrap_or_default();
    faults.extend(health::older_registry(&config, &mut cx).await);
    let warnings = faults.iter().map(|it| {
        format!(
            "{}: {}; {}",
            it.check,
            it.detail,
            it.fix.as_deref().unwrap_or_default()
        )
    });
    let warnings: Vec<String> = warnings.collect();
    if args.json {
        let reason = refusal.map(Refusal::reason);
        let message = refusal.map(Refusal::to_string);
        let admitted = refusal.is_none();
        let status = response.status().as_u16();
        let report = json!({
            "route": route.path, "admitted": admitted, "userId": user, "status": status,
            "reason": reason, "message": message, "steps": steps,
        "rule": rule, "cause": cause, "wouldDeny": would_deny, "warnings": warnings, "as": made_up,
            "howToGet": how_to_get,
        });
        say!("{report:#}");
    } else {
        made_up.iter().for_each(|caller| say!("{caller}\n"));
        steps.iter().for_each(Step::print);
        match (refusal, user) {
            (Some(refusal), _) => {
                say!(
                    "\nRefused with {} {}. {refusal}",
                    response.status().as_u16(),
                    refusal.reason()
                )
            }
            (None, Some(user)) => say!("\nAdmitted to {} as {user:?}.", route.path),
            (None, None) => say!("\nAdmitted to {} without an identity.", route.path),
        }
        let why: Vec<String> = rule
            .map(|rule| format!("rule {rule}"))
            .into_iter()
            .chain(cause.map(str::to_owned))
            .collect();
        if !why.is_empty() {
            let lead = if would_deny {
                "The rules only report, and would deny it"
            } else {
                "Why"
            };
            say!("{lead}: {}.", why.join("; "));
        }
        if let Some(how) = &how_to_get {
            say!("The call needs {how}.");
        }
        warnings
            .iter()
            .for_each(|warning| say!("warning: {warning}"));
    }
    Ok(if refusal.is_none() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Sends `message` through the route's gate to a service that answers `reply`, and tells whom it served and why.
async fn pass(
    route: &Route,
    token: &str,
    message: String,
    reply: String,
) -> anyhow::Result<Response<Body>> {
    let request = simulation::request(&route.path, token).body(Body::from(message))?;
    let end = service_fn(move |request: Request<Body>| {
        let mut response = Response::new(Body::from(reply.clone()));
        *response.extensions_mut() = request.into_parts().0.extensions;
        std::future::ready(Ok::<_, Infallible>(response))
    });
    Ok(route.gate.layer(end).oneshot(request).await?)
}

fn message(args: &Args) -> Result<String, UsageError> {
    let Some(tool) = &args.tool else {
        return Ok(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#.to_owned());
    };
    // Kept as text, so that the gate sees repeated keys and long numbers as a client would send them.
    let arguments: &RawValue = serde_json::from_str(args.arguments.as_deref().unwrap_or("{}"))
        .map_err(|error| {
            UsageError::new(format!(
                r#"--arguments must be JSON, such as '{{"query": "x"}}': {error}"#
            ))
        })?;
    let params = format!(r#"{{"name":{},"arguments":{arguments}}}"#, json!(tool));
    Ok(format!(
        r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#
    ))
}

/// People paste a token with or without the header around it.
fn token() -> Result<String, UsageError> {
    if stdin().is_terminal() {
        eprintln!("Paste the token, then press Enter and Ctrl-D.");
    }
    let mut text = String::new();
    let read = stdin().take(LONGEST_INPUT).read_to_string(&mut text);
    read.map_err(|error| {
        UsageError::new(format!(
            "cannot read a token on stdin: {error}; give it as UTF-8 text"
        ))
    })?;
    let is_label = |word: &&str| {
        word.eq_ignore_ascii_case("authorization:") || word.eq_ignore_ascii_case("bearer")
    };
    let words: Vec<&str> = text
        .trim_start_matches('\u{feff}')
        .split_whitespace()
        .skip_while(is_label)
        .collect();
    match words[..] {
        [token] if !token.contains(char::is_control) => Some(token.to_owned()),
        _ => None,
    }
    .ok_or_else(|| {
        UsageError::new(
            "stdin must hold one token, as in `seatgate explain < NAME.token`, or pass --as USER",
        )
    })
}
