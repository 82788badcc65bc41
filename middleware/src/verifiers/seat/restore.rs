//! Backing up a registry with its token files, and restoring it without bringing back a withdrawn token.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::document::{Document, FORMAT_VERSION, Row};
use super::token_files::{TokenFiles, read_token, token_path};
use super::{Minted, Registry, SeatError};
use crate::store::Unconfirmed;
use crate::store::disk::blocking;
use crate::store::mark::MARK_KEY;
use crate::store::retry::contended;

/// A copy of a registry, and of the tokens in its files. `Debug` does not show them.
#[derive(Clone, Deserialize, Serialize)]
pub struct SeatBackup {
    registry: String,
    tokens: BTreeMap<String, String>,
}

/// What [`Registry::restore`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Whether the backup took the registry's place. A registry that is as new or newer stays.
    pub registry: bool,
    /// The seats whose token file was missing or out of date, and has been written.
    pub token_files: Vec<String>,
    /// The seats that the backup has, and that the registry which stayed has never had.
    pub missing: Vec<String>,
    /// A warning to show if a Redis replica did not confirm the change.
    pub unconfirmed: Option<Unconfirmed>,
}

impl Registry {
    /// Copies the registry and its token files. Returns `None` before the first mint.
    ///
    /// # Errors
    ///
    /// Fails if the registry cannot be used, or a token file cannot be read.
    pub async fn backup(&self) -> Result<Option<SeatBackup>, SeatError> {
        let Some(bytes) = self.table.document().await? else {
            return Ok(None);
        };
        let tokens = self.read_tokens(&self.parse(&bytes)?).await?;
        Ok(Some(SeatBackup {
            registry: String::from_utf8_lossy(&bytes).into_owned(),
            tokens,
        }))
    }

    /// Puts `backup` in the place of a registry that is missing, damaged or older, and writes those of its tokens that
    /// are still valid to their files.
    ///
    /// What happened since the backup is applied first: the seats `revoked` are revoked again, and those for which
    /// `was_rotated` holds get new tokens. Verifiers that found the registry older then accept it, unless it has a
    /// token that they saw withdrawn.
    ///
    /// # Errors
    ///
    /// Fails if the backup or the registry is another plane's or from a later release, or if something that has to be
    /// written cannot be.
    pub async fn restore(
        &self,
        backup: &SeatBackup,
        revoked: &[String],
        was_rotated: impl Fn(&str) -> bool,
    ) -> Result<Restored, SeatError> {
        let saved = self.parse(backup.registry.as_bytes())?;
        let files = match &self.tokens_dir {
            Some(folder) => TokenFiles::lock(Arc::clone(folder)).await.map(Some),
            None => Ok(None),
        };
        let old = self.table.document().await?;
        let live = match &old {
            Some(bytes) => self.parse_unless_garbage(bytes)?,
            None => None,
        };
        let (is_kept, mut document) = match live {
            Some(live) if age(&live) >= age(&saved) => (true, live),
            _ => (false, saved.clone()),
        };
        let old_revision = document.revision;
        let mut tokens = self.withdraw_again(&mut document, &saved, revoked, was_rotated)?;
        let begins_anew = !is_kept || self.table.get(MARK_KEY).await?.is_some();
        if begins_anew {
            // Gateways that saw later revisions then accept it, and still refuse any token that they saw withdrawn.
            document.begun_at = Some(Timestamp::now());
            document.format_version = FORMAT_VERSION;
        }

        // A gateway needs no token files and may be unable to write them, so only a new token has to reach its file.
        let mut files = if tokens.is_empty() {
            files.unwrap_or_default()
        } else {
            files?
        };
        tokens.extend(self.lost_tokens(&document, backup).await?);
        if tokens.is_empty() {
            files = None;
        }
        if let Some(files) = &files {
            files.write_journal(&tokens).await?;
        }
        let mut receipt = None;
        if begins_anew || document.revision != old_revision {
            let new = document.to_bytes()?.into();
            let written = self.table.replace_document(old, new).await?;
            receipt = Some(written.ok_or_else(contended)?);
        }
        let delivered = match files {
            Some(files) => files.deliver(tokens).await?,
            None => Vec::new(),
        };

        let known = document.seat_names();
        let saved_names = saved.rows.iter().map(Row::name);
        Ok(Restored {
            registry: !is_kept,
            token_files: delivered.into_iter().map(|seat| seat.name).collect(),
            missing: saved_names
                .filter(|name| !known.contains(name))
                .map(Into::into)
                .collect(),
            unconfirmed: self.table.confirm(receipt, ()).await?.unconfirmed,
        })
    }

    /// Repeats in `document` the revocations and rotations since the backup `saved`, and returns the new tokens.
    fn withdraw_again(
        &self,
        document: &mut Document,
        saved: &Document,
        revoked: &[String],
        was_rotated: impl Fn(&str) -> bool,
    ) -> Result<Vec<Minted>, SeatError> {
        // Only a token that the backup has too can be one that was withdrawn since.
        let present: HashSet<Digest> = document.rows.iter().map(|row| row.token_hash).collect();
        let candidates: BTreeSet<&str> = saved
            .rows
            .iter()
            .filter(|row| present.contains(&row.token_hash))
            .map(Row::name)
            .collect();
        let revoked: HashSet<&str> = revoked.iter().map(String::as_str).collect();
        let mut to_revoke = HashSet::new();
        let mut to_rotate = Vec::new();
        for name in candidates {
            if revoked.contains(name) {
                to_revoke.insert(name);
            } else if was_rotated(name) {
                to_rotate.push(name);
            }
        }
        document.revoke(&to_revoke)?;
        document.replace(&to_rotate, Duration::ZERO, &self.plane)
    }

    /// Lists the tokens of `backup` that are valid in `document` and missing from their files.
    async fn lost_tokens(
        &self,
        document: &Document,
        backup: &SeatBackup,
    ) -> Result<Vec<Minted>, SeatError> {
        let in_files = self.read_tokens(document).await?;
        let mut lost = Vec::new();
        for row in &document.rows {
            if !in_files.contains_key(row.name())
                && let Some(token) = backup.tokens.get(row.name())
                && Digest::of(token) == row.token_hash
            {
                lost.push(Minted {
                    name: row.name().to_owned(),
                    generation: document.generation,
                    token: token.as_str().into(),
                    path: None,
                });
            }
        }
        Ok(lost)
    }

    /// Parses the live registry. Returns `None` if it is not even JSON, and so may be replaced. A registry of another
    /// plane or a later release is an error.
    fn parse_unless_garbage(&self, bytes: &[u8]) -> Result<Option<Document>, SeatError> {
        match self.parse(bytes) {
            Ok(document) => Ok(Some(document)),
            Err(error) if serde_json::from_slice::<IgnoredAny>(bytes).is_ok() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Reads the token files, and returns by name the tokens that are valid in `document`.
    async fn read_tokens(
        &self,
        document: &Document,
    ) -> Result<BTreeMap<String, String>, SeatError> {
        let Some(folder) = self.tokens_dir.clone() else {
            return Ok(BTreeMap::new());
        };
        let rows = document.rows.clone();
        let tokens = blocking(move || {
            let mut tokens = BTreeMap::new();
            for row in rows {
                if let Some(token) = read_token(&token_path(&folder, row.name()))?
                    && Digest::of(&token) == row.token_hash
                {
                    tokens.insert(row.name().to_owned(), token);
                }
            }
            Ok(tokens)
        });
        Ok(tokens.await?)
    }
}

/// Orders registries from older to newer.
fn age(document: &Document) -> (Option<Timestamp>, u64, u64) {
    (document.begun_at, document.generation, document.revision)
}

impl fmt::Debug for SeatBackup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeatBackup").finish_non_exhaustive()
    }
}
