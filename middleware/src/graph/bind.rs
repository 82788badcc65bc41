//! The stage that ties a verified caller to their node, from memory whenever it can.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use super::provision::{BindRequest, BindState};
use super::{Error, Graph, Tenant};
use crate::identity::{Identity, stdio};
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// How soon a caller who has no node, or was refused one, notices that the operator has acted.
const RECHECK: Duration = Duration::from_secs(1);
const REMEMBERED_BYTES: u64 = 32 << 20;
const ENTRY_OVERHEAD: usize = 256;

/// Binds each caller to the node `@<user id>`, which then shows in [`Identity::node_id`]. Mount it inside a
/// credential layer, or give it to [`GateBuilder::graph`](crate::GateBuilder::graph).
///
/// A caller without a node passes unbound. A node is pinned to the first issuer and subject that binds to
/// it, and anyone else with that user id is refused. Once bound, a caller costs no disk access.
#[derive(Clone, Debug)]
#[must_use]
pub struct BindLayer {
    graph: Graph,
    pub(crate) provisioned: Vec<String>,
    shared_names: bool,
}

impl BindLayer {
    /// Makes a layer that binds callers to the nodes that `graph` has, and creates none.
    pub fn new(graph: &Graph) -> Self {
        Self {
            graph: graph.clone(),
            provisioned: Vec::new(),
            shared_names: false,
        }
    }

    /// Creates the missing node of a caller from one of these sources. They are named as in
    /// [`Source::new`](crate::Source::new), or on stdio `env-var` and `gh-cli`.
    pub fn auto_provision(mut self, sources: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.provisioned.extend(sources.into_iter().map(Into::into));
        self
    }

    /// Lets a node have one subject at each issuer. A gate takes this from its [`Sources`](crate::Sources).
    pub fn shared_names(self, shared_names: bool) -> Self {
        Self {
            shared_names,
            ..self
        }
    }

    /// Binds the one caller of a stdio server to their node, as the layer binds the caller of a
    /// request.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Collision`] if the node is not an identity, with [`Error::Invalid`] if
    /// the user id cannot have a node, and with [`Error::Unavailable`] if the file is busy or
    /// failing.
    pub async fn bind_stdio(&self, caller: stdio::Caller) -> Result<Tenant, Error> {
        let may_provision = self.provisions(caller.source());
        let node = self
            .look_up(Tenant::on_stdio(caller.clone(), None), may_provision)
            .await?;
        Ok(Tenant::on_stdio(caller, node))
    }

    /// Returns the id of the caller's node, or `None` if they have none. The verdict is cached.
    pub(super) async fn bind(&self, identity: &Identity) -> Result<Option<Arc<str>>, Refusal> {
        let may_provision = self.provisions(identity.source_name());
        // No UTF-8 text holds the byte 0xFF, so no two callers share a key.
        let key = [
            identity.user_id().as_bytes(),
            identity.issuer().as_bytes(),
            identity.subject().as_bytes(),
            &[may_provision.into(), self.shared_names.into()],
        ]
        .join(&0xFF);
        let known = &self.graph.bindings.0;
        if let Some(binding) = known.get(&key)
            && binding.is_current()
        {
            return binding.verdict;
        }
        let verdict = self
            .look_up(identity.clone().into(), may_provision)
            .await
            .map_err(refusal);
        if verdict != Err(Refusal::StoreUnavailable) {
            known.insert(
                key,
                Binding {
                    verdict: verdict.clone(),
                    since: Instant::now(),
                },
            );
        }
        verdict
    }

    /// Finds the caller's node in the file, and writes the node and its pin if they are new.
    async fn look_up(
        &self,
        tenant: Tenant,
        may_provision: bool,
    ) -> Result<Option<Arc<str>>, Error> {
        let Some(node) = tenant.user_id().map(|user| format!("@{user}")) else {
            return Ok(None);
        };
        let store = &self.graph.store;
        let id = Arc::from(node.as_str());
        let claim = BindRequest {
            tenant,
            node,
            may_provision,
            shared_names: self.shared_names,
        };
        let for_reading = claim.clone();
        let mut state = store.read(move |db| for_reading.judge(db)).await?;
        if state == BindState::Unrecorded && !store.is_read_only() {
            state = store.write(move |db| claim.record(db)).await?;
        }
        if state == BindState::Unbound {
            return Ok(None);
        }
        Ok(Some(id))
    }

    fn provisions(&self, source: &str) -> bool {
        self.provisioned.iter().any(|name| name == source)
    }
}

stage_layer!(BindLayer, Bind);

impl Stage for BindLayer {
    const NAME: &'static str = "bind";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let identity = call.verified_identity()?;
        if !identity.is_anonymous()
            && let Some(node) = self.bind(identity).await?
            && let Some(identity) = &mut call.identity
        {
            identity.bind(node);
        }
        next.run(call).await
    }
}

/// The verdicts on recent callers.
#[derive(Clone)]
pub(super) struct Bindings(Arc<Cache<Vec<u8>, Binding, BySize>>);

#[derive(Clone)]
struct Binding {
    verdict: Result<Option<Arc<str>>, Refusal>,
    since: Instant,
}

impl Bindings {
    pub fn forget(&self) {
        self.0.clear();
    }
}

impl Default for Bindings {
    fn default() -> Self {
        let most_entries = REMEMBERED_BYTES as usize / ENTRY_OVERHEAD;
        Self(Arc::new(Cache::with_weighter(
            most_entries,
            REMEMBERED_BYTES,
            BySize,
        )))
    }
}

/// Weighs a cached binding by the memory that it takes.
#[derive(Clone)]
struct BySize;

impl Weighter<Vec<u8>, Binding> for BySize {
    fn weight(&self, key: &Vec<u8>, _: &Binding) -> u64 {
        (key.len() + ENTRY_OVERHEAD) as u64
    }
}

impl Binding {
    /// Whether the verdict may still be used. A successful binding lasts, and any other verdict expires.
    fn is_current(&self) -> bool {
        matches!(self.verdict, Ok(Some(_))) || self.since.elapsed() < RECHECK
    }
}

/// Logs why binding failed, and returns the refusal for the caller.
fn refusal(error: Error) -> Refusal {
    match error {
        Error::Collision(cause) => {
            let fix = "rename the account; or, to hand it the id and its data, run `seatgate identity unpin`";
            tracing::warn!(fix, "a user id is taken: {cause}");
            Refusal::IdentityCollision
        }
        Error::Invalid(cause) => {
            let fix = "rename the account, or give its source a user_prefix";
            tracing::info!(fix, "a user id is unusable: {cause}");
            Refusal::UnusableIdentity
        }
        error => {
            tracing::error!(
                fix = "check the file and its disk with `seatgate doctor`",
                "{error}"
            );
            Refusal::StoreUnavailable
        }
    }
}
