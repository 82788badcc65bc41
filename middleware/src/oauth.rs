//! The OAuth 2.0 client with which Seatgate talks to providers, for programs that get tokens from
//! the same ones.
//!
//! [`ProviderClient`] makes the HTTP calls, finds a provider's endpoints and registers clients.
//! [`OAuthClient`] has the flows: authorization code with PKCE, device, refresh, token exchange and
//! revocation.
//!
//! ```no_run
//! use seatgate::ProviderSettings;
//! use seatgate::oauth::{ClientCredentials, OAuthClient, ProviderClient};
//!
//! # async fn renew(refresh_token: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let http = ProviderClient::new(ProviderSettings::default())?;
//! let metadata = http.discover("https://auth.example.com").await?;
//! assert_eq!(metadata.issuer(), "https://auth.example.com");
//! let token_endpoint = metadata.text("token_endpoint").ok_or("no token endpoint")?.parse()?;
//!
//! let credentials = ClientCredentials { id: "my-app".into(), secret: None };
//! let client = OAuthClient::new(&http, &credentials, metadata.token_endpoint_auth());
//! let tokens = client.refresh(&token_endpoint, refresh_token, &[]).await?;
//! # Ok(())
//! # }
//! ```

pub use crate::outbound::credentials::{ClientAuth, ClientCredentials};
pub use crate::outbound::discovery::ServerMetadata;
pub use crate::outbound::oauth::{
    AuthorizationRequest, DeviceAuthorization, ErrorResponse, OAuthClient, OAuthError,
    random_secret,
};
pub use crate::outbound::outage::{Outage, OutageKind};
pub use crate::outbound::provider_client::ProviderClient;
pub use crate::outbound::tokens::ProviderTokens;
