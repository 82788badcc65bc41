//! What the audit trail says was withdrawn since a backup. Where a store is lost, nothing else can.

use anyhow::ensure;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use jiff::Timestamp;

use crate::trail::{self, Line};

#[derive(Default)]
pub struct History {
    /// Whether the trail reaches back to the backup, without a gap.
    pub is_whole: bool,
    pub files: Vec<PathBuf>,
    pub revoked_seats: Vec<String>,
    /// An empty name stands for all.
    pub rotated_seats: HashSet<String>,
    /// For each user, their latest block, or `None` if that was lifted.
    pub blocks: BTreeMap<String, Option<Blocked>>,
    pub revoked_grants: HashSet<String>,
    /// A renewal withdraws the tokens that the backup knows.
    pub renewed_grants: HashSet<String>,
    /// User ids and issuers.
    pub unpinned: HashSet<String>,
    pub has_graph_changes: bool,
}

pub struct Blocked {
    pub time: Timestamp,
    pub accounts: Vec<(String, String)>,
}

impl History {
    /// `named` are the files that the operator gave, each of which stands for its rotated ones too.
    pub fn since(
        made_at: Timestamp,
        mut files: Vec<PathBuf>,
        named: &[PathBuf],
    ) -> anyhow::Result<Self> {
        for path in named {
            let all = if path.is_file() {
                trail::with_rotated(path)
            } else {
                vec![path.clone()]
            };
            files.retain(|known| {
                all.iter()
                    .all(|new| new.canonicalize().ok() != known.canonicalize().ok())
            });
            files.extend(all);
        }
        let mut history = Self::default();
        let time = trail::written(made_at);
        let mut events = Vec::new();
        let mut lost = 0;
        for file in &files {
            let mut count = 0;
            let gaps = trail::read(std::slice::from_ref(file), "", |line, bytes| {
                count += 1;
                history.is_whole |= *line.event == *"backup" && *line.backup_of == *time;
                if line.operator.is_some() && *line.time >= *time {
                    events.push((line.time.to_string(), bytes.to_vec()));
                } else if *line.time >= *time {
                    history.note(line);
                }
                Ok(())
            })?;
            ensure!(
                count > 0 || gaps.damaged == 0,
                "{} holds no audit line: give it as UTF-8 text",
                file.display()
            );
            gaps.report();
            lost += gaps.lost;
        }
        // The trails of several replicas come one after another, and the latest word counts.
        events.sort_by(|one, other| one.0.cmp(&other.0));
        events
            .iter()
            .flat_map(|(_, bytes)| serde_json::from_slice(bytes))
            .for_each(|line| history.note(&line));
        Ok(Self {
            is_whole: history.is_whole && lost == 0,
            files,
            ..history
        })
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
                let blocked = Blocked {
                    time: line.time.parse().unwrap_or_default(),
                    accounts: line.accounts.clone(),
                };
                self.blocks.insert(line.caller.to_string(), Some(blocked));
            }
            "user-unblock" => drop(self.blocks.insert(line.caller.to_string(), None)),
            "revocation" => _ = self.revoked_grants.insert(line.grant.to_string()),
            "refresh" if *line.verdict == *"allow" => {
                _ = self.renewed_grants.insert(line.grant.to_string())
            }
            "identity-unpin" => {
                self.unpinned.extend(
                    line.caller
                        .get()
                        .or(line.issuer.get())
                        .map(|it| it.trim_start_matches('@').into()),
                );
            }
            "identity-seed" | "identity-normalize" => self.has_graph_changes = true,
            _ => {}
        }
    }
}
