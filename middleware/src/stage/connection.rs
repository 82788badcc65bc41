//! What the layers remember about a client's connection from one request to the next.

use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderValue;
use parking_lot::Mutex;

use crate::identity::principal::Principal;
use crate::identity::token::Token;

/// A longer token is not remembered, so that an idle connection stays small.
const LONGEST_REMEMBERED: usize = 8 << 10;

/// One client's connection. A server makes one for each connection that it accepts, and puts a
/// clone of the `Arc` in the extensions of each request. It takes the place of a
/// [`PeerAddress`](crate::PeerAddress).
///
/// The connection remembers its last valid token and session id, so that a request which repeats
/// them costs a comparison and no hash. Every request's token is still checked for expiry,
/// revocation and blocks.
#[derive(Debug)]
pub struct ClientConnection {
    pub(crate) peer: IpAddr,
    pub(crate) peer_text: String,
    token: Mutex<Option<Arc<Token>>>,
    pub(crate) session: Mutex<Option<OpenedSession>>,
}

/// A session id whose MAC has been checked.
#[derive(Debug)]
pub(crate) struct OpenedSession {
    /// The route of the session layer that checked the id. It is compared by pointer, which also
    /// identifies that layer's key.
    pub route: Arc<str>,
    pub caller: Principal,
    /// The id as the client sent it.
    pub sealed: HeaderValue,
    /// The id as the service knows it.
    pub own: HeaderValue,
}

impl ClientConnection {
    /// Creates the state for a connection from the address `peer`.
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

    /// Returns the address at the other end of the connection.
    pub fn peer(&self) -> IpAddr {
        self.peer
    }

    /// Returns the remembered token, if it has this `text` and was sent for the client at
    /// `address`.
    pub(crate) fn recall_token(&self, text: &[u8], address: Option<IpAddr>) -> Option<Arc<Token>> {
        let token = self.token.lock().clone()?;
        token.is(text, address).then_some(token)
    }

    /// Remembers `token`, which has just been accepted, in place of the previous one.
    pub(crate) fn remember_token(&self, token: &Arc<Token>) {
        let is_short = token.expose().len() <= LONGEST_REMEMBERED;
        *self.token.lock() = is_short.then(|| Arc::clone(token));
    }
}
