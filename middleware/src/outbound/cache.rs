//! Proven principals by token digest. Only a valid token gets in, so junk evicts nobody.

use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::time::Instant;

use crate::base::clock;
use crate::base::status::Status;
use crate::identity::principal::Principal;

/// What an entry costs beside its text.
const OVERHEAD: usize = 600;

pub type Digest = [u8; 32];

pub struct ValueCache {
    entries: Cache<Digest, (Principal, u64), BuildHasherDefault<Unhashed>>,
    /// Only entries of this epoch hold.
    epoch: AtomicU64,
    hits: AtomicU64,
    misses: AtomicU64,
}

impl ValueCache {
    /// Holds about `bytes`. Entries are forgotten after `memory`, fresh or not.
    pub fn new(bytes: u64, memory: Duration) -> Self {
        let entries = Cache::builder()
            .max_capacity(bytes)
            .weigher(|_, (principal, _): &(Principal, u64)| {
                u32::try_from(OVERHEAD + principal.size()).unwrap_or(u32::MAX)
            })
            // A new token replaces an old one, so how often the old one was used says nothing.
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(memory)
            .build_with_hasher(BuildHasherDefault::default());
        Self { entries, epoch: AtomicU64::new(0), hits: AtomicU64::new(0), misses: AtomicU64::new(0) }
    }

    pub fn fresh(&self, digest: &Digest) -> Option<Principal> {
        let principal = self.known(digest)?;
        principal.fresh_until().filter(|until| Instant::now() < *until)?;
        self.hits.fetch_add(1, Relaxed);
        Some(principal)
    }

    /// The last verdict, however old.
    pub fn known(&self, digest: &Digest) -> Option<Principal> {
        self.entries.get(digest).filter(|(_, epoch)| *epoch == self.epoch()).map(|(principal, _)| principal)
    }

    /// Counts a miss. Returns the epoch to [`keep`](Self::keep) its verdict under, so that a verdict that
    /// was in the making when all were voided is void too.
    pub fn miss(&self) -> u64 {
        self.misses.fetch_add(1, Relaxed);
        self.epoch()
    }

    /// Makes `principal` fresh for `lifetime`, but never past its expiry.
    pub fn keep(&self, digest: Digest, principal: Principal, lifetime: Duration, epoch: u64) -> Principal {
        let left = principal.expires_at().map(|time| time.duration_since(clock::now()).unwrap_or_default());
        let principal = principal.fresh_for(left.map_or(lifetime, |left| left.min(lifetime)));
        self.entries.insert(digest, (principal.clone(), epoch));
        principal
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

/// A SHA-256 digest is as good a hash as any, so its first bytes are taken as they are.
#[derive(Default)]
struct Unhashed(u64);

impl Hasher for Unhashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 ^= bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
