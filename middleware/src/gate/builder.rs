//! A gate's settings.

use crate::identity::presence::Presence;
use std::sync::Arc;
use std::time::Duration;

use super::{Gate, stack};
use crate::base::error::ConfigError;
#[cfg(feature = "graph")]
use crate::graph::BindLayer;
use crate::identity::groups::ForwardGroups;
use crate::identity::names::Profile;
use crate::identity::source::Sources;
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
use crate::mcp::limits::Limits;
use crate::policy::Policy;
use crate::policy::policies::Policies;
use crate::stage::AnyStage;

/// The settings of a [`Gate`]. Every default is the safe one.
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
    pub(super) audit: Option<AnyStage>,
    pub(super) presence: Option<Presence>,
    pub(super) other_routes: Vec<String>,
    pub(super) bind: Option<AnyStage>,
    pub(super) lease: Option<AnyStage>,
    pub(super) steps: Vec<AnyStage>,
    pub(super) rate_limit: Option<AnyStage>,
    #[cfg(feature = "assertion")]
    pub(super) assertion: Option<AssertionLayer>,
    /// The assertion's public keys, as JSON.
    pub(super) public_keys: Option<String>,
}

impl GateBuilder {
    /// The endpoint's path as requests reach the gate, where a proxy or router has stripped a prefix from
    /// the URL's.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.path = Some(path.into());
        self
    }

    /// Host names to serve, besides the URL's and loopback names.
    pub fn allowed_hosts(mut self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.hosts.extend(strings(hosts));
        self
    }

    /// Origins whose pages may call, besides the URL's.
    pub fn allowed_origins(mut self, origins: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.origins.extend(strings(origins));
        self
    }

    /// Headers that may carry the token in place of `Authorization`. The service never gets them.
    pub fn token_headers(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.token_headers.extend(strings(names));
        self
    }

    /// Globs for the groups that are stamped and signed, however many those are. Unless set, it is as many as
    /// fit in 4 KiB. Policies see all groups.
    pub fn forward_groups(mut self, globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.groups = ForwardGroups::matching(globs);
        self
    }

    /// How long an event stream may be silent before it gets a comment, so that no proxy cuts it: 15 s unless
    /// set. Zero sends none.
    pub fn keep_alive(mut self, interval: Duration) -> Self {
        self.keep_alive = interval;
        self
    }

    /// The audiences of which an OAuth token must name one, in place of the URL.
    pub fn audiences(mut self, audiences: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.audiences = Some(strings(audiences));
        self
    }

    /// The scopes that an OAuth token must hold.
    pub fn required_scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.required_scopes.extend(strings(scopes));
        self
    }

    /// Further scopes that a person who signs in can grant a client, such as those that a policy asks for.
    pub fn optional_scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.optional_scopes.extend(strings(scopes));
        self
    }

    /// The scopes that clients are told to request, where a provider spells them differently from the
    /// required ones that it puts in tokens.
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

    /// Follows a backend's naming rules, adds its headers, and keeps its [`tenants`](Self::tenants) apart.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = Some(profile);
        self
    }

    /// The bounds on request bodies.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// The anti-spoof guard, in place of the default one.
    pub fn guard(mut self, guard: AntiSpoofLayer) -> Self {
        self.guard = guard;
        self
    }

    /// The key behind session ownership. Without it, sessions last as long as this gate.
    pub fn session_key(mut self, key: SessionKey) -> Self {
        self.session_key = Some(key);
        self
    }

    /// How long a running call outlives its token's expiry or its source's outage: 5 minutes unless set,
    /// and at most a day.
    pub fn expiry_grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// Believes what these proxies say of the client's address, scheme, host and port. Requests need a
    /// [`PeerAddress`](crate::PeerAddress).
    pub fn trusted_proxies(mut self, proxies: TrustedProxies) -> Self {
        self.proxies = proxies;
        self
    }

    /// Whether the callers of the [`profile`](Self::profile)'s backend are kept apart, as they are unless set.
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.tenants = Some(tenants);
        self
    }

    /// Tools to let through as they are called, though the [`profile`](Self::profile) does not know them or
    /// they cross tenants.
    pub fn trust_tools(mut self, tools: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.trusted_tools.extend(strings(tools));
        self
    }

    /// Lets callers do and see only what `policy` allows. Without one they may do all.
    pub fn policy(mut self, policy: impl Policy) -> Self {
        self.policies = Policies::of(policy);
        self
    }

    /// Adds a check of your own, after the policy and before the rate limits. Steps run in the order given.
    pub fn step(mut self, step: impl Step) -> Self {
        self.steps.push(Arc::new(StepStage(step)));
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

    /// Binds every admitted caller to their node in an identity graph. Fails if the layer provisions for a
    /// source that the gate does not have.
    #[cfg(feature = "graph")]
    pub fn graph(mut self, layer: BindLayer) -> Result<Self, ConfigError> {
        layer
            .provisioned
            .iter()
            .try_for_each(|name| self.sources.check_known("auto_provision", name))?;
        self.bind = Some(Arc::new(layer.shared_names(self.sources.shared_names)));
        Ok(self)
    }

    /// Signs the identity for the service, and publishes the keys at `/.well-known/seatgate/jwks.json`.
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

    /// Notes in `presence` who is calling.
    pub fn presence(mut self, presence: Presence) -> Self {
        self.presence = Some(presence);
        self
    }

    /// The URLs of this server's other gates. `whoami` lists them, as places where a client may try its token.
    pub fn other_routes(mut self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.other_routes.extend(strings(urls));
        self
    }

    /// Checks the settings and makes the gate.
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
            audit: None,
            presence: None,
            other_routes: Vec::new(),
            bind: None,
            lease: None,
            steps: Vec::new(),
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
