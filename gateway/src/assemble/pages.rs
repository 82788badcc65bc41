//! Builds what a browser sees of the routes: their listings, and the pages that replace JSON.

use std::convert::Infallible;
use std::future::ready;

use clap::ValueEnum;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use seatgate::pages::{Access, ClientEntry, LandingPages, Listing};
use seatgate::{Body, ConfigError, OriginLayer, Refusal};
use tower::{Layer, ServiceExt, service_fn};

use crate::client::endpoint::Endpoint;
use crate::client::mcp_config::{Entry, McpClientKind, render};
use crate::config::route::{Route, RulesMode};
use crate::config::rule::Effect;
use crate::config::{Config, Context};
use crate::error::UsageError;

/// The pages for requests that prefer HTML, other than those of sign-in.
pub struct Pages {
    landing: LandingPages,
    /// Checks the `Host` of a request for the root, which no gate sees.
    origin: OriginLayer,
    /// In the order of the configuration's routes.
    pub routes: Vec<RoutePage>,
}

pub struct RoutePage {
    /// The route's path, without a final slash.
    path: String,
    url: String,
    access: Access,
    pub listing: Listing,
}

impl Pages {
    pub(super) fn build(config: &Config, cx: &Context) -> Result<Self, UsageError> {
        let locate = |error| cx.locate_error("", error);
        let mut landing = LandingPages::new(&config.public_url()).map_err(locate)?;
        let mut signs_in_at = None;
        if let Some(table) = &config.sign_in {
            signs_in_at = Some(table.source(config, cx)?);
            landing = landing.with_sign_in();
        }
        let mut routes = Vec::new();
        for (index, route) in config.route.iter().enumerate() {
            let access = if signs_in_at.is_some_and(|name| route.accepts(name)) {
                Access::SignIn
            } else if config.oidc.iter().any(|table| route.accepts(&table.name)) {
                Access::Provider
            } else {
                Access::Token
            };
            let url = config.resource_url(route);
            let listing = described(route, index, cx)?;
            routes.push(RoutePage {
                path: route.path.trim_end_matches('/').to_owned(),
                listing: with_entries(with_scopes(listing, route), route, &url, access),
                url,
                access,
            });
        }
        Ok(Self {
            landing,
            origin: origin(config).map_err(locate)?,
            routes,
        })
    }

    /// Answers a request for `/` where no route has that path.
    pub fn root(&self, request: Request<Body>) -> BoxFuture<'static, Response<Body>> {
        let landing = self.landing.clone();
        let page = service_fn(move |_: Request<Body>| ready(Ok::<_, Infallible>(landing.root())));
        let response = self.origin.layer(page).oneshot(request);
        response.map(|Ok(response)| response).boxed()
    }

    /// Puts a page into a gate's `response` to a request for `path`, if it says that there is no
    /// token or no such path. Every other response stays as it is.
    pub fn explain(&self, path: &str, response: Response<Body>) -> Response<Body> {
        let path = path.trim_end_matches('/');
        let route = self.routes.iter().find(|route| route.path == path);
        match (response.extensions().get::<Refusal>(), route) {
            (Some(Refusal::MissingToken), Some(route)) => {
                self.landing
                    .route(response, &route.url, route.access, &route.listing)
            }
            (Some(Refusal::NotFound), _) => self.landing.not_found(response),
            _ => response,
        }
    }
}

fn origin(config: &Config) -> Result<OriginLayer, ConfigError> {
    let mut layer = OriginLayer::new(&config.public_url())?;
    for host in &config.allowed_hosts {
        layer = layer.allow_host(host)?;
    }
    Ok(layer)
}

/// Returns a listing with the route's title and description.
fn described(route: &Route, index: usize, cx: &Context) -> Result<Listing, UsageError> {
    for (key, text) in [("title", &route.title), ("description", &route.description)] {
        if text.as_ref().is_some_and(|text| text.trim().is_empty()) {
            let message = format!("{key} is empty: write one, or leave the key out");
            return Err(cx.error(&format!("route.{index}.{key}"), message));
        }
    }
    let title = route.title.as_ref().unwrap_or(&route.path);
    let listing = Listing::default().title(title.trim());
    Ok(match &route.description {
        Some(text) => listing.description(text.trim()),
        None => listing,
    })
}

/// Adds to `listing` the tools that each scope unlocks under the route's allow rules.
fn with_scopes(mut listing: Listing, route: &Route) -> Listing {
    if route.rules_mode == RulesMode::Report {
        return listing;
    }
    for rule in &route.rule {
        if rule.effect != Effect::Allow {
            continue;
        }
        let covers_all = [&rule.prompts, &rule.resources, &rule.methods]
            .iter()
            .all(|globs| globs.is_none());
        let tools = match &rule.tools {
            Some(globs) => globs.iter().map(|glob| glob.trim()).collect(),
            None if covers_all => vec!["*"],
            None => continue,
        };
        for scope in rule.scopes.iter().flatten() {
            listing = listing.scope_adds(scope.trim(), tools.iter().copied());
        }
    }
    listing
}

/// Adds to `listing` the entries that `seatgate client-config` prints for the route.
fn with_entries(mut listing: Listing, route: &Route, url: &str, access: Access) -> Listing {
    if access == Access::Token || Endpoint::parse(url).is_err() {
        return listing;
    }
    for &client in McpClientKind::value_variants() {
        let connects = access != Access::SignIn || !client.takes_urls();
        // A client that would read a variable in the URL gets no entry.
        let Ok(text) = render(client, &[Entry::of_person(&route.path, url, connects)]) else {
            continue;
        };
        let mut entry = ClientEntry::new(client.name(), client.file(), text);
        if connects {
            entry = entry.after_running(format!("seatgate login {url}"));
        }
        listing = listing.entry(entry);
    }
    listing
}
