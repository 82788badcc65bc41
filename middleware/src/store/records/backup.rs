//! Putting back the records that a table has lost, and none that were deleted on purpose.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Records;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry, contended};
use crate::store::table::BATCH;
use crate::store::{StoreError, Written};

/// What a restore did with the records of a backup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoreReport {
    /// How many records the store lacked, and has now.
    pub added: usize,
    /// How many records were left out because they are damaged, or from a later release.
    pub damaged: usize,
    /// How many missing records were left out because the store cannot tell whether they were revoked.
    pub undecided: usize,
    /// Whether the backup was made after a gateway found that the store had lost changes. Such a backup lacks those
    /// changes too, so a record that was revoked may be valid again.
    pub is_backup_after_loss: bool,
}

impl Records {
    /// Adds those of `records` that the table lacks, without telling followers. One that someone else writes
    /// meanwhile is left as they wrote it.
    pub async fn add_missing(&self, records: &[(String, Bytes)]) -> Result<(), StoreError> {
        for batch in records.chunks(BATCH) {
            let retry = Retry::within(REQUEST_PATIENCE);
            while !self.add_all(&self.missing_among(batch).await?).await? {
                retry.pause().await?;
            }
        }
        Ok(())
    }

    /// Adds those of `saved` that the table lacks, unless they have expired or were deleted since `saved_at`, in Unix
    /// seconds. Then it begins a new epoch, so that followers which saw a rollback trust the table again.
    pub async fn restore(
        &self,
        saved: BTreeMap<String, Bytes>,
        saved_at: u64,
    ) -> Result<Written<RestoreReport>, StoreError> {
        let mut report = RestoreReport {
            is_backup_after_loss: self.table.was_marked_before(saved_at).await?,
            ..RestoreReport::default()
        };
        let mut unexpired = Vec::new();
        for (key, text) in saved {
            match self.format.metadata(&text) {
                None => report.damaged += 1,
                Some(metadata) if metadata.is_expired() => {}
                Some(_) => unexpired.push((key, text)),
            }
        }

        let mut missing = self.missing_among(&unexpired).await?;
        // The log is read after the records, so that it has every deletion that made one of them missing.
        if let Some(deleted) = self.table.keys_announced_since(saved_at).await? {
            missing.retain(|(key, _)| !deleted.contains(key));
        } else {
            report.undecided = missing.len();
            missing.clear();
        }

        for batch in missing.chunks(BATCH) {
            if !self.add_all(batch).await? {
                return Err(contended());
            }
        }
        report.added = missing.len();
        let receipt = self.table.begin_epoch().await?;
        self.table.confirm(Some(receipt), report).await
    }

    async fn missing_among<'a>(
        &self,
        records: &'a [(String, Bytes)],
    ) -> Result<Vec<&'a (String, Bytes)>, StoreError> {
        let mut missing = Vec::new();
        for batch in records.chunks(BATCH) {
            let keys = batch.iter().map(|(key, _)| key.clone()).collect();
            for (record, live) in batch.iter().zip(self.table.read(keys).await?) {
                if live.is_none() {
                    missing.push(record);
                }
            }
        }
        Ok(missing)
    }

    /// Writes all of `records`, or returns false and writes none if the table has one of them.
    async fn add_all(&self, records: &[&(String, Bytes)]) -> Result<bool, StoreError> {
        let mut swaps = Vec::new();
        for (key, text) in records {
            swaps.push(Swap {
                key: key.clone(),
                old: None,
                new: Some(text.clone()),
            });
        }
        self.write_all_quietly(swaps).await
    }
}
