//! One [`Verifier`](crate::Verifier) for each kind of credential.

#[cfg(any(feature = "gitlab", feature = "github"))]
pub(crate) mod forge;
pub(crate) mod local;
#[cfg(feature = "oidc")]
pub(crate) mod oidc;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub(crate) mod remote;
pub(crate) mod seat;
