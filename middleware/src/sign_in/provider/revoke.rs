//! Revokes the tokens of a login that has ended.

use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use secrecy::ExposeSecret;
use serde_json::json;
use url::Url;

use super::{Application, Kind, no_sign_in};
use crate::outbound::credentials::ClientAuth;
use crate::outbound::oauth::{OAuthClient, OAuthError};
use crate::outbound::tokens::ProviderTokens;

impl Application {
    /// Revokes `tokens` at the provider. It does nothing at an issuer that has no way to.
    pub async fn revoke(&self, tokens: &ProviderTokens) -> Result<(), OAuthError> {
        let endpoint = match &self.kind {
            Kind::Oidc(oidc) => oidc.endpoint("revocation_endpoint").await?,
            Kind::Forge(forge) => match forge.revocation_endpoint() {
                Some(url) => Url::parse(&url).ok().map(|url| (url, ClientAuth::Form)),
                None => return self.revoke_at_github(&tokens.access).await,
            },
        };
        let Some((url, auth)) = endpoint else {
            return Ok(());
        };
        let token = tokens.refresh.as_ref().unwrap_or(&tokens.access);
        let oauth = OAuthClient::over(self.client(), &self.credentials, auth);
        oauth.revoke(&url, token).await
    }

    /// Calls GitHub's "Delete an app token".
    async fn revoke_at_github(&self, access_token: &str) -> Result<(), OAuthError> {
        let id = &self.credentials.id;
        let secret = self.credentials.secret.as_ref();
        let url = format!("{}/applications/{id}/token", self.name());
        let url = Url::parse(&url).map_err(|_| no_sign_in())?;
        let call = self.client().call(Method::DELETE, &url, |request| {
            request
                .basic_auth(id, secret.map(ExposeSecret::expose_secret))
                .header(ACCEPT, "application/vnd.github+json")
                .header(CONTENT_TYPE, "application/json")
                .body(json!({"access_token": access_token}).to_string())
        });
        let reply = call.await?;
        if reply.status.is_success() {
            return Ok(());
        }
        Err(reply.outage().into())
    }
}
