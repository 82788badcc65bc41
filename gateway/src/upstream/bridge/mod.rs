//! Streamable HTTP toward clients, over a channel of raw messages toward a server that knows one client.
//!
//! Each session has an instance of the server to itself. A caller's requests without a session share one. No
//! instance ever serves two callers.

mod caller;
mod handshake;
mod instance;
mod json;
mod legacy_client;
mod modern_client;
mod peer;
mod pipes;
mod probe;
mod protocol;
mod reply;
mod table;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use seatgate::{Body, Gate, Message, Refusal};
use tokio::sync::{mpsc, watch};

pub use self::caller::{Caller, KeepCredential};
use self::handshake::{Greeting, Opening};
use self::instance::{Fingerprint, Lease};
use self::json::Object;
use self::peer::Role;
pub use self::peer::{LARGEST_MESSAGE, Peer};
use self::protocol::*;
use self::reply::ToClient;
use self::table::{Table, Wanted};
use crate::secrets::random_secret;

const SESSION_ID: &str = "mcp-session-id";
/// Of what a client says about itself, which its instance keeps.
const LARGEST_INTRODUCTION: usize = 64 << 10;

/// A way to run a server for one caller.
pub trait Transport: Send + Sync + 'static {
    /// For logs.
    fn name(&self) -> &str;

    /// A process gets its upstream token once, and may be of either era.
    fn is_process(&self) -> bool;

    /// Carries messages both ways. When either side ends, it ends the peer, and resolves once all is released.
    fn run(&self, channel: Channel) -> BoxFuture<'_, ()>;
}

pub struct Channel {
    pub caller: watch::Receiver<Caller>,
    /// Each is one line, with its ending.
    pub outgoing: mpsc::Receiver<Bytes>,
    pub peer: Arc<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    pub idle: Duration,
    pub max: usize,
    pub max_per_caller: usize,
}

/// A route's running servers. They end after the last clone, each when its calls have.
#[derive(Clone)]
pub struct Bridge(Arc<Shared>);

struct Shared {
    table: Arc<Table>,
    /// Until a server has ended at the sight of `server/discover`.
    probes: AtomicBool,
}

/// A bridge under one version of the configuration.
#[derive(Clone)]
pub struct Bridged {
    pub bridge: Bridge,
    pub gate: Gate,
    pub response_timeout: Duration,
}

impl Bridge {
    pub fn new(transport: impl Transport, capacity: Capacity) -> Self {
        Self(Arc::new(Shared {
            probes: transport.is_process().into(),
            table: Table::new(transport, capacity),
        }))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.table.retire_all();
    }
}

impl Bridged {
    pub(super) async fn send(
        &self,
        head: Parts,
        message: Option<&Message>,
    ) -> Result<Response<Body>, Refusal> {
        let method = head.method.clone();
        let caller = Caller::of(head)?;
        let session = Some(caller.header(SESSION_ID)).filter(|id| !id.is_empty());
        let answer = async {
            match (method, session, message) {
                (Method::POST, _, Some(message)) => self.post(&caller, session, message).await,
                (Method::GET, Some(id), _) => Ok(listen(self.resume(&caller, id).await?)),
                (Method::DELETE, Some(_), _) => {
                    let found = self.bridge.0.table.find(&self.wanted(&caller, session, ""));
                    found
                        .ok_or(Refusal::UnknownSession)?
                        .end("its session was ended");
                    Ok(reply::empty(StatusCode::OK))
                }
                _ => Err(Refusal::MethodNotAllowed("POST")),
            }
        };
        let outcome = tokio::time::timeout(self.response_timeout, answer).await;
        outcome.unwrap_or_else(|_| Err(super::timed_out(self.bridge.0.table.transport.name())))
    }

    async fn post(
        &self,
        caller: &Caller,
        session: Option<&str>,
        message: &Message,
    ) -> Result<Response<Body>, Refusal> {
        let unreadable = || Refusal::MalformedMessage("a key is not valid text".into());
        let request = Object::parse(message.as_bytes()).ok_or_else(unreadable)?;
        let version = caller.header("mcp-protocol-version");
        let is_modern = message
            .protocol_version()
            .is_some_and(|version| !LEGACY.contains(&version))
            || version == MODERN;
        if !is_modern
            && !version.is_empty()
            && !LEGACY.contains(&version)
            && request.method() != INITIALIZE
        {
            return Err(Refusal::BadRequest(
                "MCP-Protocol-Version names no known revision".into(),
            ));
        }
        let lease = match (is_modern, request.is_request(), session) {
            // Closing its stream is what cancels a call.
            (true, false, _) => return Ok(reply::empty(StatusCode::ACCEPTED)),
            (true, true, _) if request.method() == INITIALIZE => {
                return Ok(reply::json(
                    request.error(METHOD_NOT_FOUND, "Method not found"),
                    true,
                ));
            }
            (true, true, _) => {
                let Some(capabilities) = request
                    .get(CAPABILITIES)
                    .filter(|_| message.protocol_version().is_some())
                else {
                    let error = request.error(
                        INVALID_PARAMS,
                        "_meta needs protocolVersion and clientCapabilities.",
                    );
                    let mut response = reply::json(error, true);
                    *response.status_mut() = StatusCode::BAD_REQUEST;
                    return Ok(response);
                };
                self.shared(caller, Some(capabilities)).await?
            }
            (false, true, _) if request.method() == INITIALIZE => {
                return self.initialize(caller, request, message).await;
            }
            (false, true, Some(id)) => self.resume(caller, id).await?,
            // An answer is for the instance that asked, whatever has changed since.
            (false, false, Some(_)) => self
                .bridge
                .0
                .table
                .find(&self.wanted(caller, session, ""))
                .ok_or(Refusal::UnknownSession)?,
            (false, true, None) => self.shared(caller, None).await?,
            (false, false, None) => {
                match self.bridge.0.table.find(&self.wanted(caller, None, "")) {
                    Some(lease) => lease,
                    None => return Ok(reply::empty(StatusCode::ACCEPTED)),
                }
            }
        };
        let greeting = lease.greeted(self.response_timeout).await?;
        if !request.is_request() {
            match &*greeting {
                _ if request.method() == CANCELLED => lease.peer.cancel(request).await?,
                Greeting::Modern(_) => legacy_client::take(&lease, request).await?,
                _ if request.method() == INITIALIZED && lease.opening.confirms => {}
                _ => lease.peer.send(request).await?,
            }
            return Ok(reply::empty(StatusCode::ACCEPTED));
        }
        let envelope = request.result(&());
        let accept = caller.header("accept");
        let takes_events =
            accept.is_empty() || accept.contains("text/event-stream") || accept.contains("*/*");
        let messages =
            reply::messages(move |client| call(lease, greeting, request, is_modern, client));
        let messages = reply::beginning_within(self.response_timeout, messages);
        reply::respond(messages, envelope, takes_events, is_modern).await
    }

    async fn initialize(
        &self,
        caller: &Caller,
        request: Object,
        message: &Message,
    ) -> Result<Response<Body>, Refusal> {
        if message.as_bytes().len() > LARGEST_INTRODUCTION {
            return Err(Refusal::TooLarge(LARGEST_INTRODUCTION));
        }
        let id = random_secret().map_err(|_| Refusal::Misconfigured)?;
        let opening = Opening {
            initialize: request.clone(),
            probes: false,
            confirms: false,
        };
        let lease = self
            .start(&self.wanted(caller, Some(&id), ""), opening)
            .await?;
        let answer = match &*lease.greeted(self.response_timeout).await? {
            Greeting::Legacy(answer) => answer.clone(),
            Greeting::Modern(answer) => legacy_client::initialized(&request, answer),
            Greeting::Refused(error) => {
                lease.end("it refused `initialize`");
                return Ok(reply::json(error.clone(), false));
            }
        };
        let mut response = reply::json(answer, false);
        response.headers_mut().insert(
            SESSION_ID,
            HeaderValue::try_from(id).map_err(|_| Refusal::Misconfigured)?,
        );
        Ok(response)
    }

    async fn resume(&self, caller: &Caller, id: &str) -> Result<Lease, Refusal> {
        let lease = self
            .bridge
            .0
            .table
            .resume(&self.wanted(caller, Some(id), ""))?;
        lease.follow(caller, &self.gate);
        // A successor is not told `notifications/initialized` by its client.
        if lease.opening.confirms
            && matches!(
                *lease.greeted(self.response_timeout).await?,
                Greeting::Modern(_)
            )
        {
            legacy_client::begin(&lease).await?;
        }
        Ok(lease)
    }

    /// The instance for requests without a session. A modern client has `capabilities`, by which an earlier server
    /// decides once what it offers.
    async fn shared(
        &self,
        caller: &Caller,
        capabilities: Option<Object>,
    ) -> Result<Lease, Refusal> {
        let text = capabilities
            .as_ref()
            .and_then(|all| serde_json::to_string(all).ok())
            .unwrap_or_default();
        if text.len() > LARGEST_INTRODUCTION {
            return Err(Refusal::TooLarge(LARGEST_INTRODUCTION));
        }
        let wanted = self.wanted(caller, None, &text);
        let probes = &self.bridge.0.probes;
        let opening = Opening::own(
            &capabilities.unwrap_or_default(),
            !text.is_empty() && probes.load(Relaxed),
        );
        let lease = self.start(&wanted, opening.clone()).await?;
        if !lease.opening.probes || lease.greeted(self.response_timeout).await.is_ok() {
            return Ok(lease);
        }
        // Some servers exit on any first message but `initialize`.
        drop(lease);
        let lease = self
            .start(
                &wanted,
                Opening {
                    probes: false,
                    ..opening
                },
            )
            .await?;
        probes.store(
            !matches!(
                *lease.greeted(self.response_timeout).await?,
                Greeting::Legacy(_)
            ),
            Relaxed,
        );
        Ok(lease)
    }

    async fn start(&self, wanted: &Wanted<'_>, opening: Opening) -> Result<Lease, Refusal> {
        let lease = self.bridge.0.table.find_or_start(wanted, opening).await?;
        lease.follow(wanted.caller, &self.gate);
        Ok(lease)
    }

    fn wanted<'a>(
        &self,
        caller: &'a Caller,
        session: Option<&'a str>,
        capabilities: &str,
    ) -> Wanted<'a> {
        let token = caller
            .upstream_token
            .as_ref()
            .filter(|_| self.bridge.0.table.transport.is_process());
        let fingerprint = Fingerprint {
            caller: digest(caller.variables().flat_map(|(name, value)| [name, value])),
            upstream_token: digest(token.map(|token| token.expose())),
            capabilities: (!capabilities.is_empty()).then(|| digest([capabilities])),
        };
        Wanted {
            caller,
            session,
            fingerprint,
        }
    }
}

fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> [u8; 32] {
    let mut digest = Context::new(&SHA256);
    parts
        .into_iter()
        .flat_map(|part| [part, "\0"])
        .for_each(|part| digest.update(part.as_bytes()));
    digest.finish().as_ref().try_into().unwrap_or_default()
}

async fn call(
    mut lease: Lease,
    greeting: Arc<Greeting>,
    request: Object,
    is_modern: bool,
    client: ToClient,
) -> Result<(), Refusal> {
    match (&*greeting, is_modern) {
        (Greeting::Refused(_), _) => {
            lease.end("it refused `initialize`");
            Err(Refusal::UpstreamInvalid)
        }
        (Greeting::Legacy(greeting), true) => {
            modern_client::call(lease, greeting, request, &client).await
        }
        (Greeting::Modern(_), false) => legacy_client::call(&lease, request, &client).await,
        _ => {
            let role = if request.method() == LISTEN {
                Role::Quiet
            } else {
                Role::Running
            };
            let mut call = lease.peer.call(request, role).await?;
            call.cancels = is_modern;
            if role == Role::Quiet {
                lease.only_listen();
            }
            client.relay(call).await
        }
    }
}

fn listen(mut lease: Lease) -> Response<Body> {
    let mut news = lease.peer.listen();
    lease.only_listen();
    let messages = reply::messages(move |client| async move {
        let _lease = lease;
        while let Some(message) = news.recv().await {
            client.send(message).await?;
        }
        Ok(())
    });
    reply::events(messages, Object::default())
}
