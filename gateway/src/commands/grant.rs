//! `seatgate grant`: who has signed in, with which client.

use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::ensure;
use seatgate::sign_in::GrantSummary;
use serde_json::json;

use crate::assemble::sign_in;
use crate::config::{ConfigFlag, Purpose};
use crate::operator::table::table;
use crate::operator::{in_force, journal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who has signed in, with which client
    List {
        /// Only this user's
        #[arg(long, value_name = "USER")]
        user: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Sign a client, or all of a user's, out
    #[command(group = clap::ArgGroup::new("which").required(true))]
    Revoke {
        /// As `grant list` shows it
        #[arg(group = "which", allow_hyphen_values = true)]
        id: Option<String>,
        /// Every grant of this user
        #[arg(long, value_name = "USER", group = "which")]
        user: Option<String>,
    },
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let purpose = if matches!(args.command, Command::List { .. }) {
        Purpose::Check
    } else {
        Purpose::Run
    };
    let (config, mut cx) = in_force::load(&args.config, purpose).await?;
    let store = sign_in::grants(&config, &mut cx)?;
    let mut grants = store.list().await?;
    let (Command::List { user, .. } | Command::Revoke { user, .. }) = &args.command;
    if let Some(user) = user {
        grants.retain(|grant| grant.user == user.trim_start_matches('@'));
    }
    match args.command {
        Command::List { json: true, .. } => {
            say!(
                "{:#}",
                json!({"grants": grants.iter().map(document).collect::<Vec<_>>()})
            )
        }
        Command::List { .. } => {
            print!(
                "{}",
                table(
                    ["ID", "USER", "CLIENT", "RESOURCE", "SINCE"],
                    grants.iter().map(row)
                )
            )
        }
        Command::Revoke { id, .. } => {
            grants.retain(|grant| id.as_ref().is_none_or(|id| grant.id == *id));
            ensure!(
                !grants.is_empty(),
                "no grant matches: `seatgate grant list` shows ids and users"
            );
            for grant in &grants {
                store.revoke(&grant.id, None).await?;
                journal::record_revocation(&config, &cx, grant).await;
                say!(
                    "Revoked {} of {:?}, for {:?}.",
                    grant.id,
                    grant.user,
                    grant.client_name
                );
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn document(grant: &GrantSummary) -> serde_json::Value {
    json!({
        "id": grant.id,
        "user": grant.user,
        "subject": grant.subject,
        "client": grant.client,
        "clientName": grant.client_name,
        "resource": grant.resource,
        "scopes": grant.scopes,
        "createdAt": time(grant.created_at),
        "expiresAt": time(grant.expires_at),
    })
}

fn row(grant: &GrantSummary) -> [String; 5] {
    [
        &grant.id,
        &grant.user,
        &grant.client_name,
        &grant.resource,
        &time(grant.created_at),
    ]
    .map(String::clone)
}

fn time(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time)
        .unwrap_or_default()
        .to_string()
}
