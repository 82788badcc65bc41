//! Running stages for a proxy, which wants bytes to send on and no extensions.

use crate::identity::principal::Principal;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response};
use parking_lot::Mutex;

use super::{AnyStage, Call, Inner, Next, StageResult};
use crate::base::body::Body;
use crate::base::work::Offloadable;
use crate::identity::token::Token;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;

/// An idle connection keeps no more than this.
const LONGEST_REMEMBERED: usize = 8 << 10;

/// One client's connection. It remembers its last good token and session id, so that repeating either costs a comparison and no hash.
/// Every request's token is judged all the same.
#[derive(Debug)]
pub struct ClientConnection {
    pub(crate) peer: IpAddr,
    pub(crate) peer_text: String,
    pub(crate) token: Mutex<Option<Arc<Token>>>,
    pub(crate) session: Mutex<Option<OpenedSession>>,
}

/// A session id whose MAC has been checked.
#[derive(Debug)]
pub(crate) struct OpenedSession {
    /// That of the layer which checked it. No other layer has this very allocation, or another key with it.
    pub route: Arc<str>,
    pub caller: Principal,
    pub sealed: HeaderValue,
    pub own: HeaderValue,
}

/// A request that has passed a gate.
#[derive(Debug)]
#[non_exhaustive]
pub struct Admitted {
    /// Without any header that could pass for the stamp, and with its whole body.
    pub request: Request<Body>,
    /// The stamp as HTTP/1.1 header lines, each with its CRLF.
    pub stamp: String,
    /// `None` for a GET or DELETE.
    pub message: Option<Message>,
    /// What the policy decided, if it was asked.
    pub decision: Option<Decision>,
}

impl ClientConnection {
    /// For a connection from `peer`.
    pub fn new(peer: IpAddr) -> Arc<Self> {
        // A listener on `[::]` sees IPv4 peers as `::ffff:a.b.c.d`.
        let peer = peer.to_canonical();
        Arc::new(Self {
            peer,
            peer_text: peer.to_string(),
            token: Mutex::default(),
            session: Mutex::default(),
        })
    }

    /// The address at its other end.
    pub fn peer(&self) -> IpAddr {
        self.peer
    }

    pub(crate) fn remember(&self, token: &Arc<Token>) {
        *self.token.lock() =
            (token.expose().len() <= LONGEST_REMEMBERED).then(|| Arc::clone(token));
    }
}

pub(crate) fn forward<F>(
    stages: Arc<[AnyStage]>,
    request: Request<Body>,
    connection: Arc<ClientConnection>,
    send: impl FnOnce(Admitted) -> F + Send + 'static,
) -> Offloadable<Response<Body>>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let mut call = Call::new(request);
    let mut inner = Sender(Some(send));
    call.connection = Some(connection);
    Offloadable::new(async move {
        let outcome = Next {
            stages: &stages,
            inner: &mut inner,
        }
        .run(&mut call)
        .await;
        call.respond(outcome)
    })
}

struct Sender<S>(Option<S>);

impl<S, F> Inner for Sender<S>
where
    S: FnOnce(Admitted) -> F + Send,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    fn call(&mut self, call: &mut Call) -> BoxFuture<'_, StageResult> {
        let Some(send) = self.0.take() else {
            return Box::pin(async { Err(Refusal::Misconfigured) });
        };
        let request = std::mem::take(&mut call.request);
        let stamp = std::mem::take(&mut call.stamp);
        Box::pin(
            send(Admitted {
                request,
                stamp,
                message: call.message.clone(),
                decision: call.decision.clone(),
            })
            .map(Ok),
        )
    }
}
