//! A configuration, assembled: one gate and one upstream for each route.

use http::{Request, Response};
use seatgate::{Body, Gate, GateBuilder, Guarded, SessionKey, Source, Sources};
use secrecy::ExposeSecret;
use tower::{Layer, Service};

use crate::config::{
    Config, Context, HumanDuration, UsageError, authorize, graph, pins, providers, proxies, route, seats,
};
use crate::upstream::http::Upstream;

pub struct Routes {
    pub sources: Vec<Source>,
    /// Never empty.
    pub all: Vec<Route>,
}

pub struct Route {
    pub path: String,
    pub gate: Gate,
    pub upstream: Upstream,
    service: Guarded<Upstream>,
}

impl Routes {
    pub fn build(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        config.review(cx)?;
        let sources = [seats::sources(config, cx)?, providers::sources(config, cx)?].concat();
        if sources.is_empty() {
            let fix = "add [seats], [[oidc]], [gitlab], [github] or [local_bearer]";
            return Err(cx.error("", format!("there is no credential source, so nobody could enter: {fix}")));
        }

        let mut all: Vec<Route> = Vec::new();
        for (index, route) in config.route.iter().enumerate() {
            let place = format!("route.{index}");
            let gate = [route::extend, proxies::extend, seats::extend, graph::extend, authorize::extend]
                .into_iter()
                .try_fold(gate(config, index, &sources, cx)?, |gate, extend| extend(gate, config, index, cx))?
                .build()
                .map_err(|error| cx.locate_error(&place, error))?;
            if let Some(other) =
                all.iter().find(|other| other.gate.serves(&route.path) || gate.serves(&other.path))
            {
                let message = format!("this path overlaps the route {:?}: change one of them", other.path);
                return Err(cx.error(&format!("{place}.path"), message));
            }
            let upstream = Upstream::new(config, index, cx)?;
            all.push(Route {
                path: route.path.clone(),
                service: gate.layer(upstream.clone()),
                gate,
                upstream,
            });
        }
        Ok(Self { sources, all })
    }

    /// The index of the route that serves `path`. Otherwise the first, whose gate checks the host and answers 404.
    pub fn find(&self, path: &str) -> usize {
        (1..self.all.len()).find(|&index| self.all[index].gate.serves(path)).unwrap_or(0)
    }
}

impl Route {
    pub fn call(&self, request: Request<Body>) -> impl Future<Output = Response<Body>> + Send + use<> {
        // An upstream is always ready, so there is nothing to poll first.
        let response = self.service.clone().call(request);
        async { response.await.unwrap_or_else(|never| match never {}) }
    }
}

fn gate(config: &Config, index: usize, all: &[Source], cx: &mut Context) -> Result<GateBuilder, UsageError> {
    let route = &config.route[index];
    let mut sources =
        Sources::new(all.to_vec()).shared_names(config.shared_names).deny_users(&config.deny_users);
    if let Some(pins) = pins::open(config, cx)? {
        sources = sources.user_pins(pins);
    }
    if let Some(name) = &config.opaque_tokens {
        sources = sources.opaque_tokens(name);
    }
    if let Some(names) = &route.accept {
        sources = sources.accept(names);
    }
    let mut gate = Gate::builder(&config.resource_url(route), sources)
        .path(&route.path)
        .allowed_hosts(&config.allowed_hosts)
        .allowed_origins(&config.allowed_origins)
        .audiences(config.audiences(route))
        .required_scopes(&route.required_scopes)
        .advertised_scopes(route.advertised_scopes.as_ref().unwrap_or(&route.required_scopes))
        .limits(config.limits.on_bodies(cx)?)
        .guard(route.guard.layer().map_err(|error| cx.locate_error(&format!("route.{index}.guard"), error))?)
        .session_key(session_key(config, cx)?);
    for (scope, implied) in &route.implied_scopes {
        gate = gate.scope_implies(scope, implied);
    }
    if let Some(profile) = route.profile() {
        gate = gate.profile(profile);
    }
    if let Some(HumanDuration(grace)) = config.limits.expiry_grace {
        gate = gate.expiry_grace(grace);
    }
    Ok(gate)
}

fn session_key(config: &Config, cx: &mut Context) -> Result<SessionKey, UsageError> {
    let secret = config.secret(cx)?;
    SessionKey::new(secret.expose_secret()).map_err(|error| cx.locate_error("", error))
}
