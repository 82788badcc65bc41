//! What a storage engine has to do: map keys to values, and compare and set several of them atomically.
//!
//! Everything else is built on that, in Rust, so every engine gives the same verdicts.

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{StoreError, Unconfirmed};
use crate::base::status::Finding;

/// Begins each key that holds the store's own bookkeeping and not a record.
pub(crate) const INTERNAL_PREFIX: char = '~';
/// The key of a counter that a backend raises with every successful [`Backend::swap`].
pub(crate) const WRITE_COUNT_KEY: &str = "~writes";

pub(crate) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// A compare-and-set of one key. `None` means absent. A record's version is its stored text, which is never empty.
#[derive(Clone, Debug)]
pub(crate) struct Swap {
    pub key: String,
    pub old: Option<Bytes>,
    pub new: Option<Bytes>,
}

impl Swap {
    /// Whether the swap changes the value. One that does not is only a condition for the others.
    pub fn is_change(&self) -> bool {
        self.old != self.new
    }
}

/// Whether a compare-and-set took place.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Outcome<T = ()> {
    Done(T),
    /// Nothing was written, because this key no longer had the expected value.
    Conflict(String),
}

impl<T> Outcome<T> {
    /// The result of the write, or `None` after a conflict.
    pub fn done(self) -> Option<T> {
        match self {
            Self::Done(value) => Some(value),
            Self::Conflict(_) => None,
        }
    }
}

/// One page of a scan.
#[derive(Default)]
pub(crate) struct Page {
    pub entries: Vec<(String, Bytes)>,
    /// The cursor of the next page, or `None` after the last.
    pub next: Option<String>,
}

/// One table in a storage engine: a Redis hash, a SQLite table or a file.
pub(crate) trait Backend: Send + Sync + 'static {
    /// Says where the table is, for messages.
    fn place(&self) -> String;

    /// Reads the values of `keys`, all at one moment.
    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>>;

    /// Reads one page of the keys that begin with `prefix`. A key that exists throughout a scan comes at least once.
    fn scan(&self, prefix: String, cursor: Option<String>) -> StoreFuture<'_, Page>;

    /// Writes every new value if every old one still holds. A conflict names the first key that differs.
    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, Outcome>;

    /// Waits for the engine's replicas to have the write that set `key` to `value`, and warns if one does not.
    fn confirm(&self, _key: String, _value: Bytes) -> StoreFuture<'_, Option<Unconfirmed>> {
        Box::pin(async { Ok(None) })
    }

    /// Checks whether the engine can be written and keeps what was written.
    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async { Vec::new() })
    }
}
