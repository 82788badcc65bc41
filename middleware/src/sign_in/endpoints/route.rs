//! Gives the sign-in endpoints a view of one route: its URL, its scopes and its admission.

use crate::gate::Gate;
use crate::identity::Identity;
use crate::identity::principal::Principal;
use crate::identity::source::Source;
use crate::mcp::refusal::Refusal;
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
}

impl Route {
    /// Tells `server` of the route behind `gate`, and returns it. Returns `None` if the gate does
    /// not take the server's tokens.
    pub fn register(gate: &Gate, server: &Server) -> Option<Self> {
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
        let optional = gate
            .optional_scopes
            .iter()
            .chain(server.scopes.names())
            .cloned()
            .collect();
        let terms = RouteTerms {
            audiences: audience.audiences.clone(),
            implied: authenticator.route_scopes.clone(),
        };
        server.scopes.add_route(&resource, terms);
        Some(Self {
            gate: gate.clone(),
            source: source.clone(),
            resource,
            required,
            optional,
        })
    }

    /// Returns whether `url` is the route's URL. The case of scheme and host, a final slash and a
    /// query are ignored.
    pub fn is_at(&self, url: &str) -> bool {
        url::Url::parse(url).is_ok_and(|url| {
            url.fragment().is_none()
                && url[..url::Position::AfterPath].trim_end_matches('/') == self.resource
        })
    }

    /// Returns the required scopes, and those in `asked` that the route knows. Unknown ones are
    /// dropped, because a backend reads `X-Auth-Scopes` and a client must not invent its entries.
    pub fn grantable(&self, asked: Option<&str>) -> Vec<String> {
        let is_asked = |scope: &&String| {
            asked
                .unwrap_or_default()
                .split(' ')
                .any(|full| is_spelling_of(full, scope))
        };
        let required = self.required.iter();
        let mut scopes: Vec<String> = required
            .chain(self.optional.iter().filter(is_asked))
            .cloned()
            .collect();
        scopes.sort();
        scopes.dedup();
        scopes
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
