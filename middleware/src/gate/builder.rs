//! A gate's settings, and the order of its stages.

use std::sync::Arc;
use std::time::Duration;

use super::Gate;
use super::paths::Paths;
use super::whoami::Whoami;
use crate::base::error::ConfigError;
use crate::base::resource::Resource;
use crate::base::scopes::{self, Implications};
use crate::identity::authenticator::Authenticator;
use crate::identity::names::Profile;
use crate::identity::source::Sources;
use crate::layers::audience::AudienceLayer;
use crate::layers::authenticate::AuthenticateLayer;
use crate::layers::authenticate::watch::{DEFAULT_GRACE, RouteAuth};
use crate::layers::authorize::PolicyLayer;
use crate::layers::guard::AntiSpoofLayer;
use crate::layers::inspect::InspectLayer;
use crate::layers::metadata::MetadataLayer;
use crate::layers::origin::OriginLayer;
use crate::layers::session::{SessionKey, SessionLayer};
use crate::layers::stamp::StampLayer;
use crate::layers::tenancy::{TenancyLayer, TenancySettings};
use crate::mcp::limits::Limits;
use crate::policy::policies::Policies;
use crate::stage::{AnyStage, Stage};

const LONGEST_GRACE: Duration = Duration::from_secs(24 * 60 * 60);

/// The settings of a [`Gate`]. Every default is the safe one.
#[must_use]
pub struct GateBuilder {
    url: String,
    pub(crate) sources: Sources,
    path: Option<String>,
    hosts: Vec<String>,
    origins: Vec<String>,
    audiences: Option<Vec<String>>,
    required_scopes: Vec<String>,
    advertised_scopes: Option<Vec<String>>,
    implied_scopes: Vec<(String, Vec<String>)>,
    profile: Option<Profile>,
    pub(crate) tenancy: TenancySettings,
    limits: Limits,
    guard: AntiSpoofLayer,
    session_key: Option<SessionKey>,
    grace: Duration,
    pub(crate) stamp: StampLayer,
    pub(crate) optional: Optional,
}

/// The stages that a gate has only when asked. Each one's module adds the method that sets it.
#[derive(Default)]
pub(crate) struct Optional {
    pub audit: Option<AnyStage>,
    pub bind: Option<AnyStage>,
    pub lease: Option<AnyStage>,
    pub policies: Policies,
    pub rate_limit: Option<AnyStage>,
    pub assertion: Option<AnyStage>,
    /// JSON that anyone may read, by path.
    pub documents: Vec<(&'static str, String)>,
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

    /// The scopes that clients are told to request, where a provider spells them differently from the
    /// required ones that it puts in tokens.
    pub fn advertised_scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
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

    /// Checks the settings and makes the gate.
    pub fn build(self) -> Result<Gate, ConfigError> {
        let resource = Resource::parse(&self.url)?;
        let origin =
            self.hosts.iter().try_fold(OriginLayer::new(&self.url)?, |layer, host| layer.allow_host(host))?;
        let origin = self.origins.iter().try_fold(origin, |layer, origin| layer.allow_origin(origin))?;
        let authenticator = self.authenticator(&resource)?;
        let scopes = self.advertised_scopes.as_ref().unwrap_or(&self.required_scopes);
        let metadata = MetadataLayer::new(&self.url, authenticator.sources(), scopes)?;
        if self.grace > LONGEST_GRACE {
            return Err(ConfigError::new("expiry_grace", "the grace can be at most 24h"));
        }
        let tenancy = self.tenancy.layer(self.profile, &self.limits)?;
        let policies = tenancy.as_ref().map(TenancyLayer::policies).unwrap_or_default();
        let policies = policies.and(&self.optional.policies);
        let authenticate = AuthenticateLayer::at(RouteAuth::new(authenticator, self.grace, policies.clone()));
        let auth = Arc::clone(authenticate.auth());
        let optional = self.optional;
        let paths =
            Arc::new(Paths::new(self.path.as_deref().unwrap_or(resource.path()), optional.documents)?);
        let key = self.session_key.map_or_else(SessionKey::random, Ok)?;

        let stages = [
            // Outermost, so that it sees every refusal.
            optional.audit,
            // Before anything is told to a foreign page, and around every answer that needs CORS headers.
            stage(origin),
            stage(metadata.clone()),
            Some(Arc::clone(&paths) as AnyStage),
            // Audience and admission too. Before inspection, so that a stranger cannot have a body buffered.
            stage(authenticate),
            optional.bind,
            stage(Whoami(Arc::clone(&paths))),
            stage(InspectLayer::new(self.limits.clone())),
            // Before all that judges a tool by its name.
            tenancy.as_ref().map(TenancyLayer::resolver),
            stage(self.guard),
            stage(SessionLayer::new(paths.endpoint(), key).within(self.limits)),
            // Inside the session stage, where ids are the upstream's own and known to be the caller's.
            optional.lease,
            // Before the policy, so that rules judge the arguments that the backend will get.
            tenancy.as_ref().and_then(TenancyLayer::confiner),
            stage(PolicyLayer::of(policies.clone())).filter(|_| !policies.is_empty()),
            // After the policy, so that a denied call uses up no allowance.
            optional.rate_limit,
            // Last, so that nothing the client sent can follow it.
            stage(self.stamp.of_gate(&resource, self.profile)),
            optional.assertion,
        ];
        Ok(Gate { stages: stages.into_iter().flatten().collect(), paths, metadata, auth })
    }

    pub(super) fn new(url: &str, sources: Sources) -> Self {
        Self {
            url: url.to_owned(),
            sources,
            path: None,
            hosts: Vec::new(),
            origins: Vec::new(),
            audiences: None,
            required_scopes: Vec::new(),
            advertised_scopes: None,
            implied_scopes: Vec::new(),
            profile: None,
            tenancy: TenancySettings::default(),
            limits: Limits::default(),
            guard: AntiSpoofLayer::default(),
            session_key: None,
            grace: DEFAULT_GRACE,
            stamp: StampLayer::default(),
            optional: Optional::default(),
        }
    }

    fn authenticator(&self, resource: &Resource) -> Result<Authenticator, ConfigError> {
        let mut authenticator = Authenticator::new(&self.sources)?;
        authenticator.set_profile(self.profile);
        let audiences = self.audiences.clone().unwrap_or_else(|| vec![resource.url().to_owned()]);
        authenticator.audience = Some(AudienceLayer::new(audiences)?.required_scopes(&self.required_scopes)?);
        let mut implications = Implications::default();
        for (scope, implied) in &self.implied_scopes {
            scopes::check("implied_scopes", implied)
                .and(scopes::check("implied_scopes", std::slice::from_ref(scope)))?;
            implied.iter().for_each(|narrow| implications.add(scope.clone(), narrow.clone()));
        }
        authenticator.implications = (!implications.is_empty()).then(|| Arc::new(implications));
        Ok(authenticator)
    }
}

fn stage(stage: impl Stage) -> Option<AnyStage> {
    Some(Arc::new(stage))
}

fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
