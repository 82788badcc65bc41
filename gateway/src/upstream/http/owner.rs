//! Whose requests an upstream connection may carry.
//!
//! A backend can leave a request's body unread or answer twice. Those bytes then turn up in the
//! next exchange on the same connection, and HTTP/1.1 gives no way to tell. So by default a
//! connection serves one caller for its whole life.

use std::hash::{Hash, Hasher};

use http::Request;
use seatgate::Identity;

/// The key under which a route keeps an idle connection. Only a request with an equal owner gets
/// that connection.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Owner {
    /// Any caller of a route with `share_connections`.
    Everyone,
    /// The holder of the local bearer token, when that has no user.
    Anonymous,
    /// One verified caller.
    Caller(SameRights),
}

impl Owner {
    /// Returns the caller of `request`, or `None` if that cannot be told. Such a request gets a
    /// connection of its own.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        if let Some(identity) = request.extensions().get::<Identity>() {
            return Some(Self::Caller(SameRights(identity.clone())));
        }
        if request.headers().contains_key("x-auth-user") {
            return None;
        }
        Some(Self::Anonymous)
    }

    /// Returns whether this is an agent, of which one user can make any number.
    pub fn is_agent(&self) -> bool {
        matches!(self, Self::Caller(SameRights(caller)) if caller.actor().is_some())
    }

    /// Returns whether both are one user, or agents of one user.
    pub fn has_user_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Caller(SameRights(this)), Self::Caller(SameRights(other))) => {
                this.user_id() == other.user_id()
            }
            _ => false,
        }
    }
}

/// An identity that equals another of the same subject, client, actor, scopes and groups.
///
/// A refreshed token keeps its connections. A person's narrower token must not get the late reply
/// to a call that was made with a wider one, so it counts as another caller.
#[derive(Clone)]
pub(super) struct SameRights(Identity);

impl PartialEq for SameRights {
    fn eq(&self, Self(other): &Self) -> bool {
        let Self(this) = self;
        this.subject() == other.subject()
            && this.issuer() == other.issuer()
            && this.source_name() == other.source_name()
            && this.user_id() == other.user_id()
            && this.client() == other.client()
            && this.actor() == other.actor()
            && this.scopes() == other.scopes()
            && this.groups() == other.groups()
    }
}

impl Eq for SameRights {}

impl Hash for SameRights {
    /// Leaves out the scopes and groups, which can be long and rarely differ for one subject and
    /// client.
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.subject().hash(state);
        self.0.client().hash(state);
        self.0.actor_id().hash(state);
    }
}
