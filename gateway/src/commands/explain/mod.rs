//! `seatgate explain`: one token through a route's real gate, with nothing behind it.

mod steps;

use std::convert::Infallible;
use std::io::{IsTerminal, Read, stdin};
use std::process::ExitCode;

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{HeaderValue, Request, Response};
use seatgate::{Body, Identity, Refusal};
use serde_json::json;
use serde_json::value::RawValue;
use tower::{Layer, ServiceExt, service_fn};

use self::steps::{Recorder, Step};
use crate::assemble::routes::Routes;
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;

const LONGEST_INPUT: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flag: ConfigFlag,
    /// The route to try [default: the first]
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
    let (config, mut cx) = args.flag.load(Purpose::Check)?;
    let message = message(&args)?;
    let authorization = authorization()?;
    let recorder = Recorder::install();
    let routes = Routes::build(&config, &mut cx)?;
    let wanted = |path: &str| {
        args.route.as_ref().is_none_or(|asked| asked.trim_end_matches('/') == path.trim_end_matches('/'))
    };
    let route = routes.all.iter().find(|route| wanted(&route.path)).ok_or_else(|| {
        let paths: Vec<&str> = routes.all.iter().map(|route| route.path.as_str()).collect();
        UsageError::new(format!("there is no such route: choose among {paths:?}"))
    })?;

    let request = Request::post(&route.path)
        .header(HOST, "localhost")
        .header(AUTHORIZATION, authorization)
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .body(Body::from(message))?;
    let end = service_fn(async |request: Request<Body>| {
        let mut response = Response::new(Body::default());
        response.extensions_mut().insert(request.extensions().get::<Identity>().cloned());
        Ok::<_, Infallible>(response)
    });
    let response = route.gate.layer(end).oneshot(request).await?;
    let refusal = response.extensions().get::<Refusal>();
    let user =
        response.extensions().get::<Option<Identity>>().and_then(Option::as_ref).map(Identity::user_id);
    let steps = recorder.finish(refusal.is_some());

    if args.json {
        let (reason, message) = (refusal.map(Refusal::reason), refusal.map(Refusal::to_string));
        let (admitted, status) = (refusal.is_none(), response.status().as_u16());
        let report = json!({
            "route": route.path, "admitted": admitted, "userId": user, "status": status,
            "reason": reason, "message": message, "steps": steps,
        });
        println!("{report:#}");
    } else {
        steps.iter().for_each(Step::print);
        match (refusal, user) {
            (Some(refusal), _) => {
                println!("\nRefused with {} {}. {refusal}", response.status().as_u16(), refusal.reason())
            }
            (None, Some(user)) => println!("\nAdmitted to {} as {user:?}.", route.path),
            (None, None) => println!("\nAdmitted to {} without an identity.", route.path),
        }
    }
    Ok(if refusal.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn message(args: &Args) -> Result<String, UsageError> {
    let Some(tool) = &args.tool else { return Ok(r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#.to_owned()) };
    // Kept as text, so that the gate sees repeated keys and long numbers as a client would send them.
    let arguments: &RawValue =
        serde_json::from_str(args.arguments.as_deref().unwrap_or("{}")).map_err(|error| {
            UsageError::new(format!(r#"--arguments must be JSON, such as '{{"query": "x"}}': {error}"#))
        })?;
    let params = format!(r#"{{"name":{},"arguments":{arguments}}}"#, json!(tool));
    Ok(format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#))
}

/// People paste a token with or without the header around it.
fn authorization() -> Result<HeaderValue, UsageError> {
    if stdin().is_terminal() {
        eprintln!("Paste the token, then press Enter and Ctrl-D.");
    }
    let mut text = String::new();
    let read = stdin().take(LONGEST_INPUT).read_to_string(&mut text);
    read.map_err(|error| {
        UsageError::new(format!("cannot read a token on stdin: {error}; give it as UTF-8 text"))
    })?;
    let is_label =
        |word: &&str| word.eq_ignore_ascii_case("authorization:") || word.eq_ignore_ascii_case("bearer");
    let words: Vec<&str> =
        text.trim_start_matches('\u{feff}').split_whitespace().skip_while(is_label).collect();
    match words[..] {
        [token] => HeaderValue::try_from(format!("Bearer {token}")).ok(),
        _ => None,
    }
    .ok_or_else(|| UsageError::new("stdin must hold one token, as in `seatgate explain < NAME.token`"))
}
