//! Credentials that a provider or a local secret vouches for.

#[cfg(any(feature = "gitlab", feature = "github"))]
mod forge;
mod local;
#[cfg(feature = "oidc")]
mod oidc;
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
mod remote;
pub(crate) mod unknown;

#[cfg(any(feature = "gitlab", feature = "github"))]
pub use forge::GroupLookup;
#[cfg(feature = "github")]
pub use forge::github::{GitHubBuilder, GitHubPatLayer, GitHubVerifier};
#[cfg(feature = "gitlab")]
pub use forge::gitlab::{GitLabBuilder, GitLabPatLayer, GitLabVerifier};
pub use local::LocalBearerVerifier;
#[cfg(feature = "oidc")]
pub use oidc::{BearerLayer, ClientAuth, OidcBuilder, OidcVerifier, Validation};
#[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
pub use remote::ProviderSettings;
