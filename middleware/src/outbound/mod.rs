//! Calls to providers: one client, its bounds, discovery, and the cache in front.

pub mod cache;
pub mod client;
#[cfg(feature = "oidc")]
pub(crate) mod credentials;
pub mod discovery;
pub mod lookup;
pub mod provider_client;
pub mod queue;
mod settings;
pub(crate) mod tls;
#[cfg(feature = "sign-in")]
pub(crate) mod tokens;

pub use self::settings::ProviderSettings;
