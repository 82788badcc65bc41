//! Backing up the grants, and restoring those that were lost and not revoked.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Grants;
use super::grant::Grant;
use super::login::Login;
use super::storage::{KEY_PREFIX, LOGIN_PREFIX, login_key, table_key};
use crate::base::clock;
use crate::store::{RestoreReport, StoreError, Written};

/// A copy of the grants and their logins as they are stored. Without the secret that sealed them,
/// they admit nobody. Browsers' sessions are left out.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GrantBackup {
    /// In Unix seconds. The first release did not record it.
    #[serde(default)]
    made_at: u64,
    grants: Vec<String>,
    #[serde(default)]
    logins: Vec<String>,
}

impl GrantBackup {
    /// Returns whether the backup has no grant.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }
}

impl Grants {
    /// Copies all grants, and the logins that they depend on.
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
        // Read second, so that a grant which is migrated meanwhile has its tokens in one of the
        // lists.
        let mut logins = Vec::new();
        for text in self.records().list(LOGIN_PREFIX).await?.into_values() {
            logins.push(String::from_utf8_lossy(&text).into_owned());
        }
        Ok(GrantBackup {
            made_at,
            grants,
            logins,
        })
    }

    /// Adds the grants of `backup` that the store has lost, as
    /// [`restore_and_report`](Self::restore_and_report) does, and returns how many.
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

    /// Adds the grants of `backup` that the store has lost, and lets gateways that saw the loss
    /// trust it again. So if the store has lost revocations, [repeat them](Self::revoke_all) first.
    ///
    /// It leaves out grants that are damaged, have expired, or were revoked in this store since. It
    /// also leaves out those for whose id, issuer and subject `has_ended` returns true.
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
        let mut owners = BTreeSet::new();
        let mut damaged = 0;
        for text in &backup.grants {
            let Ok(grant) = Grant::parse(text.as_bytes()) else {
                damaged += 1;
                continue;
            };
            if !has_ended(&grant.id, &grant.person.issuer, &grant.person.subject) {
                saved.insert(table_key(&grant.id), text.clone().into());
                owners.insert(grant.owner());
            }
        }
        // A login admits nobody by itself. One that no restored grant needs ends at its next
        // review.
        let mut logins = BTreeMap::new();
        for text in &backup.logins {
            if let Ok(login) = Login::parse(text.as_bytes())
                && (owners.contains(&login.owner) || login.hold.is_some())
            {
                logins.insert(login_key(&login.owner), text.clone().into());
            }
        }
        self.records().add_missing(&Vec::from_iter(logins)).await?;
        let mut written = self.records().restore(saved, backup.made_at).await?;
        written.value.damaged += damaged;
        self.follower().catch_up().await;
        Ok(written)
    }
}
