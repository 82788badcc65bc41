//! The one way in which a command changes state.
//!
//! Every write goes through [`Changes`], which adds its events to the audit trail as soon as the write is in force.
//! `restore` relies on those events. A change that a Redis replica has not confirmed is a warning, not a failure.

use std::fmt::Display;
use std::process::ExitCode;

use jiff::Timestamp;
use seatgate::seat::{Registry, SeatChange, SeatOutcome};
use seatgate::sign_in::GrantSummary;
use seatgate::store::{RecordStore, RevokedRecord, Unconfirmed, Written};
use seatgate::{BlockChange, UserBlocks};
use serde_json::json;

use super::journal::{Event, Journal};
use crate::assemble::{grants, seats};
use crate::config::{Config, Context};
use crate::trail;

/// The changes that one run of a command makes.
#[derive(Default)]
pub struct Changes {
    journal: Journal,
    /// The warning of the latest write that a replica did not confirm.
    unconfirmed: Option<Unconfirmed>,
    has_failed: bool,
}

impl Changes {
    /// Begins the changes of a command, whose events go to the audit trail of `config`.
    pub fn new(config: &Config, cx: &Context) -> Self {
        Self {
            journal: Journal::of(config, cx),
            ..Self::default()
        }
    }

    /// Records the events of a write that is in force, notes its warning, and returns its value.
    pub async fn commit<T>(&mut self, written: Written<T>, events: Vec<Event>) -> T {
        self.journal.record(events).await;
        if written.unconfirmed.is_some() {
            self.unconfirmed = written.unconfirmed;
        }
        written.value
    }

    /// Records the event of a change that has no replicas to wait for, such as one to the identity graph.
    pub async fn record(&mut self, event: Event) {
        self.journal.record(vec![event]).await;
    }

    /// Changes the seat registry, with one event for each seat, or a single one if all are rotated.
    ///
    /// # Errors
    ///
    /// Fails if the registry cannot be opened, or refuses the change.
    pub async fn seats(
        &mut self,
        change: SeatChange,
        config: &Config,
        cx: &mut Context,
    ) -> anyhow::Result<SeatOutcome> {
        let registry = seats::registry(config, cx)?;
        self.seats_in(&registry, change, config).await
    }

    /// Does the same as [`seats`](Self::seats), with a `registry` that the caller has opened.
    ///
    /// # Errors
    ///
    /// Fails if the registry cannot be used, or refuses the change.
    pub async fn seats_in(
        &mut self,
        registry: &Registry,
        change: SeatChange,
        config: &Config,
    ) -> anyhow::Result<SeatOutcome> {
        let started = trail::written(Timestamp::now());
        let written = registry.apply(change.clone()).await?;
        let outcome = &written.value;
        let minted = outcome.minted.iter().map(|seat| Some(seat.name()));
        let revoked = outcome.revoked.iter().map(|name| Some(name.as_str()));
        let (name, seats): (_, Vec<Option<&str>>) = match change {
            SeatChange::Mint(_) | SeatChange::MintWith(..) => ("seat-mint", minted.collect()),
            SeatChange::Reinstate(_) => ("seat-reinstate", minted.collect()),
            SeatChange::Revoke(_) => ("seat-revoke", revoked.collect()),
            SeatChange::RotateAll => ("seat-rotate", vec![None]),
            _ => ("seat-rotate", minted.collect()),
        };
        let prefix = config.seats.as_ref().map_or("", |it| &it.user_prefix);
        let mut events = Vec::new();
        for seat in seats {
            let mut details = json!({
                "caller": seat.map(|seat| format!("{prefix}{seat}")),
                "seat": seat,
                "revision": outcome.revision,
                "started": started,
            });
            if let SeatChange::MintWith(_, terms) = &change
                && !terms.is_empty()
            {
                details["terms"] = json!(terms);
            }
            events.push(Event::new(name, details));
        }
        Ok(self.commit(written, events).await)
    }

    /// Blocks and unblocks users in one write, with an event for each.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn blocks(
        &mut self,
        store: &UserBlocks,
        changes: &[BlockChange],
    ) -> anyhow::Result<()> {
        let written = store.apply(changes).await?;
        let mut events = Vec::new();
        for change in changes {
            match change {
                BlockChange::Block { user, accounts } => {
                    let details = json!({"caller": user, "accounts": accounts});
                    events.push(Event::new("user-block", details));
                }
                BlockChange::Unblock { user } => {
                    events.push(Event::new("user-unblock", json!({"caller": user})));
                }
                _ => {}
            }
        }
        self.commit(written, events).await;
        Ok(())
    }

    /// Revokes the grants `ids` in one write, with an event for each, and returns those that were in force.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be opened or written.
    pub async fn revoke_grants(
        &mut self,
        ids: &[String],
        config: &Config,
        cx: &mut Context,
    ) -> anyhow::Result<Vec<GrantSummary>> {
        let written = grants::grants(config, cx)?.revoke_all(ids, None).await?;
        let source = config
            .sign_in
            .as_ref()
            .and_then(|table| table.source(config, cx).ok());
        let mut events = Vec::new();
        for grant in &written.value {
            // These are the members of the line that a gateway writes when it revokes a grant itself.
            let details = json!({
                "caller": grant.user,
                "source": source,
                "subject": grant.subject,
                "resource": grant.resource,
                "client": grant.client,
                "client_name": grant.client_name,
                "grant": grant.id,
                "actor": grant.agent,
                "verdict": "allow",
                "reason": "by-operator",
            });
            events.push(Event::new("revocation", details));
        }
        Ok(self.commit(written, events).await)
    }

    /// Revokes the records for whose kind, key and owner `has_ended` returns true, with an event for each.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn revoke_records(
        &mut self,
        store: &RecordStore,
        has_ended: impl Fn(&str, &str, Option<&str>) -> bool,
    ) -> anyhow::Result<Vec<RevokedRecord>> {
        let written = store.revoke_where(has_ended).await?;
        let mut events = Vec::new();
        for record in &written.value {
            let details = json!({
                "caller": record.owner,
                "kind": record.kind,
                "grant": record.key,
                "verdict": "allow",
                "reason": "by-operator",
            });
            events.push(Event::new("revocation", details));
        }
        Ok(self.commit(written, events).await)
    }

    /// Reports that one part of the command has failed. The rest goes on, and the exit status will be 1.
    pub fn fail(&mut self, error: impl Display) {
        eprintln!("error: {error}");
        self.has_failed = true;
    }

    /// Prints the warning about replicas, if there is one, and returns the command's exit status.
    pub fn finish(self) -> ExitCode {
        if let Some(warning) = self.unconfirmed {
            eprintln!("warning: {warning}");
        }
        if self.has_failed {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        }
    }
}
