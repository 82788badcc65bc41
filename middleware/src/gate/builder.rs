//! The builder that collects a gate's settings.
use std::sync::Arc;
use std::time::Duration;

use super::{Gate, stack};
use crate::base::error::ConfigError;
#[cfg(feature = "graph")]
use crate::graph::BindLayer;
use crate::identity::groups::ForwardGroups;
use crate::identity::names::Profile;
use crate::identity::presence::Presence;
use crate::identity::source::Sources;
use crate::layers::approvals::Approvals;
#[cfg(feature = "assertion")]
use crate::layers::assertion::AssertionLayer;
use crate::layers::audit::AuditLayer;
use crate::layers::authenticate::watch::{DEFAULT_GRACE, DEFAULT_KEEP_ALIVE};
use crate::layers::guard::AntiSpoofLayer;
use crate::layers::lease::SingleSessionLayer;
#[cfg(feature = "rate-limit")]
use crate::layers::rate_limit::RateLimitLayer;
use crate::layers::session::SessionKey;
use crate::layers::stamp::TrustedProxies;
use crate::layers::step::{Step, StepStage};
use crate::layers::tenancy::Tenants;
use crate::layers::tool_lock::ToolLockLayer;
use crate::mcp::limits::Limits;
use crate::policy::Policy;
use crate::policy::policies::Policies;
use crate::stage::AnyStage;

/// The settings of a [`Gate`], from [`Gate::builder`]. Most of them are checked by
/// [`build`](Self::build).
#[must_use]
pub struct GateBuilder {
    pub(super) url: String,
    pub(super) sources: Sources,
    pub(super) path: Option<String>,
    pub(super) hosts: Vec<String>,
    pub(super) origins: Vec<String>,
    pub(super) proxies: TrustedProxies,
    pub(super) token_headers: Vec<String>,
    pub(super) groups: ForwardGroups,
    pub(super) keep_alive: Duration,
    pub(super) audiences: Option<Vec<String>>,
    pub(super) required_scopes: Vec<String>,
    pub(super) optional_scopes: Vec<String>,
    pub(super) advertised_scopes: Option<Vec<String>>,
    pub(super) implied_scopes: Vec<(String, Vec<String>)>,
    pub(super) profile: Option<Profile>,
    pub(super) tenants: Option<Tenants>,
    pub(super) trusted_tools: Vec<String>,
    pub(super) limits: Limits,
    pub(super) guard: AntiSpoofLayer,
    pub(super) session_key: Option<SessionKey>,
    pub(super) grace: Duration,
    pub(super) policies: Policies,
    pub(super) tool_lock: Option<ToolLockLayer>,
    pub(super) approvals: Option<Approvals>,
    pub(super) audit: Option<AnyStage>,
    pub(super) presence: Option<Presence>,
    pub(super) other_routes: Vec<String>,
    pub(super) bind: Option<AnyStage>,
    pub(super) lease: Option<AnyStage>,
    pub(super) steps: Vec<AnyStage>,
    #[cfg(feature = "sign-in")]
    pub(super) connector: Option<crate::connections::Connector>,
    pub(super) rate_limit: Option<AnyStage>,
    #[cfg(feature = "assertion")]
    pub(super) assertion: Option<AssertionLayer>,
    /// The assertion's public keys, as JSON.
    pub(super) public_keys: Option<String>,
}

impl GateBuilder {
    /// Sets the endpoint's path as requests reach the gate, if a proxy or router strips a prefix
    /// from the URL's path.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Adds names that a request's `Host` may have. The URL's host and loopback names are always
    /// allowed.
    pub fn allowed_hosts(mut self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.hosts.extend(strings(hosts));
        self
    }

    /// Adds origins whose web pages may call the endpoint. The URL's own origin is always allowed.
    pub fn allowed_origins(mut self, origins: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.origins.extend(strings(origins));
        self
    }

    /// Adds headers that may carry the token in place of `Authorization`. The service never gets
    /// them.
    pub fn token_headers(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.token_headers.extend(strings(names));
        self
    }

    /// Tells the service only the groups that match `globs`, however many those are. By default the
    /// stamp and the assertion hold as many groups as fit in 4 KiB. Policies always see all groups.
    pub fn forward_groups(mut self, globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.groups = ForwardGroups::matching(globs);
        self
    }

    /// Sets how long an event stream may be silent before it gets a comment, so that no proxy
    /// closes it. The default is 15 seconds, and zero sends no comments.
    pub fn keep_alive(mut self, interval: Duration) -> Self {
        self.keep_alive = interval;
        self
    }

    /// Sets the audiences of which an OAuth token must name one. The default is the gate's URL.
    pub fn audiences(mut self, audiences: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.audiences = Some(strings(audiences));
        self
    }

    /// Adds scopes that every OAuth token must hold.
    pub fn required_scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.required_scopes.extend(strings(scopes));
        self
    }

    /// Adds scopes that a client can get by signing in, beside the required ones. List those that a
    /// policy asks for.
    pub fn optional_scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.optional_scopes.extend(strings(scopes));
        self
    }

    /// Sets the scopes that clients are told to request. The default is the required scopes. Set
    /// this if a provider spells a scope differently in requests and in tokens, as Entra ID does.
    pub fn advertised_scopes(
        mut self,
        scopes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.advertised_scopes = Some(strings(scopes));
        self
    }

    /// Counts a token with `scope` as holding `implied` too, and whatever those imply.
    pub fn scope_implies(
        mut self,
        scope: impl Into<String>,
        implied: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.implied_scopes.push((scope.into(), strings(implied)));
        self
    }

    /// Follows a backend's naming rules, adds its headers, and keeps its [`tenants`](Self::tenants)
    /// apart.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = Some(profile);
        self
    }

    /// Sets the limits on request bodies, buffered bytes and open requests. Gates that get clones
    /// of one [`Limits`] share their budgets.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Replaces the default anti-spoof guard.
    pub fn guard(mut self, guard: AntiSpoofLayer) -> Self {
        self.guard = guard;
        self
    }

    /// Sets the key that ties sessions, streams and tasks to their owner. The default is a random
    /// key, with which they last only as long as this gate.
    pub fn session_key(mut self, key: SessionKey) -> Self {
        self.session_key = Some(key);
        self
    }

    /// Sets how long a running call outlives its token's expiry or its source's outage. The default
    /// is 5 minutes, and the most is a day.
    pub fn expiry_grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Takes the client's address, scheme, host and port from the headers of these proxies.
    /// Requests need a [`PeerAddress`](crate::PeerAddress).
    pub fn trusted_proxies(mut self, proxies: TrustedProxies) -> Self {
        self.proxies = proxies;
        self
    }

    /// Sets whether the callers of the [`profile`](Self::profile)'s backend are kept apart. By
    /// default they are.
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.tenants = Some(tenants);
        self
    }

    /// Lets calls of `tools` through unchanged, even if the [`profile`](Self::profile) does not
    /// know them or they cross tenants.
    pub fn trust_tools(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.trusted_tools.extend(strings(tools));
        self
    }

    /// Lets callers do and see only what `policy` allows. Without a policy, everything is allowed.
    pub fn policy(mut self, policy: impl Policy) -> Self {
        self.policies = Policies::of(policy);
        self
    }

    /// Holds the service to the tools in the layer's lock.
    ///
    /// The layer may call the service twice for one request, so the gate must be mounted as a layer.
    /// [`Gate::forward`] answers 500.
    pub fn tool_lock(mut self, layer: ToolLockLayer) -> Self {
        self.tool_lock = Some(layer);
        self
    }

    /// Lets calls wait in `approvals` when the policy asks for that. Without this, they are refused.
    /// With sign-in, people decide on the account page. Give all gates the same store.
    pub fn approvals(mut self, approvals: Approvals) -> Self {
        self.approvals = Some(approvals);
        self
    }

    /// Adds a check of your own, after the policy and before the rate limits. Steps run in the
    /// order given.
    pub fn step(mut self, step: impl Step) -> Self {
        self.steps.push(Arc::new(StepStage(step)));
        self
    }

    /// Adds the `stage` that lends the credentials of `connector`, whose pages sign-in then serves.
    #[cfg(feature = "sign-in")]
    pub(crate) fn with_connector(
        mut self,
        connector: crate::connections::Connector,
        stage: AnyStage,
    ) -> Self {
        self.connector = Some(connector);
        self.steps.push(stage);
        self
    }

    /// Limits how often each caller may call.
    #[cfg(feature = "rate-limit")]
    pub fn rate_limits(mut self, limits: RateLimitLayer) -> Self {
        self.rate_limit = Some(Arc::new(limits));
        self
    }

    /// Allows each seat one live session.
    pub fn single_session(mut self, layer: SingleSessionLayer) -> Self {
        self.lease = Some(Arc::new(layer));
        self
    }

    /// Binds every admitted caller to their node in an identity graph.
    ///
    /// # Errors
    ///
    /// Fails if the layer creates nodes for a source that the gate does not have.
    #[cfg(feature = "graph")]
    pub fn graph(mut self, layer: BindLayer) -> Result<Self, ConfigError> {
        for name in &layer.provisioned {
            self.sources.check_known("auto_provision", name)?;
        }
        self.bind = Some(Arc::new(layer.shared_names(self.sources.shared_names)));
        Ok(self)
    }

    /// Signs the identity for the service, and publishes the keys at
    /// `/.well-known/seatgate/jwks.json`.
    #[cfg(feature = "assertion")]
    pub fn assertion(mut self, assertion: AssertionLayer) -> Self {
        self.public_keys = Some(assertion.keys().jwks());
        self.assertion = Some(assertion);
        self
    }

    /// Records every decision of the gate.
    pub fn audit(mut self, audit: AuditLayer) -> Self {
        self.audit = Some(Arc::new(audit.of_gate()));
        self
    }

    /// Records in `presence` who is calling.
    pub fn presence(mut self, presence: Presence) -> Self {
        self.presence = Some(presence);
        self
    }

    /// Adds the URLs of this server's other gates. `whoami` lists them as places where a client may
    /// try its token.
    pub fn other_routes(mut self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.other_routes.extend(strings(urls));
        self
    }

    /// Checks the settings and creates the gate.
    ///
    /// # Errors
    ///
    /// Fails if the URL or another setting is invalid, or if the sources conflict or would admit
    /// anyone who signs up at a public provider. [`ConfigError::setting`] names the setting.
    pub fn build(self) -> Result<Gate, ConfigError> {
        stack::build(self)
    }

    pub(super) fn new(url: &str, sources: Sources) -> Self {
        Self {
            url: url.to_owned(),
            sources,
            path: None,
            hosts: Vec::new(),
            origins: Vec::new(),
            proxies: TrustedProxies::default(),
            token_headers: Vec::new(),
            groups: ForwardGroups::default(),
            keep_alive: DEFAULT_KEEP_ALIVE,
            audiences: None,
            required_scopes: Vec::new(),
            optional_scopes: Vec::new(),
            advertised_scopes: None,
            implied_scopes: Vec::new(),
            profile: None,
            tenants: None,
            trusted_tools: Vec::new(),
            limits: Limits::default(),
            guard: AntiSpoofLayer::default(),
            session_key: None,
            grace: DEFAULT_GRACE,
            policies: Policies::default(),
            tool_lock: None,
            approvals: None,
            audit: None,
            presence: None,
            other_routes: Vec::new(),
            bind: None,
            lease: None,
            steps: Vec::new(),
            #[cfg(feature = "sign-in")]
            connector: None,
            rate_limit: None,
            #[cfg(feature = "assertion")]
            assertion: None,
            public_keys: None,
        }
    }
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
