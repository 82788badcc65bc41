//! Talking to the authorization server.

use std::io;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::HeaderMap;
use http::header::WWW_AUTHENTICATE;
use http_auth::ChallengeParser;
use openidconnect::core::{CoreClient, CoreTokenResponse};
use openidconnect::{
    AsyncHttpClient, ClientId, EndpointNotSet, EndpointSet, ErrorResponse, HttpRequest, HttpResponse,
    IssuerUrl, JsonWebKeySet, RefreshToken, RequestTokenError, TokenUrl,
};
use seatgate::ProviderSettings;
use seatgate::oauth::ProviderClient;
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;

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
    Ok(http_client(TIMEOUT)?.send(request).await?)
}

pub fn http_client(timeout: Duration) -> anyhow::Result<ProviderClient> {
    let mut settings = ProviderSettings::default();
    settings.timeout = timeout;
    Ok(ProviderClient::new(settings)?)
}

/// The parameter `name` of the Bearer challenge among `headers`.
pub fn challenge_parameter<'a>(headers: &'a HeaderMap, name: &str) -> Option<String> {
    let lines = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|line| line.to_str().ok());
    // The parser stops at a challenge that is one token, as Negotiate's is.
    let from_bearer = |line: &'a str| &line[line.to_ascii_lowercase().rfind("bearer ").unwrap_or(0)..];
    let lines = lines.flat_map(|line| [line, from_bearer(line)]);
    let challenges = lines.flat_map(|line| ChallengeParser::new(line).map_while(Result::ok));
    let mut parameters =
        challenges.filter(|it| it.scheme.eq_ignore_ascii_case("bearer")).flat_map(|it| it.params);
    parameters.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
}

/// A server's text, short and with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars().take(500).map(|char| if char.is_control() { ' ' } else { char }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_found_by_their_whole_name_and_outside_quotes() {
        let line = r#"Basic realm="scope=\"no\"", Bearer my_scope=no,Scope = "a b", error=x"#;
        let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, line.parse().unwrap())]);
        assert_eq!(challenge_parameter(&headers, "scope").as_deref(), Some("a b"));
        assert_eq!(challenge_parameter(&headers, "error").as_deref(), Some("x"));
        assert_eq!(challenge_parameter(&headers, "resource_metadata"), None);
        let line = r#"Negotiate YQ==, Bearer scope="a""#;
        let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, line.parse().unwrap())]);
        assert_eq!(challenge_parameter(&headers, "scope").as_deref(), Some("a"));
    }
}
