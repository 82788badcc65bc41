//! `seatgate identity`: the operator's side of the identity graph and the user pins.

mod pins;

use crate::operator::journal;
use serde_json::json;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use seatgate::graph::{Error, Grant, Graph, IdentityNode, Migration};

use crate::assemble::graph;
use crate::config::stores::read_seed;
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    config: ConfigFlag,
    /// The graph's file, in place of the one that the configuration names
    #[arg(long, global = true, value_name = "FILE")]
    db: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create the identities, and give or take the grants, that a TOML file lists
    Seed {
        /// Holds the tables `identity`, `grant` and `revoke`
        file: PathBuf,
    },
    /// List the identities, whom they are pinned to, and the grants they hold
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Merge aliases into canonical identities and purge leftovers; without --apply, only print the plan
    Normalize {
        /// Move the edges of OLD to NEW and delete OLD, as in @opus=@neo-opus-ada
        #[arg(long, value_name = "OLD=NEW", value_parser = pair, required_unless_present = "purge")]
        alias: Vec<(String, String)>,
        /// Delete a node with its edges, such as AGENT:alice
        #[arg(long, value_name = "ID")]
        purge: Vec<String>,
        /// Make the changes, in one transaction
        #[arg(long)]
        apply: bool,
    },
    #[command(flatten)]
    Pins(pins::Action),
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let path = || match &args.db {
        // A configured graph may still await its first start, but a missing `--db` is a typo.
        Some(path) if matches!(args.action, Action::List { .. }) => {
            existing(path).map(Path::to_owned)
        }
        Some(path) => Ok(path.clone()),
        None => args
            .config
            .load(Purpose::Check)
            .and_then(|(config, cx)| graph::path(&config, &cx)),
    };
    let lines = match &args.action {
        Action::Seed { file } => seed(&path()?, file),
        Action::List { json } => list(&path()?, *json).await,
        Action::Normalize {
            alias,
            purge,
            apply,
        } => normalize(&path()?, alias, purge, *apply),
        Action::Pins(action) => pins::run(action, &args.config, args.db.as_deref()).await,
    };
    let lines = lines.map_err(|error| match error.downcast_ref() {
        None | Some(Error::Unavailable(_) | Error::Collision(_)) => error,
        Some(_) => UsageError::new(error.to_string()).into(),
    })?;
    let event = match &args.action {
        Action::Seed { .. } => Some(("identity-seed", json!({}))),
        Action::Normalize {
            apply: true,
            alias,
            purge,
        } => Some((
            "identity-normalize",
            json!({"aliases": alias, "purged": purge}),
        )),
        Action::Pins(pins::Action::Pin { .. }) => Some(("identity-pin", json!({}))),
        Action::Pins(pins::Action::Unpin { login, issuer }) => {
            Some(("identity-unpin", json!({"caller": login, "issuer": issuer})))
        }
        _ => None,
    };
    if let Some((event, details)) = event.filter(|_| args.db.is_none()) {
        let (config, cx) = args.config.load(Purpose::Check)?;
        journal::record(&config, &cx, event, details).await;
    }
    writeln!(stdout(), "{}", lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn seed(path: &Path, file: &Path) -> anyhow::Result<Vec<String>> {
    let report = read_seed(file)?.apply(path)?;
    let mut lines: Vec<String> = (report.seeded.iter().map(|id| format!("seeded {id}")))
        .chain(
            report
                .granted
                .iter()
                .map(|grant| format!("granted {}", sentence(grant))),
        )
        .chain(
            report
                .revoked
                .iter()
                .map(|grant| format!("revoked {}", sentence(grant))),
        )
        .collect();
    let changes = lines.len();
    lines.extend(
        report
            .kept
            .iter()
            .map(|id| format!("kept {id} as it was seeded")),
    );
    lines.extend((changes == 0).then(|| "nothing changed".to_owned()));
    Ok(lines)
}

async fn list(path: &Path, json: bool) -> anyhow::Result<Vec<String>> {
    let identities = Graph::open_read_only(path)?.identities().await?;
    Ok(if json {
        vec![serde_json::to_string_pretty(&identities)?]
    } else if identities.is_empty() {
        vec![format!("there are no identities in {}", path.display())]
    } else {
        identities.iter().flat_map(describe).collect()
    })
}

fn normalize(
    path: &Path,
    aliases: &[(String, String)],
    purges: &[String],
    apply: bool,
) -> anyhow::Result<Vec<String>> {
    let migration = aliases
        .iter()
        .try_fold(Migration::default(), |all, (old, new)| all.alias(old, new))?;
    let migration = purges.iter().try_fold(migration, |all, id| all.purge(id))?;
    let changes = if apply {
        migration.apply(path)
    } else {
        migration.plan(path)
    }?;
    let summary = match changes.iter().filter(|change| !change.is_skip()).count() {
        0 => "no-op: there is nothing to change".to_owned(),
        count if apply => {
            format!("changes applied: {count}; restart every server that has this graph open")
        }
        count => {
            format!("changes planned: {count}; this was a dry run, so add --apply to make them")
        }
    };
    Ok(changes
        .iter()
        .map(ToString::to_string)
        .chain([summary])
        .collect())
}

fn existing(path: &Path) -> Result<&Path, UsageError> {
    let missing = || {
        UsageError::new(format!(
            "there is no identity graph at {}: check the path",
            path.display()
        ))
    };
    path.exists().then_some(path).ok_or_else(missing)
}

/// Callers choose their own names, so those are escaped on their way to a terminal.
fn describe(node: &IdentityNode) -> Vec<String> {
    let origin = match (node.auto_provisioned, &node.auth_source) {
        (true, Some(source)) => format!("provisioned by {}", source.escape_debug()),
        (true, None) => "provisioned".to_owned(),
        (false, _) => "seeded".to_owned(),
    };
    let id = node.node_id.escape_debug();
    let kind = node.account_type.as_deref().unwrap_or("-").escape_debug();
    let head = format!(
        "{id}  {:?}  {kind}  {origin}",
        node.display_name.as_deref().unwrap_or_default()
    );
    let pins = node
        .pins
        .iter()
        .map(|pin| format!("  pinned to {:?} at {:?}", pin.subject, pin.issuer));
    let grants = node
        .grants
        .iter()
        .map(|grant| format!("  {} {}", grant.scope, grant.granter.escape_debug()));
    [head].into_iter().chain(pins).chain(grants).collect()
}

fn sentence(grant: &Grant) -> String {
    format!("{} {} {}", grant.grantee, grant.scope, grant.granter)
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text
        .split_once('=')
        .ok_or("write OLD=NEW, such as @opus=@neo-opus-ada")?;
    Ok((old.to_owned(), new.to_owned()))
}
