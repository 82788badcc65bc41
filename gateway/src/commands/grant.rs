//! `seatgate grant`: lists who has signed in with which client, and signs them out.

use std::io::Write;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::ensure;
use seatgate::sign_in::GrantSummary;
use serde_json::{Value, json};

use crate::assemble::grants;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::operator::changes::Changes;
use crate::operator::in_force;
use crate::operator::table::{acting, table};

const NO_MATCH: &str = "no grant matches: `seatgate grant list` shows ids and users";

/// The arguments of `seatgate grant`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show who has signed in with which client, and their agents' tokens
    List {
        /// Only this user's
        #[arg(long, value_name = "USER")]
        user: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// End a sign-in or an agent's token, or all of a user's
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

/// Runs `seatgate grant`.
///
/// # Errors
///
/// Fails if there is no `[sign_in]`, its store is unavailable, or a revocation matches nothing.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    match args.command {
        Command::List { user, json } => {
            let grants = of_user(user.as_deref(), &config, &mut cx).await?;
            let text = if json {
                let grants: Vec<Value> = grants.iter().map(document).collect();
                format!("{:#}\n", json!({"grants": grants}))
            } else {
                let headings = [
                    "ID",
                    "USER",
                    "CLIENT",
                    "RESOURCE",
                    "SINCE",
                    "LAST USED",
                    "KIND",
                ];
                table(headings, grants.into_iter().map(row))
            };
            std::io::stdout().write_all(text.as_bytes())?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Revoke { id, user } => {
            let grants = of_user(user.as_deref(), &config, &mut cx).await?;
            let mut ids: Vec<String> = grants.into_iter().map(|grant| grant.id).collect();
            if let Some(id) = id {
                ids.retain(|known| *known == id);
            }
            ensure!(user.is_some() || !ids.is_empty(), NO_MATCH);
            let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
            let mut changes = Changes::new(&config, &cx);
            // A browser's session can connect a client, so it ends even if the user has no grant.
            if let Some(user) = &user {
                let user = user.trim_start_matches('@');
                let store = grants::grants(&config, &mut cx)?;
                let written = store.sign_out_browsers(&[user]).await?;
                let browsers = changes.commit(written, Vec::new()).await;
                if ids.is_empty() {
                    ensure!(browsers > 0, NO_MATCH);
                    say!("{user:?} has no grant, and is now signed out in every browser.");
                    return Ok(changes.finish());
                }
            }
            for grant in changes.revoke_grants(&ids, &config, &mut cx).await? {
                say!(
                    "Revoked {} of {:?}, for {:?}.",
                    grant.id,
                    grant.user,
                    grant.client_name
                );
            }
            Ok(changes.finish())
        }
    }
}

/// Lists the grants of `user`, or of everyone.
async fn of_user(
    user: Option<&str>,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<Vec<GrantSummary>> {
    let mut grants = grants::grants(config, cx)?.list().await?;
    if let Some(user) = user {
        grants.retain(|grant| grant.user == user.trim_start_matches('@'));
    }
    Ok(grants)
}

fn document(grant: &GrantSummary) -> Value {
    json!({
        "id": grant.id,
        "kind": kind(grant),
        "user": grant.user,
        "actor": grant.agent,
        "tools": grant.tools,
        "subject": grant.subject,
        "client": grant.client,
        "clientName": grant.client_name,
        "resource": grant.resource,
        "scopes": grant.scopes,
        "createdAt": time(grant.created_at),
        "expiresAt": time(grant.expires_at),
        "firstUsedAt": grant.first_used_at.map(time),
        "lastUsedAt": grant.last_used_at.map(time),
    })
}

fn row(grant: GrantSummary) -> [String; 7] {
    let kind = kind(&grant).to_owned();
    [
        grant.id,
        acting(&grant.user, grant.agent.as_deref()),
        grant.client_name,
        grant.resource,
        time(grant.created_at),
        grant.last_used_at.map_or_else(|| "-".to_owned(), time),
        kind,
    ]
}

fn kind(grant: &GrantSummary) -> &'static str {
    if grant.agent.is_some() {
        "agent"
    } else {
        "sign-in"
    }
}

fn time(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time)
        .unwrap_or_default()
        .to_string()
}
