//! Talking to the authorization server.

use std::io;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use openidconnect::core::{CoreClient, CoreTokenResponse};
use openidconnect::{
    AsyncHttpClient, ClientId, EndpointNotSet, EndpointSet, ErrorResponse, HttpRequest, HttpResponse,
    IssuerUrl, JsonWebKeySet, RefreshToken, RequestTokenError, TokenUrl,
};
use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, body_of, cause};

pub const TIMEOUT: Duration = Duration::from_secs(15);
pub const LARGEST_ANSWER: usize = 1 << 20;

/// All that it takes to get tokens for one gateway.
#[derive(Clone, Deserialize, Serialize)]
pub struct Provider {
    pub issuer: String,
    pub token_endpoint: Endpoint,
    pub client_id: String,
    pub resource: String,
}

type TokenClient = CoreClient<EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointSet>;

impl Provider {
    /// It has no keys, because no ID token is used: the gateway judges the access token.
    pub fn client(&self) -> anyhow::Result<TokenClient> {
        let (id, issuer) = (ClientId::new(self.client_id.clone()), IssuerUrl::new(self.issuer.clone())?);
        let token_url = TokenUrl::from_url(self.token_endpoint.url().clone());
        Ok(CoreClient::new(id, issuer, JsonWebKeySet::default())
            .set_token_uri(token_url)
            .disable_openid_scope())
    }

    pub async fn refresh(&self, token: &str) -> anyhow::Result<CoreTokenResponse> {
        let (client, token) = (self.client()?, RefreshToken::new(token.to_owned()));
        let request = client.exchange_refresh_token(&token).add_extra_param("resource", &self.resource);
        request.request_async(&Http).await.map_err(|error| self.failure(error))
    }

    /// Leaves out an answer that could not be parsed, which may hold tokens.
    pub fn failure<T: ErrorResponse>(&self, error: RequestTokenError<io::Error, T>) -> anyhow::Error {
        let what = match error {
            RequestTokenError::ServerResponse(refusal) => format!("refused: {refusal}"),
            RequestTokenError::Request(error) => format!("cannot be asked: {error}"),
            RequestTokenError::Parse(..) | RequestTokenError::Other(_) => "gave no OAuth answer".to_owned(),
        };
        anyhow!("{}", printable(&format!("{} {what}", self.issuer)))
    }
}

/// Sends `openidconnect`'s requests under the rules of an [`Endpoint`].
pub struct Http;

impl<'c> AsyncHttpClient<'c> for Http {
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        send(request).map(|result| result.map_err(io::Error::other)).boxed()
    }
}

pub async fn send(request: HttpRequest) -> anyhow::Result<HttpResponse> {
    let client = Endpoint::parse(&request.uri().to_string()).map_err(anyhow::Error::msg)?.client()?;
    let mut request = reqwest::Request::try_from(request)?;
    *request.timeout_mut() = Some(TIMEOUT);
    let response = client.execute(request).await.map_err(|error| anyhow!(cause(&error)))?;
    let mut answer = HttpResponse::default();
    (*answer.status_mut(), *answer.headers_mut()) = (response.status(), response.headers().clone());
    *answer.body_mut() = body_of(response, LARGEST_ANSWER).await?;
    Ok(answer)
}

/// A server's text, short and with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars().take(500).map(|char| if char.is_control() { ' ' } else { char }).collect()
}
