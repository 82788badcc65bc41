//! What a store has to do. It only maps keys to text and swaps them atomically, so every store gives the
//! same verdicts.

use futures_util::future::BoxFuture;

use super::Holder;
use crate::base::status::Finding;

/// Why pins could not be read or changed. The text names the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PinError {
    /// The request or the store's content is wrong. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// The store is busy or failing. The same call may work later.
    #[error("the user pins cannot be used now: {0}")]
    Unavailable(String),
}

pub(crate) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, PinError>>;

/// `None` is a key that is absent.
pub(crate) struct Swap {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

pub(crate) trait Store: Send + Sync + 'static {
    /// Where it is, for people.
    fn place(&self) -> String;

    /// The values of `keys`, at one moment.
    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<String>>>;

    fn read_all(&self) -> StoreFuture<'_, Vec<(String, String)>>;

    /// Writes every new value if every old one still holds, and says whether it did.
    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, bool>;

    /// Whether it can be written, and keeps what is.
    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async { Vec::new() })
    }
}

/// The pins on an identity graph's nodes. Their names are user ids, which a profile may have mapped.
pub(crate) trait NodePins: Send + Sync + 'static {
    /// Those of the account of `claimant`, and those on any of `ids` in any case.
    fn around(&self, claimant: Holder, ids: [String; 2]) -> StoreFuture<'_, Vec<Holder>>;

    fn all(&self) -> StoreFuture<'_, Vec<Holder>>;

    fn release(&self, pins: Vec<Holder>) -> StoreFuture<'_, ()>;
}
