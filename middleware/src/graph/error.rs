//! Why the graph did not do something.

/// Why the graph did not do something. Nothing was changed. The text names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller has no identity node, which the mailbox and permissions need.
    #[error("no agent identity context bound: ask the operator to seed or provision your identity")]
    Unbound,
    /// The rules do not allow it.
    #[error("Unauthorized: {0}")]
    Unauthorized(String),
    /// There is no identity of this name.
    #[error("there is no identity {0:?}: check the name, or have it seeded or sign in once")]
    UnknownIdentity(String),
    /// The graph holds the id for someone or something else.
    #[error("{0}")]
    Collision(String),
    /// An argument or setting is ill-formed, or over a limit.
    #[error("{0}")]
    Invalid(String),
    /// The file cannot be opened as a graph.
    #[error("{0}")]
    File(String),
    /// The file is busy or failing. The same call may work later.
    #[error("the identity graph cannot be used now: {0}")]
    Unavailable(String),
}

/// An [`Error`] that `?` can also make from SQLite's, without that conversion being public.
#[derive(Debug)]
pub(super) struct InternalError(pub Error);

pub(super) type InternalResult<T> = Result<T, InternalError>;

impl From<Error> for InternalError {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<InternalError> for Error {
    fn from(InternalError(error): InternalError) -> Self {
        error
    }
}

impl From<rusqlite::Error> for InternalError {
    fn from(error: rusqlite::Error) -> Self {
        Self(Error::Unavailable(error.to_string()))
    }
}

/// Shortens a caller's text to the 100 characters that an error may quote.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(100).collect()
}
