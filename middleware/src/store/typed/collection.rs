//! Reading and writing the records of one kind.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;

use super::{Record, RecordStore, is_valid_kind};
use crate::base::clock;
use crate::store::backend::Swap;
use crate::store::cache::Cached;
use crate::store::records::RecordFormat;
use crate::store::{StoreError, Written};

/// The records of one kind in a [`RecordStore`], each under a key of your choice.
///
/// Once the store has lost a revocation that some process saw, reading or adding a record fails with
/// [`ErrorKind::RolledBack`](crate::store::ErrorKind::RolledBack), until the store is restored.
pub struct Collection<R> {
    store: RecordStore,
    kind: PhantomData<fn() -> R>,
}

/// A record, and the version that it was read at. Change the record, then pass it to [`Collection::replace`].
pub struct Versioned<R> {
    /// The record.
    pub record: R,
    table_key: String,
    version: Bytes,
}

/// Stands in the cache for a record that the store does not have.
struct Absent;

impl<R: Record> Collection<R> {
    pub(super) fn new(store: RecordStore) -> Self {
        const {
            assert!(
                is_valid_kind(R::KIND),
                "a record's KIND has only lowercase letters and `-`"
            );
        }
        Self {
            store,
            kind: PhantomData,
        }
    }

    /// Reads a record from the store itself. Returns `None` if there is none, or it has expired.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or was rolled back, or if the record cannot be decoded.
    pub async fn get(&self, key: &str) -> Result<Option<Versioned<R>>, StoreError> {
        let table_key = Self::table_key(key);
        let Some(version) = self.store.followed.get(&table_key).await? else {
            return Ok(None);
        };
        let record = self.store.envelopes.decode(&table_key, &version)?;
        Ok(record.map(|record| Versioned {
            record,
            table_key,
            version,
        }))
    }

    /// Returns a record from memory, and reads the store only if the record is not cached. A revocation or a
    /// [`replace`](Self::replace) by any process takes effect here within a second.
    ///
    /// # Errors
    ///
    /// Fails as [`get`](Self::get) does, and once the store has not answered for its stale grace.
    pub async fn cached(&self, key: &str) -> Result<Option<Arc<R>>, StoreError> {
        let followed = &self.store.followed;
        followed.start();
        followed.follower.require_usable().await?;
        let cache = followed.follower.view();
        // An expired copy may have been extended in the store since.
        if let Some((record, expires_at)) = cache.get(&Self::table_key(key))
            && expires_at.is_none_or(|time| time > clock::unix())
            && let Ok(record) = record.downcast()
        {
            return Ok(Some(record));
        }

        let ticket = cache.ticket();
        let Some(read) = self.get(key).await? else {
            return Ok(None);
        };
        let record = Arc::new(read.record);
        let metadata = self.store.envelopes.metadata(&read.version);
        let value = (record.clone() as _, metadata.unwrap_or_default().expires_at);
        let size = read.table_key.len() + 2 * read.version.len();
        let cached = Cached::new(value, size, Some(&read.version));
        cache
            .insert(&followed.records.table, read.table_key, cached, ticket)
            .await;
        Ok(Some(record))
    }

    /// Returns a record as [`cached`](Self::cached) does, and also remembers that there is none. Other processes then
    /// see a new record only once it has been [replaced](Self::replace).
    pub(crate) async fn cached_or_absent(&self, key: &str) -> Result<Option<Arc<R>>, StoreError> {
        let followed = &self.store.followed;
        followed.start();
        followed.follower.require_usable().await?;
        let cache = followed.follower.view();
        let table_key = Self::table_key(key);
        if cache
            .get(&table_key)
            .is_some_and(|(record, _)| record.is::<Absent>())
        {
            return Ok(None);
        }
        let ticket = cache.ticket();
        // Boxed, so that the usual answer above does not carry its state.
        let record = Box::pin(self.cached(key)).await?;
        if record.is_none() {
            let absent = Cached::new((Arc::new(Absent) as _, None), table_key.len(), None);
            Box::pin(cache.insert(&followed.records.table, table_key, absent, ticket)).await;
        }
        Ok(record)
    }

    /// Lists all records of this kind by key. One that cannot be decoded is left out, with a warning in the log.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn list(&self) -> Result<BTreeMap<String, R>, StoreError> {
        let records = &self.store.followed.records;
        Ok(self.decode_all(records.list(&Self::table_key("")).await?))
    }

    /// Lists the records of this kind whose [`owner`](Record::owner) is `owner`, without reading anyone else's.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn of_owner(&self, owner: &str) -> Result<BTreeMap<String, R>, StoreError> {
        Ok(self.decode_all(self.store.followed.records.of_owner(owner).await?))
    }

    /// Adds a record unless `key` has one, and returns whether it did. Of several callers with one key, one succeeds.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written or was rolled back, or if the record is over 1 MiB or cannot be sealed.
    pub async fn insert(&self, key: &str, record: &R) -> Result<bool, StoreError> {
        let table_key = Self::table_key(key);
        let text = self.store.envelopes.encode(&table_key, record)?;
        self.store.followed.insert(table_key, text).await
    }

    /// Stores a changed record if nobody else has changed it since it was read, and returns whether it did.
    ///
    /// Every process drops its cached copy, and the call waits for Redis's replicas as a revocation does.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written, or if the record is over 1 MiB or cannot be sealed.
    pub async fn replace(&self, changed: &Versioned<R>) -> Result<Written<bool>, StoreError> {
        let followed = &self.store.followed;
        let receipt = followed.records.announce(self.swap(changed)?).await?;
        followed.follower.catch_up().await;
        let is_replaced = receipt.is_some();
        followed.records.table.confirm(receipt, is_replaced).await
    }

    /// Stores a changed record as [`replace`](Self::replace) does, but tells no other process and waits for no replica.
    ///
    /// Use it only for a change that takes no access away. Other processes may go on using their cached copy, and
    /// nobody notices if a failover loses the change.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written, or if the record is over 1 MiB or cannot be sealed.
    pub async fn replace_quietly(&self, changed: &Versioned<R>) -> Result<bool, StoreError> {
        let followed = &self.store.followed;
        let is_replaced = followed.records.write_quietly(self.swap(changed)?).await?;
        followed.follower.view().remove(&changed.table_key);
        Ok(is_replaced)
    }

    /// Deletes the records of `keys` in one write, and returns the keys that had one. A restore does not bring them
    /// back.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn revoke(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Written<Vec<String>>, StoreError> {
        let table_keys = keys
            .into_iter()
            .map(|key| Self::table_key(key.as_ref()))
            .collect();
        let followed = &self.store.followed;
        let deleted = followed.records.delete(table_keys).await?;
        followed.follower.catch_up().await;
        let mut revoked = Vec::new();
        for (table_key, text) in &deleted.records {
            if !followed.records.is_expired(text) {
                revoked.extend(Self::own_key(table_key).map(str::to_owned));
            }
        }
        followed
            .records
            .table
            .confirm(deleted.receipt, revoked)
            .await
    }

    fn swap(&self, changed: &Versioned<R>) -> Result<Swap, StoreError> {
        let envelopes = &self.store.envelopes;
        Ok(Swap {
            key: changed.table_key.clone(),
            old: Some(changed.version.clone()),
            new: Some(envelopes.encode(&changed.table_key, &changed.record)?),
        })
    }

    /// Decodes those of `texts` that are of this kind and have not expired.
    fn decode_all(&self, texts: BTreeMap<String, Bytes>) -> BTreeMap<String, R> {
        let mut records = BTreeMap::new();
        for (table_key, text) in texts {
            let Some(key) = Self::own_key(&table_key) else {
                continue;
            };
            match self.store.envelopes.decode(&table_key, &text) {
                Ok(Some(record)) => {
                    records.insert(key.to_owned(), record);
                }
                Ok(None) => {}
                Err(error) => tracing::warn!(%error, "a record is left out of a list"),
            }
        }
        records
    }

    fn table_key(key: &str) -> String {
        [R::KIND, ":", key].concat()
    }

    /// Returns the record's own key, if `table_key` is of this kind.
    fn own_key(table_key: &str) -> Option<&str> {
        table_key.strip_prefix(R::KIND)?.strip_prefix(':')
    }
}

impl<R> Clone for Collection<R> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            kind: PhantomData,
        }
    }
}

impl<R: Record> fmt::Debug for Collection<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collection")
            .field("kind", &R::KIND)
            .finish_non_exhaustive()
    }
}

impl<R> fmt::Debug for Versioned<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Versioned").finish_non_exhaustive()
    }
}
