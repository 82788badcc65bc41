//! What the audit trail says was withdrawn since a backup. Where a store is lost, nothing else can.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use jiff::Timestamp;

use crate::trail::{self, Line};

#[derive(Default)]
pub struct History {
    /// Whether the trail reaches back to the backup, without a gap.
    pub is_whole: bool,
    pub revoked_seats: Vec<String>,
    /// An empty name stands for all.
    pub rotated_seats: HashSet<String>,
    /// For each user, their latest block, or `None` if that was lifted.
    pub blocks: BTreeMap<String, Option<Blocked>>,
    /// Ended, or renewed, which withdraws the tokens that the backup knows.
    pub grants: HashSet<String>,
    /// User ids and issuers.
    pub unpinned: HashSet<String>,
    pub has_graph_changes: bool,
}

pub struct Blocked {
    pub time: Timestamp,
    pub accounts: Vec<(String, String)>,
}

impl History {
    pub fn since(time: Timestamp, files: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut history, time) = (Self::default(), trail::written(time));
        // The trails of several replicas come one after another, so the latest word is told by its time.
        let mut latest: BTreeMap<String, String> = BTreeMap::new();
        let gaps = trail::read(files, "", |line, _| {
            history.is_whole |= *line.time < *time || *line.event == *"backup";
            let is_superseded = line.event.starts_with("user-") && {
                let known = latest.entry(line.caller.to_string()).or_default();
                *known = line.time.to_string().max(std::mem::take(known));
                **known > *line.time
            };
            if *line.time >= *time && !is_superseded {
                history.note(line);
            }
            Ok(())
        })?;
        history.is_whole &= gaps.lost == 0;
        Ok(history)
    }

    fn note(&mut self, line: &Line<'_>) {
        match &*line.event {
            "seat-revoke" => self.revoked_seats.push(line.seat.to_string()),
            "seat-reinstate" => {
                self.revoked_seats.retain(|seat| *seat != *line.seat);
                self.rotated_seats.insert(line.seat.to_string());
            }
            "seat-rotate" => _ = self.rotated_seats.insert(line.seat.to_string()),
            "user-block" => {
                let blocked =
                    Blocked { time: line.time.parse().unwrap_or_default(), accounts: line.accounts.clone() };
                self.blocks.insert(line.caller.to_string(), Some(blocked));
            }
            "user-unblock" => drop(self.blocks.insert(line.caller.to_string(), None)),
            "revocation" | "refresh" if *line.verdict == *"allow" => {
                _ = self.grants.insert(line.grant.to_string())
            }
            "identity-unpin" => {
                self.unpinned.extend(
                    line.caller.get().or(line.issuer.get()).map(|it| it.trim_start_matches('@').into()),
                );
            }
            "identity-seed" | "identity-normalize" => self.has_graph_changes = true,
            _ => {}
        }
    }
}
