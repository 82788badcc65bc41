//! The folder of `NAME.token` files.
//!
//! New tokens go into a journal, then into the registry, and only then into their files. Whatever step a
//! kill interrupts, the next command finds in the journal every token that the registry has taken.

use crate::store::StoreError;
use std::collections::HashSet;
use std::fs::File;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::Minted;
use super::document::Document;
use crate::store::disk::{self, StagedFile, blocking, failed};

const JOURNAL: &str = ".pending";
const DRAFT: &str = ".draft";
const LOCK: &str = ".lock";
/// Replacing a file waits for the disk, and until its file is replaced an agent has no valid token.
const WRITERS: usize = 16;
const SMALLEST_SHARE: usize = 32;
/// Memory Core's registries can hold any name, `../x` included.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'@');

pub(super) fn token_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{}.token", utf8_percent_encode(name, ESCAPED)))
}

/// The folder, locked.
#[derive(Clone)]
pub(super) struct TokenFiles {
    folder: Arc<Path>,
    _lock: Arc<File>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Journal {
    format_version: u64,
    /// Names and their tokens.
    tokens: Vec<(String, String)>,
}

impl TokenFiles {
    pub async fn lock(folder: Arc<Path>) -> Result<Self, StoreError> {
        blocking(move || {
            Ok(Self {
                _lock: Arc::new(disk::lock(&folder.join(LOCK))?),
                folder,
            })
        })
        .await
    }

    /// The tokens that an interrupted command got into `document`.
    pub async fn pending(&self, document: &Document) -> Result<Vec<Minted>, StoreError> {
        let path = self.folder.join(JOURNAL);
        let journal = blocking(move || {
            let Some(bytes) = disk::read(&path)? else {
                return Ok(Vec::new());
            };
            serde_json::from_slice(&bytes)
                .map(|journal: Journal| journal.tokens)
                .map_err(|_| {
                    StoreError::Storage(format!(
                        "{} is damaged: delete it, then run `seat rotate`",
                        path.display()
                    ))
                })
        });
        let live: HashSet<_> = document
            .rows
            .iter()
            .map(|row| (row.name(), row.token_hash))
            .collect();
        let minted = |(name, token): (String, String)| Minted {
            name,
            generation: document.generation,
            token: token.into(),
            path: None,
        };
        let tokens = journal.await?.into_iter().map(minted);
        Ok(tokens
            .filter(|seat| live.contains(&(seat.name(), seat.digest())))
            .collect())
    }

    /// Writes the journal.
    pub async fn prepare(&self, seats: &[&Minted]) -> Result<(), StoreError> {
        let tokens = seats
            .iter()
            .map(|seat| (seat.name.clone(), seat.expose_token().to_owned()))
            .collect();
        let draft = self.folder.join(DRAFT);
        let path = self.folder.join(JOURNAL);
        blocking(move || {
            let write = || {
                StagedFile::write(
                    &draft,
                    &path,
                    &serde_json::to_vec(&Journal {
                        format_version: 1,
                        tokens,
                    })?,
                )?
                .commit()
            };
            write().map_err(|error| failed("write", &path, &error))
        })
        .await
    }

    /// Writes each token's file, and then drops the journal.
    pub async fn deliver(&self, mut seats: Vec<Minted>) -> Result<Vec<Minted>, StoreError> {
        let folder = Arc::clone(&self.folder);
        blocking(move || {
            let share = seats.len().div_ceil(WRITERS).max(SMALLEST_SHARE);
            let outcomes: Vec<_> = thread::scope(|scope| {
                let folder = &*folder;
                let writers: Vec<_> = (seats.chunks_mut(share).enumerate())
                    .map(|(writer, seats)| scope.spawn(move || write_files(folder, writer, seats)))
                    .collect();
                writers
                    .into_iter()
                    .map(|writer| writer.join().unwrap_or_else(|panic| resume_unwind(panic)))
                    .collect()
            });
            if let Some(failure) = outcomes.into_iter().find_map(Result::err) {
                return Err(StoreError::Storage(format!(
                    "{failure}, then run the command again"
                )));
            }
            let journal = folder.join(JOURNAL);
            disk::remove(&journal).map_err(|error| failed("remove", &journal, &error))?;
            Ok(seats)
        })
        .await
    }
}

/// One file that fails does not hold up the rest.
fn write_files(folder: &Path, writer: usize, seats: &mut [Minted]) -> Result<(), StoreError> {
    let draft = folder.join(format!("{DRAFT}{writer}"));
    let mut outcome = Ok(());
    for seat in seats {
        let path = token_path(folder, &seat.name);
        let line = format!("{}\n", seat.expose_token());
        let written =
            StagedFile::write(&draft, &path, line.as_bytes()).and_then(StagedFile::publish);
        outcome = outcome.and(written.map_err(|error| failed("write", &path, &error)));
        seat.path = Some(path);
    }
    outcome
}
