//! Builds one gate and one upstream for each route.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use seatgate::sign_in::{Grants, SignIn, SignInLayer, TokenExchangeLayer};
use seatgate::util::ClientConnection;
use seatgate::{Body, Gate, Source, ToolLockLayer, UserBlocks};
use tower::{Layer, Service, ServiceExt, service_fn};

use super::pages::Pages;
use super::simulation::Simulation;
use super::{agents, blocks, gate, sources, tools_lock, upstream};
use crate::config::rule::Effect;
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;
use crate::telemetry::{Failures, Metrics, RouteMetrics};
use crate::upstream::Upstream;
use crate::upstream::metered;

/// All routes of one configuration, and what they share.
pub struct Routes {
    pub sources: Vec<Source>,
    /// The routes in the order of the configuration. There is at least one.
    pub all: Vec<Route>,
    pub sign_in: Option<(SignInLayer, Grants)>,
    /// The token endpoint of a gateway that has `[agents]` and no `[sign_in]`.
    pub exchange: Option<TokenExchangeLayer>,
    pages: Arc<Pages>,
    blocks: Option<UserBlocks>,
}

/// One route: a gate before an upstream.
pub struct Route {
    pub path: String,
    pub gate: Gate,
    pub upstream: Upstream,
    /// The gate's tool lock, which knows what it withholds.
    pub tool_lock: Option<ToolLockLayer>,
    /// The route's metrics, or `None` without `admin_listen`.
    pub metrics: Option<Arc<RouteMetrics>>,
    pub failures: Arc<Failures>,
}

impl Routes {
    /// Builds the routes of `config`.
    ///
    /// # Errors
    ///
    /// Fails on the first mistake in the configuration.
    pub fn build(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        Self::build_for(config, None, cx)
    }

    /// Builds the routes of `config`. With a `simulation`, every token stands for that simulation's
    /// caller.
    ///
    /// # Errors
    ///
    /// Fails on the first mistake in the configuration.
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
            let tool_lock = tools_lock::layer(config, index, cx)?;
            let gate = gate::build(config, index, &sources, tool_lock.clone(), cx)?;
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
                .map(|(name, rule)| (name, rule.effect != Effect::Deny))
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
                tool_lock,
            });
        }
        let pages = Arc::new(Pages::build(config, cx)?);
        let sign_in = if simulation.is_some() {
            None
        } else {
            sign_in(config, &all, &pages, cx)?
        };
        let exchange = agents::endpoints(config, &all, cx)?;
        let blocks = blocks::open(config, cx)?;
        if cx.purpose == Purpose::Run
            && let Some(blocks) = &blocks
        {
            blocks.follow();
        }
        Ok(Self {
            sources,
            all,
            sign_in,
            exchange,
            pages,
            blocks,
        })
    }

    /// Whether anyone can enter. One provider's outage must not take the other sources out of service.
    ///
    /// A gateway that only waits for its first seat is ready too, since that seat is minted in the running pod.
    pub fn is_ready(&self) -> bool {
        let mut statuses = self.sources.iter().map(Source::status);
        let is_new = statuses.clone().all(|status| status.awaits_first_token);
        self.knows_blocks() && (is_new || statuses.any(|status| status.ready))
    }

    /// Whether the user blocks have been read, or are off.
    pub fn knows_blocks(&self) -> bool {
        self.blocks.as_ref().is_none_or(UserBlocks::is_ready)
    }

    /// Returns the index of the route that serves `path`. If none does, that is the first, whose
    /// gate checks the host and answers 404.
    pub fn find(&self, path: &str) -> usize {
        (1..self.all.len())
            .find(|&index| self.all[index].gate.serves(path))
            .unwrap_or(0)
    }

    /// Answers a request that prefers HTML as `route` would, but with a page for the root, for a
    /// missing token and for an unknown path.
    pub fn call_for_browser(
        &self,
        route: &Route,
        request: Request<Body>,
        connection: &Arc<ClientConnection>,
    ) -> BoxFuture<'static, Response<Body>> {
        let path = request.uri().path().to_owned();
        if path == "/" && !route.gate.serves(&path) {
            return self.pages.root(request);
        }
        let pages = Arc::clone(&self.pages);
        let response = route.call(request, connection);
        response
            .map(move |response| pages.explain(&path, response))
            .boxed()
    }
}

fn sign_in(
    config: &Config,
    routes: &[Route],
    pages: &Pages,
    cx: &Context,
) -> Result<Option<(SignInLayer, Grants)>, UsageError> {
    if let Some(table) = &config.sign_in {
        // This reports a `[sign_in]` that no source has taken up.
        table.source(config, cx)?;
    }
    let Some(sign_in) = cx.first::<SignIn>() else {
        return Ok(None);
    };
    let gates = routes.iter().map(|route| &route.gate);
    let listings = pages.routes.iter().zip(routes).map(|(page, route)| {
        let service = route.gate.layer(route.upstream.clone());
        page.listing.clone().tools_from(service)
    });
    let endpoints = sign_in.listed_endpoints(gates.zip(listings));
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
