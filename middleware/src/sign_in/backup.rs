//! Backing up the grants, and restoring those that were lost and not revoked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Grants;
use super::grant::Grant;
use super::storage::{KEY_PREFIX, table_key};
use crate::base::clock;
use crate::store::{RestoreReport, StoreError, Written};

/// A copy of the grants as they are stored. Without the secret that sealed them, they admit nobody.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantBackup {
    /// In Unix seconds. The first release did not record it.
    #[serde(default)]
    made_at: u64,
    grants: Vec<String>,
}

impl GrantBackup {
    /// Returns whether the backup has no grant.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }
}

impl Grants {
    /// Copies all grants.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn backup(&self) -> Result<GrantBackup, StoreError> {
        let made_at = clock::unix();
        let mut grants = Vec::new();
        for text in self.records().list(KEY_PREFIX).await?.into_values() {
            grants.push(String::from_utf8_lossy(&text).into_owned());
        }
        Ok(GrantBackup { made_at, grants })
    }

    /// Adds the grants of `backup` that the store has lost, as [`restore_and_report`](Self::restore_and_report) does,
    /// and returns how many.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written. Running it again finishes the work.
    pub async fn restore(
        &self,
        backup: &GrantBackup,
        has_ended: impl Fn(&str, &str, &str) -> bool,
    ) -> Result<usize, StoreError> {
        let written = self.restore_and_report(backup, has_ended).await?;
        Ok(written.log_warning().added)
    }

    /// Adds the grants of `backup` that the store has lost, and lets gateways that saw the loss trust it again. So if
    /// the store has lost revocations, [repeat them](Self::revoke_all) first.
    ///
    /// It leaves out grants that are damaged, have expired, or were revoked in this store since. It also leaves out
    /// those for whose id, issuer and subject `has_ended` returns true.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written. Running it again finishes the work.
    pub async fn restore_and_report(
        &self,
        backup: &GrantBackup,
        has_ended: impl Fn(&str, &str, &str) -> bool,
    ) -> Result<Written<RestoreReport>, StoreError> {
        let mut saved = BTreeMap::new();
        let mut damaged = 0;
        for text in &backup.grants {
            let Ok(grant) = Grant::parse(text.as_bytes()) else {
                damaged += 1;
                continue;
            };
            if !has_ended(&grant.id, &grant.person.issuer, &grant.person.subject) {
                saved.insert(table_key(&grant.id), text.clone().into());
            }
        }
        let mut written = self.records().restore(saved, backup.made_at).await?;
        written.value.damaged += damaged;
        self.follower().catch_up().await;
        Ok(written)
    }
}
