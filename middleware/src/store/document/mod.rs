//! One document that replicas follow, such as the seat registry.

mod file;
#[cfg(feature = "redis")]
mod redis;

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

#[cfg(feature = "redis")]
pub(crate) use self::redis::Hash;
use crate::store::StoreError;
use crate::store::disk::blocking;

#[derive(Clone, Debug)]
pub(crate) enum Store {
    File(Arc<Path>),
    #[cfg(feature = "redis")]
    Redis(Hash),
}

pub(crate) enum ReadResult {
    Missing,
    /// It still has the version that the reader knew.
    Unchanged,
    /// The version changes whenever the bytes do. An empty one promises nothing.
    Found {
        bytes: Vec<u8>,
        version: String,
    },
}

impl Store {
    pub async fn read(&self, known_version: &str) -> Result<ReadResult, StoreError> {
        match self {
            Self::File(path) => {
                let path = Arc::clone(path);
                let known = known_version.to_owned();
                blocking(move || file::read(&path, &known)).await
            }
            #[cfg(feature = "redis")]
            Self::Redis(hash) => hash.read(known_version).await,
        }
    }

    /// Keeps other writers of a file waiting. Writers to Redis race instead, and the loser starts again.
    pub async fn lock(&self) -> Result<Option<File>, StoreError> {
        match self {
            Self::File(path) => {
                let path = Arc::clone(path);
                blocking(move || file::lock(&path).map(Some)).await
            }
            #[cfg(feature = "redis")]
            Self::Redis(_) => Ok(None),
        }
    }

    /// Replaces what was read with `version`, in one step. `false` if another writer came first.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub async fn replace(&self, version: &str, bytes: Vec<u8>) -> Result<bool, StoreError> {
        match self {
            Self::File(path) => {
                let path = Arc::clone(path);
                blocking(move || file::replace(&path, &bytes).map(|()| true)).await
            }
            #[cfg(feature = "redis")]
            Self::Redis(hash) => hash.replace(version, &bytes).await,
        }
    }

    /// Makes sure that what was read with `version` would outlast a failover. `false` if it has changed since.
    #[cfg_attr(not(feature = "redis"), expect(unused_variables))]
    pub async fn confirm(&self, version: &str) -> Result<bool, StoreError> {
        match self {
            Self::File(_) => Ok(true),
            #[cfg(feature = "redis")]
            Self::Redis(hash) => hash.confirm(version).await,
        }
    }

    /// Whether a failed read can be a passing fault of the network.
    pub fn is_remote(&self) -> bool {
        !matches!(self, Self::File(_))
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            #[cfg(feature = "redis")]
            Self::Redis(hash) => write!(f, "{} in Redis at {}", hash.key, hash.redis.address()),
        }
    }
}
