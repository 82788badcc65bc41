//! The OAuth 2.0 client: one method for each request that a client sends to a provider.

mod code;
mod device;
mod error;
mod registration;
mod response;
#[cfg(test)]
mod tests;

use std::time::Duration;

use http::Method;
use http::header::ACCEPT;
use secrecy::ExposeSecret;
use url::Url;
use url::form_urlencoded::byte_serialize;

pub use self::code::{AuthorizationRequest, random_secret};
pub use self::device::DeviceAuthorization;
pub use self::error::{ErrorResponse, OAuthError};
use self::response::Success;
use super::client::{Client, Outage, Reply};
use super::credentials::{ClientAuth, ClientCredentials};
use super::provider_client::ProviderClient;
use super::tokens::ProviderTokens;

/// Makes OAuth requests as one registered client. It borrows all that it needs, so make one for
/// each use.
///
/// Each method takes the URL of its endpoint, from
/// [`ServerMetadata`](super::discovery::ServerMetadata) or from configuration.
#[derive(Clone, Copy)]
#[must_use]
pub struct OAuthClient<'a> {
    http: &'a Client,
    credentials: &'a ClientCredentials,
    auth: ClientAuth,
    resource: Option<&'a str>,
    timeout: Option<Duration>,
}

impl<'a> OAuthClient<'a> {
    /// Creates a client that calls through `http`. If it has a secret, it sends that in the way
    /// that `auth` names.
    pub fn new(
        http: &'a ProviderClient,
        credentials: &'a ClientCredentials,
        auth: ClientAuth,
    ) -> Self {
        Self::over(&http.0, credentials, auth)
    }

    /// Creates a client that shares the connections and counters of a verifier.
    pub(crate) fn over(
        http: &'a Client,
        credentials: &'a ClientCredentials,
        auth: ClientAuth,
    ) -> Self {
        Self {
            http,
            credentials,
            auth,
            resource: None,
            timeout: None,
        }
    }

    /// Sets the resource indicator (RFC 8707) that goes with every authorization and token request.
    pub fn resource(self, resource: Option<&'a str>) -> Self {
        Self { resource, ..self }
    }

    /// Sets how long each request may take, in place of the timeout in the provider's settings.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// Spends `refresh_token` on new tokens. `extra` are parameters that this provider wants again,
    /// such as `scope`.
    ///
    /// If the result has no refresh token, the old one is still valid.
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses the token or the client, or gives no usable answer.
    pub async fn refresh(
        &self,
        token_endpoint: &Url,
        refresh_token: &str,
        extra: &[(&str, &str)],
    ) -> Result<ProviderTokens, OAuthError> {
        let mut form = vec![
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh_token),
        ];
        form.extend_from_slice(extra);
        self.request(token_endpoint, &form).await?.tokens()
    }

    /// Exchanges the access token `subject` for one that is meant for another service, by RFC 8693.
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses, gives no usable answer, or issues anything but a bearer
    /// access token.
    pub async fn exchange(
        &self,
        token_endpoint: &Url,
        subject: &str,
        audience: Option<&str>,
        scopes: &[String],
    ) -> Result<ProviderTokens, OAuthError> {
        const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
        let mut form = vec![
            (
                "grant_type",
                "urn:ietf:params:oauth:grant-type:token-exchange",
            ),
            ("subject_token", subject),
            ("subject_token_type", ACCESS_TOKEN),
            ("requested_token_type", ACCESS_TOKEN),
        ];
        if let Some(audience) = audience {
            form.push(("audience", audience));
        }
        self.request_bearer_token(token_endpoint, &form, scopes)
            .await
    }

    /// Exchanges the access token `subject` for one with `scopes`, by Entra ID's on-behalf-of flow.
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses, gives no usable answer, or issues anything but a bearer
    /// access token.
    pub async fn exchange_on_behalf_of(
        &self,
        token_endpoint: &Url,
        subject: &str,
        scopes: &[String],
    ) -> Result<ProviderTokens, OAuthError> {
        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
            ("assertion", subject),
            ("requested_token_use", "on_behalf_of"),
        ];
        self.request_bearer_token(token_endpoint, &form, scopes)
            .await
    }

    /// Revokes an access or refresh token, by RFC 7009.
    ///
    /// # Errors
    ///
    /// Fails unless the provider answers with a status of success.
    pub async fn revoke(&self, revocation_endpoint: &Url, token: &str) -> Result<(), OAuthError> {
        let reply = self.post(revocation_endpoint, &[("token", token)]).await?;
        // The body of a success means nothing, and is usually empty.
        if reply.status.is_success() {
            return Ok(());
        }
        Success::of(&reply).map(drop)
    }

    /// Asks the provider about an access token, by RFC 7662. A reply with any status is `Ok`.
    #[cfg(feature = "oidc")]
    pub(crate) async fn introspect(&self, endpoint: &Url, token: &str) -> Result<Reply, Outage> {
        self.post(
            endpoint,
            &[("token", token), ("token_type_hint", "access_token")],
        )
        .await
    }

    /// Makes a token request whose result will be sent to another service, and so must be a bearer
    /// access token.
    async fn request_bearer_token(
        &self,
        token_endpoint: &Url,
        form: &[(&str, &str)],
        scopes: &[String],
    ) -> Result<ProviderTokens, OAuthError> {
        let response = self
            .request_with_scopes(token_endpoint, form, scopes)
            .await?;
        let is_bearer = response
            .text("token_type")
            .is_none_or(|kind| kind.eq_ignore_ascii_case("bearer"));
        let is_refresh_token = response
            .text("issued_token_type")
            .is_some_and(|kind| kind.ends_with(":refresh_token"));
        if !is_bearer || is_refresh_token {
            return Err(OAuthError::NotBearer);
        }
        response.tokens()
    }

    /// Makes a request that names `scopes`. An empty list is left out, because providers refuse an
    /// empty `scope`.
    async fn request_with_scopes(
        &self,
        endpoint: &Url,
        form: &[(&str, &str)],
        scopes: &[String],
    ) -> Result<Success, OAuthError> {
        let scope = scopes.join(" ");
        let mut form = form.to_vec();
        if !scope.is_empty() {
            form.push(("scope", &scope));
        }
        self.request(endpoint, &form).await
    }

    /// Posts `form` with the resource indicator, and reads the OAuth response.
    async fn request(&self, endpoint: &Url, form: &[(&str, &str)]) -> Result<Success, OAuthError> {
        let mut form = form.to_vec();
        if let Some(resource) = self.resource {
            form.push(("resource", resource));
        }
        Success::of(&self.post(endpoint, &form).await?)
    }

    /// Posts `form` with the client's credentials, which go in a header or in the form but never in
    /// both.
    async fn post(&self, endpoint: &Url, form: &[(&str, &str)]) -> Result<Reply, Outage> {
        let endpoint = self.http.allowed_url(endpoint.as_str())?;
        let id = self.credentials.id.as_str();
        let secret = self
            .credentials
            .secret
            .as_ref()
            .map(ExposeSecret::expose_secret);
        let call = self.http.call(Method::POST, &endpoint, |mut request| {
            let mut form = form.to_vec();
            match (secret, self.auth) {
                (Some(secret), ClientAuth::Basic) => {
                    // RFC 6749 requires that both are form-encoded before they are joined.
                    request = request.basic_auth(form_encode(id), Some(form_encode(secret)));
                }
                (Some(secret), ClientAuth::Form) => {
                    form.extend([("client_id", id), ("client_secret", secret)]);
                }
                (None, _) => form.push(("client_id", id)),
            }
            if let Some(timeout) = self.timeout {
                request = request.timeout(timeout);
            }
            // GitHub answers with a form unless it is asked for JSON.
            request.header(ACCEPT, "application/json").form(&form)
        });
        call.await
    }
}

fn form_encode(text: &str) -> String {
    byte_serialize(text.as_bytes()).collect()
}
