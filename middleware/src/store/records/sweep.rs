//! Housekeeping: deleting expired records, rewriting those that their format asks for, and repairing owners' indexes.

use std::collections::HashSet;

use super::{Edit, OWNER_PREFIX, Records, is_record_key, parse_index};
use crate::base::clock;
use crate::store::StoreError;
use crate::store::backend::Swap;
use crate::store::table::BATCH;

/// The key of the time at which the last sweep ended, in Unix seconds.
pub(super) const SWEPT_AT_KEY: &str = "~swept";
/// How often a table is swept, in seconds, however many processes share it.
const SWEEP_INTERVAL: u64 = 600;

/// Pairs of an owner and the key of a record that the owner's index lists.
type Listings = HashSet<(String, String)>;

impl Records {
    /// Sweeps the table, unless some process has done so in the last ten minutes.
    pub async fn sweep_if_due(&self) -> Result<(), StoreError> {
        let old = self.table.get(SWEPT_AT_KEY).await?;
        let swept_at = serde_json::from_slice::<u64>(old.as_deref().unwrap_or_default());
        if swept_at.is_ok_and(|time| time.abs_diff(clock::unix()) < SWEEP_INTERVAL) {
            return Ok(());
        }
        if self.sweep().await? {
            let swap = Swap {
                key: SWEPT_AT_KEY.to_owned(),
                old,
                new: Some(clock::unix().to_string().into()),
            };
            // A conflict means that another process has just finished a sweep too.
            let _ = self.table.write_quietly(vec![swap]).await?;
        }
        Ok(())
    }

    /// Tidies every record and index. Returns true if the table has records and all were dealt
    /// with. A record that changes meanwhile is left, with the rest of its page, for the next try.
    async fn sweep(&self) -> Result<bool, StoreError> {
        let mut listings = self.listings().await?;
        let mut has_records = false;
        let mut is_complete = true;
        let mut scan = self.table.scan(self.format.key_prefix());
        while let Some(mut page) = scan.next_page().await? {
            page.retain(|(key, _)| is_record_key(key));
            if !has_records && !page.is_empty() {
                has_records = true;
                // An earlier release's table has records and no log.
                self.table.begin_log().await?;
            }
            let mut edits = Vec::new();
            for (key, text) in page {
                edits.extend(self.tidy(key, text, &mut listings));
            }
            is_complete &= self.commit_quietly(&edits).await?;
        }
        is_complete &= self.unlist(listings).await?;
        Ok(has_records && is_complete)
    }

    /// Reads every owner's index.
    async fn listings(&self) -> Result<Listings, StoreError> {
        let mut listings = Listings::new();
        for (index_key, index) in self.table.read_all(OWNER_PREFIX).await? {
            let owner = &index_key[OWNER_PREFIX.len()..];
            for key in parse_index(Some(&index)) {
                listings.insert((owner.to_owned(), key));
            }
        }
        Ok(listings)
    }

    /// Returns the edit that one record needs, if any, and takes the record's own listing out of `listings`.
    fn tidy(&self, key: String, text: bytes::Bytes, listings: &mut Listings) -> Option<Edit> {
        let metadata = self.format.metadata(&text)?;
        let is_listed = match &metadata.owner {
            Some(owner) => listings.remove(&(owner.clone(), key.clone())),
            None => true,
        };
        if metadata.is_expired() {
            let old = Some(text);
            return Some(self.edit(Swap {
                key,
                old,
                new: None,
            }));
        }
        let rewritten = self.format.rewritten(&key, &text);
        if is_listed && rewritten.is_none() {
            return None;
        }
        Some(Edit {
            swap: Swap {
                key,
                new: Some(rewritten.unwrap_or_else(|| text.clone())),
                old: Some(text),
            },
            unlist_from: None,
            list_under: metadata.owner,
        })
    }

    /// Removes from the indexes those of `listings` whose record is gone. Returns false after a conflict.
    async fn unlist(&self, listings: Listings) -> Result<bool, StoreError> {
        let mut is_complete = true;
        for batch in Vec::from_iter(listings).chunks(BATCH) {
            let keys = batch.iter().map(|(_, key)| key.clone()).collect();
            let mut edits = Vec::new();
            for ((owner, key), text) in batch.iter().zip(self.table.read(keys).await?) {
                // A record that exists was added during the scan, or cannot be read by this release.
                if text.is_some() {
                    continue;
                }
                edits.push(Edit {
                    swap: Swap {
                        key: key.clone(),
                        old: None,
                        new: None,
                    },
                    unlist_from: Some(owner.clone()),
                    list_under: None,
                });
            }
            is_complete &= self.commit_quietly(&edits).await?;
        }
        Ok(is_complete)
    }
}
