//! `seatgate restore`. It adds what the stores have lost, and takes nothing back that they or the audit trail know.

use crate::trail;
use jiff::Timestamp;
use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;

use seatgate::{Block, PinnedAccount, UserBlocks, UserPins};
use secrecy::ExposeSecret;
use serde_json::json;

use super::archive::{Archive, Manifest};
use super::history::History;
use crate::assemble::secret;
use crate::assemble::{blocks, graph, pins, seats, sign_in};
use crate::config::state::SECRET_FILE;
use crate::config::{Config, ConfigFlag, Context, Purpose, state};
use crate::operator::journal;
use crate::secrets::read_secret;

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// What `backup` wrote, or - for stdin
    file: PathBuf,
    /// Also take what was revoked since from this audit file; repeatable
    #[arg(long, value_name = "FILE")]
    audit: Vec<PathBuf>,
    #[command(flatten)]
    config: ConfigFlag,
}

pub async fn restore(args: RestoreArgs) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = args.config.load(Purpose::Run)?;
    let archive = Archive::read(&args.file, &state::folder(&config, &cx))?;
    let manifest = &archive.manifest;
    let store = blocks::open(&config, &mut cx)?;
    let places = [
        (
            manifest.seats.is_some() && config.seats.is_none(),
            "[seats]",
        ),
        (
            manifest.grants.is_some() && config.sign_in.is_none(),
            "[sign_in]",
        ),
        (manifest.has_graph && config.graph.is_none(), "[graph]"),
        (
            manifest.blocks.iter().any(|block| block.in_force) && store.is_none(),
            "user_blocks",
        ),
    ];
    if let Some((_, table)) = places.iter().find(|(is_missing, _)| *is_missing) {
        return Err(cx
            .error(
                "",
                format!("the backup has state for {table}, and this has none: add it"),
            )
            .into());
    }
    let history = History::since(manifest.made_at, journal::files(&config, &cx), &args.audit)?;
    say!("The backup is of {:.0}.", manifest.made_at);

    // First, so that nothing that comes back lets a blocked user in.
    let mut blocked = Vec::new();
    let mut was_lost = false;
    if let Some(store) = &store {
        blocked = restore_blocks(store, manifest, &history).await?;
    }
    let is_blocked = |issuer: &str, subject: &str| {
        blocked
            .iter()
            .flat_map(|block| &block.accounts)
            .any(|account| (&*account.0, &*account.1) == (issuer, subject))
    };
    let mut revision = None;
    let mut status = ExitCode::SUCCESS;
    if let Some((backup, table)) = manifest.seats.as_ref().zip(config.seats.as_ref()) {
        let theirs: Vec<String> = blocked
            .iter()
            .filter_map(|block| {
                block
                    .user
                    .strip_prefix(&table.user_prefix)
                    .map(str::to_owned)
            })
            .collect();
        let on_trail = Vec::from_iter(history.revoked_seats.clone());
        let revoked = [&theirs[..], &on_trail].concat();
        let was_rotated = |name: &str| {
            [name, ""]
                .iter()
                .any(|name| history.rotated_seats.contains(*name))
        };
        let registry = seats::registry(&config, &mut cx)?;
        let mut outcome = registry.restore(backup, &revoked, was_rotated).await;
        // It may be a Kubernetes Secret. As after `user block`, the blocks keep their seats out all the same.
        if let Err(error) = &outcome
            && let Ok(unchanged) = registry.restore(backup, &on_trail, was_rotated).await
        {
            let seats = registry
                .list()
                .await?
                .seats
                .into_iter()
                .filter(|seat| !seat.revoked);
            let names: Vec<_> = seats
                .map(|seat| seat.name)
                .filter(|name| theirs.contains(name))
                .collect();
            say!(
                "{names:?} are blocked, but revoke their seats too where the registry is made: {error}"
            );
            outcome = Ok(unchanged);
        }
        // The other stores do not depend on it.
        match outcome {
            Ok(restored) => {
                let verb = if restored.registry {
                    "restored"
                } else {
                    "kept, since it is no older"
                };
                say!(
                    "seat registry: {verb}; token files written: {:?}",
                    restored.token_files
                );
                if !restored.missing.is_empty() {
                    let fix = "for the backup's, remove the registry and restore again";
                    say!(
                        "  it was begun anew, and lacks the seats {:?}; {fix}",
                        restored.missing
                    );
                }
                (was_lost, revision) = (restored.registry, Some(registry.list().await?.revision));
            }
            Err(error) => {
                eprintln!(
                    "seat registry: not restored: {error}. If it is made elsewhere, revoke {revoked:?} there."
                );
                status = ExitCode::FAILURE;
            }
        }
    }
    if manifest.has_graph {
        if archive.restore_graph(&graph::path(&config, &cx)?)? {
            let again = if history.has_graph_changes {
                "; run `identity seed` and `normalize` again"
            } else {
                ""
            };
            say!("identity graph: restored, with its permissions as they were then{again}");
        } else {
            say!(
                "identity graph: kept, since it has nodes; for the backup's, move it away and restore again"
            );
        }
    }
    if let Some(pins) = pins::open(&config, &mut cx)? {
        restore_pins(&pins, manifest, &history).await?;
    }
    if let Some(backup) = &manifest.grants {
        let is_revoked = |id: &str, issuer: &str, subject: &str| {
            history.revoked_grants.contains(id) || is_blocked(issuer, subject)
        };
        let has_ended = |id: &str, issuer: &str, subject: &str| {
            history.renewed_grants.contains(id) || is_revoked(id, issuer, subject)
        };
        let grants = sign_in::grants(&config, &mut cx)?;
        let added = grants.restore(backup, has_ended).await?;
        // An earlier restore may have had less of the trail.
        for grant in grants
            .list()
            .await?
            .iter()
            .filter(|grant| is_revoked(&grant.id, &grant.issuer, &grant.subject))
        {
            grants.revoke(&grant.id, None).await?;
        }
        say!("grants: {added} restored");
        was_lost |= added > 0;
    }
    if let Some(saved) = &manifest.secret {
        restore_secret(saved, &config, &cx)?;
    }
    journal::record(
        &config,
        &cx,
        "restore",
        json!({"backup_of": trail::written(manifest.made_at), "revision": revision}),
    )
    .await;
    if was_lost && !history.is_whole {
        eprintln!(
            "A store was lost, and no audit trail covers the time since the backup. Block, revoke and rotate again \
             whatever was since then, or run this again with --audit FILE."
        );
    }
    if was_lost && config.redis.is_some() {
        say!(
            "Read for what was revoked since: {:?}. Each replica's trail counts: add any other with --audit.",
            history.files
        );
    }
    say!("Restart any gateway whose SQLite files or secret were lost while it ran.");
    Ok(status)
}

/// Returns those that are in force afterwards.
async fn restore_blocks(
    store: &UserBlocks,
    manifest: &Manifest,
    history: &History,
) -> anyhow::Result<Vec<Block>> {
    let mut saved = manifest.blocks.clone();
    saved.retain(|block| !matches!(history.blocks.get(&block.user), Some(None)));
    let mut added = store.restore(&saved).await?;
    let known = store.list().await?;
    for (user, blocked) in history
        .blocks
        .iter()
        .filter_map(|(user, blocked)| Some((user, blocked.as_ref()?)))
    {
        let is_settled = |block: &Block| {
            block.user == *user
                && (block.in_force
                    || Timestamp::try_from(block.changed_at())
                        .is_ok_and(|time| time > blocked.time))
        };
        if !known.iter().any(is_settled) {
            store.block(user, &blocked.accounts).await?;
            added += 1;
        }
    }
    let in_force: Vec<Block> = store
        .list()
        .await?
        .into_iter()
        .filter(|block| block.in_force)
        .collect();
    say!("user blocks: {added} restored, {} in force", in_force.len());
    Ok(in_force)
}

async fn restore_pins(
    pins: &UserPins,
    manifest: &Manifest,
    history: &History,
) -> anyhow::Result<()> {
    let live = pins.accounts().await?;
    let names = |account: &PinnedAccount| {
        account
            .name
            .iter()
            .chain(&account.reserved)
            .cloned()
            .collect::<Vec<_>>()
    };
    let accounts: HashSet<_> = live
        .iter()
        .map(|account| (&account.issuer, &account.subject))
        .collect();
    let held: HashSet<String> = live.iter().flat_map(names).collect();
    let is_lost = |account: &&PinnedAccount| {
        let mut marks = names(account)
            .into_iter()
            .chain(account.mapped_id())
            .chain([account.issuer.clone()]);
        !accounts.contains(&(&account.issuer, &account.subject))
            && !marks.any(|mark| history.unpinned.contains(&mark))
    };
    let (taken, free): (Vec<PinnedAccount>, Vec<_>) = manifest
        .pins
        .iter()
        .filter(is_lost)
        .cloned()
        .partition(|it| names(it).iter().any(|name| held.contains(name)));
    pins.pin(&free).await?;
    say!("user pins: {} restored", free.len());
    for account in taken {
        let fix = "if that is wrong, use `seatgate identity pin`";
        say!(
            "  {:?} was {:?}'s, and is now another account's; {fix}",
            names(&account),
            account.subject
        );
    }
    Ok(())
}

/// A secret that is in use stays: it may have replaced one that leaked.
fn restore_secret(saved: &str, config: &Config, cx: &Context) -> anyhow::Result<()> {
    let path = state::secret_file(config, cx);
    let is_configured = config.secret_file.is_some() || config.secret_env.is_some();
    if !is_configured && !path.exists() {
        secret::create(&path, saved)?;
        say!("{SECRET_FILE}: restored");
    } else if !read_secret(&path).is_ok_and(|live| live.expose_secret() == saved) {
        let path = path.with_added_extension("restored");
        drop(std::fs::remove_file(&path));
        secret::create(&path, saved)?;
        say!(
            "{SECRET_FILE}: another is in use; for the backup's grants, set previous_secret_file = {path:?}"
        );
    }
    Ok(())
}
