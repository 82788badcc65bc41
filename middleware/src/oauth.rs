//! The client with which the verifiers call providers, for programs that get tokens from the same ones.

pub use crate::outbound::client::Outage;
pub use crate::outbound::discovery::ServerMetadata;
pub use crate::outbound::provider_client::ProviderClient;
