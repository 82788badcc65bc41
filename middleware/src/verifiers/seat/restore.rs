//! Copying a registry with its token files, and putting the copy back without going backwards.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::document::{Document, FORMAT_VERSION, Row};
use super::token_files::{TokenFiles, token_path};
use super::{Minted, Registry, SeatError};
use crate::store::disk::{self, blocking};
use crate::store::document::ReadResult;

/// A registry, and the tokens in its files. `Debug` does not show them.
#[derive(Clone, Deserialize, Serialize)]
pub struct SeatBackup {
    registry: String,
    tokens: BTreeMap<String, String>,
}

/// What [`Registry::restore`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Whether the copy took the registry's place. One that is as new or newer stays.
    pub registry: bool,
    /// The seats whose token file was missing or out of date, and has been written.
    pub token_files: Vec<String>,
    /// The backup's seats that a registry which stays has never had.
    pub missing: Vec<String>,
}

impl Registry {
    /// A copy as of one moment, or `None` before the first mint.
    pub async fn backup(&self) -> Result<Option<SeatBackup>, SeatError> {
        let ReadResult::Found { bytes, .. } = self.store.read("").await? else {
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
    /// `was_rotated` holds get new tokens.
    pub async fn restore(
        &self,
        backup: &SeatBackup,
        revoked: &[String],
        was_rotated: impl Fn(&str) -> bool,
    ) -> Result<Restored, SeatError> {
        let copy = self.parse(backup.registry.as_bytes())?;
        // A registry that is kept may be read-only, so these fail only what has to be written.
        let files = match &self.tokens_dir {
            Some(folder) => TokenFiles::lock(Arc::clone(folder)).await.map(Some),
            None => Ok(None),
        };
        let lock = self.store.lock().await;
        let (live, version) = match self.store.read("").await? {
            ReadResult::Found { bytes, version } => (self.replaceable(&bytes)?, version),
            ReadResult::Missing | ReadResult::Unchanged => (None, String::new()),
        };
        let age = |document: &Document| (document.begun_at, document.generation, document.revision);
        let (is_kept, mut document) = match live {
            Some(live) if age(&live) >= age(&copy) => (true, live),
            _ => (false, copy.clone()),
        };
        let revision = document.revision;
        let mut minted = Vec::new();
        // Only a token that the backup has too can be one that was withdrawn since.
        let old: HashMap<Digest, &str> = copy
            .rows
            .iter()
            .map(|row| (row.token_hash, row.name()))
            .collect();
        let mut names: Vec<&str> = document
            .rows
            .iter()
            .filter_map(|row| old.get(&row.token_hash).copied())
            .collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            if revoked.iter().any(|gone| gone == name) {
                document.revoke(name)?;
            } else if was_rotated(name) {
                minted.push(document.replace(name, std::time::Duration::ZERO, &self.plane)?);
            }
        }
        if !is_kept {
            // Gateways that saw later revisions then take it, and still refuse any token that they saw withdrawn.
            (document.begun_at, document.format_version) = (Some(Timestamp::now()), FORMAT_VERSION);
        }
        let present = self.read_tokens(&document).await?;
        let saved = document
            .rows
            .iter()
            .filter(|row| !present.contains_key(row.name()))
            .filter_map(|row| {
                let token = backup
                    .tokens
                    .get(row.name())
                    .filter(|token| Digest::of(token) == row.token_hash)?;
                let name = row.name().to_owned();
                let token = token.as_str().into();
                Some(Minted {
                    name,
                    generation: document.generation,
                    token,
                    path: None,
                })
            });
        // A gateway needs no token files, so only a new token has to reach its file.
        let files = if minted.is_empty() {
            files.unwrap_or_default()
        } else {
            files?
        };
        minted.extend(saved);
        let files = files.filter(|_| !minted.is_empty());
        if let Some(files) = &files {
            files.prepare(&minted.iter().collect::<Vec<_>>()).await?;
        }
        let must_write = !is_kept || document.revision != revision;
        let _lock = if must_write { lock? } else { None };
        if must_write && !self.store.replace(&version, document.to_bytes()?).await? {
            return Err(SeatError::Storage(
                "another command changed the registry: run this one again".into(),
            ));
        }
        let written = match files {
            Some(files) => files.deliver(minted).await?,
            None => Vec::new(),
        };
        let known: HashSet<&str> = document
            .rows
            .iter()
            .chain(&document.revoked)
            .map(Row::name)
            .collect();
        Ok(Restored {
            registry: !is_kept,
            token_files: written.into_iter().map(|seat| seat.name).collect(),
            missing: copy
                .rows
                .iter()
                .map(Row::name)
                .filter(|name| !known.contains(name))
                .map(Into::into)
                .collect(),
        })
    }

    /// `None` for a registry that is not even JSON. One of another plane or a later release is an error.
    fn replaceable(&self, bytes: &[u8]) -> Result<Option<Document>, SeatError> {
        let is_json = || serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok();
        self.parse(bytes)
            .map(Some)
            .or_else(|error| if is_json() { Err(error) } else { Ok(None) })
    }

    /// The valid tokens in the files.
    async fn read_tokens(
        &self,
        document: &Document,
    ) -> Result<BTreeMap<String, String>, SeatError> {
        let Some(folder) = self.tokens_dir.clone() else {
            return Ok(BTreeMap::new());
        };
        let rows = document.rows.clone();
        let read = move || {
            let mut tokens = BTreeMap::new();
            for row in rows {
                let bytes = disk::read(&token_path(&folder, row.name()))?.unwrap_or_default();
                let token = String::from_utf8_lossy(&bytes)
                    .trim_start_matches('\u{feff}')
                    .trim()
                    .to_owned();
                if Digest::of(&token) == row.token_hash {
                    tokens.insert(row.name().to_owned(), token);
                }
            }
            Ok(tokens)
        };
        Ok(blocking(read).await?)
    }
}

impl fmt::Debug for SeatBackup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeatBackup").finish_non_exhaustive()
    }
}
