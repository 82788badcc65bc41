//! `seatgate restore`: adds what the stores have lost, and takes back nothing that they or the audit trail know.
//!
//! The blocks come first, so that nothing which comes back lets a blocked user in. After that, a store that fails
//! does not stop the others.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;

use jiff::Timestamp;
use seatgate::store::RestoreReport;
use seatgate::{Block, BlockChange, PinChange, PinnedAccount};
use serde_json::json;

use super::archive::{Archive, Manifest};
use super::history::History;
use super::{seats, secrets};
use crate::assemble::{self, blocks, grants, graph, pins, records};
use crate::config::{Config, ConfigFlag, Context, Purpose, state};
use crate::error::UsageError;
use crate::operator::changes::Changes;
use crate::operator::journal::{self, Event};
use crate::trail;

/// The most grants to name in a warning.
const MOST_NAMED: usize = 20;

/// The arguments of `seatgate restore`.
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

/// One run of the command.
struct Restore<'a> {
    manifest: &'a Manifest,
    history: History,
    config: Config,
    cx: Context,
    changes: Changes,
    /// The blocks that are in force once they have been restored.
    blocked: Vec<Block>,
    /// The seat registry's revision once it has been restored.
    seat_revision: Option<u64>,
}

/// Runs `seatgate restore`.
///
/// # Errors
///
/// Fails if the backup or the trail cannot be read, the configuration has no place for part of the backup, or the
/// blocks cannot be restored.
pub async fn restore(args: RestoreArgs) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = args.config.load(Purpose::Run)?;
    let archive = Archive::read(&args.file, &state::folder(&config, &cx))?;
    let manifest = &archive.manifest;
    require_places(manifest, &config, &mut cx)?;
    let history = History::read(manifest.made_at, journal::files(&config, &cx), &args.audit)?;
    say!("The backup is of {:.0}.", manifest.made_at);

    let mut restore = Restore {
        manifest,
        history,
        changes: Changes::new(&config, &cx),
        config,
        cx,
        blocked: Vec::new(),
        seat_revision: None,
    };
    restore.blocks().await?;
    let outcomes = [
        ("seat registry", restore.seats().await),
        ("identity graph", restore.graph(&archive)),
        ("user pins", restore.pins().await),
        ("grants", restore.grants().await),
        ("records", restore.records().await),
        (
            "secret",
            secrets::restore(manifest, &restore.config, &restore.cx),
        ),
    ];
    for (store, outcome) in outcomes {
        if let Err(error) = outcome {
            restore
                .changes
                .fail(format!("{store}: not restored: {error}"));
        }
    }
    Ok(restore.finish().await)
}

/// Checks that the configuration has a store for everything in the backup.
fn require_places(
    manifest: &Manifest,
    config: &Config,
    cx: &mut Context,
) -> Result<(), UsageError> {
    let has_blocks = manifest.blocks.iter().any(|block| block.in_force);
    let missing = if manifest.seats.is_some() && config.seats.is_none() {
        "[seats]"
    } else if manifest.grants.is_some() && config.sign_in.is_none() {
        "[sign_in]"
    } else if manifest.has_graph && config.graph.is_none() {
        "[graph]"
    } else if has_blocks && blocks::open(config, cx)?.is_none() {
        "user_blocks"
    } else {
        return Ok(());
    };
    let message = format!("the backup has state for {missing}, and this has none: add it");
    Err(cx.error("", message))
}

impl Restore<'_> {
    /// Adds the backup's blocks and the trail's, except those that were lifted later.
    async fn blocks(&mut self) -> anyhow::Result<()> {
        let Some(store) = blocks::open(&self.config, &mut self.cx)? else {
            return Ok(());
        };
        let mut saved = Vec::new();
        for block in &self.manifest.blocks {
            let event = self.history.blocks.get(&block.user);
            if !event.is_some_and(|it| it.accounts.is_none() && it.time >= changed_at(block)) {
                saved.push(BlockChange::Restore(block.clone()));
            }
        }
        // The trail has the events of these changes already.
        let written = store.apply(&saved).await?;
        let mut added = self.changes.commit(written, Vec::new()).await;

        let known = store.list().await?;
        let known: HashMap<&str, &Block> = known.iter().map(|it| (&*it.user, it)).collect();
        let mut from_trail = Vec::new();
        for (user, event) in &self.history.blocks {
            let is_settled = known
                .get(user.as_str())
                .is_some_and(|block| block.in_force || changed_at(block) > event.time);
            if !is_settled && let Some(accounts) = &event.accounts {
                from_trail.push(BlockChange::Block {
                    user: user.clone(),
                    accounts: accounts.clone(),
                });
            }
        }
        if !from_trail.is_empty() {
            let written = store.apply(&from_trail).await?;
            added += self.changes.commit(written, Vec::new()).await;
        }

        self.blocked = store.list().await?;
        self.blocked.retain(|block| block.in_force);
        let in_force = self.blocked.len();
        say!("user blocks: {added} restored, {in_force} in force");
        Ok(())
    }

    async fn seats(&mut self) -> anyhow::Result<()> {
        let Some(table) = &self.config.seats else {
            return Ok(());
        };
        let registry = assemble::seats::registry(&self.config, &mut self.cx)?;
        let Some(backup) = &self.manifest.seats else {
            return Ok(seats::repair(&registry, &self.history, &mut self.changes).await?);
        };
        let blocked_seats = self
            .blocked
            .iter()
            .filter_map(|block| block.user.strip_prefix(&table.user_prefix))
            .collect();
        let revision = seats::restore(
            &registry,
            backup,
            self.manifest.made_at,
            &self.history,
            &blocked_seats,
            &mut self.changes,
        );
        self.seat_revision = Some(revision.await?);
        Ok(())
    }

    fn graph(&self, archive: &Archive) -> anyhow::Result<()> {
        if !self.manifest.has_graph {
            return Ok(());
        }
        if !archive.restore_graph(&graph::path(&self.config, &self.cx)?)? {
            say!(
                "identity graph: kept, since it has nodes; for the backup's, move it away and restore again"
            );
            return Ok(());
        }
        let mut line = "restored, with its permissions as they were then".to_owned();
        if self.history.has_graph_changes {
            line += "; run `identity seed` and `normalize` again";
        }
        say!("identity graph: {line}");
        Ok(())
    }

    /// Adds the pins of accounts that the store lacks, unless they were unpinned or another account has the name.
    async fn pins(&mut self) -> anyhow::Result<()> {
        let Some(pins) = pins::open(&self.config, &mut self.cx)? else {
            return Ok(());
        };
        let live = pins.accounts().await?;
        let accounts: HashSet<_> = live.iter().map(|it| (&it.issuer, &it.subject)).collect();
        let held: HashSet<&String> = live.iter().flat_map(names).collect();
        let unpinned = &self.history.unpinned;

        let mut free = Vec::new();
        let mut taken = Vec::new();
        for account in &self.manifest.pins {
            let was_unpinned = unpinned.contains(&account.issuer)
                || names(account).any(|name| unpinned.contains(name))
                || account.mapped_id().is_some_and(|id| unpinned.contains(&id));
            if was_unpinned || accounts.contains(&(&account.issuer, &account.subject)) {
                continue;
            }
            if names(account).any(|name| held.contains(name)) {
                taken.push(account);
            } else {
                free.push(account.clone());
            }
        }
        let written = pins.apply(PinChange::Pin(&free)).await?;
        self.changes.commit(written, Vec::new()).await;
        say!("user pins: {} restored", free.len());
        for account in taken {
            say!(
                "  {:?} was {:?}'s, and is now another account's; if that is wrong, use `seatgate identity pin`",
                names(account).collect::<Vec<_>>(),
                account.subject
            );
        }
        Ok(())
    }

    /// Revokes again the grants that the trail has as revoked, and adds the lost ones that are still good.
    async fn grants(&mut self) -> anyhow::Result<()> {
        if self.config.sign_in.is_none() {
            return Ok(());
        }
        let store = grants::grants(&self.config, &mut self.cx)?;
        let history = &self.history;
        let accounts = self.blocked.iter().flat_map(|block| &block.accounts);
        let blocked: HashSet<(&str, &str)> = accounts.map(|it| (&*it.0, &*it.1)).collect();
        let is_revoked = |id: &str, issuer: &str, subject: &str| {
            history.revoked_grants.contains(id) || blocked.contains(&(issuer, subject))
        };

        // This comes first, since restoring lets gateways that saw a rollback trust the store again.
        let mut revived = Vec::new();
        let mut kept = Vec::new();
        for grant in store.list().await? {
            if is_revoked(&grant.id, &grant.issuer, &grant.subject) {
                revived.push(grant.id);
            } else {
                kept.push(grant);
            }
        }
        if !revived.is_empty() {
            let revoked = self
                .changes
                .revoke_grants(&revived, &self.config, &mut self.cx);
            say!("grants: {} revoked again", revoked.await?.len());
        }

        let in_backup = RefCell::new(HashSet::new());
        let has_ended = |id: &str, issuer: &str, subject: &str| {
            in_backup.borrow_mut().insert(id.to_owned());
            history.refreshed_grants.contains(id) || is_revoked(id, issuer, subject)
        };
        let backup = self.manifest.grants.clone().unwrap_or_default();
        let written = store.restore_and_report(&backup, has_ended).await?;
        describe("grants", &self.changes.commit(written, Vec::new()).await);

        // A grant that is older than the backup and is not in it had been revoked or lost by then.
        kept.retain(|grant| {
            Timestamp::try_from(grant.created_at).is_ok_and(|time| time <= self.manifest.made_at)
                && !in_backup.borrow().contains(&grant.id)
                && !history.signed_in_grants.contains(&grant.id)
        });
        if !kept.is_empty() {
            let ids: Vec<&str> = kept.iter().take(MOST_NAMED).map(|it| &*it.id).collect();
            eprintln!(
                "warning: {} grant(s) are older than the backup and are not in it, and no audit trail covers that \
                 time. If the store went back to before the backup, revoke them again with `seatgate grant \
                 revoke`: {ids:?}",
                kept.len()
            );
        }
        Ok(())
    }

    /// Restores the records of every other kind. A blocked user's, and those that the trail has as revoked, are left
    /// out, and are revoked again if the store has them.
    async fn records(&mut self) -> anyhow::Result<()> {
        let has_agents = self.config.agents.is_some();
        if self.manifest.records.is_none() && !has_agents && !records::exist(&self.config, &self.cx)
        {
            return Ok(());
        }
        let blocked: HashSet<&str> = self.blocked.iter().map(|it| &*it.user).collect();
        let has_ended = |_kind: &str, key: &str, owner: Option<&str>| {
            let revoked_at = self.history.revocations.get(key);
            (revoked_at.is_some() && revoked_at >= self.history.connections.get(key))
                || owner.is_some_and(|owner| blocked.contains(owner))
        };
        let store = records::open_without_secret(&self.config, &mut self.cx)?;
        let revoked = self.changes.revoke_records(&store, has_ended).await?;
        if !revoked.is_empty() {
            say!("records: {} revoked again", revoked.len());
        }
        // An approval in the backup, or in a store that went back in time, may have been used since.
        let is_approval =
            |kind: &str, _: &str, _: Option<&str>| seatgate::Approvals::KINDS.contains(&kind);
        let withdrawn = self.changes.revoke_records(&store, is_approval).await?;
        if !withdrawn.is_empty() {
            say!("approvals: all are withdrawn, so their callers ask again");
        }
        // Even an empty backup is restored, since that lets gateways that saw a rollback trust the store again.
        let backup = self.manifest.records.clone().unwrap_or_default();
        let is_outdated = |kind: &str, key: &str, owner: Option<&str>| {
            is_approval(kind, key, owner)
                || has_ended(kind, key, owner)
                || self.history.new_connections.contains(key)
        };
        let written = store.restore(&backup, is_outdated).await?;
        let report = self.changes.commit(written, Vec::new()).await;
        if !backup.is_empty() {
            describe("records", &report);
        }
        // The store may have lost the revocation of a delegated token.
        if has_agents {
            let written = seatgate::Agents::revoke_all(&store).await?;
            self.changes.commit(written, Vec::new()).await;
            say!("delegated tokens: all have ended, so their callers delegate again");
        }
        Ok(())
    }

    /// Records the restore, and says what it could not know.
    async fn finish(mut self) -> ExitCode {
        let details = json!({
            "backup_of": trail::written(self.manifest.made_at),
            "revision": self.seat_revision,
        });
        self.changes.record(Event::new("restore", details)).await;
        // A store that looks whole may still be an older copy, so this does not depend on what was restored.
        if !self.history.covers_backup {
            eprintln!(
                "warning: no audit trail covers the time since the backup, so this restore cannot know what was \
                 withdrawn since. If any store was lost or went back in time, block, revoke, rotate and unpin again \
                 whatever was since then, or run this again with --audit FILE."
            );
        }
        if self.config.redis.is_some() {
            say!(
                "Read for what was revoked since: {:?}. Each replica's trail counts: add any other with --audit.",
                self.history.files
            );
        }
        say!("Restart any gateway whose identity graph or secret was lost while it ran.");
        self.changes.finish()
    }
}

fn changed_at(block: &Block) -> Timestamp {
    Timestamp::try_from(block.changed_at()).unwrap_or_default()
}

/// Returns the user ids that an account holds or reserves.
fn names(account: &PinnedAccount) -> impl Iterator<Item = &String> {
    account.name.iter().chain(&account.reserved)
}

fn describe(store: &str, report: &RestoreReport) {
    say!("{store}: {} restored", report.added);
    if report.damaged > 0 {
        eprintln!(
            "warning: {store}: {} in the backup are damaged, and were left out",
            report.damaged
        );
    }
    if report.is_backup_after_loss {
        eprintln!(
            "warning: {store}: the backup was made after the store had lost changes, so this restore cannot know of \
             a lost revocation that is in no audit trail. Revoke those again, or run this again with --audit FILE."
        );
    }
    if report.undecided > 0 {
        eprintln!(
            "warning: {store}: {} were left out, since the store cannot tell whether they were revoked",
            report.undecided
        );
    }
}
