//! A table of many records, each of which may expire and may belong to an owner.
//!
//! The key `~owner:<owner>` holds the keys of one owner's records, and changes in the same write as they do.

mod backup;
mod followed;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;

pub use self::backup::RestoreReport;
pub(crate) use self::followed::FollowedRecords;
use super::StoreError;
use super::backend::{Outcome, Swap};
use super::log::Receipt;
use super::retry::{REQUEST_PATIENCE, Retry};
use super::table::Table;
use crate::base::clock;

const OWNER_PREFIX: &str = "~owner:";

/// How the records of one table are stored.
pub(crate) trait RecordFormat: Send + Sync + 'static {
    /// What every record's key begins with.
    fn key_prefix(&self) -> &'static str;

    /// Reads what the store needs to know of a record. `None` if the record is damaged or from a later release.
    fn metadata(&self, text: &[u8]) -> Option<Metadata>;

    /// Returns the text to store instead, if the record should be rewritten, as after a change of the secret.
    fn rewritten(&self, _key: &str, _text: &[u8]) -> Option<Bytes> {
        None
    }
}

/// What the store knows of a record, whatever its kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    /// In Unix seconds.
    pub expires_at: Option<u64>,
    pub owner: Option<String>,
}

impl Metadata {
    pub fn is_expired(&self) -> bool {
        self.expires_at.is_some_and(|time| time <= clock::unix())
    }
}

/// A table and the format of its records. Clones share both.
#[derive(Clone)]
pub(crate) struct Records {
    pub table: Table,
    format: Arc<dyn RecordFormat>,
}

/// A change to one record, and what it means for the owners' indexes.
struct Edit {
    swap: Swap,
    /// The owner whose index loses the key.
    unlist_from: Option<String>,
    /// The owner whose index gains the key.
    list_under: Option<String>,
}

/// The records that [`Records::delete`] removed.
pub(crate) struct Deleted {
    pub records: Vec<(String, Bytes)>,
    /// `None` if there was nothing to delete.
    pub receipt: Option<Receipt>,
}

impl Records {
    pub fn new(table: Table, format: Arc<dyn RecordFormat>) -> Self {
        Self { table, format }
    }

    /// Whether a record has expired. One that cannot be read has not, so that it is kept and reported.
    pub fn is_expired(&self, text: &[u8]) -> bool {
        let metadata = self.format.metadata(text);
        metadata.is_some_and(|metadata| metadata.is_expired())
    }

    /// Reads every record whose key begins with `prefix`, expired and damaged ones included.
    pub async fn list(&self, prefix: &str) -> Result<BTreeMap<String, Bytes>, StoreError> {
        let mut records = self.table.read_all(prefix).await?;
        records.retain(|key, _| is_record_key(key));
        Ok(records)
    }

    /// Reads the records of one owner, expired ones included.
    pub async fn of_owner(&self, owner: &str) -> Result<BTreeMap<String, Bytes>, StoreError> {
        let keys = vec![owner_key(owner), sweep::SWEPT_AT_KEY.to_owned()];
        let mut values = self.table.read(keys).await?;
        let is_indexed = values.pop().flatten().is_some();
        let mut records = BTreeMap::new();
        if is_indexed {
            let keys = Vec::from_iter(parse_index(values.pop().flatten().as_deref()));
            let texts = self.table.read(keys.clone()).await?;
            for (key, text) in keys.into_iter().zip(texts) {
                if let Some(text) = text {
                    records.insert(key, text);
                }
            }
        } else {
            // Records from an earlier release are in no index until the first sweep.
            records = self.list(self.format.key_prefix()).await?;
        }
        records.retain(|_, text| self.owner_of(Some(text)).as_deref() == Some(owner));
        Ok(records)
    }

    /// Applies a compare-and-set to one record without telling followers, and says whether it took place.
    pub async fn write_quietly(&self, swap: Swap) -> Result<bool, StoreError> {
        self.commit_quietly(&[self.edit(swap)]).await
    }

    /// Applies all of `swaps` or none without telling followers, and says whether they took place.
    pub async fn write_all_quietly(&self, swaps: Vec<Swap>) -> Result<bool, StoreError> {
        let edits: Vec<Edit> = swaps.into_iter().map(|swap| self.edit(swap)).collect();
        self.commit_quietly(&edits).await
    }

    /// Applies a compare-and-set to one record, and tells followers. Returns `None` if the record had changed.
    pub async fn announce(&self, swap: Swap) -> Result<Option<Receipt>, StoreError> {
        let edits = [self.edit(swap)];
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            match self.table.announce(self.swaps(&edits).await?).await? {
                Outcome::Done(receipt) => return Ok(Some(receipt)),
                Outcome::Conflict(key) if key.starts_with(OWNER_PREFIX) => retry.pause().await?,
                Outcome::Conflict(_) => return Ok(None),
            }
        }
    }

    /// Deletes those of `keys` that exist, in one announced write.
    pub async fn delete(&self, keys: BTreeSet<String>) -> Result<Deleted, StoreError> {
        let keys = Vec::from_iter(keys);
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let mut records = Vec::new();
            let mut edits = Vec::new();
            for (key, text) in keys.iter().zip(self.table.read(keys.clone()).await?) {
                let Some(text) = text else {
                    continue;
                };
                records.push((key.clone(), text.clone()));
                edits.push(self.edit(Swap {
                    key: key.clone(),
                    old: Some(text),
                    new: None,
                }));
            }
            if edits.is_empty() {
                return Ok(Deleted {
                    records,
                    receipt: None,
                });
            }
            let receipt = self.table.announce(self.swaps(&edits).await?).await?.done();
            if receipt.is_some() {
                return Ok(Deleted { records, receipt });
            }
            retry.pause().await?;
        }
    }

    /// Applies all of `edits` or none. Returns false if one of their records had changed.
    async fn commit_quietly(&self, edits: &[Edit]) -> Result<bool, StoreError> {
        if edits.is_empty() {
            return Ok(true);
        }
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            match self.table.write_quietly(self.swaps(edits).await?).await? {
                Outcome::Done(()) => return Ok(true),
                Outcome::Conflict(key) if key.starts_with(OWNER_PREFIX) => retry.pause().await?,
                Outcome::Conflict(_) => return Ok(false),
            }
        }
    }

    /// Works out which indexes a swap affects. None does if the record keeps its owner.
    fn edit(&self, swap: Swap) -> Edit {
        let mut edit = Edit {
            unlist_from: self.owner_of(swap.old.as_ref()),
            list_under: self.owner_of(swap.new.as_ref()),
            swap,
        };
        if edit.unlist_from == edit.list_under {
            edit.unlist_from = None;
            edit.list_under = None;
        }
        edit
    }

    /// Reads the indexes that `edits` affect, and returns the swaps for the records followed by those for the indexes.
    async fn swaps(&self, edits: &[Edit]) -> Result<Vec<Swap>, StoreError> {
        let mut swaps = Vec::new();
        let mut by_owner: BTreeMap<&str, Vec<&Edit>> = BTreeMap::new();
        for edit in edits {
            swaps.push(edit.swap.clone());
            for owner in edit.unlist_from.iter().chain(&edit.list_under) {
                by_owner.entry(owner).or_default().push(edit);
            }
        }
        if by_owner.is_empty() {
            return Ok(swaps);
        }

        let index_keys = by_owner.keys().map(|owner| owner_key(owner)).collect();
        let old_indexes = self.table.read(index_keys).await?;
        for ((owner, edits), old) in by_owner.into_iter().zip(old_indexes) {
            let mut keys = parse_index(old.as_deref());
            for edit in edits {
                if edit.list_under.as_deref() == Some(owner) {
                    keys.insert(edit.swap.key.clone());
                } else {
                    keys.remove(&edit.swap.key);
                }
            }
            let new = if keys.is_empty() {
                None
            } else {
                Some(json!(keys).to_string().into())
            };
            swaps.push(Swap {
                key: owner_key(owner),
                old,
                new,
            });
        }
        Ok(swaps)
    }

    fn owner_of(&self, text: Option<&Bytes>) -> Option<String> {
        self.format.metadata(text?)?.owner
    }
}

/// A record's key has a colon. The table's stamp and Redis's count of replicas have none.
fn is_record_key(key: &str) -> bool {
    key.contains(':')
}

fn owner_key(owner: &str) -> String {
    format!("{OWNER_PREFIX}{owner}")
}

/// A damaged index counts as empty, and the next sweep fills it again.
fn parse_index(text: Option<&[u8]>) -> BTreeSet<String> {
    serde_json::from_slice(text.unwrap_or_default()).unwrap_or_default()
}
