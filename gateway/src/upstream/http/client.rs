//! The HTTP client of one upstream.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use http::{Request, Response, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::ClientConfig;
use seatgate::Body;
use tower::ServiceExt;

use super::connection::Connection;
use super::pool::{Pool, ReplyBody};
use super::resolver::Resolver;

/// Clones share their connections.
#[derive(Clone)]
pub struct Client {
    uri: Uri,
    connector: HttpsConnector<HttpConnector<Resolver>>,
    connect_timeout: Duration,
    pool: Arc<Pool>,
}

impl Client {
    pub fn new(uri: &Uri, tls: ClientConfig, timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver::system());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // This divides the time among a name's addresses.
        tcp.set_connect_timeout(Some(timeout));
        // A silent stream has no deadline, so this is what notices an upstream that has vanished.
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        Self { uri: uri.clone(), connector, connect_timeout: timeout, pool: Arc::default() }
    }

    /// A request goes to another connection only if none of it was written, so nothing is ever done twice.
    pub(super) async fn send(&self, mut request: Request<Body>) -> anyhow::Result<Response<ReplyBody>> {
        loop {
            let (mut connection, is_new) = match self.pool.take() {
                Some(connection) => (connection, false),
                // Boxed, so that the usual request does not carry the state of a handshake.
                None => (Box::pin(self.connect()).await?, true),
            };
            match connection.sender.try_send_request(request).await {
                Ok(response) => {
                    self.pool.heed(response.headers());
                    return Ok(response.map(|body| self.pool.keep_after(connection, body)));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if !is_new => request = unsent,
                    _ => return Err(error.into_error().into()),
                },
            }
        }
    }

    async fn connect(&self) -> anyhow::Result<Connection> {
        let socket =
            tokio::time::timeout(self.connect_timeout, self.connector.clone().oneshot(self.uri.clone()))
                .await
                .map_err(|_| anyhow!("no connection within limits.connect_timeout"))?
                .map_err(anyhow::Error::from_boxed)?;
        Ok(Connection::over(socket).await?)
    }
}
