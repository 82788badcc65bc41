//! `seatgate approval`: lists the calls that wait for approval, and allows or denies them.

use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::bail;
use seatgate::pages::visible;
use seatgate::{Approval, ApprovalArguments, ApprovalOutcome};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::assemble::{approvals, records};
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::operator::changes::Changes;
use crate::operator::in_force;
use crate::operator::journal::Event;

const NO_MATCH: &str = "no call with this id waits; it may have expired or run: `seatgate approval list` shows those that do";

/// The arguments of `seatgate approval`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the calls that wait, with their arguments
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Let a call run once, when its caller repeats it
    Allow {
        /// As `approval list` shows it
        id: String,
    },
    /// Refuse a call, even one that was allowed and has not run
    Deny {
        /// As `approval list` shows it
        id: String,
    },
}

#[derive(Serialize)]
struct Listing {
    approvals: Vec<Entry>,
}

/// One call that waits. Its arguments stay JSON text, so that no number loses a digit.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    id: String,
    user: String,
    actor: Option<String>,
    owner: Option<String>,
    route: String,
    tool: String,
    arguments: Box<RawValue>,
    other_params: Box<RawValue>,
    rule: Option<String>,
    approvers: String,
    url: Option<String>,
    requested_at: String,
    expires_at: String,
}

/// Runs `seatgate approval`.
///
/// # Errors
///
/// Fails if the store is unavailable, or if the call to decide does not wait.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    match args.command {
        Command::List { json } => {
            let approvals = waiting(&config, &mut cx).await?;
            if json {
                let text = serde_json::to_string_pretty(&Listing { approvals })?;
                say!("{}", visible(&text));
            } else if approvals.is_empty() {
                say!("No call waits for approval.");
            } else {
                let entries: Vec<String> = approvals.iter().map(Entry::describe).collect();
                say!("{}", visible(&entries.join("\n\n")));
            }
            Ok(ExitCode::SUCCESS)
        }
        Command::Allow { id } => decide(id.trim(), true, &config, &cx).await,
        Command::Deny { id } => decide(id.trim(), false, &config, &cx).await,
    }
}

async fn waiting(config: &Config, cx: &mut Context) -> anyhow::Result<Vec<Entry>> {
    let approvals = approvals::open(config, cx)?;
    let mut entries = Vec::new();
    for approval in approvals.list().await? {
        if let Some(arguments) = approvals.arguments(&approval.id).await? {
            entries.push(Entry::new(approval, arguments)?);
        }
    }
    Ok(entries)
}

async fn decide(id: &str, allows: bool, config: &Config, cx: &Context) -> anyhow::Result<ExitCode> {
    if !records::exist(config, cx) {
        bail!(NO_MATCH);
    }
    let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
    let approvals = approvals::open(config, &mut cx)?;
    let mut changes = Changes::new(config, &cx);
    let written = approvals.decide_as_operator(id, allows).await?;
    let mut events = Vec::new();
    if let ApprovalOutcome::Decided(approval) = &written.value {
        let mut details = approval.audit_details();
        details["verdict"] = if allows { "allow" } else { "deny" }.into();
        events.push(Event::new("approval-decision", details));
    }
    let approval = match changes.commit(written, events).await {
        ApprovalOutcome::Decided(approval) | ApprovalOutcome::Unchanged(approval) => approval,
        ApprovalOutcome::DeniedEarlier(approval) => bail!(
            "this call was denied, which is final; its caller can ask again from {}",
            time(approval.expires_at)
        ),
        _ => bail!(NO_MATCH),
    };
    let Approval { tool, user, .. } = &approval;
    let end = time(approval.expires_at);
    if allows {
        say!("Allowed {tool:?} for {user:?}. It runs once if the call is repeated before {end}.");
    } else {
        say!("Denied {tool:?} for {user:?}. The call is refused until {end}, and then asks again.");
    }
    Ok(changes.finish())
}

impl Entry {
    fn new(approval: Approval, stored: ApprovalArguments) -> serde_json::Result<Self> {
        Ok(Self {
            id: approval.id,
            user: approval.user,
            actor: approval.actor,
            owner: approval.owner,
            route: approval.route,
            tool: approval.tool,
            arguments: RawValue::from_string(stored.arguments)?,
            other_params: RawValue::from_string(stored.other_params)?,
            rule: approval.rule,
            approvers: approval.approvers,
            url: approval.url,
            requested_at: time(approval.requested_at),
            expires_at: time(approval.expires_at),
        })
    }

    /// Describes the call in a few lines. Names are quoted, so that none can pass for another line.
    fn describe(&self) -> String {
        let mut caller = format!("{:?}", self.user);
        if let Some(owner) = &self.owner {
            caller += &format!(" (a seat of {owner:?})");
        }
        if let Some(actor) = &self.actor {
            caller += &format!(", through the agent {actor:?}");
        }
        let mut lines = vec![
            self.id.clone(),
            format!("caller     {caller}"),
            format!("tool       {:?} on {}", self.tool, self.route),
            format!("arguments  {}", self.arguments),
        ];
        if self.other_params.get() != "{}" {
            lines.push(format!("also       {}", self.other_params));
        }
        let approvers = self.approvers.escape_debug();
        lines.push(format!("waits for  {approvers}, until {}", self.expires_at));
        lines.join("\n  ")
    }
}

fn time(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time)
        .unwrap_or_default()
        .to_string()
}
