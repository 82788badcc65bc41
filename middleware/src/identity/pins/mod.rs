//! User pins, which keep each user id with the account that first held it, and each account with its first user id.
#![cfg_attr(
    not(any(feature = "sqlite", feature = "redis")),
    allow(dead_code, reason = "there is no store")
)]

mod cache;
mod claim;
mod operator;
mod record;
#[cfg(test)]
#[cfg(feature = "graph")]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use operator::{PinChange, PinnedAccount};

use self::cache::PinCache;
pub(super) use self::claim::PinRequest;
use self::claim::{Denies, Settled};
pub(crate) use self::record::NamePin;
pub(super) use self::record::Record;
#[cfg(any(feature = "sqlite", feature = "redis"))]
pub(crate) use self::record::STAMP_KEY;
#[cfg(feature = "sqlite")]
use crate::base::error::ConfigError;
use crate::mcp::refusal::Refusal;
use crate::store::backend::StoreFuture;
#[cfg(feature = "sqlite")]
use crate::store::sqlite::{Access, FileFormat, SqliteFile};
use crate::store::table::Table;

/// The SQLite table of the pins, in a file of their own or in an identity graph.
#[cfg(feature = "sqlite")]
pub(crate) const SQL_TABLE: &str = "SeatgateUserPins";

#[cfg(feature = "sqlite")]
const FILE_FORMAT: FileFormat = FileFormat {
    content: "user pins",
    setting: "user_pins",
    application_id: i32::from_be_bytes(*b"SGUP"),
    table: SQL_TABLE,
    has_write_ahead_log: false,
    migration: None,
};

/// The record of who first held each user id. Give it to [`Sources::user_pins`](crate::Sources::user_pins).
///
/// An account is an issuer and a subject. Its first admitted request pins its user id. From then on nobody
/// else gets that id, the account keeps it through renames at its provider, and a denial of any name that the
/// account was seen with applies to it. A known caller is judged from memory. Clones share that memory.
#[derive(Clone)]
#[must_use]
pub struct UserPins {
    table: Table,
    nodes: Option<Arc<dyn NodePins>>,
    cache: Arc<PinCache>,
    is_read_only: bool,
}

/// The pins on an identity graph's nodes. Their names are user ids, which a profile may have mapped.
pub(crate) trait NodePins: Send + Sync + 'static {
    /// Finds the pins of the account of `claimant`, and the pins on either of `ids` in any case.
    fn related_to(&self, claimant: NamePin, ids: [String; 2]) -> StoreFuture<'_, Vec<NamePin>>;

    fn all(&self) -> StoreFuture<'_, Vec<NamePin>>;

    /// Removes these pins from their nodes.
    fn release(&self, pins: Vec<NamePin>) -> StoreFuture<'_, ()>;
}

impl UserPins {
    /// Keeps pins in the SQLite file at `path`, which is created with mode 0600 if there is none. Processes on one
    /// machine may share it. This blocks, so call it at start.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, holds something else, or has a later format.
    #[cfg(feature = "sqlite")]
    pub fn open(path: impl AsRef<std::path::Path>) -> Result<Self, ConfigError> {
        let file = SqliteFile::open(path.as_ref(), &FILE_FORMAT, Access::ReadWrite)?;
        Ok(Self::new(Table::new(file, STAMP_KEY)))
    }

    /// Opens the SQLite file at `path` [`read_only`](Self::read_only). A missing file counts as empty, and is not
    /// created.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, holds something else, or has a later format.
    #[cfg(feature = "sqlite")]
    pub fn open_read_only(path: impl AsRef<std::path::Path>) -> Result<Self, ConfigError> {
        let file = SqliteFile::open(path.as_ref(), &FILE_FORMAT, Access::ReadOnly)?;
        Ok(Self::new(Table::new(file, STAMP_KEY)).read_only())
    }

    /// Keeps pins in Redis, which must persist them.
    #[cfg(feature = "redis")]
    pub fn in_redis(redis: &crate::store::redis::Redis) -> Self {
        Self::new(redis.table(&["pins"], STAMP_KEY))
    }

    /// Makes these pins give the same verdicts as before, but record nothing.
    pub fn read_only(self) -> Self {
        Self {
            is_read_only: true,
            ..self
        }
    }

    /// Starts following the store now, and not at the first request.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn follow(&self) {
        self.cache.follower.start();
    }

    pub(crate) fn new(table: Table) -> Self {
        Self {
            cache: Arc::new(PinCache::new(table.clone())),
            table,
            nodes: None,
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

    /// Records the account's claim to its name, and returns what is known of the account. If `denies` holds for what
    /// was known before, the name is only noted as an alias.
    pub(super) async fn settle(
        &self,
        claim: PinRequest<'_>,
        denies: impl Fn(&Record) -> bool + Sync,
    ) -> Result<Arc<Record>, Refusal> {
        match self.cache.get(claim) {
            Some(record) if claim.is_met_by(&record, &denies) => Ok(record),
            // The future is boxed, so that it adds nothing to the size of the many requests that never get here.
            _ => Box::pin(self.ask_store(claim, &denies)).await,
        }
    }

    /// Resolves when a known account's record may have changed.
    pub(super) async fn changed(&self) {
        self.cache.follower.changed().await;
    }

    /// Decides a claim that the cache cannot settle, and caches the result.
    async fn ask_store(
        &self,
        claim: PinRequest<'_>,
        denies: Denies<'_>,
    ) -> Result<Arc<Record>, Refusal> {
        // A new caller's first requests arrive together. One goes to the store, and the others then
        // find its result in the cache, so that they do not crowd out other callers' writes.
        let Some(_lock) = self.cache.lock_account(claim).await else {
            return Err(Refusal::StoreUnavailable);
        };
        if let Some(record) = self.cache.get(claim)
            && claim.is_met_by(&record, denies)
        {
            return Ok(record);
        }
        if let Some(refusal) = self.cache.recent_refusal(claim) {
            return Err(refusal);
        }
        let ticket = self.cache.ticket();
        match claim.settle(self, denies).await {
            Ok(Settled::Recorded { record, text }) => {
                let record = Arc::new(record);
                if !self.is_read_only {
                    self.follow();
                    self.cache
                        .insert(&self.table, claim, &record, text.as_deref(), ticket)
                        .await;
                }
                Ok(record)
            }
            Ok(Settled::Refused(refusal)) => {
                self.cache.note_refusal(claim, refusal.clone());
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
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}
