//! A configuration, assembled: one gate and one upstream for each route.

use super::simulation::Simulation;
use crate::config::rule::Effect;
use crate::telemetry::{Failures, Metrics, RouteMetrics};
use crate::upstream::metered;
use futures_util::FutureExt;
use http::{Request, Response};
use seatgate::sign_in::{Grants, SignIn, SignInLayer};
use seatgate::util::ClientConnection;
use seatgate::{Body, Gate, Source, UserBlocks};
use std::sync::Arc;
use tower::{Layer, Service, ServiceExt, service_fn};

use super::{blocks, gate, sources, upstream};
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;
use crate::upstream::Upstream;

pub struct Routes {
    pub sources: Vec<Source>,
    /// Never empty.
    pub all: Vec<Route>,
    pub sign_in: Option<(SignInLayer, Grants)>,
    blocks: Option<UserBlocks>,
}

pub struct Route {
    pub path: String,
    pub gate: Gate,
    pub upstream: Upstream,
    /// `None` if nobody can read them.
    pub metrics: Option<Arc<RouteMetrics>>,
    pub failures: Arc<Failures>,
}

impl Routes {
    pub fn build(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        Self::build_for(config, None, cx)
    }

    /// With a `simulation`, its caller stands in for every token.
    pub fn build_for(
        config: &Config,
        simulation: Option<&Simulation>,
        cx: &mut Context,
    ) -> Result<Self, UsageError> {
        config.review(cx)?;
        let mut sources = sources::all(config, cx)?;
        if let Some(simulation) = simulation {
            sources = sources
                .into_iter()
                .map(|source| simulation.source(source))
                .collect();
        }
        if sources.is_empty() {
            let fix = "add [seats], [[oidc]], [gitlab], [github] or [local_bearer]";
            return Err(cx.error(
                "",
                format!("there is no credential source, so nobody could enter: {fix}"),
            ));
        }

        let mut all: Vec<Route> = Vec::new();
        for (index, route) in config.route.iter().enumerate() {
            let place = format!("route.{index}");
            let gate = gate::build(config, index, &sources, cx)?;
            if let Some(other) = all
                .iter()
                .find(|other| other.gate.serves(&route.path) || gate.serves(&other.path))
            {
                let message = format!(
                    "this path overlaps the route {:?}: change one of them",
                    other.path
                );
                return Err(cx.error(&format!("{place}.path"), message));
            }
            let upstream = upstream::build(config, index, &gate, cx)?;
            let rules: Vec<_> = route
                .named_rules()
                .map(|(name, rule)| (name, rule.effect == Effect::Allow))
                .collect();
            let metrics = cx
                .first::<Metrics>()
                .map(|metrics| metrics.of_route(&route.path, &rules));
            all.push(Route {
                metrics,
                failures: Arc::default(),
                path: route.path.clone(),
                gate,
                upstream,
            });
        }
        let sign_in = if simulation.is_some() {
            None
        } else {
            sign_in(config, &all, cx)?
        };
        let blocks = blocks::open(config, cx)?;
        blocks
            .iter()
            .filter(|_| cx.purpose == Purpose::Run)
            .for_each(UserBlocks::follow);
        Ok(Self {
            sources,
            all,
            sign_in,
            blocks,
        })
    }

    /// Whether anyone can enter. One provider's outage must not take the other sources out of service.
    pub fn is_ready(&self) -> bool {
        self.knows_blocks() && self.sources.iter().any(|source| source.status().ready)
    }

    pub fn knows_blocks(&self) -> bool {
        self.blocks.as_ref().is_none_or(UserBlocks::is_ready)
    }

    /// The index of the route that serves `path`. Otherwise the first, whose gate checks the host and answers 404.
    pub fn find(&self, path: &str) -> usize {
        (1..self.all.len())
            .find(|&index| self.all[index].gate.serves(path))
            .unwrap_or(0)
    }
}

fn sign_in(
    config: &Config,
    routes: &[Route],
    cx: &Context,
) -> Result<Option<(SignInLayer, Grants)>, UsageError> {
    config
        .sign_in
        .as_ref()
        .map(|table| table.source(config, cx))
        .transpose()?;
    let Some(sign_in) = cx.first::<SignIn>() else {
        return Ok(None);
    };
    let endpoints = sign_in.endpoints(routes.iter().map(|route| &route.gate));
    let endpoints = endpoints.map_err(|error| cx.locate_error("sign_in", error))?;
    if let Some(index) = routes
        .iter()
        .position(|route| endpoints.serves(route.path.trim_end_matches('/')))
    {
        return Err(cx.error(
            &format!("route.{index}.path"),
            "sign-in answers at this path: choose another",
        ));
    }
    Ok(Some((endpoints, sign_in.grants().clone())))
}

impl Route {
    /// Sends `request` through the route's gate to its upstream.
    pub fn call(
        &self,
        mut request: Request<Body>,
        connection: &Arc<ClientConnection>,
    ) -> impl Future<Output = Response<Body>> + Send + use<> {
        let calls = self
            .metrics
            .as_ref()
            .map(|metrics| Arc::clone(&metrics.calls));
        let mut upstream = self.upstream.clone();
        request.extensions_mut().insert(Arc::clone(connection));
        let service = service_fn(move |request: Request<Body>| {
            let counted = metered::count(
                calls.as_ref(),
                request.extensions().get(),
                request.extensions().get(),
            );
            upstream.call(request).map(|outcome| outcome.map(counted))
        });
        self.gate
            .layer(service)
            .oneshot(request)
            .map(|Ok(response)| response)
    }
}
