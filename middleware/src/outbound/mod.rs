//! Everything that calls a provider: the HTTP client and its limits, discovery, the OAuth client,
//! and the cache of the provider's verdicts.

pub mod cache;
pub mod client;
pub(crate) mod credentials;
pub mod discovery;
pub(crate) mod http;
pub mod lookup;
pub(crate) mod oauth;
pub(crate) mod outage;
pub mod provider_client;
pub mod queue;
mod reply;
mod settings;
pub(crate) mod tls;
pub(crate) mod tokens;

pub use self::settings::ProviderSettings;
