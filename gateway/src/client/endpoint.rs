//! URLs that a credential may be sent to, and the HTTP client that sends it nowhere else.

use std::fmt;
use std::time::Duration;

use anyhow::Context;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::{Client, Response};
use seatgate::util::{http_client_builder, is_loopback};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::UsageError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// An `https` URL, or an `http` URL that is on loopback or was explicitly allowed.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Endpoint(Url);

/// The reason why a URL cannot be an [`Endpoint`]. The text quotes at most the origin, since the
/// rest may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error("that is not a web address: write one such as https://mcp.example.com/mcp")]
    NotHttp(#[source] Option<url::ParseError>),
    #[error("the URL holds a user name or password: leave that out")]
    HasUserInfo,
    #[error("{0} is plain http off loopback, where a token could be read: use https")]
    Exposed(String),
    #[error(
        "{0} is plain http off loopback, where a token could be read: use https, \
         or pass --allow-http if the network between is trusted"
    )]
    ExposedWithoutFlag(String),
}

/// The reason why a response's body could not be read.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    #[error("the answer is over the limit of {0} bytes")]
    TooLarge(usize),
    #[error(transparent)]
    Transport(Box<dyn std::error::Error + Send + Sync>),
}

impl Endpoint {
    /// Parses a URL, and refuses plain http to a host that is not loopback.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not an http or https URL, has a user or password, or is exposed.
    pub fn parse(text: &str) -> Result<Self, EndpointError> {
        let endpoint = Self::parse_even_if_exposed(text)?;
        if endpoint.is_exposed() {
            return Err(EndpointError::Exposed(endpoint.origin()));
        }
        Ok(endpoint)
    }

    /// Parses a URL for a command that has the flag `--allow-http`.
    ///
    /// # Errors
    ///
    /// Fails as [`parse`](Self::parse) does, except that `allow_http` permits an exposed URL.
    pub fn parse_allowing(text: &str, allow_http: bool) -> Result<Self, EndpointError> {
        let endpoint = Self::parse_even_if_exposed(text)?;
        if endpoint.is_exposed() && !allow_http {
            return Err(EndpointError::ExposedWithoutFlag(endpoint.origin()));
        }
        Ok(endpoint)
    }

    /// Returns whether this is plain http to a host that is not loopback.
    pub fn is_exposed(&self) -> bool {
        self.0.scheme() == "http" && !is_loopback(&self.0)
    }

    /// Returns the whole URL, whose query may hold a secret.
    pub fn url(&self) -> &Url {
        &self.0
    }

    /// Returns the scheme, host and port.
    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    /// Returns the URL without its query or final slash, which is what tokens are issued for.
    pub fn resource(&self) -> String {
        self.origin() + self.0.path().trim_end_matches('/')
    }

    /// Creates an HTTP client for this URL. It never repeats a request, since a tool call could
    /// then run twice.
    ///
    /// # Errors
    ///
    /// Fails if no CA certificates can be loaded for an https URL.
    pub fn client(&self) -> anyhow::Result<Client> {
        const FAILURE: &str = "cannot set up TLS: install CA certificates, or set SSL_CERT_FILE";
        http_client_builder(&self.0, ca_file().as_deref())
            .context(FAILURE)?
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .build()
            .context(FAILURE)
    }

    fn parse_even_if_exposed(text: &str) -> Result<Self, EndpointError> {
        let mut url =
            Url::parse(text.trim()).map_err(|error| EndpointError::NotHttp(Some(error)))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(EndpointError::NotHttp(None));
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(EndpointError::HasUserInfo);
        }
        url.set_fragment(None);
        Ok(Self(url))
    }
}

impl TryFrom<String> for Endpoint {
    type Error = EndpointError;

    fn try_from(text: String) -> Result<Self, EndpointError> {
        Self::parse(&text)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource())
    }
}

impl From<EndpointError> for UsageError {
    fn from(error: EndpointError) -> Self {
        Self::new(error.to_string())
    }
}

/// Returns the content of `SSL_CERT_FILE`, unless `SSL_CERT_DIR` adds further certificates to it.
///
/// The file is read here so that it may also hold a server's own self-signed certificate.
pub fn ca_file() -> Option<String> {
    if std::env::var_os("SSL_CERT_DIR").is_some() {
        return None;
    }
    std::fs::read_to_string(std::env::var_os("SSL_CERT_FILE")?).ok()
}

/// Reads the whole body of `response`, if it has at most `limit` bytes.
///
/// # Errors
///
/// Fails if the body is longer than `limit`, or breaks off.
pub async fn body_of(response: Response, limit: usize) -> Result<bytes::Bytes, BodyError> {
    match Limited::new(reqwest::Body::from(response), limit)
        .collect()
        .await
    {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(BodyError::TooLarge(limit)),
        Err(error) => Err(BodyError::Transport(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_taken_only_on_loopback() {
        for url in [
            "http://127.0.0.1:1/mcp",
            "http://[::1]/",
            "http://LOCALHOST/",
            "https://mcp.example/",
        ] {
            assert!(Endpoint::parse(url).is_ok(), "{url}");
        }
        for url in [
            "http://mcp.example/",
            "http://localhost.example/",
            "http://127.0.0.1.example/",
            "http://0.0.0.0/",
        ] {
            assert!(
                Endpoint::parse(url)
                    .unwrap_err()
                    .to_string()
                    .contains("use https"),
                "{url}"
            );
        }
    }

    #[test]
    fn a_secret_in_place_of_the_url_or_inside_it_is_not_quoted() {
        for url in [
            "hunter2",
            "https://me:hunter2@mcp.example/",
            "http://mcp.example/?key=hunter2",
        ] {
            assert!(
                !Endpoint::parse(url)
                    .unwrap_err()
                    .to_string()
                    .contains("hunter2")
            );
        }
    }

    #[test]
    fn spellings_of_one_url_name_one_resource() {
        let resource = Endpoint::parse(" HTTPS://Mcp.Example:443/a/mcp/#x")
            .unwrap()
            .resource();
        assert_eq!(resource, "https://mcp.example/a/mcp");
    }
}
