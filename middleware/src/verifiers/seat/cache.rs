//! Keeps a copy of the registry in memory, and knows how far it can be trusted.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::digest::Digest;
use super::index::Index;
use super::{History, Registry, SeatError};
use crate::store::disk::blocking;
use crate::store::document::ReadResult;

const INTERVAL: Duration = Duration::from_millis(100);
/// However many callers ask for a fresh look, the store is read at most this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// What the poller and its verifiers share.
pub(super) struct RegistryCache {
    pub registry: Registry,
    pub snapshot: ArcSwap<Snapshot>,
    /// Fires when verdicts may have changed.
    pub changes: watch::Sender<()>,
    /// When the latest finished look began.
    looks: watch::Sender<Option<Instant>>,
    wanted: Notify,
}

#[derive(Clone)]
pub(super) struct Snapshot {
    pub content: Result<Arc<Index>, SeatError>,
    /// Until when the content may be used. `None` before the first look.
    pub good_until: Option<Instant>,
    /// Whether the latest look got no answer, so that waiting for another is of no use.
    pub outage: bool,
}

impl Snapshot {
    pub fn is_current(&self) -> bool {
        self.good_until.is_some_and(|time| Instant::now() < time)
    }
}

impl RegistryCache {
    pub fn new(registry: Registry) -> Self {
        let content = Err(SeatError::Storage(
            "the seat registry has not been read yet: try again".into(),
        ));
        Self {
            registry,
            snapshot: ArcSwap::from_pointee(Snapshot {
                content,
                good_until: None,
                outage: false,
            }),
            changes: watch::Sender::new(()),
            looks: watch::Sender::new(None),
            wanted: Notify::new(),
        }
    }

    /// Waits, within a bound, until the snapshot is at least as new as this call.
    pub async fn catch_up(&self) {
        let asked = Some(Instant::now());
        let mut looks = self.looks.subscribe();
        looks.mark_unchanged();
        self.wanted.notify_one();
        let look =
            async { while looks.changed().await.is_ok() && *looks.borrow_and_update() < asked {} };
        drop(timeout(LONGEST_WAIT, look).await);
    }
}

pub(super) struct Poller {
    cache: Arc<RegistryCache>,
    history: History,
    version: String,
    /// Of the bytes that the snapshot was made from.
    digest: Option<Digest>,
}

impl Poller {
    pub fn new(cache: Arc<RegistryCache>, history: History) -> Self {
        Self {
            cache,
            history,
            version: String::new(),
            digest: None,
        }
    }

    pub async fn run(mut self) {
        loop {
            let began = Instant::now();
            self.look(began).await;
            self.cache.looks.send_replace(Some(began));
            sleep(SHORTEST_INTERVAL).await;
            drop(timeout(INTERVAL - SHORTEST_INTERVAL, self.cache.wanted.notified()).await);
        }
    }

    async fn look(&mut self, began: Instant) {
        let cache = Arc::clone(&self.cache);
        let store = &cache.registry.store;
        let old = cache.snapshot.load_full();
        let good_until = Some(began + cache.registry.stale_grace);
        let (content, outage) = match store.read(&self.version).await {
            Ok(ReadResult::Unchanged) => (old.content.clone(), false),
            Ok(ReadResult::Found { bytes, version }) => {
                self.version = version;
                (self.take_in(bytes, &old).await, false)
            }
            Ok(ReadResult::Missing) => (
                Err(self.forget(SeatError::NoRegistry(store.to_string()))),
                false,
            ),
            Err(error) if store.is_remote() && old.content.is_ok() && old.is_current() => {
                if !old.outage {
                    tracing::warn!(%error, "the seat registry does not answer, so its copy is used for now");
                }
                return cache.snapshot.store(Arc::new(Snapshot {
                    outage: true,
                    ..Snapshot::clone(&old)
                }));
            }
            Err(error) => (Err(self.forget(error.into())), store.is_remote()),
        };
        let changed = report(&old.content, &content);
        cache.snapshot.store(Arc::new(Snapshot {
            content,
            good_until,
            outage,
        }));
        if changed {
            cache.changes.send_replace(());
        }
    }

    async fn take_in(&mut self, bytes: Vec<u8>, old: &Snapshot) -> Result<Arc<Index>, SeatError> {
        let cache = Arc::clone(&self.cache);
        let history = self.history.clone();
        let known = self.digest;
        let content = old.content.clone();
        let (digest, content) = blocking(move || {
            let digest = Some(Digest::of(&bytes));
            Ok((
                digest,
                if digest == known {
                    content
                } else {
                    index(&cache.registry, &history, &bytes)
                },
            ))
        })
        .await
        .map_err(|error| self.forget(error.into()))?;
        self.digest = digest;
        content
    }

    /// Has the next look read everything again.
    fn forget(&mut self, error: SeatError) -> SeatError {
        (self.version, self.digest) = (String::new(), None);
        error
    }
}

fn index(registry: &Registry, history: &History, bytes: &[u8]) -> Result<Arc<Index>, SeatError> {
    let document = registry.parse(bytes)?;
    let index = Arc::new(Index::of(&document, &registry.plane));
    history.advance(&document, &index).map_err(|how| {
        let fix =
            "put the newest copy back; or revoke again what it revives, rotate, and restart the gateway";
        SeatError::Unusable(format!("the seat registry {} went backwards, as {how}: {fix}", registry.store))
    })?;
    Ok(index)
}

/// Logs a change once, and says whether there was one.
fn report(old: &Result<Arc<Index>, SeatError>, new: &Result<Arc<Index>, SeatError>) -> bool {
    match (old, new) {
        (Ok(old), Ok(new)) if Arc::ptr_eq(old, new) => return false,
        (Err(old), Err(new)) if old == new => return false,
        (_, Ok(new)) => {
            let generation = new.generation;
            let revision = new.revision;
            tracing::info!(target: "seatgate::progress", generation, revision, "loaded the seat registry");
        }
        (_, Err(error)) => tracing::error!("no seat can enter, because {error}"),
    }
    true
}
