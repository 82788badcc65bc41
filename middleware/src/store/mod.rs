//! Connections to the places where state is kept.

pub(crate) mod disk;
pub(crate) mod document;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;

/// Why a file or document could not be used. The text names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StoreError {
    /// The change is in force, but a Redis replica lacks it.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    #[error("{0}")]
    Unconfirmed(String),
    #[error("{0}")]
    Storage(String),
}
