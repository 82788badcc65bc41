//! What a provider has proved, by token digest. Only a valid token gets in, so junk evicts nobody.

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, UnitWeighter, Weighter};
use std::hash::BuildHasherDefault;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::base::clock;
use crate::base::digest::DigestHasher;
use crate::base::status::Status;

/// What an entry costs beside its text.
const OVERHEAD: usize = 500;

pub type Digest = [u8; 32];

/// What a provider has said about a token.
pub trait Cacheable: Clone + Send + Sync + 'static {
    /// Roughly the bytes that it takes.
    fn size(&self) -> usize;
    fn expires_at(&self) -> Option<SystemTime>;
    fn fresh_until(&self) -> Option<Instant>;
    fn fresh_for(self, lifetime: Duration) -> Self;
}

/// Creates a cache of up to `capacity` entries that matter only for a short time, such as recent failures.
///
/// By default, `quick_cache` gives 97% of its room to older entries, and soon evicts a new one that is not read
/// again. This cache keeps half of its room for new entries.
pub fn of_recent_entries<V: Clone>(capacity: usize) -> Cache<Digest, V> {
    let options = OptionsBuilder::new()
        .estimated_items_capacity(capacity)
        .weight_capacity(capacity as u64)
        .hot_allocation(0.5)
        .build()
        .expect("the capacity is set");
    Cache::with_options(
        options,
        UnitWeighter,
        Default::default(),
        DefaultLifecycle::default(),
    )
}

pub struct ValueCache<V> {
    entries: Cache<Digest, Entry<V>, BySize, BuildHasherDefault<DigestHasher>>,
    memory: Duration,
    /// Only entries of this epoch hold.
    epoch: AtomicU64,
    hits: AtomicU64,
    misses: AtomicU64,
}

#[derive(Clone)]
struct Entry<V> {
    value: V,
    epoch: u64,
    kept_at: Instant,
}

#[derive(Clone)]
struct BySize;

impl<V: Cacheable> Weighter<Digest, Entry<V>> for BySize {
    fn weight(&self, _: &Digest, entry: &Entry<V>) -> u64 {
        (OVERHEAD + entry.value.size()) as u64
    }
}

impl<V: Cacheable> ValueCache<V> {
    /// Holds about `bytes`. Entries are forgotten after `memory`, fresh or not.
    pub fn new(bytes: u64, memory: Duration) -> Self {
        let most = bytes as usize / OVERHEAD;
        let hasher = BuildHasherDefault::default();
        let entries = Cache::with(most, bytes, BySize, hasher, DefaultLifecycle::default());
        Self {
            entries,
            memory,
            epoch: AtomicU64::new(0),
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
        }
    }

    pub fn fresh(&self, digest: &Digest) -> Option<V> {
        let Entry { value, .. } = self
            .entries
            .get(digest)
            .filter(|entry| entry.epoch == self.epoch())?;
        value
            .fresh_until()
            .filter(|until| Instant::now() < *until)?;
        self.hits.fetch_add(1, Relaxed);
        Some(value)
    }

    /// The last verdict, fresh or not.
    pub fn known(&self, digest: &Digest) -> Option<V> {
        let holds =
            |entry: &Entry<V>| entry.epoch == self.epoch() && entry.kept_at.elapsed() < self.memory;
        self.entries
            .get(digest)
            .filter(holds)
            .map(|entry| entry.value)
    }

    /// Counts a miss. Returns the epoch to [`keep`](Self::keep) its verdict under, so that a verdict that
    /// was in the making when all were voided is void too.
    pub fn miss(&self) -> u64 {
        self.misses.fetch_add(1, Relaxed);
        self.epoch()
    }

    /// Makes `value` fresh for `lifetime`, but never past its expiry.
    pub fn keep(&self, digest: Digest, value: V, lifetime: Duration, epoch: u64) -> V {
        let left = value
            .expires_at()
            .map(|time| time.duration_since(clock::now()).unwrap_or_default());
        let value = value.fresh_for(left.map_or(lifetime, |left| left.min(lifetime)));
        self.entries.insert(
            digest,
            Entry {
                value: value.clone(),
                epoch,
                kept_at: Instant::now(),
            },
        );
        value
    }

    /// Copies what `earlier` holds, fresh for at most `lifetime`.
    pub fn take_over(&self, earlier: &Self, lifetime: Duration) {
        let latest = Instant::now() + lifetime;
        for (digest, Entry { value, kept_at, .. }) in earlier
            .entries
            .iter()
            .filter(|(_, entry)| entry.epoch == earlier.epoch())
        {
            let value = if value.fresh_until() > Some(latest) {
                value.fresh_for(lifetime)
            } else {
                value
            };
            self.entries.insert(
                digest,
                Entry {
                    value,
                    epoch: self.epoch(),
                    kept_at,
                },
            );
        }
    }

    pub fn forget(&self, digest: &Digest) {
        self.entries.remove(digest);
    }

    #[cfg(feature = "oidc")]
    pub fn void_all(&self) {
        self.epoch
            .fetch_add(1, std::sync::atomic::Ordering::Release);
    }

    pub fn add_counts(&self, mut status: Status) -> Status {
        status.cache_hits += self.hits.load(Relaxed);
        status.cache_misses += self.misses.load(Relaxed);
        status
    }

    fn epoch(&self) -> u64 {
        self.epoch.load(std::sync::atomic::Ordering::Acquire)
    }
}
