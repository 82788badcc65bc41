//! What a provider has proved, by token digest. Only a valid token gets in, so junk evicts nobody.

use std::hash::BuildHasherDefault;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::time::Instant;

use crate::base::clock;
use crate::base::digest::DigestHasher;
use crate::base::status::Status;

/// What an entry costs beside its text.
const OVERHEAD: usize = 600;

pub type Digest = [u8; 32];

/// What a provider has said about a token.
pub trait Cacheable: Clone + Send + Sync + 'static {
    /// Roughly the bytes that it takes.
    fn size(&self) -> usize;
    fn expires_at(&self) -> Option<SystemTime>;
    fn fresh_until(&self) -> Option<Instant>;
    fn fresh_for(self, lifetime: Duration) -> Self;
}

pub struct ValueCache<V> {
    entries: Cache<Digest, (V, u64), BuildHasherDefault<DigestHasher>>,
    /// Only entries of this epoch hold.
    epoch: AtomicU64,
    hits: AtomicU64,
    misses: AtomicU64,
}

impl<V: Cacheable> ValueCache<V> {
    /// Holds about `bytes`. Entries are forgotten after `memory`, fresh or not.
    pub fn new(bytes: u64, memory: Duration) -> Self {
        let entries = Cache::builder()
            .max_capacity(bytes)
            .weigher(|_, (value, _): &(V, u64)| u32::try_from(OVERHEAD + value.size()).unwrap_or(u32::MAX))
            // A new token replaces an old one, so how often the old one was used says nothing.
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(memory)
            .build_with_hasher(BuildHasherDefault::default());
        Self { entries, epoch: AtomicU64::new(0), hits: AtomicU64::new(0), misses: AtomicU64::new(0) }
    }

    pub fn fresh(&self, digest: &Digest) -> Option<V> {
        let value = self.known(digest)?;
        value.fresh_until().filter(|until| Instant::now() < *until)?;
        self.hits.fetch_add(1, Relaxed);
        Some(value)
    }

    /// The last verdict, however old.
    pub fn known(&self, digest: &Digest) -> Option<V> {
        self.entries.get(digest).filter(|(_, epoch)| *epoch == self.epoch()).map(|(value, _)| value)
    }

    /// Counts a miss. Returns the epoch to [`keep`](Self::keep) its verdict under, so that a verdict that
    /// was in the making when all were voided is void too.
    pub fn miss(&self) -> u64 {
        self.misses.fetch_add(1, Relaxed);
        self.epoch()
    }

    /// Makes `value` fresh for `lifetime`, but never past its expiry.
    pub fn keep(&self, digest: Digest, value: V, lifetime: Duration, epoch: u64) -> V {
        let left = value.expires_at().map(|time| time.duration_since(clock::now()).unwrap_or_default());
        let value = value.fresh_for(left.map_or(lifetime, |left| left.min(lifetime)));
        self.entries.insert(digest, (value.clone(), epoch));
        value
    }

    /// Copies what `earlier` holds, fresh for at most `lifetime`.
    pub fn take_over(&self, earlier: &Self, lifetime: Duration) {
        let latest = Instant::now() + lifetime;
        for (digest, (value, _)) in earlier.entries.iter().filter(|(_, (_, epoch))| *epoch == earlier.epoch())
        {
            let value = if value.fresh_until() > Some(latest) { value.fresh_for(lifetime) } else { value };
            self.entries.insert(*digest, (value, self.epoch()));
        }
    }

    pub fn forget(&self, digest: &Digest) {
        self.entries.invalidate(digest);
    }

    #[cfg(feature = "oidc")]
    pub fn void_all(&self) {
        self.epoch.fetch_add(1, std::sync::atomic::Ordering::Release);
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
