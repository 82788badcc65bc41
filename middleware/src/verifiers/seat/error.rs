//! Why an operation on the registry failed.

use crate::store::StoreError;

/// Why an operation on the seat registry failed. The text names the cause and the fix, and holds no token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SeatError {
    /// This cannot be a new seat's name.
    #[error(
        "a seat's name has 1 to 128 letters, digits, `.`, `_` or `-` and begins with a letter or digit, \
         which {0:?} does not"
    )]
    BadName(String),
    /// The first name differs from the second only in case, so their token files could be the same file.
    #[error("{0:?} differs from the seat {1:?} only in case: choose another name")]
    SimilarName(String, String),
    /// This seat has had its token of the current generation.
    #[error(
        "the seat {0:?} already had a token in this generation: `seat rotate NAME` replaces it"
    )]
    AlreadyMinted(String),
    /// The registry has no seat of this name.
    #[error("there is no seat {0:?}: `seat list` shows the names")]
    UnknownSeat(String),
    /// This seat has no token to replace.
    #[error("the seat {0:?} is revoked: `seat rotate NAME --reinstate` gives it a token again")]
    Revoked(String),
    /// This seat is past its expiry, which a new token would not change.
    #[error("the seat {0:?} has expired: `seat mint NAME` makes it anew")]
    Expired(String),
    /// A new seat cannot have this expiry, group or owner. Holds the cause and the fix.
    #[error("{0}")]
    BadTerms(String),
    /// Nothing has been minted at this place.
    #[error("there is no seat registry at {0}: `seat mint NAME` creates it")]
    NoRegistry(String),
    /// The registry belongs to the first plane, and the second was asked for.
    #[error("the registry belongs to the plane {0:?}, not {1:?}: correct `plane` or `registry`")]
    WrongPlane(String, String),
    /// The registry is damaged, from a later release, or full. Holds the cause and the fix.
    #[error("{0}")]
    Unusable(String),
    /// A file or Redis could not be read or written.
    #[error(transparent)]
    Storage(#[from] StoreError),
}
