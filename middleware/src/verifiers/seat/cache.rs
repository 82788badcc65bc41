//! The copy of the registry that a verifier keeps in memory.

use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;

use super::digest::Digest;
use super::index::Index;
use super::{History, Registry, SeatError};
use crate::store::StoreError;
use crate::store::disk::blocking;
use crate::store::follower::{FollowPolicy, Follower, View};
use crate::store::log::Change;
use crate::store::table::Table;

pub(super) struct RegistryCache {
    pub registry: Registry,
    history: History,
    pub snapshot: ArcSwap<Snapshot>,
}

/// The registry as it was last read.
pub(super) struct Snapshot {
    /// The tokens, or why the registry grants nothing.
    pub content: Result<Arc<Index>, SeatError>,
    /// The digest of the document, or `None` if there was none.
    digest: Option<Digest>,
}

impl RegistryCache {
    /// Makes a follower of `registry` that has not been started.
    pub fn follower(registry: &Registry, history: History) -> Follower<Self> {
        let unread = Snapshot {
            content: Err(SeatError::Unusable(
                "the seat registry has not been read yet: try again".into(),
            )),
            digest: None,
        };
        let cache = Self {
            registry: registry.clone(),
            history,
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

    /// Indexes `document` on a blocking thread. Returns `None` if it is the one that `old` was made from.
    async fn load(&self, document: Bytes, old: &Snapshot) -> Result<Option<Snapshot>, StoreError> {
        let registry = self.registry.clone();
        let history = self.history.clone();
        let old_digest = old.digest;
        blocking(move || {
            let digest = Some(Digest::of(&document));
            if digest == old_digest {
                return Ok(None);
            }
            let content = index(&registry, &history, &document);
            Ok(Some(Snapshot { content, digest }))
        })
        .await
    }
}

impl View for RegistryCache {
    /// A registry that grants nothing is not an error here, so that it is not parsed again until it changes.
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        let old = self.snapshot.load_full();
        let new = match table.document_after(&change).await? {
            Some(document) => self.load(document, &old).await?,
            None => Some(Snapshot {
                content: Err(SeatError::NoRegistry(table.to_string())),
                digest: None,
            }),
        };
        let Some(new) = new else {
            return Ok(false);
        };
        let has_changed = match (&old.content, &new.content) {
            (Err(old), Err(new)) if old == new => false,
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
}

/// Parses and indexes a registry, and refuses it if it is older than one in `history`.
fn index(registry: &Registry, history: &History, bytes: &[u8]) -> Result<Arc<Index>, SeatError> {
    let document = registry.parse(bytes)?;
    let index = Arc::new(Index::of(&document, &registry.plane));
    if let Err(how) = history.advance(&document, &index) {
        let fix = "put the newest copy back; or revoke again what it revives, rotate, and restart the gateway";
        let place = &registry.table;
        return Err(SeatError::Unusable(format!(
            "the seat registry {place} went backwards, as {how}: {fix}"
        )));
    }
    Ok(index)
}
