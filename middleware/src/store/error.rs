//! The error of every read and write of stored state.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

/// Why stored state could not be read or changed.
///
/// Its text names the cause and the fix, and holds no secret. Match on [`kind`](Self::kind), never on the text.
#[derive(Clone, Debug)]
pub struct StoreError {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// The kind of a [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The store is busy or does not answer. The same call may work later.
    Unavailable,
    /// The system refused to read or write a file.
    Io,
    /// The store's file was deleted while it was in use.
    Missing,
    /// The store holds something that this release cannot read.
    Damaged,
    /// The store has lost a change that this process or another saw in it.
    RolledBack,
    /// The change that was asked for is not valid. Nothing was written.
    InvalidInput,
}

impl StoreError {
    /// Returns the kind of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            source: None,
        }
    }

    pub(crate) fn caused_by(mut self, source: impl Error + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.source {
            Some(source) => Some(&**source),
            None => None,
        }
    }
}

/// Two errors are equal if their kinds and texts are.
impl PartialEq for StoreError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for StoreError {}

impl From<getrandom::Error> for StoreError {
    fn from(error: getrandom::Error) -> Self {
        let message = format!("the system gave no random bytes ({error}); try again");
        Self::new(ErrorKind::Unavailable, message)
    }
}

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        let message = format!("a storage task did not finish ({error}); try again");
        Self::new(ErrorKind::Unavailable, message).caused_by(error)
    }
}
