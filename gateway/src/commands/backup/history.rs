//! Reads from the audit trail what has been withdrawn. Where a store is lost or rolled back, nothing else knows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;

use anyhow::ensure;
use jiff::Timestamp;

use crate::trail::{self, Line};

/// What the audit trail says, as far as a restore needs it.
///
/// Withdrawals count however old they are, because a store may have gone back to a time before the backup.
#[derive(Default)]
pub struct History {
    /// Whether the trail reaches back to the backup, and has lost no line.
    pub covers_backup: bool,
    /// The files that were read.
    pub files: Vec<PathBuf>,
    /// What has happened to each seat.
    pub seats: HashMap<String, SeatHistory>,
    /// The latest rotation of all seats at once.
    pub rotation_of_all: Option<Rotation>,
    /// The latest block or unblock of each user.
    pub blocks: BTreeMap<String, BlockEvent>,
    pub revoked_grants: HashSet<String>,
    /// When each connection was last made. A caller who connects again gets the same key.
    pub connections: HashMap<String, Timestamp>,
    /// When each grant or record was last revoked.
    pub revocations: HashMap<String, Timestamp>,
    /// The connections that were made or replaced since the backup.
    pub new_connections: HashSet<String>,
    /// The grants whose sign-in is in the trail. Had one been revoked, the trail would have that too.
    pub signed_in_grants: HashSet<String>,
    /// The grants that were refreshed since the backup. That withdraws the tokens which the backup knows.
    pub refreshed_grants: HashSet<String>,
    /// The user ids and issuers that were unpinned since the backup.
    pub unpinned: HashSet<String>,
    /// Whether the identity graph was seeded or normalized since the backup.
    pub has_graph_changes: bool,
}

/// The latest withdrawals of one seat's tokens.
#[derive(Default)]
pub struct SeatHistory {
    /// When the seat was revoked, unless it has been given a token again since.
    pub revoked_at: Option<Timestamp>,
    pub rotation: Option<Rotation>,
}

/// The replacement of a token.
#[derive(Clone, Copy)]
pub struct Rotation {
    /// When the event was written, which is just after the new token was minted.
    pub recorded_at: Timestamp,
    /// A time such that every token minted before it was withdrawn. The first release's events have none.
    pub withdraws_before: Option<Timestamp>,
}

/// A `user block` or `user unblock`.
pub struct BlockEvent {
    pub time: Timestamp,
    /// The accounts that were blocked, or `None` if the block was lifted.
    pub accounts: Option<Vec<(String, String)>>,
}

impl History {
    /// Reads the trail for a restore of the backup that was made at `made_at`.
    ///
    /// `configured` are the gateway's own files. Each of `named`, which the operator gave, brings its rotated files.
    ///
    /// # Errors
    ///
    /// Fails if a file cannot be read, or holds text but no audit line.
    pub fn read(
        made_at: Timestamp,
        configured: Vec<PathBuf>,
        named: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let mut history = Self::default();
        let files = with_named(configured, named);
        let backup_time = trail::written(made_at);
        let mut has_backup_event = false;
        let mut has_lost_lines = false;
        let mut commands = Vec::new();
        for file in &files {
            let mut count = 0;
            let gaps = trail::read(std::slice::from_ref(file), "", |line, bytes| {
                count += 1;
                if *line.event == *"backup" && *line.backup_of == *backup_time {
                    has_backup_event = true;
                }
                if line.operator.is_some() {
                    commands.push((line.time.to_string(), bytes.to_vec()));
                } else {
                    history.note(line, &backup_time);
                }
                Ok(())
            })?;
            ensure!(
                count > 0 || gaps.damaged == 0,
                "{} holds no audit line: give it as UTF-8 text",
                file.display()
            );
            gaps.report();
            has_lost_lines |= gaps.lost > 0;
        }
        // Several replicas' trails come one after another, and of two commands the later one counts.
        commands.sort_by(|one, other| one.0.cmp(&other.0));
        for (_, bytes) in &commands {
            history.note(&serde_json::from_slice(bytes)?, &backup_time);
        }
        history.covers_backup = has_backup_event && !has_lost_lines;
        history.files = files;
        Ok(history)
    }

    /// Returns the rotations that concern the seat `name`: its own latest one, and the latest of all seats.
    pub fn rotations_of(&self, name: &str) -> impl Iterator<Item = Rotation> {
        let own = self.seats.get(name).and_then(|seat| seat.rotation);
        own.into_iter().chain(self.rotation_of_all)
    }

    fn note(&mut self, line: &Line<'_>, backup_time: &str) {
        let Some(event) = line.event.get() else {
            return;
        };
        let time = line.time.parse().unwrap_or_default();
        let is_since_backup = *line.time >= *backup_time;
        let is_allowed = *line.verdict == *"allow";
        match event {
            "seat-revoke" | "seat-mint" | "seat-reinstate" | "seat-rotate" => {
                self.note_seat(event, line, time);
            }
            "user-block" | "user-unblock" => {
                let mut accounts = None;
                if event == "user-block" {
                    accounts = Some(line.accounts.clone());
                }
                let user = line.caller.to_string();
                self.blocks.insert(user, BlockEvent { time, accounts });
            }
            "revocation" => {
                self.revoked_grants.insert(line.grant.to_string());
                let latest = self.revocations.entry(line.grant.to_string()).or_default();
                *latest = (*latest).max(time);
            }
            "connection" => {
                let latest = self.connections.entry(line.grant.to_string()).or_default();
                *latest = (*latest).max(time);
                if is_since_backup {
                    self.new_connections.insert(line.grant.to_string());
                }
            }
            "sign-in" if is_allowed => _ = self.signed_in_grants.insert(line.grant.to_string()),
            "refresh" if is_allowed && is_since_backup => {
                self.refreshed_grants.insert(line.grant.to_string());
            }
            "identity-unpin" if is_since_backup => {
                if let Some(name) = line.caller.get().or(line.issuer.get()) {
                    self.unpinned.insert(name.trim_start_matches('@').into());
                }
            }
            "identity-seed" | "identity-normalize" if is_since_backup => {
                self.has_graph_changes = true;
            }
            _ => {}
        }
    }

    fn note_seat(&mut self, event: &str, line: &Line<'_>, time: Timestamp) {
        let mut rotation = Rotation {
            recorded_at: time,
            withdraws_before: line.started.parse().ok(),
        };
        let Some(name) = line.seat.get() else {
            self.rotation_of_all = Some(rotation);
            return;
        };
        let seat = self.seats.entry(name.to_owned()).or_default();
        match event {
            "seat-revoke" => seat.revoked_at = Some(time),
            "seat-rotate" => seat.rotation = Some(rotation),
            // A first mint withdraws nothing.
            "seat-mint" if seat.revoked_at.is_none() => {}
            // The seat has a token again, and those from before its revocation stay withdrawn.
            _ => {
                rotation.withdraws_before = rotation.withdraws_before.or(seat.revoked_at);
                seat.rotation = Some(rotation);
                seat.revoked_at = None;
            }
        }
    }
}

/// Adds each of `named` and its rotated files to `files`, so that no file is there twice.
fn with_named(mut files: Vec<PathBuf>, named: &[PathBuf]) -> Vec<PathBuf> {
    for path in named {
        let added = if path.is_file() {
            trail::with_rotated(path)
        } else {
            vec![path.clone()]
        };
        let real_paths: HashSet<_> = added.iter().map(|it| it.canonicalize().ok()).collect();
        files.retain(|known| !real_paths.contains(&known.canonicalize().ok()));
        files.extend(added);
    }
    files
}
