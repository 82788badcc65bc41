//! The public API for records of any kind: one table, in which the key `<kind>:<key>` holds an envelope.

mod collection;
mod envelope;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::collection::{Collection, Versioned};
use self::envelope::{Envelopes, Health};
use super::cache::RecordCache;
use super::follower::check_stale_grace;
use super::records::{FollowedRecords, RecordFormat, Records};
use super::table::Table;
use super::{RestoreReport, StoreError, Written};
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::base::status::Finding;

const STAMP_KEY: &str = "stamp";
const CACHED_BYTES: u64 = 16 << 20;

#[cfg(feature = "sqlite")]
const FILE_FORMAT: super::sqlite::FileFormat = super::sqlite::FileFormat {
    content: "records",
    setting: "state",
    application_id: i32::from_be_bytes(*b"SGRC"),
    table: "records",
    has_write_ahead_log: true,
    migration: None,
};

/// A kind of state that a [`RecordStore`] can keep. It is stored as JSON.
pub trait Record: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The name of this kind, in lowercase letters and `-`. It is part of every stored key, so it must never change.
    const KIND: &'static str;

    /// The version of the stored form. Raise it when an earlier release would misread a record: that release then
    /// refuses it. Records of earlier versions must still deserialize.
    const VERSION: u64 = 1;

    /// Whether records of this kind hold secrets, and are encrypted under the store's [secret](RecordStore::secret).
    const SEALED: bool = false;

    /// Returns when the record expires. From then on it counts as absent, and it is soon deleted.
    fn expires_at(&self) -> Option<SystemTime> {
        None
    }

    /// Returns whom the record belongs to, for [`Collection::of_owner`]. The owner is stored unencrypted.
    fn owner(&self) -> Option<String> {
        None
    }
}

/// Records of any number of kinds, in one SQLite file or one Redis hash. Clones share the store and its cache.
///
/// The [module's documentation](super) has an example.
#[derive(Clone)]
pub struct RecordStore {
    followed: Arc<FollowedRecords<RecordCache<String, CachedRecord>>>,
    envelopes: Arc<Envelopes>,
}

/// A decoded record of any kind, and when it expires in Unix seconds.
type CachedRecord = (Arc<dyn Any + Send + Sync>, Option<u64>);

/// A copy of all the records of a [`RecordStore`]. Sealed records stay sealed in it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreBackup {
    /// In Unix seconds.
    made_at: u64,
    records: BTreeMap<String, String>,
}

/// A record that [`RecordStore::revoke_where`] has revoked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RevokedRecord {
    /// The record's [kind](Record::KIND).
    pub kind: String,
    /// The record's key within its kind.
    pub key: String,
    /// The record's [owner](Record::owner), if it had one.
    pub owner: Option<String>,
}

impl RecordStore {
    /// Keeps records in the SQLite file at `path`, which is created with mode 0600 if there is none. Processes on one
    /// machine may share it. This blocks, so call it at start.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, holds something else, or has a later format.
    #[cfg(feature = "sqlite")]
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self, ConfigError> {
        Self::open_file(path.as_ref(), super::sqlite::Access::ReadWrite)
    }

    /// Opens the SQLite file at `path` for reading only. A missing file counts as empty, and is not created.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, holds something else, or has a later format.
    #[cfg(feature = "sqlite")]
    pub fn open_read_only(path: impl AsRef<std::path::Path>) -> Result<Self, ConfigError> {
        Self::open_file(path.as_ref(), super::sqlite::Access::ReadOnly)
    }

    /// Keeps records in Redis, which must persist them.
    #[cfg(feature = "redis")]
    pub fn in_redis(redis: &super::redis::Redis) -> Self {
        Self::new(redis.table(&["records"], STAMP_KEY))
    }

    /// Sets the secret under which [sealed](Record::SEALED) records are encrypted, for this store and its clones.
    ///
    /// Records that were sealed under `previous` still open. Within about ten minutes, a store that is being
    /// [followed](Self::follow) seals them again under `secret`.
    ///
    /// # Errors
    ///
    /// Fails if a secret is shorter than 32 bytes.
    pub fn secret(self, secret: &[u8], previous: Option<&[u8]>) -> Result<Self, ConfigError> {
        self.envelopes.set_secrets(secret, previous)?;
        self.followed.follower.view().clear();
        Ok(self)
    }

    /// Sets how long cached records are trusted while the store does not answer, for this store and its clones. The
    /// default is 5 s.
    ///
    /// # Errors
    ///
    /// Fails unless `grace` is between one second and one hour.
    pub fn stale_grace(self, grace: Duration) -> Result<Self, ConfigError> {
        let grace = check_stale_grace(grace)?;
        self.followed.follower.set_stale_grace(grace);
        Ok(self)
    }

    /// Starts following the store now, and not at the first read, so that a rollback before then is noticed.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn follow(&self) {
        self.followed.start();
    }

    /// Resolves when a record may have been revoked or replaced since this call, or the store has failed or recovered.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.followed.follower.changed()
    }

    /// Returns the records of the kind `R`.
    pub fn collection<R: Record>(&self) -> Collection<R> {
        Collection::new(self.clone())
    }

    /// Revokes the records of every kind for whose kind, key and owner `has_ended` returns true, and returns those
    /// that had not expired. It reads the whole store, and needs no secret.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn revoke_where(
        &self,
        has_ended: impl Fn(&str, &str, Option<&str>) -> bool,
    ) -> Result<Written<Vec<RevokedRecord>>, StoreError> {
        let records = &self.followed.records;
        let mut table_keys = BTreeSet::new();
        for (table_key, text) in records.list("").await? {
            if let Some(record) = self.describe(&table_key, &text)
                && has_ended(&record.kind, &record.key, record.owner.as_deref())
            {
                table_keys.insert(table_key);
            }
        }
        if table_keys.is_empty() {
            return records.table.confirm(None, Vec::new()).await;
        }

        let deleted = records.delete(table_keys).await?;
        self.followed.follower.catch_up().await;
        let mut revoked = Vec::new();
        for (table_key, text) in &deleted.records {
            if !records.is_expired(text) {
                revoked.extend(self.describe(table_key, text));
            }
        }
        records.table.confirm(deleted.receipt, revoked).await
    }

    /// Copies the records of every kind.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn backup(&self) -> Result<StoreBackup, StoreError> {
        let mut backup = StoreBackup {
            made_at: clock::unix(),
            records: BTreeMap::new(),
        };
        for (key, text) in self.followed.records.list("").await? {
            let text = String::from_utf8_lossy(&text).into_owned();
            backup.records.insert(key, text);
        }
        Ok(backup)
    }

    /// Adds the records of `backup` that the store has lost, and lets gateways that saw the loss trust it again.
    ///
    /// It leaves out records that are damaged, have expired, or were revoked in this store since. It also leaves out
    /// those for whose kind, key and owner `has_ended` returns true.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written. Running it again finishes the work.
    pub async fn restore(
        &self,
        backup: &StoreBackup,
        has_ended: impl Fn(&str, &str, Option<&str>) -> bool,
    ) -> Result<Written<RestoreReport>, StoreError> {
        let mut saved = BTreeMap::new();
        let mut damaged_keys = 0;
        for (table_key, text) in &backup.records {
            let Some((kind, key)) = split_key(table_key) else {
                damaged_keys += 1;
                continue;
            };
            let metadata = self.envelopes.metadata(text.as_bytes()).unwrap_or_default();
            if !has_ended(kind, key, metadata.owner.as_deref()) {
                saved.insert(table_key.clone(), text.clone().into());
            }
        }
        let mut written = self.followed.records.restore(saved, backup.made_at).await?;
        written.value.damaged += damaged_keys;
        self.followed.follower.catch_up().await;
        Ok(written)
    }

    /// Checks the store and every record in it, without changing anything.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let table = &self.followed.records.table;
        let mut findings = match self.followed.records.list("").await {
            Ok(records) => self.examine(&records),
            Err(error) => vec![Finding::fail(
                "records",
                error.to_string(),
                format!("repair or restore {table}"),
            )],
        };
        findings.extend(table.diagnose().await);
        findings
    }

    pub(crate) fn new(table: Table) -> Self {
        let envelopes = Arc::new(Envelopes::default());
        let records = Records::new(table, envelopes.clone());
        let cache = RecordCache::new(CACHED_BYTES);
        let consequence = "requests that need a stored record get 503";
        Self {
            followed: FollowedRecords::new(records, cache, "the records", consequence),
            envelopes,
        }
    }

    #[cfg(feature = "sqlite")]
    fn open_file(
        path: &std::path::Path,
        access: super::sqlite::Access,
    ) -> Result<Self, ConfigError> {
        let file = super::sqlite::SqliteFile::open(path, &FILE_FORMAT, access)?;
        Ok(Self::new(Table::new(file, STAMP_KEY)))
    }

    /// Returns the kind, key and owner of a stored record, or `None` if `table_key` is not a record's key.
    fn describe(&self, table_key: &str, text: &[u8]) -> Option<RevokedRecord> {
        let (kind, key) = split_key(table_key)?;
        Some(RevokedRecord {
            kind: kind.to_owned(),
            key: key.to_owned(),
            owner: self.envelopes.metadata(text).unwrap_or_default().owner,
        })
    }

    /// Counts the records of each kind, and reports those that are damaged or not sealed under the current secret.
    fn examine(&self, records: &BTreeMap<String, bytes::Bytes>) -> Vec<Finding> {
        let mut by_kind: BTreeMap<&str, usize> = BTreeMap::new();
        let mut unreadable = 0;
        let mut under_previous_secret = 0;
        for (key, text) in records {
            match self.envelopes.health(key, text) {
                Health::Expired => continue,
                Health::Good => {}
                Health::UnderPreviousSecret => under_previous_secret += 1,
                Health::Unreadable => unreadable += 1,
            }
            let (kind, _) = split_key(key).unwrap_or_default();
            *by_kind.entry(kind).or_default() += 1;
        }

        let mut detail = format!("in {}", self.followed.records.table);
        for (kind, count) in by_kind {
            detail += &format!("; {}: {count}", kind.escape_debug());
        }
        let mut findings = vec![Finding::pass("records", detail)];
        if under_previous_secret > 0 {
            let detail = format!(
                "{under_previous_secret} still need previous_secret_file; a running gateway seals them anew within \
                 about ten minutes"
            );
            findings.push(Finding::pass("records", detail));
        }
        if unreadable > 0 {
            findings.push(Finding::fail(
                "records",
                format!("{unreadable} are damaged, or sealed under another secret"),
                "set previous_secret_file to the secret that they were made with, or revoke them",
            ));
        }
        findings
    }
}

impl StoreBackup {
    /// Returns whether the backup has no record.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }
}

/// Splits a key of the table into the record's kind and its own key. `None` if it is not a record's key.
fn split_key(table_key: &str) -> Option<(&str, &str)> {
    table_key
        .split_once(':')
        .filter(|(kind, _)| is_valid_kind(kind))
}

const fn is_valid_kind(kind: &str) -> bool {
    let mut rest = kind.as_bytes();
    while let [b'a'..=b'z' | b'-', tail @ ..] = rest {
        rest = tail;
    }
    rest.is_empty() && !kind.is_empty()
}

impl fmt::Debug for RecordStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordStore")
            .field("table", &self.followed.records.table)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for StoreBackup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBackup").finish_non_exhaustive()
    }
}
