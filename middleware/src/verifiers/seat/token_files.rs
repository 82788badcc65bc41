//! The folder of `NAME.token` files.
//!
//! New tokens go into a journal, then into the registry, and only then into their files. The journal is removed once
//! the files are on the disk. So whatever step a kill or a power cut interrupts, the next command finds in the journal
//! every token that the registry has taken.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::Minted;
use super::document::Document;
use crate::store::disk::{self, StagedFile, blocking, io_error};
use crate::store::{ErrorKind, StoreError};

const JOURNAL: &str = ".pending";
const DRAFT: &str = ".draft";
const LOCK: &str = ".lock";
/// Files are written by several threads, because each waits for the disk while its agent has no valid token.
const MOST_WRITERS: usize = 16;
const FEWEST_FILES_PER_WRITER: usize = 32;
/// The bytes of a seat's name that are escaped in its file's name. Memory Core's registries can hold any name, `../x`
/// included.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'@');

pub(super) fn token_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{}.token", utf8_percent_encode(name, ESCAPED)))
}

/// Reads a token file, without a byte order mark or surrounding white space. Returns `None` if there is no such file.
pub(super) fn read_token(path: &Path) -> Result<Option<String>, StoreError> {
    let Some(bytes) = disk::read(path)? else {
        return Ok(None);
    };
    let text = String::from_utf8_lossy(&bytes);
    Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned()))
}

/// The folder of token files, locked against other commands until the last clone is dropped.
#[derive(Clone)]
pub(super) struct TokenFiles {
    folder: Arc<Path>,
    _lock: Arc<File>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Journal {
    format_version: u64,
    /// Pairs of a seat's name and its token.
    tokens: Vec<(String, String)>,
}

impl TokenFiles {
    /// Creates the folder if need be, and waits for its lock.
    pub async fn lock(folder: Arc<Path>) -> Result<Self, StoreError> {
        blocking(move || {
            Ok(Self {
                _lock: Arc::new(disk::lock(&folder.join(LOCK))?),
                folder,
            })
        })
        .await
    }

    /// Lists the tokens that an interrupted command got into `document`, and may not have written to their files.
    pub async fn pending(&self, document: &Document) -> Result<Vec<Minted>, StoreError> {
        let path = self.folder.join(JOURNAL);
        let journal = blocking(move || read_journal(&path)).await?;
        let valid: HashSet<_> = document
            .rows
            .iter()
            .map(|row| (row.name(), row.token_hash))
            .collect();
        let mut pending = Vec::new();
        for (name, token) in journal {
            let seat = Minted {
                name,
                generation: document.generation,
                token: token.into(),
                path: None,
            };
            if valid.contains(&(seat.name(), seat.digest())) {
                pending.push(seat);
            }
        }
        Ok(pending)
    }

    /// Replaces the journal with the tokens of `seats`, and waits for the disk.
    pub async fn write_journal(&self, seats: &[Minted]) -> Result<(), StoreError> {
        let journal = Journal {
            format_version: 1,
            tokens: seats
                .iter()
                .map(|seat| (seat.name.clone(), seat.expose_token().to_owned()))
                .collect(),
        };
        // The clone holds the lock until the write is over, even if this future is dropped.
        let files = self.clone();
        blocking(move || {
            let path = files.folder.join(JOURNAL);
            let written = files.commit_journal(&path, &journal);
            written.map_err(|error| io_error("write", &path, error))
        })
        .await
    }

    /// Writes each token to its file, waits for the disk, and removes the journal. Returns `seats` with their paths.
    pub async fn deliver(&self, mut seats: Vec<Minted>) -> Result<Vec<Minted>, StoreError> {
        let files = self.clone();
        blocking(move || {
            if let Err(failure) = files.write_in_parallel(&mut seats) {
                let message = format!("{failure}, then run the command again");
                return Err(StoreError::new(failure.kind(), message).caused_by(failure));
            }
            let journal = files.folder.join(JOURNAL);
            disk::remove(&journal).map_err(|error| io_error("remove", &journal, error))?;
            Ok(seats)
        })
        .await
    }

    fn commit_journal(&self, path: &Path, journal: &Journal) -> io::Result<()> {
        let draft = self.folder.join(DRAFT);
        StagedFile::write(&draft, path, &serde_json::to_vec(journal)?)?.commit()
    }

    fn write_in_parallel(&self, seats: &mut [Minted]) -> Result<(), StoreError> {
        let folder = &*self.folder;
        let per_writer = seats.len().div_ceil(MOST_WRITERS);
        let per_writer = per_writer.max(FEWEST_FILES_PER_WRITER);
        thread::scope(|scope| {
            let mut writers = Vec::new();
            for (number, seats) in seats.chunks_mut(per_writer).enumerate() {
                writers.push(scope.spawn(move || write_files(folder, number, seats)));
            }
            for writer in writers {
                writer.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            }
            Ok::<_, StoreError>(())
        })?;
        disk::sync(folder).map_err(|error| io_error("write", folder, error))
    }
}

fn read_journal(path: &Path) -> Result<Vec<(String, String)>, StoreError> {
    let Some(bytes) = disk::read(path)? else {
        return Ok(Vec::new());
    };
    // The parser's own error is dropped, because it could quote a token.
    let Ok(journal) = serde_json::from_slice::<Journal>(&bytes) else {
        let path = path.display();
        let message = format!("{path} is damaged: delete it, then run `seat rotate`");
        return Err(StoreError::new(ErrorKind::Damaged, message));
    };
    Ok(journal.tokens)
}

/// Writes the files of `seats`, and returns the first error. A file that fails does not hold up the rest.
fn write_files(folder: &Path, writer: usize, seats: &mut [Minted]) -> Result<(), StoreError> {
    let draft = folder.join(format!("{DRAFT}{writer}"));
    let mut outcome = Ok(());
    for seat in &mut *seats {
        let path = token_path(folder, &seat.name);
        let line = format!("{}\n", seat.expose_token());
        let written =
            StagedFile::write(&draft, &path, line.as_bytes()).and_then(StagedFile::publish);
        outcome = outcome.and(written.map_err(|error| io_error("write", &path, error)));
        seat.path = Some(path);
    }
    outcome?;
    // The files are synced in a second pass, so that no agent waits for the disk to get its token.
    for path in seats.iter().filter_map(Minted::path) {
        disk::sync(path).map_err(|error| io_error("write", path, error))?;
    }
    Ok(())
}
