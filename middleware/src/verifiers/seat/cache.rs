//! The copy of the registry that a verifier keeps in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use bytes::Bytes;
use serde_json::json;

use super::digest::Digest;
use super::index::Index;
use super::mark::Mark;
use super::{History, Registry, SeatError};
use crate::store::StoreError;
use crate::store::disk::blocking;
use crate::store::follower::{FollowPolicy, Follower, View};
use crate::store::log::Change;
use crate::store::table::Table;

pub(super) struct RegistryCache {
    pub registry: Registry,
    history: History,
    /// Whether the snapshot must be made again even if the document is the same, as after a new mark.
    is_outdated: AtomicBool,
    pub snapshot: ArcSwap<Snapshot>,
}

/// The registry as it was last read.
pub(super) struct Snapshot {
    /// The tokens, or why the registry grants nothing.
    pub content: Result<Arc<Index>, SeatError>,
    /// The digest of the document, or `None` if there was none.
    digest: Option<Digest>,
    marking: Marking,
}

/// What should become of the mark in the store.
enum Marking {
    /// The registry is as new as any that was seen, so it needs no mark.
    Delete,
    /// The registry is missing or older, and this text says what was seen.
    Write(Bytes),
    /// Nothing is known of a loss, as when the registry cannot be parsed.
    Leave,
}

impl RegistryCache {
    /// Makes a follower of `registry` that has not been started.
    pub fn follower(registry: &Registry, history: History) -> Follower<Self> {
        let unread = Snapshot {
            content: Err(SeatError::Unusable(
                "the seat registry has not been read yet: try again".into(),
            )),
            digest: None,
            marking: Marking::Leave,
        };
        let cache = Self {
            registry: registry.clone(),
            history,
            is_outdated: AtomicBool::new(true),
            snapshot: ArcSwap::from_pointee(unread),
        };
        let policy = FollowPolicy {
            subject: "the seat registry",
            consequence: "no seat can enter",
            outlasts_outage: false,
            // `History` tells a rollback from the registry's content, which also works for a file.
            refuses_rollback: false,
        };
        let follower = Follower::new(registry.table.clone(), cache, policy);
        follower.set_stale_grace(registry.stale_grace);
        follower
    }

    /// Judges `document` on a blocking thread. Returns `None` if `old` still holds for it.
    async fn load(
        &self,
        document: Option<Bytes>,
        old: &Snapshot,
    ) -> Result<Option<Snapshot>, StoreError> {
        let registry = self.registry.clone();
        let history = self.history.clone();
        let old_digest = old.digest;
        let is_outdated = self.is_outdated.load(Relaxed);
        let new = blocking(move || {
            let digest = document.as_ref().map(Digest::of);
            if digest == old_digest && !is_outdated {
                return Ok(None);
            }
            let (content, marking) = judge(&registry, &history, document.as_deref());
            Ok(Some(Snapshot {
                content,
                digest,
                marking,
            }))
        })
        .await?;
        self.is_outdated.store(false, Relaxed);
        Ok(new)
    }
}

impl Snapshot {
    /// Whether the store has no registry, and is not known ever to have had one.
    pub fn is_new_store(&self) -> bool {
        matches!(self.content, Err(SeatError::NoRegistry(_)))
            && matches!(self.marking, Marking::Leave)
    }
}

impl Marking {
    /// Writes `mark`, if there is one.
    fn of(mark: Option<Mark>) -> Self {
        match mark {
            Some(mark) => Self::Write(json!(mark).to_string().into()),
            None => Self::Leave,
        }
    }
}

impl View for RegistryCache {
    /// A registry that grants nothing is not an error here, so that it is not parsed again until it changes.
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        let old = self.snapshot.load_full();
        let document = table.document_after(&change).await?;
        let Some(new) = self.load(document, &old).await? else {
            return Ok(false);
        };
        let has_changed = match (&old.content, &new.content) {
            (Err(old), Err(new)) if old == new => false,
            (Ok(_), Ok(_)) if old.digest == new.digest => false,
            (_, Err(error)) => {
                tracing::error!("no seat can enter, because {error}");
                true
            }
            (_, Ok(index)) => {
                let generation = index.generation;
                let revision = index.revision;
                tracing::info!(target: "seatgate::progress", generation, revision, "loaded the seat registry");
                true
            }
        };
        self.snapshot.store(Arc::new(new));
        Ok(has_changed)
    }

    /// A damaged mark counts as absent, and is replaced or deleted.
    fn learn(&self, mark: &[u8]) {
        if let Ok(mark) = serde_json::from_slice(mark) {
            self.history.learn(mark);
            self.is_outdated.store(true, Relaxed);
        }
    }

    async fn write_back(&self, table: &Table, mark: Option<&Bytes>) -> Result<(), StoreError> {
        let snapshot = self.snapshot.load_full();
        match &snapshot.marking {
            Marking::Delete => table.replace_mark(mark, None).await,
            Marking::Write(text) => table.replace_mark(mark, Some(text)).await,
            Marking::Leave => Ok(()),
        }
    }
}

/// Parses and indexes a registry, and refuses it if it is missing or older than one in `history`.
fn judge(
    registry: &Registry,
    history: &History,
    bytes: Option<&[u8]>,
) -> (Result<Arc<Index>, SeatError>, Marking) {
    let place = &registry.table;
    let Some(bytes) = bytes else {
        let error = SeatError::NoRegistry(place.to_string());
        return (Err(error), Marking::of(history.to_mark()));
    };
    let document = match registry.parse(bytes) {
        Ok(document) => document,
        Err(error) => return (Err(error), Marking::Leave),
    };
    let index = Arc::new(Index::of(&document, &registry.plane));
    let Err(how) = history.advance(&document, &index) else {
        return (Ok(index), Marking::Delete);
    };
    let fix = "put the newest copy back; or revoke or rotate again what it revives, and run `seatgate restore`";
    let error = SeatError::Unusable(format!(
        "the seat registry {place} went backwards, as {how}: {fix}"
    ));
    // Other verifiers delete a mark that the registry passes, so such a mark would be written again and again.
    let mark = history
        .to_mark()
        .filter(|mark| mark.check(&document, &index).is_err());
    (Err(error), Marking::of(mark))
}
