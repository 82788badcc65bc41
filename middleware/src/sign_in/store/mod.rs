//! What a store of grants has to do. It keeps text, so every store gives the same verdicts.

mod file;
#[cfg(feature = "redis")]
mod redis;

use futures_util::future::BoxFuture;

use crate::base::status::Finding;

/// How many of the latest endings a store remembers, for replicas to catch up with.
const ENDINGS: u64 = 1024;

/// Why grants could not be read or changed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the grants cannot be used: {0}")]
pub struct GrantError(pub(super) String);

pub(super) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, GrantError>>;

pub(super) struct Row {
    pub id: String,
    pub owner: String,
    pub expires_at: u64,
    pub text: String,
}

pub(super) trait Store: Send + Sync + 'static {
    fn get(&self, id: String) -> StoreFuture<'_, Option<String>>;

    /// Writes `row` if its text is still `old`, where `None` is absent, and says whether it did.
    fn swap(&self, old: Option<String>, row: Row) -> StoreFuture<'_, bool>;

    /// Deletes a grant for good, and notes that among the endings. False if there is none.
    fn end(&self, id: String) -> StoreFuture<'_, bool>;

    fn list(&self, owner: Option<String>) -> StoreFuture<'_, Vec<String>>;

    /// How many grants have ever been ended, and the ids of those after the first `seen`, as far as it remembers.
    fn endings(&self, seen: u64) -> StoreFuture<'_, (u64, Vec<String>)>;

    /// Notes an ending without an id, on which every replica reads its grants again.
    fn forget_copies(&self) -> StoreFuture<'_, ()>;

    /// Deletes those that expired before `now`.
    fn prune(&self, now: u64) -> StoreFuture<'_, ()>;

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async { Vec::new() })
    }
}
