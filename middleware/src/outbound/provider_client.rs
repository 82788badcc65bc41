//! The public handle on the HTTP client for providers.

use std::fmt;
use std::sync::Arc;

use http::header::ACCEPT;
use http::{Method, Request, Response};

use super::ProviderSettings;
use super::client::{Client, Outage};
use super::discovery::{ServerMetadata, well_known};
use crate::base::error::ConfigError;

/// An HTTP client for OAuth providers. Clones share their connections.
///
/// Each call has a timeout, and each reply a limit of 1 MiB. The client follows no redirect, and
/// refuses plain http to a host that is not loopback unless its settings allow that.
#[derive(Clone)]
pub struct ProviderClient(pub(crate) Arc<Client>);

impl ProviderClient {
    /// Creates a client, without using the network.
    ///
    /// # Errors
    ///
    /// Fails if a setting is out of range, or `ca_pem` holds no certificate.
    pub fn new(settings: ProviderSettings) -> Result<Self, ConfigError> {
        Ok(Self(Arc::new(Client::new("", settings)?)))
    }

    /// Sends `request`, and returns the complete response, whatever its status.
    ///
    /// # Errors
    ///
    /// Fails if the URL is not allowed, or no complete response arrives within the limits.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Outage> {
        let (head, body) = request.into_parts();
        let url = self.0.allowed_url(&head.uri.to_string())?;
        let reply = self
            .0
            .call(head.method, &url, |request| {
                request.headers(head.headers).body(body)
            })
            .await?;
        let mut response = Response::new(reply.body.into());
        *response.status_mut() = reply.status;
        *response.headers_mut() = reply.headers;
        Ok(response)
    }

    /// Fetches the metadata of `issuer`, from the places that MCP clients try and in their order.
    ///
    /// Compare the document's [`issuer`](ServerMetadata::issuer) with yours before you rely on it.
    ///
    /// # Errors
    ///
    /// Fails if the URL is not allowed, the provider is down, or none of the places has a document.
    pub async fn discover(&self, issuer: &str) -> Result<ServerMetadata, Outage> {
        let mut places = well_known(&self.0.allowed_url(issuer)?);
        // MCP clients know only the first three places, and begin with RFC 8414's.
        places.truncate(3);
        places.rotate_left(1);
        let get = |url| {
            self.0.call(Method::GET, url, |request| {
                request.header(ACCEPT, "application/json")
            })
        };
        let (metadata, _) = ServerMetadata::find(&places, get).await?;
        Ok(metadata)
    }
}

impl fmt::Debug for ProviderClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProviderClient").finish_non_exhaustive()
    }
}
