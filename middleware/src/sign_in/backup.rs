//! Copying the grants, and putting back those that were lost and not ended.

use serde::{Deserialize, Serialize};

use super::grant::Grant;
use super::{GrantError, Grants};
use crate::base::clock;

/// The grants as they are stored. Without the secret that sealed them, they admit nobody.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct GrantBackup {
    /// How many had been ended by then.
    endings: u64,
    grants: Vec<String>,
}

impl GrantBackup {
    /// Whether it has no grant.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }
}

impl Grants {
    /// A copy of all that are in force.
    pub async fn backup(&self) -> Result<GrantBackup, GrantError> {
        let endings = self.0.store.endings(0).await?.0;
        Ok(GrantBackup {
            endings,
            grants: self.0.store.list(None).await?,
        })
    }

    /// Adds the grants of `backup` that the store lacks, and returns how many. It leaves out those that the store has
    /// ended since, all if it cannot tell which, and those for whose id, issuer and subject `has_ended` holds.
    pub async fn restore(
        &self,
        backup: &GrantBackup,
        has_ended: impl Fn(&str, &str, &str) -> bool,
    ) -> Result<usize, GrantError> {
        let (count, ended) = self.0.store.endings(0).await?;
        if count.saturating_sub(backup.endings) > ended.len() as u64 {
            return Ok(0);
        }
        let mut added = 0;
        for text in &backup.grants {
            let grant = Grant::parse(text)?;
            let is_over = grant.expires_at <= clock::unix()
                || ended.contains(&grant.id)
                || has_ended(&grant.id, &grant.person.issuer, &grant.person.subject);
            if !is_over && self.load(&grant.id).await?.is_none() && self.insert(&grant).await? {
                added += 1;
            }
        }
        if added > 0 {
            // A replica may remember that one was missing.
            self.0.store.forget_copies().await?;
        }
        Ok(added)
    }
}
