//! Records when a grant's tokens were first and last used.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;
use tokio::runtime::Handle;

use super::Grants;
use super::keys::{GrantId, encode};
use super::storage::{InUse, table_key};
use crate::base::clock;
use crate::store::StoreError;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry};

/// The stored time of last use is at most this many seconds behind.
const PRECISION: u64 = 5 * 60;

impl Grants {
    /// Notes that a token of the grant `id` has been accepted. The request never waits for the
    /// store.
    pub(super) fn note_use(&self, id: &GrantId, grant: &InUse) {
        let now = clock::unix();
        let is_due = |noted_at: u64| now >= noted_at.saturating_add(PRECISION);
        // Of several requests that find a write due, only the first makes it.
        if !is_due(grant.used_at.load(Relaxed)) || !is_due(grant.used_at.swap(now, Relaxed)) {
            return;
        }
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        let grants = self.clone();
        let key = table_key(&encode(id));
        runtime.spawn(async move {
            if let Err(error) = grants.store_use(key, now).await {
                tracing::debug!(%error, "the use of a grant could not be recorded");
            }
        });
    }

    /// Sets the two times in the stored JSON, and leaves the rest of the grant in its own format.
    async fn store_use(&self, key: String, now: u64) -> Result<(), StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let Some(text) = self.0.store.get(&key).await? else {
                return Ok(());
            };
            let Ok(mut grant @ Value::Object(_)) = serde_json::from_slice(&text) else {
                return Ok(());
            };
            if grant["last_used_at"].as_u64() >= Some(now) {
                return Ok(());
            }
            if grant["first_used_at"].is_null() {
                grant["first_used_at"] = now.into();
            }
            grant["last_used_at"] = now.into();
            let swap = Swap {
                key: key.clone(),
                old: Some(text),
                new: Some(grant.to_string().into()),
            };
            if self.records().write_quietly(swap).await? {
                return Ok(());
            }
            retry.pause().await?;
        }
    }
}
