//! Records as a running gateway uses them: followed, swept, and refused after a rollback.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::Records;
use crate::store::StoreError;
use crate::store::backend::Swap;
use crate::store::follower::{FollowPolicy, Follower, View};

/// How often a process checks whether a sweep is due.
const SWEEP_CHECK: Duration = Duration::from_secs(60);

/// A table of records with a follower, whose view is `V`.
pub(crate) struct FollowedRecords<V> {
    pub records: Records,
    pub follower: Follower<V>,
    sweeper: Once,
}

impl<V: View> FollowedRecords<V> {
    /// `subject` and `consequence` are for the log, as in [`FollowPolicy`].
    pub fn new(
        records: Records,
        view: V,
        subject: &'static str,
        consequence: &'static str,
    ) -> Arc<Self> {
        let policy = FollowPolicy {
            subject,
            consequence,
            outlasts_outage: false,
            refuses_rollback: true,
        };
        Arc::new(Self {
            follower: Follower::new(records.table.clone(), view, policy),
            records,
            sweeper: Once::new(),
        })
    }

    /// Starts following and sweeping the table on the current Tokio runtime, unless that has started already.
    pub fn start(self: &Arc<Self>) {
        self.sweeper.call_once(|| {
            self.follower.start();
            tokio::spawn(keep_swept(Arc::downgrade(self)));
        });
    }

    /// Reads one record from the table itself, even an expired one. Fails after a rollback.
    pub async fn get(self: &Arc<Self>, key: &str) -> Result<Option<Bytes>, StoreError> {
        self.start();
        let mut values = self.follower.read(vec![key.to_owned()]).await?;
        Ok(values.pop().flatten())
    }

    /// Adds a record, unless its key has one that has not expired. Returns whether it did. Fails after a rollback.
    pub async fn insert(self: &Arc<Self>, key: String, text: Bytes) -> Result<bool, StoreError> {
        let old = self.get(&key).await?;
        if let Some(old) = &old
            && !self.records.is_expired(old)
        {
            return Ok(false);
        }
        self.records.table.begin_log().await?;
        let new = Some(text);
        self.records.write_quietly(Swap { key, old, new }).await
    }
}

/// Sweeps the table when that is due, for as long as it is in use. A table that was rolled back is left as it is.
async fn keep_swept<V: View>(followed: Weak<FollowedRecords<V>>) {
    while let Some(followed) = followed.upgrade() {
        let is_usable = followed.follower.require_usable().await.is_ok();
        let records = followed.records.clone();
        // A long sweep must not keep the follower alive.
        drop(followed);
        if is_usable && let Err(error) = records.sweep_if_due().await {
            tracing::debug!(
                target: "seatgate::progress",
                %error,
                "expired records could not be deleted, which is tried again in a minute"
            );
        }
        drop(records);
        sleep(SWEEP_CHECK).await;
    }
}
