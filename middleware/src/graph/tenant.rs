//! The caller's context, which is the same on every transport.

use std::sync::Arc;

use rusqlite::Connection;

use super::error::InternalResult;
use super::{Error, rows};
use crate::identity::principal::ProviderAccount;
use crate::identity::{Identity, stdio};

/// The caller, as the graph and a service's own storage need to know them.
///
/// It comes from a request's [`Identity`], or from [`BindLayer::bind_stdio`](super::BindLayer::bind_stdio),
/// and from nowhere else. A function that takes one cannot be told by an argument who is calling.
#[derive(Clone, Debug)]
pub struct Tenant(Transport);

#[derive(Clone, Debug)]
enum Transport {
    Http(Identity),
    Stdio(Arc<stdio::Caller>, Option<Arc<str>>),
}

/// A tenant with a node, whose id is `@<user id>`.
pub(super) struct BoundTenant(String);

impl Tenant {
    /// Returns the id to tag every write with and to filter every read by. `None` means
    /// single-tenant mode, in which nothing is tagged or filtered. It arises only for an unresolved
    /// caller on stdio.
    pub fn user_id(&self) -> Option<&str> {
        match &self.0 {
            Transport::Http(identity) => Some(identity.user_id()),
            Transport::Stdio(caller, _) => caller.user_id(),
        }
    }

    /// Returns a name to show to people. Do not base a decision on it.
    pub fn display_name(&self) -> Option<&str> {
        match &self.0 {
            Transport::Http(identity) => Some(identity.display_name()),
            Transport::Stdio(caller, _) => caller.display_name(),
        }
    }

    /// Returns the id of the caller's node, such as `@ada`. Without one, the mailbox and
    /// permissions fail with [`Error::Unbound`].
    pub fn node_id(&self) -> Option<&str> {
        match &self.0 {
            Transport::Http(identity) => identity.node_id(),
            Transport::Stdio(_, node) => node.as_deref(),
        }
    }

    /// Returns the kind of the caller's credential, as [`Identity::source`] or
    /// [`stdio::Caller::source`] gives it.
    pub fn source(&self) -> &'static str {
        match &self.0 {
            Transport::Http(identity) => identity.source(),
            Transport::Stdio(caller, _) => caller.source(),
        }
    }

    /// Returns the caller's account at GitLab or GitHub, if their token came from there.
    pub fn provider(&self) -> Option<&ProviderAccount> {
        self.identity()?.provider()
    }

    pub(super) fn on_stdio(caller: stdio::Caller, node: Option<Arc<str>>) -> Self {
        Self(Transport::Stdio(Arc::new(caller), node))
    }

    pub(super) fn identity(&self) -> Option<&Identity> {
        match &self.0 {
            Transport::Http(identity) => Some(identity),
            Transport::Stdio(..) => None,
        }
    }

    /// Returns proof that the caller has a node, or fails if they have none.
    pub(super) fn bound(&self) -> Result<BoundTenant, Error> {
        self.node_id()
            .map(|node| BoundTenant(node.to_owned()))
            .ok_or(Error::Unbound)
    }
}

impl From<Identity> for Tenant {
    fn from(identity: Identity) -> Self {
        Self(Transport::Http(identity))
    }
}

impl BoundTenant {
    pub fn node(&self) -> &str {
        &self.0
    }

    pub fn user(&self) -> &str {
        &self.0[1..]
    }

    /// Checks, before a write, that the node still exists. A migration may have deleted it since
    /// the caller was bound.
    pub fn require(&self, db: &Connection) -> InternalResult<()> {
        if rows::is_identity(db, self.node())? {
            Ok(())
        } else {
            Err(Error::Unbound.into())
        }
    }
}
