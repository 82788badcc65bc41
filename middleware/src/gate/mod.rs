//! The gate, which is all of the layers as one, in the right order.

mod builder;
mod caller_budget;
mod delegate;
mod forward;
mod paths;
mod stack;
#[cfg(test)]
mod tests;
mod whoami;

use std::fmt;
use std::sync::Arc;

use tower::Layer;

pub use builder::GateBuilder;
pub use caller_budget::{BufferPermit, CallerBudget};
pub use forward::Admitted;

use self::paths::Paths;
use crate::identity::Identity;
use crate::identity::source::Sources;
use crate::identity::token::Token;
use crate::layers::approvals::Approvals;
use crate::layers::authenticate::watch::{CredentialWatch, RouteAuth, RouteState};
use crate::layers::metadata::MetadataLayer;
use crate::layers::session::SessionKey;
use crate::mcp::refusal::Refusal;
use crate::stage::order::LayerSet;
use crate::stage::{AnyStage, Guarded};

/// A tower layer that puts every check of this crate around one MCP endpoint. Clones share their
/// state. The [crate's documentation](crate) has an example.
///
/// Besides the endpoint, a gate answers `<endpoint>/whoami` and the OAuth metadata path. Any other
/// path that reaches it is 404, so mount it around the MCP service and not around routes of another
/// kind.
#[derive(Clone)]
pub struct Gate {
    stages: Arc<[AnyStage]>,
    layers: LayerSet,
    paths: Arc<Paths>,
    metadata: MetadataLayer,
    session_key: SessionKey,
    pub(crate) auth: Arc<RouteAuth>,
    has_tool_lock: bool,
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    pub(crate) optional_scopes: Arc<[String]>,
    #[cfg(feature = "sign-in")]
    pub(crate) connector: Option<crate::connections::Connector>,
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    pub(crate) approvals: Option<Approvals>,
}

impl Gate {
    /// Starts a gate for the endpoint that clients call at `url`, with credentials from `sources`.
    pub fn builder(url: &str, sources: impl Into<Sources>) -> GateBuilder {
        GateBuilder::new(url, sources.into())
    }

    /// Returns whether this gate answers requests for `path`. A server with several gates routes by
    /// it.
    pub fn serves(&self, path: &str) -> bool {
        self.paths.serves(path) || self.metadata.serves(path)
    }

    /// Verifies `token` and admits its holder, for a transport other than HTTP. The caller is not
    /// bound to a node of the graph, and no policy is asked.
    ///
    /// # Errors
    ///
    /// Returns the refusal that a request with this token would get.
    pub async fn authenticate(&self, token: &str) -> Result<Identity, Refusal> {
        self.auth
            .authenticator
            .authenticate(&self.parse(token)?, &mut None)
            .await
    }

    /// Verifies `token` and admits its holder, and returns a watch that tells when they lose
    /// access. Use it for work that goes on running outside an HTTP request.
    ///
    /// # Errors
    ///
    /// Returns the refusal that a request with this token would get.
    pub async fn watch(&self, token: &str) -> Result<CredentialWatch, Refusal> {
        let token = self.parse(token)?;
        let identity = self
            .auth
            .authenticator
            .authenticate(&token, &mut None)
            .await?;
        Ok(CredentialWatch::new(
            Arc::clone(&self.auth),
            Arc::new(token),
            identity,
            false,
        ))
    }

    /// Makes `successor` judge this gate's running calls and open streams from now on, as after a
    /// reload.
    ///
    /// A call or stream ends if `successor` refuses its caller or its message. With `None`, all of
    /// them end. If the policy differs, listening clients are told that their lists have changed.
    pub fn hand_over(&self, successor: Option<&Gate>) {
        match successor {
            // A chain of successors must have no cycle, so it may lead neither to this gate nor to
            // a retired one.
            Some(next) if Arc::ptr_eq(&self.auth, &next.auth) => {}
            Some(next) if !next.auth.is_retired() => {
                next.session_key.take_over(&self.session_key);
                self.auth
                    .set_state(RouteState::Replaced(Arc::clone(&next.auth)));
            }
            _ => self.auth.set_state(RouteState::Removed),
        }
    }

    /// Ends the streams that only listen and lets running calls finish, as before a shutdown.
    pub fn drain(&self) {
        self.auth.set_state(RouteState::Draining);
    }

    fn parse(&self, token: &str) -> Result<Token, Refusal> {
        let scheduler = self.auth.limits.shared_scheduler();
        Ok(Token::parse(token.as_bytes())?.sent_from(None, scheduler))
    }
}

impl<S> Layer<S> for Gate {
    type Service = Guarded<S>;

    fn layer(&self, inner: S) -> Guarded<S> {
        Guarded::new(Arc::clone(&self.stages), self.layers, inner)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("paths", &self.paths)
            .finish_non_exhaustive()
    }
}
