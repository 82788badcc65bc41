//! A bounded cache of records, which a follower keeps true to their table.

use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use foldhash::fast::RandomState;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};

use super::StoreError;
use super::follower::View;
use super::log::Change;
use super::table::{BATCH, Table};
use crate::base::digest::sha256_half;

/// The cache derives its number of shards from this. A low value keeps each shard large enough for a big record.
const ESTIMATED_ENTRIES: usize = 512;
/// The bytes that an entry takes beyond its value.
const ENTRY_OVERHEAD: usize = 256;

/// The key of a cached record, in a form that a request can look up without allocating.
pub(crate) trait CacheKey: Clone + Eq + Hash + Send + Sync + 'static {
    /// Parses a key of the table. `None` for one whose records are not cached.
    fn from_table_key(key: &str) -> Option<Self>;

    fn to_table_key(&self) -> String;
}

/// Values made from the records in use. An entry is dropped when its record changes by an announced write.
pub(crate) struct RecordCache<K, V> {
    entries: Cache<K, Cached<V>, BySize, RandomState>,
    /// How many updates have begun.
    updates: AtomicU64,
}

/// A value, and the version of the record that it was made from.
#[derive(Clone)]
pub(crate) struct Cached<V> {
    value: V,
    /// The digest of the stored text, or `None` if there was no record.
    version: Option<u128>,
    size: usize,
}

/// Taken before a record is read, to tell afterwards whether an update ran in between.
pub(crate) struct Ticket(u64);

#[derive(Clone)]
struct BySize;

impl<V> Cached<V> {
    /// Pairs `value`, which takes `size` bytes, with the stored `text` that it was made from.
    pub fn new(value: V, size: usize, text: Option<&[u8]>) -> Self {
        Self {
            value,
            version: text.map(sha256_half),
            size,
        }
    }
}

impl<K: CacheKey, V: Clone + Send + Sync + 'static> RecordCache<K, V> {
    /// Makes a cache that holds at most `capacity` bytes.
    pub fn new(capacity: u64) -> Self {
        Self {
            entries: Cache::with(
                ESTIMATED_ENTRIES,
                capacity,
                BySize,
                RandomState::default(),
                DefaultLifecycle::default(),
            ),
            updates: AtomicU64::new(0),
        }
    }

    pub fn get<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) -> Option<V> {
        self.entries.get(key).map(|cached| cached.value)
    }

    /// Call this before reading a record that will be passed to [`insert`](Self::insert).
    pub fn ticket(&self) -> Ticket {
        Ticket(self.updates.load(SeqCst))
    }

    /// Caches a value. If an update began after `ticket` was taken, that update may have missed this entry, so the
    /// record is read again, and the value is kept only if the record is still the same.
    pub async fn insert(&self, table: &Table, key: K, cached: Cached<V>, mut ticket: Ticket) {
        // This method's future can be dropped at any await, so no unchecked entry is in the cache across one.
        for _ in 0..3 {
            self.entries.insert(key.clone(), cached.clone());
            if self.updates.load(SeqCst) == ticket.0 {
                return;
            }
            self.entries.remove(&key);
            ticket = self.ticket();
            match table.get(&key.to_table_key()).await {
                Ok(text) if text.as_deref().map(sha256_half) == cached.version => {}
                _ => return,
            }
        }
    }

    /// Drops one entry, after this process has changed its record quietly.
    pub fn remove<Q: Hash + Equivalent<K> + ?Sized>(&self, key: &Q) {
        self.updates.fetch_add(1, SeqCst);
        self.entries.remove(key);
    }

    /// Drops every entry.
    pub fn clear(&self) {
        self.updates.fetch_add(1, SeqCst);
        self.entries.clear();
    }

    /// Reads the records of `keys` again, and drops the entries that differ. Returns whether it dropped any.
    async fn revalidate(&self, table: &Table, keys: &[K]) -> Result<bool, StoreError> {
        let mut has_dropped = false;
        for batch in keys.chunks(BATCH) {
            let texts = table
                .read(batch.iter().map(K::to_table_key).collect())
                .await?;
            for (key, text) in batch.iter().zip(texts) {
                let version = text.map(sha256_half);
                let dropped = self
                    .entries
                    .remove_if(key, |cached| cached.version != version);
                has_dropped |= dropped.is_some();
            }
        }
        Ok(has_dropped)
    }
}

impl<K: CacheKey, V: Clone + Send + Sync + 'static> View for RecordCache<K, V> {
    /// Entries that are still true stay, so that they can serve through an outage that follows.
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        self.updates.fetch_add(1, SeqCst);
        let suspects: Vec<K> = match &change {
            Change::Keys(keys) => keys
                .iter()
                .filter_map(|key| K::from_table_key(key))
                .filter(|key| self.entries.contains_key(key))
                .collect(),
            Change::AnyKey | Change::Untracked => self.entries.iter().map(|(key, _)| key).collect(),
        };
        let has_dropped = self.revalidate(table, &suspects).await?;
        // A record can matter to an open stream after the cache has evicted it, so every known change is reported.
        Ok(has_dropped || change != Change::Untracked)
    }
}

impl<K, V> Weighter<K, Cached<V>> for BySize {
    fn weight(&self, _key: &K, cached: &Cached<V>) -> u64 {
        (ENTRY_OVERHEAD + cached.size) as u64
    }
}

impl CacheKey for String {
    fn from_table_key(key: &str) -> Option<Self> {
        Some(key.to_owned())
    }

    fn to_table_key(&self) -> String {
        self.clone()
    }
}
