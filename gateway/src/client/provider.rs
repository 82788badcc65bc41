//! The authorization server as `login`, `logout` and `connect` see it, on top of the library's
//! OAuth client.

use std::time::Duration;

use http::HeaderMap;
use http::header::WWW_AUTHENTICATE;
use http_auth::ChallengeParser;
use seatgate::oauth::{
    ClientAuth, ClientCredentials, OAuthClient, OAuthError, OutageKind, ProviderClient,
    ProviderTokens,
};
use seatgate::{ConfigError, ProviderSettings};
use serde::{Deserialize, Serialize};

use super::endpoint::{Endpoint, ca_file};

/// The time limit of most requests.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// A token request gets longer, because an abandoned reply may hold the only refresh token that
/// still works.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(60);

/// All that it takes to get tokens for one gateway. Its fields are part of the stored login's
/// format.
#[derive(Clone, Deserialize, Serialize)]
pub struct Provider {
    pub issuer: String,
    pub token_endpoint: Endpoint,
    pub client_id: String,
    /// The client's secret, at a provider that gives one even to public clients, as Google does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_secret: Option<String>,
    /// The resource indicator. If it is empty, none is sent.
    pub resource: String,
    /// The scopes that a renewal asks for, at a provider that wants them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refresh_scopes: Vec<String>,
    /// Whether the gateway gets the ID token, because it cannot check this provider's access
    /// tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sends_id_token: bool,
}

/// What an [`OAuthClient`] for a [`Provider`] borrows.
pub struct Connection<'a> {
    provider: &'a Provider,
    http: ProviderClient,
    credentials: ClientCredentials,
}

/// A failed request to a provider, worded for the person at the terminal.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ProviderError {
    message: String,
    source: OAuthError,
}

impl Provider {
    /// Prepares for OAuth requests, without using the network.
    ///
    /// # Errors
    ///
    /// Fails if `SSL_CERT_FILE` holds no certificate.
    pub fn connect(&self) -> Result<Connection<'_>, ConfigError> {
        Ok(Connection {
            provider: self,
            http: http_client(TOKEN_TIMEOUT)?,
            credentials: self.credentials(),
        })
    }

    /// Returns the client's id and secret.
    pub fn credentials(&self) -> ClientCredentials {
        ClientCredentials {
            id: self.client_id.clone(),
            secret: self.client_secret.clone().map(Into::into),
        }
    }

    /// Spends `refresh_token` on new tokens.
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses the token or gives no usable answer.
    pub async fn refresh(&self, refresh_token: &str) -> anyhow::Result<ProviderTokens> {
        let scope = self.refresh_scopes.join(" ");
        let mut extra = Vec::new();
        if !scope.is_empty() {
            extra.push(("scope", scope.as_str()));
        }
        let connection = self.connect()?;
        let outcome = connection
            .oauth()
            .refresh(self.token_endpoint.url(), refresh_token, &extra)
            .await;
        Ok(outcome.map_err(|error| ProviderError::new(&self.issuer, error))?)
    }
}

impl Connection<'_> {
    /// Returns the OAuth client, which sends the provider's resource indicator if there is one.
    pub fn oauth(&self) -> OAuthClient<'_> {
        let resource = self.provider.resource.as_str();
        let resource = (!resource.is_empty()).then_some(resource);
        OAuthClient::new(&self.http, &self.credentials, ClientAuth::Form).resource(resource)
    }
}

impl ProviderError {
    /// Wraps `source`, the error of a request to `issuer`.
    pub fn new(issuer: &str, source: OAuthError) -> Self {
        let message = match &source {
            OAuthError::Refused(response) => match &response.description {
                Some(description) => format!("{issuer} refused: {}: {description}", response.code),
                None => format!("{issuer} refused: {}", response.code),
            },
            OAuthError::Unavailable(outage) if outage.kind() == OutageKind::BadReply => {
                format!("{issuer} gave no OAuth answer: {outage}")
            }
            OAuthError::Unavailable(outage) => format!("{issuer} cannot be asked: {outage}"),
            other => format!("the request to {issuer} failed: {other}"),
        };
        Self {
            message: printable(&message),
            source,
        }
    }
}

/// Creates the HTTP client for providers. It trusts `SSL_CERT_FILE` if that is set.
///
/// # Errors
///
/// Fails if `SSL_CERT_FILE` holds no certificate.
pub fn http_client(timeout: Duration) -> Result<ProviderClient, ConfigError> {
    let mut settings = ProviderSettings::default();
    settings.timeout = timeout;
    settings.ca_pem = ca_file();
    ProviderClient::new(settings)
}

/// Returns the parameter `name` of the Bearer challenge in the `WWW-Authenticate` headers.
pub fn challenge_parameter(headers: &HeaderMap, name: &str) -> Option<String> {
    for line in headers.get_all(WWW_AUTHENTICATE) {
        let Ok(line) = line.to_str() else { continue };
        if let Some(value) = bearer_parameter(line, name) {
            return Some(value);
        }
        // The parser stops at a challenge that is a single token, as Negotiate's is. So try again
        // after it.
        if let Some(start) = line.to_ascii_lowercase().rfind("bearer ")
            && let Some(value) = bearer_parameter(&line[start..], name)
        {
            return Some(value);
        }
    }
    None
}

fn bearer_parameter(line: &str, name: &str) -> Option<String> {
    let (_, value) = ChallengeParser::new(line)
        .map_while(Result::ok)
        .filter(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        .flat_map(|challenge| challenge.params)
        .find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.to_unescaped())
}

/// Makes a server's text safe to print: it is cut to 500 characters, and control characters become
/// spaces.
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
