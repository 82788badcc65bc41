//! Dynamic client registration (RFC 7591).

use http::Method;
use http::header::ACCEPT;
use serde_json::{Value, json};

use super::response::Success;
use super::{OAuthError, device};
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::provider_client::ProviderClient;

/// A client as a provider has registered it.
pub(crate) struct Registered {
    pub id: String,
    pub secret: Option<String>,
    /// Its `token_endpoint_auth_method`, which need not be the one that was asked for.
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    pub auth_method: Option<String>,
}

impl ProviderClient {
    /// Registers a public client named `name`, for a program that runs on a person's own machine.
    ///
    /// With a `redirect_uri` the client is for the authorization code flow, and without one for the
    /// device flow. Some providers issue a secret even to a public client.
    ///
    /// # Errors
    ///
    /// Fails if the URL is not allowed, or the provider refuses or gives no usable answer.
    pub async fn register_native_client(
        &self,
        registration_endpoint: &str,
        name: &str,
        redirect_uri: Option<&str>,
    ) -> Result<ClientCredentials, OAuthError> {
        let (grant_type, response_type) = match redirect_uri {
            Some(_) => ("authorization_code", Some("code")),
            None => (device::GRANT_TYPE, None),
        };
        let metadata = json!({
            "client_name": name,
            "application_type": "native",
            "redirect_uris": redirect_uri.as_slice(),
            "grant_types": [grant_type, "refresh_token"],
            "response_types": response_type.as_slice(),
            "token_endpoint_auth_method": "none",
        });
        let registered = self.register(registration_endpoint, &metadata).await?;
        Ok(ClientCredentials {
            id: registered.id,
            secret: registered.secret.map(Into::into),
        })
    }

    /// Registers the client that `metadata` describes.
    pub(crate) async fn register(
        &self,
        registration_endpoint: &str,
        metadata: &Value,
    ) -> Result<Registered, OAuthError> {
        let endpoint = self.0.allowed_url(registration_endpoint)?;
        let call = self.0.call(Method::POST, &endpoint, |request| {
            request.header(ACCEPT, "application/json").json(metadata)
        });
        let response = Success::of(&call.await?)?;
        Ok(Registered {
            id: response.required("client_id")?,
            secret: response.text("client_secret"),
            auth_method: response.text("token_endpoint_auth_method"),
        })
    }
}
