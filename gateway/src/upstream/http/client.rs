//! The HTTP client of one upstream.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use http::{HeaderValue, Response, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use seatgate::Body;
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::connection::{Connection, Socket};
use super::exchange::{Failure, exchange};
use super::pool::Pool;
use super::request::Outgoing;
use super::resolver::Resolver;

/// Clones share their connections.
#[derive(Clone)]
pub struct Client {
    uri: Uri,
    via: Via,
    tcp: HttpConnector<Resolver>,
    tls: TlsConnector,
    connect_timeout: Duration,
    pool: Arc<Pool>,
}

/// The way to an upstream.
#[derive(Clone, PartialEq)]
pub enum Via {
    Direct,
    Socket(PathBuf),
    /// With its `Proxy-Authorization`.
    Proxy(Uri, Option<HeaderValue>),
}

impl Client {
    pub fn new(uri: &Uri, via: Via, tls: ClientConfig, timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver::system());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // This divides the time among a name's addresses.
        tcp.set_connect_timeout(Some(timeout));
        // A silent stream has no deadline, so this is what notices an upstream that has vanished.
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        Self {
            uri: uri.clone(),
            via,
            tcp,
            tls: Arc::new(tls).into(),
            connect_timeout: timeout,
            pool: Arc::default(),
        }
    }

    /// The authorization of a proxy that reads each request, which then has to name its whole URL.
    pub(super) fn plain_proxy(&self) -> Option<Option<&HeaderValue>> {
        match &self.via {
            Via::Proxy(_, authorization) if !self.is_https() => Some(authorization.as_ref()),
            _ => None,
        }
    }

    /// A request goes to another connection only if none of it was written, so nothing is ever done twice.
    pub(super) async fn send(
        &self,
        mut request: Outgoing,
        deadline: Instant,
    ) -> Result<Response<Body>, Failure> {
        loop {
            let (connection, is_new) = match self.pool.take() {
                Some(connection) => (connection, false),
                None => {
                    // Boxed, so that the usual request does not carry the state of a handshake.
                    let connected = Box::pin(timeout_at(deadline, self.connect())).await;
                    (
                        connected
                            .map_err(|_| Failure::Late)?
                            .map_err(Failure::Broken)?,
                        true,
                    )
                }
            };
            match exchange(connection, request, deadline, &self.pool).await {
                Err(Failure::Unsent(unsent, _)) if !is_new => request = unsent,
                outcome => return outcome,
            }
        }
    }

    async fn connect(&self) -> anyhow::Result<Box<Connection>> {
        let connect = async {
            let tcp = self.tcp.clone();
            let uri = self.uri.clone();
            let socket = match &self.via {
                Via::Socket(path) => return self.over(UnixStream::connect(path).await?).await,
                Via::Direct => tcp.oneshot(uri).await?,
                Via::Proxy(proxy, _) if !self.is_https() => {
                    tcp.oneshot(proxy.clone()).await.context("at the proxy")?
                }
                Via::Proxy(proxy, authorization) => {
                    let tunnel = authorization
                        .iter()
                        .cloned()
                        .fold(Tunnel::new(proxy.clone(), tcp), Tunnel::with_auth);
                    tunnel.oneshot(uri).await.context("at the proxy")?
                }
            };
            self.over(socket.into_inner()).await
        };
        let connection = tokio::time::timeout(self.connect_timeout, connect).await;
        connection.map_err(|_| anyhow!("no connection within limits.connect_timeout"))?
    }

    async fn over(&self, socket: impl Socket) -> anyhow::Result<Box<Connection>> {
        if !self.is_https() {
            return Ok(Connection::new(socket));
        }
        let name = ServerName::try_from(
            self.uri
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .to_owned(),
        )?;
        Ok(Connection::new(self.tls.connect(name, socket).await?))
    }

    fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }
}
