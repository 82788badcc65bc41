//! `seatgate explain`: sends one token, or a simulated caller, through a route's real gate, and
//! prints each step. The call never reaches the upstream.

mod access;
mod caller;
mod known;
mod latest;
mod steps;
mod who;

use std::convert::Infallible;
use std::io::{IsTerminal, Read, stdin};
use std::process::ExitCode;

use http::{Request, Response};
use seatgate::util::method::TOOLS_LIST;
use seatgate::{Actor, Body, Decision, Identity, Limits, Message, Refusal};
use serde_json::json;
use serde_json::value::RawValue;
use tower::{Layer, ServiceExt, service_fn};

use self::caller::MadeUp;
use self::steps::{Recorder, Step};
use crate::assemble::routes::{Route, Routes};
use crate::assemble::simulation::{self, Simulation, TOKEN};
use crate::config::route::choose_routes;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::connections;
use crate::operator::health;

const LONGEST_INPUT: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flag: ConfigFlag,
    #[command(flatten)]
    caller: caller::Args,
    /// The route to try [default: the first, or all with --who, and where --as has no --tool]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Try a call of this tool, not a ping. The upstream is never called
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// The tool's arguments
    #[arg(long, value_name = "JSON", requires = "tool")]
    arguments: Option<String>,
    /// List who may call --tool, among all known people, seats and agents
    #[arg(long, requires = "tool", conflicts_with = "user")]
    who: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (mut config, mut cx) = args.flag.load(Purpose::Check)?;
    let message = message(&args)?;
    if args.who {
        let simulation = Simulation::new(&mut config);
        let routes = Routes::build_for(&config, Some(&simulation), &mut cx)?;
        // Predictions take arguments on trust, so they must first pass as a message.
        Message::parse(message, &Limits::default())
            .map_err(|it| UsageError::new(it.to_string()))?;
        let chosen = choose_routes(config.route.iter().enumerate(), args.route.as_deref())?;
        let question = who::Question {
            tool: args.tool.as_deref().unwrap_or_default(),
            arguments: args.arguments.as_deref().map(str::trim),
            routes: &chosen,
        };
        return who::report(question, &simulation, &routes, &config, &mut cx, args.json).await;
    }
    let mut simulation = None;
    let mut token = TOKEN.to_owned();
    if args.caller.user.is_some() {
        simulation = Some(Simulation::new(&mut config));
    } else {
        token = read_token()?;
    }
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
    let extensions = response.extensions();
    let identity = extensions.get::<Identity>();
    let mut refusal = extensions.get::<Refusal>();
    let decision = extensions.get::<Decision>();
    let mut how_to_get = None;
    if let Some(caller) = &made_up
        && let Some(decision) = decision
    {
        how_to_get = caller.how_to_get(&config, decision.needed_scopes());
    }
    let mut steps = recorder.finish(refusal.is_some());
    let connection = connections::explain(index, identity, &cx).await?;
    // The gate of a simulation looks for no credential.
    let unconnected = connection.as_ref().and_then(|it| it.refusal.as_ref());
    if made_up.is_some() && refusal.is_none() && unconnected.is_some() {
        refusal = unconnected;
        steps.push(Step::refused("connection"));
    }
    let explanation = Explanation {
        route: &route.path,
        caller: made_up.as_ref(),
        steps,
        status: response.status().as_u16(),
        user: identity.map(Identity::user_id),
        actor: identity.and_then(Identity::actor).map(Actor::name),
        owner: identity
            .and_then(Identity::owner)
            .map(|it| it.user.as_str()),
        refusal,
        decision,
        how_to_get,
        connection: connection.as_ref(),
        warnings: warnings(&route.path, &config, &mut cx).await,
    };
    if args.json {
        say!("{:#}", explanation.to_json());
    } else {
        explanation.print();
    }
    Ok(if refusal.is_none() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// What happened to the one call that was tried.
struct Explanation<'a> {
    route: &'a str,
    caller: Option<&'a MadeUp>,
    steps: Vec<Step>,
    status: u16,
    user: Option<&'a str>,
    actor: Option<&'a str>,
    /// The owner of the caller's seat.
    owner: Option<&'a str>,
    refusal: Option<&'a Refusal>,
    decision: Option<&'a Decision>,
    /// How the caller can get the scopes that the call needs.
    how_to_get: Option<String>,
    connection: Option<&'a connections::Explained>,
    warnings: Vec<String>,
}

impl Explanation<'_> {
    fn to_json(&self) -> serde_json::Value {
        json!({
            "route": self.route,
            "admitted": self.refusal.is_none(),
            "userId": self.user,
            "actor": self.actor,
            "owner": self.owner,
            "status": self.status,
            "reason": self.refusal.map(Refusal::reason),
            "message": self.refusal.map(Refusal::to_string),
            "steps": self.steps,
            "rule": self.decision.and_then(Decision::rule),
            "cause": self.decision.and_then(Decision::cause),
            "wouldDeny": self.decision.is_some_and(Decision::is_only_reported),
            "connection": self.connection,
            "warnings": self.warnings,
            "as": self.caller,
            "howToGet": self.how_to_get,
        })
    }

    fn print(&self) {
        if let Some(caller) = self.caller {
            say!("{caller}\n");
        }
        for step in &self.steps {
            step.print();
        }
        let Self { route, status, .. } = self;
        match (self.refusal, self.user) {
            (Some(Refusal::ApprovalRequired(_)), _) => say!("\nThe call would wait for approval."),
            (Some(refusal), _) => say!("\nRefused with {status} {}. {refusal}", refusal.reason()),
            (None, Some(user)) => say!("\nAdmitted to {route} as {user:?}."),
            (None, None) => say!("\nAdmitted to {route} without an identity."),
        }
        if let (Some(actor), Some(user)) = (self.actor, self.user) {
            say!("The agent {actor:?} acts for {user:?}.");
        }
        if let Some(owner) = self.owner {
            say!("The seat's owner is {owner:?}.");
        }
        if let Some(decision) = self.decision {
            print_reason(decision);
        }
        if let Some(how) = &self.how_to_get {
            say!("The call needs {how}.");
        }
        if let Some(connection) = &self.connection {
            say!("{connection}");
        }
        for warning in &self.warnings {
            say!("warning: {warning}");
        }
    }
}

/// Prints the rule and the cause behind `decision`, if it has either.
fn print_reason(decision: &Decision) {
    let mut parts = Vec::new();
    if let Some(rule) = decision.rule() {
        parts.push(format!("rule {rule}"));
    }
    if let Some(cause) = decision.cause() {
        parts.push(cause.to_owned());
    }
    if parts.is_empty() {
        return;
    }
    for approvers in decision.approvers() {
        parts.push(format!("it needs the approval of {approvers}"));
    }
    let lead = match decision.reported_reason() {
        Some("approval-required") => "The rules only report, and would hold it for approval",
        Some(_) => "The rules only report, and would deny it",
        None => "Why",
    };
    say!("{lead}: {}.", parts.join("; "));
}

/// Returns the faults of the running gateway and of its seat registry, which could make a real
/// call fail where this one passed.
async fn warnings(route: &str, config: &Config, cx: &mut Context) -> Vec<String> {
    let mut faults = health::running(cx, Some(route)).await.unwrap_or_default();
    faults.extend(health::older_registry(config, cx).await);
    let mut warnings = Vec::new();
    for fault in faults {
        let fix = fault.fix.as_deref().unwrap_or_default();
        warnings.push(format!("{}: {}; {fix}", fault.check, fault.detail));
    }
    warnings
}

/// Sends `message` through the route's gate to a stand-in service that answers `reply`. The
/// response's extensions hold the caller's identity, the decision and any refusal.
async fn pass(
    route: &Route,
    token: &str,
    message: String,
    reply: String,
) -> anyhow::Result<Response<Body>> {
    let request = simulation::request(&route.path, token).body(Body::from(message))?;
    let end = service_fn(move |request: Request<Body>| {
        let mut reply = reply.clone();
        // A tool lock lists before a call. An empty list leaves it to judge by the tool's name.
        if let Some(message) = request.extensions().get::<Message>()
            && message.method() == Some(TOOLS_LIST)
            && reply.is_empty()
        {
            let id = message.id().unwrap_or("null");
            reply = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"tools":[]}}}}"#);
        }
        let mut response = Response::new(Body::from(reply));
        *response.extensions_mut() = request.into_parts().0.extensions;
        std::future::ready(Ok::<_, Infallible>(response))
    });
    Ok(route.gate.layer(end).oneshot(request).await?)
}

/// Returns the JSON-RPC message to try: a call of `--tool`, or else a ping.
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

/// Reads one token from stdin. People paste it with or without `Authorization: Bearer` before it.
fn read_token() -> Result<String, UsageError> {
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
        [token] if !token.contains(char::is_control) => Ok(token.to_owned()),
        _ => Err(UsageError::new(
            "stdin must hold one token, as in `seatgate explain < NAME.token`, or pass --as USER",
        )),
    }
}
