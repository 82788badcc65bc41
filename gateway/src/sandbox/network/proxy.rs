//! The HTTP proxy that enforces a route's list of hosts.
//!
//! Each process gets a listener of its own on loopback, and the kernel lets it connect to no other port. So the
//! listener that a connection arrives on tells whose it is.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HOST, PROXY_AUTHORIZATION, UPGRADE};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use seatgate::AuditLog;
use seatgate::util::{Holder, Pool};
use serde_json::{Map, Value};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::hosts::{HostList, parse_host};
use super::resolve::{Endpoint, Verdict};
use crate::process::descriptors;

/// Further connections of a process wait until one of these ends.
const CONNECTIONS_PER_PROCESS: usize = 64;
/// The most that is buffered of a request, and again of a plain HTTP reply. A head must fit in it.
pub const BUFFER: usize = 32 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// For looking up a name and connecting, together.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// For one address of a host that has more to try.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);
/// The least time between two refusals of one process. Each is audited, and so none may flood the trail.
const REFUSAL_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_AUDITED_HOST: usize = 255;

/// The open connections of all proxies, shared fairly among callers. Each takes two descriptors.
static CONNECTIONS: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::new(2 * descriptors::spare()));
/// The running name look-ups. Each blocks a thread until the resolver gives up, even if nobody waits for it.
static LOOKUPS: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::new(64));

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// What the proxies of one route allow, and where they report.
pub struct ProxySettings {
    pub route: String,
    pub hosts: HostList,
    /// What no list opens: the gateway's own ports, and servers that trust whoever connects.
    pub closed: Vec<Endpoint>,
    pub audit: Option<AuditLog>,
    /// The `path` of `[audit]`, by which two settings tell whether they have the same `audit`.
    pub audit_path: Option<std::path::PathBuf>,
}

impl PartialEq for ProxySettings {
    fn eq(&self, other: &Self) -> bool {
        self.route == other.route
            && self.hosts == other.hosts
            && self.closed == other.closed
            && self.audit_path == other.audit_path
    }
}

/// The caller whose process uses a proxy.
pub struct ProxyUser {
    pub user: String,
    pub issuer: String,
    pub subject: String,
}

/// The proxy of one process. Dropping it closes its listener and all of its connections.
pub struct Proxy {
    port: u16,
    _task: AbortOnDropHandle<()>,
}

/// What the connections of one proxy share.
struct ProxyState {
    settings: Arc<ProxySettings>,
    user: ProxyUser,
    holder: Holder,
    refusals: tokio::sync::Mutex<Interval>,
}

/// A `CONNECT` that was allowed, and whose client has yet to be told.
struct Tunnel {
    client: OnUpgrade,
    server: TcpStream,
}

/// Why a request was not passed on.
enum ProxyError {
    /// The route's settings forbid it.
    Denied(Denial),
    /// It is allowed, but the host cannot be reached.
    Unreachable(io::Error),
}

#[derive(Clone, Copy)]
enum Denial {
    BadTarget,
    NotListed,
    InternalAddress,
    ClosedPort,
}

impl Proxy {
    /// Starts a proxy for one process of `user`.
    ///
    /// # Errors
    ///
    /// Fails if no port on loopback is free.
    pub async fn start(settings: Arc<ProxySettings>, user: ProxyUser) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let mut refusals = interval(REFUSAL_PERIOD);
        refusals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let state = Arc::new(ProxyState {
            settings,
            holder: Holder::of(&user.user),
            user,
            refusals: refusals.into(),
        });
        let task = tokio::spawn(accept_connections(listener, state));
        Ok(Self {
            port,
            _task: AbortOnDropHandle::new(task),
        })
    }

    /// Returns the port on loopback that this proxy listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the variables that lead HTTP clients to this proxy, for every host.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let url = format!("http://127.0.0.1:{}", self.port);
        let mut variables = vec![("NODE_USE_ENV_PROXY", "1".to_owned())];
        for name in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"] {
            variables.push((name, url.clone()));
        }
        variables
    }
}

/// Accepts connections while the process and its caller have room. Others wait in the kernel's backlog.
async fn accept_connections(listener: TcpListener, state: Arc<ProxyState>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= CONNECTIONS_PER_PROCESS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            // The gateway is out of descriptors, and would be again at once.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mut share = CONNECTIONS.share(state.holder);
        share.wait_for(1).await;
        let state = Arc::clone(&state);
        connections.spawn(async move {
            state.serve(stream).await;
            drop(share);
        });
    }
}

impl ProxyState {
    /// Answers the requests on one connection, and then runs the tunnel that the last one opened, if it did.
    async fn serve(&self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let tunnel = Mutex::new(None);
        let service = service_fn(|request| self.answer(request, &tunnel));
        let served = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(BUFFER)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await;
        if served.is_ok()
            && let Some(Tunnel { client, mut server }) = tunnel.into_inner()
            && let Ok(client) = client.await
        {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut server).await;
        }
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        tunnel: &Mutex<Option<Tunnel>>,
    ) -> Result<Reply, Infallible> {
        let target = request.uri().clone();
        let port = port_of(request.method(), &target);
        Ok(match self.pass_on(request, port, tunnel).await {
            Ok(reply) => reply,
            Err(ProxyError::Denied(denial)) => {
                self.refusals.lock().await.tick().await;
                self.report(denial, target.host().unwrap_or_default(), port);
                let text = format!("Seatgate refused this connection: {}.\n", denial.text());
                text_reply(StatusCode::FORBIDDEN, text)
            }
            Err(ProxyError::Unreachable(error)) => {
                let text = format!("Seatgate cannot reach this host: {error}.\n");
                text_reply(StatusCode::BAD_GATEWAY, text)
            }
        })
    }

    async fn pass_on(
        &self,
        request: Request<Incoming>,
        port: Option<u16>,
        tunnel: &Mutex<Option<Tunnel>>,
    ) -> Result<Reply, ProxyError> {
        let host = request.uri().host().and_then(parse_host);
        let (Some(host), Some(port)) = (host, port) else {
            return Err(ProxyError::Denied(Denial::BadTarget));
        };
        let connecting = timeout(CONNECT_TIMEOUT, self.connect(Endpoint { host, port }));
        let server = connecting.await.map_err(io::Error::from)??;
        let _ = server.set_nodelay(true);
        if request.method() != Method::CONNECT {
            return Ok(forward(request, server).await?);
        }
        let client = hyper::upgrade::on(request);
        *tunnel.lock() = Some(Tunnel { client, server });
        Ok(text_reply(StatusCode::OK, String::new()))
    }

    /// Connects to `target` if the list names it and one of its addresses is allowed.
    async fn connect(&self, target: Endpoint) -> Result<TcpStream, ProxyError> {
        // This comes before any look-up, because a name that is looked up carries data to whoever serves it.
        let Some(listed) = self.settings.hosts.find(&target.host) else {
            return Err(ProxyError::Denied(Denial::NotListed));
        };
        let mut share = LOOKUPS.share(self.holder);
        share.wait_for(1).await;
        let settings = Arc::clone(&self.settings);
        let lookup = tokio::task::spawn_blocking(move || {
            let _held_until_the_thread_is_free = share;
            target.judge(listed, &settings.closed)
        });
        let addresses = match lookup.await.map_err(io::Error::from)?? {
            Verdict::Allowed(addresses) => addresses,
            Verdict::Internal => return Err(ProxyError::Denied(Denial::InternalAddress)),
            Verdict::Closed => return Err(ProxyError::Denied(Denial::ClosedPort)),
        };
        let (last, others) = addresses
            .split_last()
            .ok_or(ProxyError::Denied(Denial::InternalAddress))?;
        for address in others {
            if let Ok(Ok(server)) = timeout(ATTEMPT_TIMEOUT, TcpStream::connect(address)).await {
                return Ok(server);
            }
        }
        Ok(TcpStream::connect(last).await?)
    }

    /// Writes a refused connection to the log and the audit trail. The URL's path may hold a secret, and is left out.
    fn report(&self, denial: Denial, host: &str, port: Option<u16>) {
        let host = &host[..host.floor_char_boundary(LONGEST_AUDITED_HOST)];
        tracing::info!(
            route = self.settings.route,
            user = self.user.user,
            host,
            port,
            reason = denial.reason(),
            fix = denial.text(),
            "refused a server's connection"
        );
        let Some(audit) = &self.settings.audit else {
            return;
        };
        let mut details = Map::new();
        let texts = [
            ("caller", self.user.user.as_str()),
            ("issuer", &self.user.issuer),
            ("subject", &self.user.subject),
            ("route", &self.settings.route),
            ("host", host),
            ("verdict", "deny"),
            ("reason", denial.reason()),
        ];
        for (name, text) in texts {
            details.insert(name.to_owned(), text.into());
        }
        details.insert("port".to_owned(), Value::from(port));
        audit.record("connection", &details);
    }
}

impl Denial {
    /// Returns the name of this denial in the audit trail.
    fn reason(self) -> &'static str {
        match self {
            Self::BadTarget => "bad-target",
            Self::NotListed => "host-not-listed",
            Self::InternalAddress => "internal-address",
            Self::ClosedPort => "closed-port",
        }
    }

    fn text(self) -> &'static str {
        match self {
            Self::BadTarget => "send CONNECT with a host and port, or a request for an http:// URL",
            Self::NotListed => "the host is not in the route's `network`",
            Self::InternalAddress => {
                "the host has an internal address, so the route's `network` must name it exactly"
            }
            Self::ClosedPort => {
                "this is the gateway, or a Redis or upstream of its that takes no credential"
            }
        }
    }
}

impl From<io::Error> for ProxyError {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

/// Returns the port that a request is for, or `None` if it is not a request that a proxy serves.
fn port_of(method: &Method, target: &Uri) -> Option<u16> {
    if method == Method::CONNECT {
        target.port_u16()
    } else if target.scheme_str() == Some("http") {
        Some(target.port_u16().unwrap_or(80))
    } else {
        None
    }
}

/// Sends one plain HTTP request to `server`. The next request on the client's connection is judged anew.
async fn forward(mut request: Request<Incoming>, server: TcpStream) -> io::Result<Reply> {
    let target = std::mem::take(request.uri_mut());
    if let Some(path) = target.path_and_query() {
        *request.uri_mut() = Uri::from(path.clone());
    }
    // The client's own `Host` could name another site at the same address.
    let authority = target.authority().map_or("", |it| it.as_str());
    let host = authority.rsplit('@').next().unwrap_or_default();
    let headers = request.headers_mut();
    headers.insert(HOST, HeaderValue::try_from(host).map_err(io::Error::other)?);
    headers.remove("proxy-connection");
    for name in [CONNECTION, PROXY_AUTHORIZATION, UPGRADE] {
        headers.remove(name);
    }

    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .max_buf_size(BUFFER)
        .handshake(TokioIo::new(server))
        .await
        .map_err(io::Error::other)?;
    // This task ends once the reply has been read or dropped.
    tokio::spawn(connection);
    let reply = sender.send_request(request).await;
    Ok(reply.map_err(io::Error::other)?.map(Either::Left))
}

fn text_reply(status: StatusCode, text: String) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(text)));
    *reply.status_mut() = status;
    reply
}
