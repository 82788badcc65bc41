//! The public face of the client for providers.

use std::fmt;
use std::sync::Arc;

use http::header::ACCEPT;
use http::{Method, Request, Response};
use url::Url;

use super::ProviderSettings;
use super::client::{Client, Outage};
use super::discovery::{ServerMetadata, well_known};
use crate::base::error::ConfigError;

/// Calls OAuth providers within a timeout and 1 MiB. It follows no redirect, and refuses plain http off loopback
/// unless its settings allow that. Clones share their connections.
#[derive(Clone)]
pub struct ProviderClient(pub(crate) Arc<Client>);

impl ProviderClient {
    /// Checks the settings, without the network.
    pub fn new(settings: ProviderSettings) -> Result<Self, ConfigError> {
        Client::new("", settings).map(|client| Self(Arc::new(client)))
    }

    /// A response of any status is `Ok`.
    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, Outage> {
        let (head, body) = request.into_parts();
        let url = self.url(&head.uri.to_string())?;
        let reply = self
            .0
            .call(head.method, &url, |request| {
                request.headers(head.headers).body(body)
            })
            .await?;
        let mut response = Response::new(reply.body.into());
        (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
        Ok(response)
    }

    /// Looks for the metadata of `issuer` in the order in which MCP clients do. Compare its
    /// [`issuer`](ServerMetadata::issuer) before relying on it.
    pub async fn discover(&self, issuer: &str) -> Result<ServerMetadata, Outage> {
        let mut places = well_known(&self.url(issuer)?);
        // They know the first three, and begin with RFC 8414's.
        places.truncate(3);
        places.rotate_left(1);
        let get = |url| {
            self.0.call(Method::GET, url, |request| {
                request.header(ACCEPT, "application/json")
            })
        };
        Ok(ServerMetadata::find(&places, get).await?.0)
    }

    fn url(&self, text: &str) -> Result<Url, Outage> {
        self.0
            .settings
            .url("the URL", text)
            .map_err(|error| Outage::new(error.to_string(), "correct the URL"))
    }
}

impl fmt::Debug for ProviderClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProviderClient").finish_non_exhaustive()
    }
}
