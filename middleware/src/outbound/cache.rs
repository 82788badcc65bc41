//! Caches a provider's answers by the digest of the token. Only valid tokens are cached, so invalid
//! ones cannot evict them.

use std::hash::BuildHasherDefault;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{OptionsBuilder, UnitWeighter, Weighter};
use tokio::time::Instant;

use crate::base::clock;
use crate::base::digest::DigestHasher;
use crate::base::status::Status;

/// The bytes that an entry takes in addition to its value's text.
const OVERHEAD: usize = 500;

/// The SHA-256 of a token.
pub type Digest = [u8; 32];

/// A provider's answer about a valid token, as a [`ValueCache`] stores it.
pub trait Cacheable: Clone + Send + Sync + 'static {
    /// Returns roughly how many bytes the value takes.
    fn size(&self) -> usize;
    /// Returns when the token expires, if that is known.
    fn expires_at(&self) -> Option<SystemTime>;
    /// Returns until when the value may be used without asking the provider again.
    fn fresh_until(&self) -> Option<Instant>;
    /// Marks the value as fresh for `lifetime` from now.
    fn fresh_for(self, lifetime: Duration) -> Self;
}

/// Creates a cache of up to `capacity` entries that matter only for a short time, such as recent
/// failures.
///
/// By default, `quick_cache` gives 97% of its room to older entries, and soon evicts a new one that
/// is not read again. This cache keeps half of its room for new entries.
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

/// A cache of a provider's answers, bounded by their size in bytes.
pub struct ValueCache<V> {
    entries: Cache<Digest, Entry<V>, BySize, BuildHasherDefault<DigestHasher>>,
    /// How long an entry is remembered after it was stored, even if it is no longer fresh.
    memory: Duration,
    /// Entries that were stored under an earlier epoch are ignored. Raising it empties the cache.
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
    /// Creates a cache of about `bytes`, whose entries are forgotten after `memory`.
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

    /// Returns the value for `digest` if it is still fresh, and counts that as a hit.
    pub fn fresh(&self, digest: &Digest) -> Option<V> {
        let entry = self.entries.get(digest)?;
        if entry.epoch != self.epoch() || entry.value.fresh_until()? <= Instant::now() {
            return None;
        }
        self.hits.fetch_add(1, Relaxed);
        Some(entry.value)
    }

    /// Returns the latest value for `digest`, even if it is no longer fresh.
    pub fn known(&self, digest: &Digest) -> Option<V> {
        let entry = self.entries.get(digest)?;
        if entry.epoch != self.epoch() || entry.kept_at.elapsed() >= self.memory {
            return None;
        }
        Some(entry.value)
    }

    /// Counts a miss, and returns the epoch to pass to [`keep`](Self::keep). If the cache is
    /// emptied while the token is being checked, the result of that check is then ignored too.
    pub fn miss(&self) -> u64 {
        self.misses.fetch_add(1, Relaxed);
        self.epoch()
    }

    /// Stores `value` as fresh for `lifetime`, but never past its expiry, and returns it.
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

    /// Copies the entries of `earlier`. None of them stays fresh for longer than `lifetime`.
    pub fn take_over(&self, earlier: &Self, lifetime: Duration) {
        let latest = Instant::now() + lifetime;
        for (digest, mut entry) in earlier.entries.iter() {
            if entry.epoch != earlier.epoch() {
                continue;
            }
            if entry.value.fresh_until() > Some(latest) {
                entry.value = entry.value.fresh_for(lifetime);
            }
            entry.epoch = self.epoch();
            self.entries.insert(digest, entry);
        }
    }

    /// Removes the entry for `digest`.
    pub fn forget(&self, digest: &Digest) {
        self.entries.remove(digest);
    }

    /// Invalidates all entries, including those of checks that are still running.
    #[cfg(feature = "oidc")]
    pub fn void_all(&self) {
        self.epoch
            .fetch_add(1, std::sync::atomic::Ordering::Release);
    }

    /// Adds this cache's hits and misses to `status`.
    pub fn add_counts(&self, mut status: Status) -> Status {
        status.cache_hits += self.hits.load(Relaxed);
        status.cache_misses += self.misses.load(Relaxed);
        status
    }

    fn epoch(&self) -> u64 {
        self.epoch.load(std::sync::atomic::Ordering::Acquire)
    }
}
