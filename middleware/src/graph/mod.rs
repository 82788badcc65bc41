//! Identity nodes, permissions between tenants and a mailbox, in a SQLite file that Memory Core can open too.
//!
//! A [`BindLayer`] ties each verified caller to the node `@<user id>`. A handler turns the request's
//! [`Identity`](crate::Identity) into a [`Tenant`], and everything that a [`Graph`] does for a tenant takes
//! one. There is no way to make a `Tenant` from a tool's arguments.
//!
//! ```no_run
//! use seatgate::graph::{BindLayer, Tenant, Draft, Error, Graph, ReplyPolicy, Scope};
//! use seatgate::{Gate, Identity, Sources};
//!
//! fn mount(sources: Sources) -> Result<(Gate, Graph), Box<dyn std::error::Error>> {
//!     let graph = Graph::open("graph.sqlite")?.reply_policy(ReplyPolicy::Blocked.unless_overridden()?);
//!     let bind = BindLayer::new(&graph).auto_provision(["gitlab"]);
//!     Ok((Gate::builder("https://mcp.example.com/mcp", sources).graph(bind)?.build()?, graph))
//! }
//!
//! async fn delegate(graph: &Graph, identity: Identity) -> Result<(), Error> {
//!     let caller = Tenant::from(identity);
//!     graph.grant(&caller, "@bob", Scope::CanReadInboxOf).await?;
//!     graph.send(&caller, Draft::new("@bob", "Cover", "My inbox is open to you.")).await?;
//!     Ok(())
//! }
//! ```

mod bind;
mod error;
mod listing;
mod mailbox;
mod migrate;
mod operator;
mod page;
mod permission;
mod provision;
mod recipient;
mod rows;
mod rules;
mod schema;
mod seed;
mod store;
mod tenant;
#[cfg(test)]
mod tests;
mod user_pins;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

pub use bind::BindLayer;
pub use error::Error;
pub use listing::{Folder, MailQuery};
pub use mailbox::{Draft, Mail};
pub use migrate::{Change, Migration};
pub use operator::{IdentityNode, Pin};
pub use page::{Page, Paged};
pub use permission::{Grant, Scope};
pub use recipient::normalize_target;
pub use rules::ReplyPolicy;
pub use seed::{Seed, Seeded};
pub use tenant::Tenant;

use self::bind::Bindings;
use self::store::Database;

/// An open identity graph. Clones share its connections and what it remembers about callers.
///
/// Its `async` methods run SQLite on tokio's blocking threads. Several processes may have the file open.
#[derive(Clone)]
pub struct Graph {
    store: Arc<Database>,
    bindings: Bindings,
    policy: ReplyPolicy,
}

impl Graph {
    /// Opens the graph at `path`, which is created with mode 0600 if there is none. This blocks, so
    /// call it at start.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, is not a graph, or has a newer schema. The file is then
    /// left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Database::open(path.as_ref()).map(Self::new)
    }

    /// Opens the graph at `path` for reading only. A missing file counts as an empty graph. Binding
    /// a caller gives the usual verdict but records nothing, and every other write fails.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, is not a graph, or has a newer schema.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, Error> {
        Database::open_read_only(path.as_ref()).map(Self::new)
    }

    /// Sets who may send a direct message to someone who has not asked for it. By default anyone
    /// may.
    #[must_use]
    pub fn reply_policy(self, policy: ReplyPolicy) -> Self {
        Self { policy, ..self }
    }

    fn new(store: Database) -> Self {
        Self {
            store: Arc::new(store),
            bindings: Bindings::default(),
            policy: ReplyPolicy::default(),
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
