//! Opens connections to one upstream: directly, over a Unix socket or through a proxy, with TLS for
//! `https`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tower::ServiceExt;

use super::connection::Connection;
use super::error::SendError;
use super::resolver::Resolver;
use super::socket::ByteStream;

/// The kernel's buffer for what an upstream sends. Left to itself, Linux lets that grow to
/// megabytes, which a client that stops reading would fill, and which count against a container's
/// memory.
const RECEIVE_BUFFER: usize = 128 << 10;
/// How much of a request TLS encrypts ahead of the socket.
const TLS_BUFFER: usize = 16 << 10;

/// Opens connections to one upstream, and keeps none. Clones share name look-ups and TLS sessions.
#[derive(Clone)]
pub struct Connector {
    uri: Uri,
    via: Via,
    tcp: HttpConnector<Resolver>,
    tls: TlsConnector,
    timeout: Duration,
}

/// How an upstream is reached.
#[derive(Clone, PartialEq)]
pub enum Via {
    /// Over TCP, at the host and port of its URL.
    Direct,
    /// Over the Unix socket at this path.
    Socket(PathBuf),
    /// Through the HTTP proxy at this URL, with this `Proxy-Authorization`.
    Proxy(Uri, Option<HeaderValue>),
}

impl Connector {
    /// Creates a connector for the upstream at `uri`. `timeout` covers all steps of opening a
    /// connection.
    pub fn new(uri: &Uri, via: Via, tls: ClientConfig, timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver::system());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_recv_buffer_size(Some(RECEIVE_BUFFER));
        // hyper divides this time among a name's addresses, so that a dead one does not use it all.
        tcp.set_connect_timeout(Some(timeout));
        // A silent stream has no deadline, so only TCP keep-alive notices an upstream that has
        // vanished.
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        Self {
            uri: uri.clone(),
            via,
            tcp,
            tls: Arc::new(tls).into(),
            timeout,
        }
    }

    /// Whether a proxy reads each request. Such a request names its whole URL and carries the
    /// proxy's credentials. An `https` upstream is reached through a tunnel instead.
    pub(super) fn uses_plain_proxy(&self) -> bool {
        matches!(self.via, Via::Proxy(..)) && !self.is_https()
    }

    /// Returns the `Proxy-Authorization` value, if there is a proxy that has one.
    pub(super) fn proxy_authorization(&self) -> Option<&HeaderValue> {
        match &self.via {
            Via::Proxy(_, authorization) => authorization.as_ref(),
            Via::Direct | Via::Socket(_) => None,
        }
    }

    /// Opens a new connection.
    ///
    /// # Errors
    ///
    /// Fails if the upstream or the proxy cannot be reached in time, or if the TLS handshake fails.
    pub(super) async fn connect(&self) -> Result<Box<Connection>, SendError> {
        tokio::time::timeout(self.timeout, self.open())
            .await
            .map_err(|_| SendError::ConnectTimeout)?
    }

    async fn open(&self) -> Result<Box<Connection>, SendError> {
        match &self.via {
            Via::Direct => {
                let stream = self.tcp.clone().oneshot(self.uri.clone()).await;
                let stream = stream.map_err(|error| SendError::Connect(error.into()))?;
                self.handshake(stream.into_inner()).await
            }
            Via::Socket(path) => {
                let stream = UnixStream::connect(path).await;
                let stream = stream.map_err(|error| SendError::Connect(error.into()))?;
                self.handshake(stream).await
            }
            Via::Proxy(proxy, _) => {
                let stream = self.open_proxy(proxy.clone()).await?;
                self.handshake(stream).await
            }
        }
    }

    /// Connects to the proxy, and for an `https` upstream opens a tunnel with CONNECT.
    async fn open_proxy(&self, proxy: Uri) -> Result<TcpStream, SendError> {
        let stream = if self.is_https() {
            let mut tunnel = Tunnel::new(proxy, self.tcp.clone());
            if let Some(authorization) = self.proxy_authorization() {
                tunnel = tunnel.with_auth(authorization.clone());
            }
            tunnel.oneshot(self.uri.clone()).await.map_err(Box::from)
        } else {
            self.tcp.clone().oneshot(proxy).await.map_err(Box::from)
        };
        Ok(stream.map_err(SendError::Proxy)?.into_inner())
    }

    /// Starts HTTP on `stream`, after a TLS handshake for an `https` upstream.
    async fn handshake(&self, stream: impl ByteStream) -> Result<Box<Connection>, SendError> {
        if !self.is_https() {
            return Connection::new(Box::new(stream)).await;
        }
        let host = self.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned())
            .map_err(|error| SendError::Connect(error.into()))?;
        let stream = self
            .tls
            .connect_with(name, stream, |tls| tls.set_buffer_limit(Some(TLS_BUFFER)))
            .await;
        Connection::new(Box::new(stream.map_err(SendError::Tls)?)).await
    }

    fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }
}
