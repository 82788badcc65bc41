//! Keeps each user id with the account that first held it, and each account with its first user id.
#![cfg_attr(
    not(any(feature = "sqlite", feature = "redis")),
    allow(dead_code, reason = "there is no store")
)]

mod cache;
mod claim;
#[cfg(feature = "sqlite")]
mod file;
mod operator;
mod record;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sqlite")]
pub(crate) mod sql;
pub(crate) mod store;
#[cfg(test)]
#[cfg(feature = "graph")]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use operator::PinnedAccount;
pub use store::PinError;

use self::cache::Cache;
pub(super) use self::claim::PinRequest;
use self::claim::{Denies, Settled};
pub(crate) use self::record::Holder;
pub(super) use self::record::Record;
use self::store::{NodePins, Store};
use crate::mcp::refusal::Refusal;

/// Who first held each user id. Give it to [`Sources::user_pins`](crate::Sources::user_pins).
///
/// An account is an issuer and a subject. Its first admitted request pins its user id. From then on nobody
/// else gets that id, the account keeps it through renames at its provider, and a denial of any name that the
/// account was seen with applies to it. A known caller is judged from memory. Clones share that memory.
#[derive(Clone)]
#[must_use]
pub struct UserPins {
    store: Arc<dyn Store>,
    nodes: Option<Arc<dyn NodePins>>,
    cache: Arc<Cache>,
    is_read_only: bool,
}

impl UserPins {
    /// Gives the verdicts that it would give, and records nothing.
    pub fn read_only(self) -> Self {
        Self {
            is_read_only: true,
            ..self
        }
    }

    pub(crate) fn new(store: impl Store) -> Self {
        Self {
            store: Arc::new(store),
            nodes: None,
            cache: Arc::default(),
            is_read_only: false,
        }
    }

    #[cfg(feature = "graph")]
    pub(crate) fn with_nodes(self, nodes: impl NodePins) -> Self {
        Self {
            nodes: Some(Arc::new(nodes)),
            ..self
        }
    }

    /// What is known of the account, once its claim is recorded. It takes no name if `denies` holds for what
    /// was known before.
    pub(super) async fn settle(
        &self,
        claim: PinRequest<'_>,
        denies: impl Fn(&Record) -> bool + Sync,
    ) -> Result<Arc<Record>, Refusal> {
        match self.cache.get(claim.issuer, claim.subject) {
            Some(record) if claim.is_met_by(&record, &denies) => Ok(record),
            // Boxed, so that the many requests that never get here do not carry its state.
            _ => Box::pin(self.ask_store(claim, &denies)).await,
        }
    }

    /// Resolves when a known account's record has changed.
    pub(super) async fn changed(&self) {
        self.cache.changed().await;
    }

    async fn ask_store(
        &self,
        claim: PinRequest<'_>,
        denies: Denies<'_>,
    ) -> Result<Arc<Record>, Refusal> {
        if let Some(refusal) = self.cache.recent_refusal(claim) {
            return Err(refusal);
        }
        let epoch = self.cache.epoch();
        match claim.settle(self, denies).await {
            Ok(Settled::Recorded(record)) => {
                let record = Arc::new(record);
                if !self.is_read_only {
                    self.cache
                        .insert(claim.issuer, claim.subject, Arc::clone(&record), epoch);
                    self.cache.follow(&self.store);
                }
                Ok(record)
            }
            Ok(Settled::Refused(refusal)) => {
                self.cache.refuse(claim, refusal.clone());
                Err(refusal)
            }
            Err(error) => {
                tracing::error!(
                    fix = "run `seatgate doctor`",
                    "a new caller cannot be admitted: {error}"
                );
                Err(Refusal::StoreUnavailable)
            }
        }
    }
}

impl fmt::Debug for UserPins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserPins")
            .field("store", &self.store.place())
            .finish_non_exhaustive()
    }
}
