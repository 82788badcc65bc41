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
    AsyncHttpClient, AuthType, ClientId, ClientSecret, EndpointNotSet, EndpointSet, ErrorResponse,
    HttpRequest, HttpResponse, IssuerUrl, JsonWebKeySet, RefreshToken, RefreshTokenRequest,
    RequestTokenError, Scope, TokenUrl,
};
use seatgate::ProviderSettings;
use seatgate::oauth::ProviderClient;
use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, ca_file};
use super::oauth_reply;

pub const TIMEOUT: Duration = Duration::from_secs(15);
/// An answer that is given up on may hold the only refresh token that still works.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(60);
pub const LARGEST_ANSWER: usize = 1 << 20;

/// All that it takes to get tokens for one gateway.
#[derive(Clone, Deserialize, Serialize)]
pub struct Provider {
    pub issuer: String,
    pub token_endpoint: Endpoint,
    pub client_id: String,
    /// For a provider that gives one to every client, as Google does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_secret: Option<String>,
    /// The resource indicator. If it is empty, none is sent.
    pub resource: String,
    /// What a renewal asks for, at a provider that wants to be told again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refresh_scopes: Vec<String>,
    /// The gateway gets the ID token, because it cannot check this provider's access tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sends_id_token: bool,
}

type TokenClient =
    CoreClient<EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointSet>;

impl Provider {
    /// It has no keys, because no ID token is used: the gateway judges the access token.
    pub fn client(&self) -> anyhow::Result<TokenClient> {
        let id = ClientId::new(self.client_id.clone());
        let issuer = IssuerUrl::new(self.issuer.clone())?;
        let token_url = TokenUrl::from_url(self.token_endpoint.url().clone());
        let client = CoreClient::new(id, issuer, JsonWebKeySet::default()).set_token_uri(token_url);
        let client = client
            .set_auth_type(AuthType::RequestBody)
            .disable_openid_scope();
        Ok(self
            .client_secret
            .iter()
            .cloned()
            .map(ClientSecret::new)
            .fold(client, TokenClient::set_client_secret))
    }

    /// `request` with the resource indicator, if there is one.
    pub fn with_resource<'a, R>(
        &'a self,
        request: R,
        add: impl FnOnce(R, &'a str, &'a str) -> R,
    ) -> R {
        if self.resource.is_empty() {
            request
        } else {
            add(request, "resource", &self.resource)
        }
    }

    pub async fn refresh(&self, token: &str) -> anyhow::Result<CoreTokenResponse> {
        let client = self.client()?;
        let token = RefreshToken::new(token.to_owned());
        let request = client
            .exchange_refresh_token(&token)
            .add_scopes(self.refresh_scopes.iter().cloned().map(Scope::new));
        let request = self.with_resource(request, RefreshTokenRequest::add_extra_param);
        request
            .request_async(self)
            .await
            .map_err(|error| self.failure(error))
    }

    /// Leaves out an answer that could not be parsed, which may hold tokens.
    pub fn failure<T: ErrorResponse>(
        &self,
        error: RequestTokenError<io::Error, T>,
    ) -> anyhow::Error {
        let what = match error {
            RequestTokenError::ServerResponse(refusal) => format!("refused: {refusal}"),
            RequestTokenError::Request(error) => format!("cannot be asked: {error}"),
            RequestTokenError::Parse(..) | RequestTokenError::Other(_) => {
                "gave no OAuth answer".to_owned()
            }
        };
        anyhow!("{}", printable(&format!("{} {what}", self.issuer)))
    }
}

/// Sends `openidconnect`'s requests under the rules of an [`Endpoint`], and shows it only what is used of a reply.
impl<'c> AsyncHttpClient<'c> for Provider {
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let token_member = if self.sends_id_token {
            "id_token"
        } else {
            "access_token"
        };
        let read = move |response| oauth_reply::normalize(response, token_member);
        let send = async move { anyhow::Ok(http_client(TOKEN_TIMEOUT)?.send(request).await?) };
        send.map(move |result| result.map(read).map_err(io::Error::other))
            .boxed()
    }
}

pub async fn send(request: HttpRequest) -> anyhow::Result<HttpResponse> {
    Ok(http_client(TIMEOUT)?.send(request).await?)
}

pub fn http_client(timeout: Duration) -> anyhow::Result<ProviderClient> {
    let mut settings = ProviderSettings::default();
    (settings.timeout, settings.ca_pem) = (timeout, ca_file());
    Ok(ProviderClient::new(settings)?)
}

/// The parameter `name` of the Bearer challenge among `headers`.
pub fn challenge_parameter<'a>(headers: &'a HeaderMap, name: &str) -> Option<String> {
    let lines = headers
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .filter_map(|line| line.to_str().ok());
    // The parser stops at a challenge that is one token, as Negotiate's is.
    let from_bearer =
        |line: &'a str| &line[line.to_ascii_lowercase().rfind("bearer ").unwrap_or(0)..];
    let lines = lines.flat_map(|line| [line, from_bearer(line)]);
    let challenges = lines.flat_map(|line| ChallengeParser::new(line).map_while(Result::ok));
    let mut parameters = challenges
        .filter(|it| it.scheme.eq_ignore_ascii_case("bearer"))
        .flat_map(|it| it.params);
    parameters
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value.to_unescaped())
}

/// A server's text, short and with nothing that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars()
        .take(500)
        .map(|char| if char.is_control() { ' ' } else { char })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parameters_are_found_by_their_whole_name_and_outside_quotes() {
        let line = r#"Basic realm="scope=\"no\"", Bearer my_scope=no,Scope = "a b", error=x"#;
        let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, line.parse().unwrap())]);
        assert_eq!(
            challenge_parameter(&headers, "scope").as_deref(),
            Some("a b")
        );
        assert_eq!(challenge_parameter(&headers, "error").as_deref(), Some("x"));
        assert_eq!(challenge_parameter(&headers, "resource_metadata"), None);
        let line = r#"Negotiate YQ==, Bearer scope="a""#;
        let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, line.parse().unwrap())]);
        assert_eq!(challenge_parameter(&headers, "scope").as_deref(), Some("a"));
    }
}
