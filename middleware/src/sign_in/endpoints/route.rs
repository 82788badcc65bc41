//! Gives the sign-in endpoints a view of one route: its URL, its scopes and its admission.

use std::collections::BTreeSet;

use crate::gate::Gate;
use crate::identity::Identity;
use crate::identity::principal::Principal;
use crate::identity::source::Source;
use crate::mcp::refusal::Refusal;
use crate::pages::Listing;
use crate::sign_in::Server;
use crate::sign_in::provider::is_spelling_of;
use crate::sign_in::scopes::RouteTerms;

pub(super) struct Route {
    pub gate: Gate,
    pub source: Source,
    pub resource: String,
    pub required: Vec<String>,
    /// The scopes that a client may ask for beside the required ones.
    optional: Vec<String>,
    pub listing: Listing,
}

/// A scope as a page explains it.
pub(super) struct ShownScope<'a> {
    pub name: &'a str,
    pub description: Option<&'a str>,
    /// Whether the scope adds every tool.
    pub adds_all: bool,
    /// The globs of the tools that it adds otherwise.
    pub tools: Vec<&'a str>,
}

impl Route {
    /// Tells `server` of the route behind `gate`, and returns it. Returns `None` if the gate does
    /// not take the server's tokens.
    pub fn register(gate: &Gate, listing: Listing, server: &Server) -> Option<Self> {
        let issuer = server.url.url();
        let authenticator = &gate.auth.authenticator;
        let signs_in = |source: &&Source| {
            source
                .authorization_servers()
                .iter()
                .any(|server| server == issuer)
        };
        let source = authenticator.sources().iter().find(signs_in)?;
        let audience = authenticator.audience.as_ref()?;
        let resource = audience.resource.clone()?;
        let required = audience.scopes.clone();
        let optional: Vec<String> = gate
            .optional_scopes
            .iter()
            .chain(server.scopes.names())
            .cloned()
            .collect();
        let terms = RouteTerms {
            audiences: audience.audiences.clone(),
            implied: authenticator.route_scopes.clone(),
            offered: required.iter().chain(&optional).cloned().collect(),
        };
        server.scopes.add_route(&resource, terms);
        Some(Self {
            gate: gate.clone(),
            source: source.clone(),
            resource,
            required,
            optional,
            listing,
        })
    }

    /// Returns the route's name for people, which is its path unless the operator gave a title.
    pub fn title(&self) -> &str {
        if let Some(title) = &self.listing.title {
            return title;
        }
        match self.resource.match_indices('/').nth(2) {
            Some((start, _)) => &self.resource[start..],
            None => &self.resource,
        }
    }

    /// Explains each of `scopes`, with the operator's words and the tools that it adds here.
    pub fn describe<'a>(&'a self, server: &'a Server, scopes: &'a [String]) -> Vec<ShownScope<'a>> {
        let implied = self.gate.auth.authenticator.route_scopes.as_deref();
        let mut shown = Vec::new();
        for name in scopes {
            let mut tools = BTreeSet::new();
            for (scope, added) in &self.listing.scope_tools {
                if scope == name || implied.is_some_and(|table| table.implies(name, scope)) {
                    tools.extend(added.iter().map(String::as_str));
                }
            }
            shown.push(ShownScope {
                name,
                description: server.scopes.description(name),
                adds_all: tools.contains("*"),
                tools: tools.into_iter().collect(),
            });
        }
        shown
    }

    /// Returns whether `url` is the route's URL. The case of scheme and host, a final slash and a
    /// query are ignored.
    pub fn is_at(&self, url: &str) -> bool {
        is_url_of(url, &self.resource)
    }

    /// Returns the required scopes, and those in `asked` that the route knows. Unknown ones are
    /// dropped, because a backend reads `X-Auth-Scopes` and a client must not invent its entries.
    pub fn grantable(&self, asked: Option<&str>) -> Vec<String> {
        let mut scopes = self.required.clone();
        scopes.extend(self.named_in(asked).cloned());
        scopes.sort();
        scopes.dedup();
        scopes
    }

    /// Returns the scopes that a client may ask for, apart from those in `asked`.
    pub fn optional_beside(&self, asked: &[String]) -> Vec<String> {
        let mut scopes = self.optional.clone();
        scopes.retain(|scope| !asked.contains(scope));
        scopes
    }

    /// Returns those of `granted` that a client could still ask for.
    pub fn still_offered(&self, granted: &[String]) -> Vec<String> {
        let mut scopes = granted.to_vec();
        scopes.retain(|scope| self.required.contains(scope) || self.optional.contains(scope));
        scopes
    }

    /// Returns the route's optional scopes that the list `asked` names.
    pub fn named_in<'a>(&'a self, asked: Option<&str>) -> impl Iterator<Item = &'a String> {
        self.optional.iter().filter(move |scope| {
            let mut names = asked.unwrap_or_default().split(' ');
            names.any(|full| is_spelling_of(full, scope))
        })
    }

    /// Runs the checks that a request of `principal` would pass. `named` is set to their identity
    /// even if they are refused.
    pub async fn admit(
        &self,
        principal: Principal,
        named: &mut Option<Identity>,
    ) -> Result<Identity, Refusal> {
        self.gate
            .auth
            .authenticator
            .admit(&self.source, principal, named)
            .await
    }
}

/// Returns whether `url` names the route `resource`, as in [`Route::is_at`].
pub(super) fn is_url_of(url: &str, resource: &str) -> bool {
    url::Url::parse(url).is_ok_and(|url| {
        url.fragment().is_none()
            && url[..url::Position::AfterPath].trim_end_matches('/') == resource
    })
}
