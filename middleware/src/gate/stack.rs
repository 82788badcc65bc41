//! Builds a gate's stages from its settings, and puts them in order.

use std::sync::Arc;

use super::paths::Paths;
use super::whoami::Whoami;
use super::{Gate, GateBuilder};
use crate::base::error::ConfigError;
use crate::base::resource::Resource;
use crate::base::scopes::{self, RouteScopes};
use crate::identity::agents::Agents;
use crate::identity::audience::AudienceCheck;
use crate::identity::authenticator::Authenticator;
use crate::layers::approvals::{ApprovalCheck, Phase};
use crate::layers::authenticate::watch::{ReloadCheck, RouteAuth};
use crate::layers::authenticate::{AuthenticateLayer, token_headers};
use crate::layers::authorize::PolicyLayer;
use crate::layers::inspect::InspectLayer;
use crate::layers::metadata::MetadataLayer;
use crate::layers::origin::OriginLayer;
use crate::layers::session::{SessionKey, SessionLayer};
use crate::layers::stamp::StampLayer;
use crate::layers::tenancy::TenancyLayer;
use crate::layers::tool_lock::LockedNameCheck;
use crate::policy::policies::Policies;
use crate::policy::tool_lock::LockedNames;
use crate::stage::order::{LayerKind, LayerSet};
use crate::stage::{AnyStage, Stage};

const KEYS_PATH: &str = "/.well-known/seatgate/jwks.json";

pub(super) fn build(mut settings: GateBuilder) -> Result<Gate, ConfigError> {
    settings.limits = settings.limits.of_route(&settings.url);
    let layers = layers(&settings);
    let resource = Resource::parse(&settings.url)?;
    let origin = origin(&settings)?;
    let authenticator = authenticator(&settings, &resource)?;
    let scopes = settings
        .advertised_scopes
        .as_ref()
        .unwrap_or(&settings.required_scopes);
    let metadata = MetadataLayer::new(&settings.url, authenticator.sources(), scopes)?;
    let tenancy = tenancy(&settings)?;
    let policies = tenancy
        .as_ref()
        .map(TenancyLayer::policies)
        .unwrap_or_default()
        .and(&settings.policies);
    let mut auth = RouteAuth::new(authenticator);
    auth.set_grace(settings.grace)?;
    let has_tool_lock = settings.tool_lock.is_some();
    let lock = settings
        .tool_lock
        .as_ref()
        .map(|layer| layer.lock().clone());
    auth.policies = match &lock {
        Some(lock) => Policies::of(LockedNames(lock.clone())).and(&policies),
        None => policies.clone(),
    };
    auth.keep_alive = settings.keep_alive;
    auth.limits = settings.limits.clone();
    auth.proxies = settings.proxies.clone();
    auth.presence = settings
        .presence
        .map(|presence| presence.at(resource.url()));
    let authenticate = AuthenticateLayer::at(auth);
    let auth = Arc::clone(authenticate.auth());
    let mut documents = Vec::new();
    if let Some(keys) = settings.public_keys {
        documents.push((KEYS_PATH, keys));
    }
    let endpoint = settings.path.as_deref().unwrap_or(resource.path());
    let paths = Arc::new(Paths::new(endpoint, documents)?);
    let metadata = metadata.endpoint_path(paths.endpoint());
    let key = match settings.session_key {
        Some(key) => key,
        None => SessionKey::random()?,
    };
    scopes::check("scopes", &settings.optional_scopes)?;
    let mut optional_scopes = settings.optional_scopes;
    for (scope, implied) in settings.implied_scopes {
        optional_scopes.extend(implied);
        optional_scopes.push(scope);
    }
    // An agent's tool list must be checked after a profile has said which tool a name stands for.
    let has_agents = auth
        .authenticator
        .agents
        .as_ref()
        .is_some_and(Agents::allows_delegation);
    let authorize = if policies.is_empty() && !(has_agents && tenancy.is_some()) {
        None
    } else {
        stage(PolicyLayer::of(policies, settings.limits.clone()))
    };
    let [ask_approval, use_approval] = [Phase::Ask, Phase::Use].map(|phase| {
        stage(ApprovalCheck {
            approvals: settings.approvals.clone()?,
            route: Some(paths.endpoint())
                .filter(|path| !path.is_empty())
                .unwrap_or("/")
                .into(),
            limits: settings.limits.clone(),
            authenticator: Some(Arc::new(auth.authenticator.clone())),
            phase,
        })
    });
    let reload_after_listing = if has_tool_lock {
        stage(ReloadCheck(Arc::clone(&auth)))
    } else {
        None
    };
    let stamp = StampLayer::default().trusted_proxies(settings.proxies);

    let stages = [
        // Outermost, so that it sees every refusal.
        settings.audit,
        // Early, so that a foreign web page learns nothing and every answer gets its CORS headers.
        stage(origin),
        stage(metadata.clone()),
        Some(Arc::clone(&paths) as AnyStage),
        // Before inspection, so that a stranger cannot have a body buffered. It also checks the
        // audience.
        stage(authenticate),
        settings.bind,
        stage(Whoami {
            paths: Arc::clone(&paths),
            other_routes: settings.other_routes,
            delegated_resource: has_agents.then(|| resource.url().to_owned()),
        }),
        stage(InspectLayer::new(settings.limits.clone())),
        // Before all that judges a tool by its name.
        tenancy.as_ref().map(TenancyLayer::resolver),
        stage(settings.guard.limits(settings.limits.clone())),
        stage(SessionLayer::new(paths.endpoint(), key.clone()).limits(settings.limits.clone())),
        // Inside the session stage, where ids are the upstream's own and known to be the caller's.
        settings.lease,
        // Before the policy, so that rules judge the arguments that the backend will get.
        tenancy.as_ref().and_then(TenancyLayer::confiner),
        authorize,
        // After the body has been read, which can take long enough for a reload to happen.
        stage(ReloadCheck(Arc::clone(&auth))),
        // After the policy, so that a denied caller cannot find out which tools are locked.
        lock.and_then(|lock| stage(LockedNameCheck(lock))),
    ]
    .into_iter()
    // After everything that judges the call, so that nobody is asked about one that is denied.
    .chain([ask_approval])
    .chain(settings.steps.into_iter().map(Some))
    .chain([
        // After the policy, so that a denied call uses up no allowance.
        settings.rate_limit,
        // Last, so that nothing the client sent can follow it.
        stage(stamp.of_gate(&resource, settings.profile, settings.groups.clone())),
        #[cfg(feature = "assertion")]
        settings
            .assertion
            .and_then(|assertion| stage(assertion.of_gate(settings.groups))),
        // After the stamp, so that its own `tools/list` has the caller's stamp and upstream token.
        settings
            .tool_lock
            .and_then(|layer| stage(layer.limits(settings.limits.clone()))),
        // The lock's own list can take long enough for a reload to happen.
        reload_after_listing,
        // After everything that can refuse the call, so that an approval is not used up in vain.
        use_approval,
    ]);
    Ok(Gate {
        stages: stages.flatten().collect(),
        layers,
        paths,
        metadata,
        session_key: key,
        auth,
        has_tool_lock,
        optional_scopes: optional_scopes.into(),
        #[cfg(feature = "sign-in")]
        connector: settings.connector,
        approvals: settings.approvals,
    })
}

/// Returns the layers that the gate counts as, when other layers are mounted around it or inside
/// it.
///
/// Its audit, origin and metadata stages are left out. They are outside the gate's own credential
/// check, whatever is outside the gate.
fn layers(settings: &GateBuilder) -> LayerSet {
    let held = [
        (LayerKind::Authenticate, true),
        (LayerKind::Bind, settings.bind.is_some()),
        (LayerKind::Tenancy, settings.profile.is_some()),
        (LayerKind::AntiSpoof, true),
        (LayerKind::Session, true),
        (LayerKind::SingleSession, settings.lease.is_some()),
        (LayerKind::Policy, !settings.policies.is_empty()),
        (LayerKind::RateLimit, settings.rate_limit.is_some()),
        (LayerKind::Stamp, true),
        (LayerKind::Assertion, settings.public_keys.is_some()),
    ];
    let mut layers = LayerSet::default();
    for (layer, is_held) in held {
        if is_held {
            layers.insert(layer);
        }
    }
    layers
}

fn stage(stage: impl Stage) -> Option<AnyStage> {
    Some(Arc::new(stage))
}

fn origin(settings: &GateBuilder) -> Result<OriginLayer, ConfigError> {
    let mut layer = OriginLayer::new(&settings.url)?;
    for host in &settings.hosts {
        layer = layer.allow_host(host)?;
    }
    for origin in &settings.origins {
        layer = layer.allow_origin(origin)?;
    }
    Ok(layer)
}

fn authenticator(
    settings: &GateBuilder,
    resource: &Resource,
) -> Result<Authenticator, ConfigError> {
    let mut authenticator = Authenticator::new(&settings.sources)?;
    authenticator.set_profile(settings.profile);
    authenticator.token_headers = token_headers::parse(&settings.token_headers)?;
    let audiences = settings
        .audiences
        .clone()
        .unwrap_or_else(|| vec![resource.url().to_owned()]);
    let mut audience =
        AudienceCheck::new(audiences)?.required_scopes(settings.required_scopes.clone())?;
    audience.resource = Some(resource.url().to_owned());
    authenticator.audience = Some(audience);
    let mut route_scopes = RouteScopes::default();
    for (scope, implied) in &settings.implied_scopes {
        route_scopes.add_checked(scope, implied)?;
    }
    if let Some(advertised) = &settings.advertised_scopes
        && *advertised != settings.required_scopes
    {
        route_scopes.advertise(advertised, &settings.required_scopes);
    }
    if !route_scopes.is_empty() {
        authenticator.route_scopes = Some(Arc::new(route_scopes));
    }
    Ok(authenticator)
}

/// Returns the tenancy layer if the gate has a profile. Without one, it refuses the settings that
/// need it.
fn tenancy(settings: &GateBuilder) -> Result<Option<TenancyLayer>, ConfigError> {
    if let Some(profile) = settings.profile {
        let layer = TenancyLayer::new(profile)
            .tenants(settings.tenants.unwrap_or_default())
            .limits(settings.limits.clone())
            .trust_tools(&settings.trusted_tools)?;
        return Ok(Some(layer));
    }
    let setting = if settings.tenants.is_some() {
        "tenants"
    } else if !settings.trusted_tools.is_empty() {
        "trust_tools"
    } else {
        return Ok(None);
    };
    let fix = r#"add profile = "memory-core", or drop this"#;
    Err(ConfigError::new(
        setting,
        format!("`{setting}` needs a profile that knows the tools: {fix}"),
    ))
}
