//! `seatgate identity seed`, `list` and `normalize`.

use std::path::{Path, PathBuf};

use seatgate::graph::{Grant, Graph, IdentityNode, Migration};
use serde_json::json;

use super::{Target, require_graph};
use crate::assemble::graph;
use crate::config::Purpose;
use crate::config::stores::read_seed;
use crate::operator::changes::Changes;
use crate::operator::journal::Event;

/// The subcommands that work on the graph's nodes.
#[derive(clap::Subcommand)]
pub enum Action {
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
        #[arg(long, value_name = "OLD=NEW", value_parser = parse_alias, required_unless_present = "purge")]
        alias: Vec<(String, String)>,
        /// Delete a node with its edges, such as AGENT:alice
        #[arg(long, value_name = "ID")]
        purge: Vec<String>,
        /// Make the changes, in one transaction
        #[arg(long)]
        apply: bool,
    },
}

/// Runs one of these subcommands, and returns the lines to print.
pub(super) async fn run(
    action: &Action,
    target: &Target,
    changes: &mut Changes,
) -> anyhow::Result<Vec<String>> {
    let path = match target {
        Target::File(path) => path.clone(),
        Target::Configured(config, cx) => graph::path(config, cx)?,
    };
    match action {
        Action::Seed { file } => {
            if let Target::Configured(_, cx) = target {
                // This creates the folder of `state`, which a new graph goes into.
                cx.for_purpose(Purpose::Run).into_config()?;
            }
            let lines = seed(&path, file)?;
            changes.record(Event::new("identity-seed", json!({}))).await;
            Ok(lines)
        }
        Action::List { json } => {
            if let Target::File(path) = target {
                require_graph(path)?;
            }
            list(&path, *json).await
        }
        Action::Normalize {
            alias,
            purge,
            apply,
        } => {
            let lines = normalize(&path, alias, purge, *apply)?;
            if *apply {
                let details = json!({"aliases": alias, "purged": purge});
                changes
                    .record(Event::new("identity-normalize", details))
                    .await;
            }
            Ok(lines)
        }
    }
}

fn seed(path: &Path, file: &Path) -> anyhow::Result<Vec<String>> {
    let report = read_seed(file)?.apply(path)?;
    let mut lines = Vec::new();
    for id in &report.seeded {
        lines.push(format!("seeded {id}"));
    }
    for grant in &report.granted {
        lines.push(format!("granted {}", describe_grant(grant)));
    }
    for grant in &report.revoked {
        lines.push(format!("revoked {}", describe_grant(grant)));
    }
    let has_changed = !lines.is_empty();
    for id in &report.kept {
        lines.push(format!("kept {id} as it was seeded"));
    }
    if !has_changed {
        lines.push("nothing changed".to_owned());
    }
    Ok(lines)
}

async fn list(path: &Path, as_json: bool) -> anyhow::Result<Vec<String>> {
    let identities = Graph::open_read_only(path)?.identities().await?;
    Ok(if as_json {
        vec![serde_json::to_string_pretty(&identities)?]
    } else if identities.is_empty() {
        vec![format!("there are no identities in {}", path.display())]
    } else {
        identities.iter().flat_map(describe_node).collect()
    })
}

fn normalize(
    path: &Path,
    aliases: &[(String, String)],
    purges: &[String],
    apply: bool,
) -> anyhow::Result<Vec<String>> {
    let mut migration = Migration::default();
    for (old, new) in aliases {
        migration = migration.alias(old, new)?;
    }
    for id in purges {
        migration = migration.purge(id)?;
    }
    let changes = if apply {
        migration.apply(path)?
    } else {
        migration.plan(path)?
    };
    let mut lines: Vec<String> = changes.iter().map(ToString::to_string).collect();
    let count = changes.iter().filter(|change| !change.is_skip()).count();
    lines.push(if count == 0 {
        "no-op: there is nothing to change".to_owned()
    } else if apply {
        format!("changes applied: {count}; restart every server that has this graph open")
    } else {
        format!("changes planned: {count}; this was a dry run, so add --apply to make them")
    });
    Ok(lines)
}

/// Returns a node's lines for `list`. Callers choose their own names, so those are escaped for the terminal.
fn describe_node(node: &IdentityNode) -> Vec<String> {
    let origin = match (node.auto_provisioned, &node.auth_source) {
        (true, Some(source)) => format!("provisioned by {}", source.escape_debug()),
        (true, None) => "provisioned".to_owned(),
        (false, _) => "seeded".to_owned(),
    };
    let id = node.node_id.escape_debug();
    let name = node.display_name.as_deref().unwrap_or_default();
    let kind = node.account_type.as_deref().unwrap_or("-").escape_debug();
    let mut lines = vec![format!("{id}  {name:?}  {kind}  {origin}")];
    for pin in &node.pins {
        lines.push(format!("  pinned to {:?} at {:?}", pin.subject, pin.issuer));
    }
    for grant in &node.grants {
        let granter = grant.granter.escape_debug();
        lines.push(format!("  {} {granter}", grant.scope));
    }
    lines
}

fn describe_grant(grant: &Grant) -> String {
    format!("{} {} {}", grant.grantee, grant.scope, grant.granter)
}

fn parse_alias(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text
        .split_once('=')
        .ok_or("write OLD=NEW, such as @opus=@neo-opus-ada")?;
    Ok((old.to_owned(), new.to_owned()))
}
