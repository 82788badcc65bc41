//! Establishes who is calling: tokens, verifiers, sources, admission, and the resulting
//! [`Identity`].

pub(crate) mod actor;
pub(crate) mod admission;
pub(crate) mod agents;
pub(crate) mod audience;
pub(crate) mod authenticator;
pub(crate) mod blocks;
pub(crate) mod deny_list;
pub(crate) mod groups;
pub(crate) mod name_list;
pub(crate) mod names;
pub(crate) mod owner;
pub(crate) mod pins;
pub(crate) mod presence;
pub(crate) mod principal;
pub(crate) mod source;
pub mod stdio;
#[cfg(test)]
pub(crate) mod test_support;
pub(crate) mod token;
pub(crate) mod unknown;
pub(crate) mod verifier;

use std::sync::Arc;
use std::time::SystemTime;

use self::actor::Actor;
use self::names::is_among;
use self::owner::SeatOwner;
use self::principal::{Principal, ProviderAccount};
use crate::base::scopes::RouteScopes;
use crate::base::share::Holder;

/// The source of an identity that `seatgate::testing` created without verifying anything.
pub(crate) const UNVERIFIED: &str = "testing";

/// A verified and admitted caller. Immutable, cheap to clone, and made only by the authenticate layer
/// or, marked as unverified, by `seatgate::testing`.
///
/// It is in the extensions of every request that passed a credential layer, except for a local bearer
/// token that has no user.
#[derive(Clone, Debug)]
pub struct Identity(Arc<IdentityInner>, Aliases, View);

/// As whom an [`Identity`] is being judged. The default is the token that was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct View {
    scopes: ScopeView,
    /// How many agents are left off the end of the chain.
    ancestor: usize,
}

/// Which scopes an [`Identity`] shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ScopeView {
    /// Those of the token that was sent.
    #[default]
    Token,
    /// Those of the provider's token from which it was made.
    Provider,
}

/// The earlier names of a renamed account. Only deny rules and `deny_users` match them.
type Aliases = Option<Arc<[String]>>;

#[derive(Clone, Debug)]
pub(crate) struct IdentityInner {
    pub principal: Principal,
    pub source: &'static str,
    pub source_name: Arc<str>,
    /// The name, where a source's prefix or a pin makes it differ from the login.
    pub prefixed: Option<String>,
    /// What the profile made of the name, if it had to change it.
    pub mapped: Option<String>,
    pub node_id: Option<Arc<str>>,
    pub route_scopes: Option<Arc<RouteScopes>>,
}

impl Identity {
    /// Returns the id to store this caller's data under. No two people share one.
    pub fn user_id(&self) -> &str {
        self.0.mapped.as_deref().unwrap_or_else(|| self.name())
    }

    /// Returns the user id with its source's prefix, before a profile maps it. Rules and
    /// `deny_users` match this name. With [`UserPins`](crate::UserPins) it is the first name that
    /// the account had.
    pub fn name(&self) -> &str {
        self.0
            .prefixed
            .as_deref()
            .unwrap_or_else(|| self.principal().login())
    }

    /// Returns a name to show to people. The caller may have chosen it, so base no decision on it.
    pub fn display_name(&self) -> &str {
        self.principal()
            .display_name()
            .unwrap_or_else(|| self.name())
    }

    /// Returns the issuer's permanent id for the caller.
    pub fn subject(&self) -> &str {
        self.principal().subject()
    }

    /// Returns the issuer that vouches for the subject.
    pub fn issuer(&self) -> &str {
        self.principal().issuer()
    }

    /// Returns the kind of credential: `oidc`, `gitlab-pat`, `github-pat`, `seat-token`,
    /// `local-bearer`, or a custom verifier's [`kind`](crate::Verifier::kind).
    pub fn source(&self) -> &'static str {
        self.0.source
    }

    /// Returns the name of the [`Source`](crate::Source) that verified the credential.
    pub fn source_name(&self) -> &str {
        &self.0.source_name
    }

    /// Returns the token's scopes.
    pub fn scopes(&self) -> &[String] {
        match (self.2.scopes, self.provider_scopes()) {
            (ScopeView::Provider, Some(scopes)) => scopes,
            _ => {
                let narrowed = self.actor().and_then(Actor::scopes);
                narrowed.unwrap_or_else(|| self.principal().scopes())
            }
        }
    }

    /// For a token from signing in, returns all scopes and roles that the provider gave the person,
    /// and those that the person granted the client themselves.
    ///
    /// The token may hold fewer. Code outside a [`Policy`](crate::Policy) that refuses callers for
    /// having a scope must look here too.
    pub fn provider_scopes(&self) -> Option<&[String]> {
        self.principal().provider_scopes()
    }

    /// Returns whether the token holds `scope`, or a scope that implies it.
    pub fn has_scope(&self, scope: &str) -> bool {
        let implies = |held: &str| {
            self.0
                .route_scopes
                .as_ref()
                .is_some_and(|table| table.implies(held, scope))
        };
        self.scopes()
            .iter()
            .any(|held| held == scope || implies(held))
    }

    /// Returns the groups that the provider named.
    pub fn groups(&self) -> &[String] {
        self.principal().groups()
    }

    /// Returns the OAuth client that the token was issued to.
    pub fn client(&self) -> Option<&str> {
        self.principal().client()
    }

    /// Returns the agent that acts for this user, if the token is an agent's. Everything else here
    /// describes the user.
    pub fn actor(&self) -> Option<&Actor> {
        self.principal().actor()?.chain().nth(self.2.ancestor)
    }

    /// Returns the [id](Actor::id) of the actor's token, or an empty string if the user acts
    /// themselves.
    pub fn actor_id(&self) -> &str {
        self.actor().map_or("", Actor::id)
    }

    /// Returns when the credential expires, if it has an expiry.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.principal().expires_at()
    }

    /// Returns the plane, which is one deployment's data, that a seat token belongs to.
    pub fn plane(&self) -> Option<&str> {
        self.principal().seat().map(|(plane, _)| plane)
    }

    /// Returns a seat token's generation, which counts the mintings of all seat tokens.
    pub fn generation(&self) -> Option<u64> {
        self.principal().seat().map(|(_, generation)| generation)
    }

    /// Returns the person who answers for the caller's seat, if it has an owner.
    pub fn owner(&self) -> Option<&SeatOwner> {
        self.principal().owner()
    }

    /// Returns the caller's account at GitLab or GitHub.
    pub fn provider(&self) -> Option<&ProviderAccount> {
        self.principal().provider()
    }

    /// Returns the caller's `@node` in the identity graph, if they are bound to one.
    pub fn node_id(&self) -> Option<&str> {
        self.0.node_id.as_deref()
    }

    /// Returns whether [`groups`](Self::groups) lists all of the caller's groups. If it does not,
    /// code that denies by group should deny this caller.
    pub fn groups_known(&self) -> bool {
        self.principal().groups_known()
    }

    /// Returns whether [`scopes`](Self::scopes) lists all of the token's scopes.
    pub fn scopes_known(&self) -> bool {
        self.principal().scopes_known()
    }

    /// Returns whether the client is known. If it is, a [`client`](Self::client) of `None` means
    /// that the token belongs to no client.
    pub fn client_known(&self) -> bool {
        self.principal().client_known()
    }

    pub(crate) fn new(facts: IdentityInner) -> Self {
        Self(Arc::new(facts), None, View::default())
    }

    /// Returns the holder of each token from which this one was made: the provider's token behind a
    /// sign-in, and each ancestor of an agent. A call is allowed only if it is allowed to them too.
    pub(crate) fn other_views(&self) -> impl Iterator<Item = Self> + Send + '_ {
        let agents = self.actor().map_or(0, |actor| actor.chain().count());
        let kinds = if self.provider_scopes().is_some() {
            2
        } else {
            1
        };
        // The number 0 would be this identity itself.
        (1..(agents + 1) * kinds).rev().map(move |number| {
            let view = View {
                scopes: [ScopeView::Token, ScopeView::Provider][number % kinds],
                ancestor: number / kinds,
            };
            Self(Arc::clone(&self.0), self.1.clone(), view)
        })
    }

    /// Returns whether `other` has the same groups and scopes. A provider can change those while a
    /// token stays the same.
    pub(crate) fn has_rights_of(&self, other: &Self) -> bool {
        self.groups() == other.groups()
            && self.groups_known() == other.groups_known()
            && self.principal().scopes() == other.principal().scopes()
            && self.provider_scopes() == other.provider_scopes()
            && self.scopes_known() == other.scopes_known()
    }

    pub(crate) fn has_tool_list(&self) -> bool {
        self.actor().is_some_and(Actor::has_tool_list)
    }

    /// Returns the caller under the `name` that is pinned to their account, with their other names
    /// as `aliases`.
    pub(crate) fn pinned(
        &self,
        name: String,
        mapped: Option<String>,
        aliases: Vec<String>,
    ) -> Self {
        Self(
            Arc::new(IdentityInner {
                prefixed: Some(name),
                mapped,
                ..IdentityInner::clone(&self.0)
            }),
            Some(aliases.into()),
            self.2,
        )
    }

    pub(crate) fn aliases(&self) -> &[String] {
        self.1.as_deref().unwrap_or_default()
    }

    pub(crate) fn has_aliases(&self) -> bool {
        self.1.is_some()
    }

    pub(crate) fn holder(&self) -> Holder {
        self.principal().holder()
    }

    pub(crate) fn principal(&self) -> &Principal {
        &self.0.principal
    }

    pub(crate) fn is_unverified(&self) -> bool {
        cfg!(feature = "testing") && self.source() == UNVERIFIED && self.source_name() == UNVERIFIED
    }

    /// Returns whether this is a local bearer token without a user. It may enter, and no identity
    /// headers are sent for it.
    pub(crate) fn is_anonymous(&self) -> bool {
        self.principal().login().is_empty()
    }

    /// Whether `name` is this caller's, ignoring case where the provider does.
    #[cfg(feature = "rules")]
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.principal().same_name(self.name(), name)
    }

    /// Returns whether `name` could be meant for this caller, which is enough for a denial.
    ///
    /// Case is ignored at every provider. The mapped id counts too, because people copy that one
    /// from a backend, and so does every earlier name of the account.
    pub(crate) fn may_be_named(&self, name: &str) -> bool {
        [self.name(), self.user_id()]
            .into_iter()
            .any(|own| unicase::eq(own, name))
            || is_among(self.aliases(), name)
    }

    #[cfg(feature = "graph")]
    pub(crate) fn bind(&mut self, node_id: Arc<str>) {
        Arc::make_mut(&mut self.0).node_id = Some(node_id);
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum_core::extract::FromRequestParts<S> for Identity {
    type Rejection = crate::mcp::refusal::Refusal;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        parts.extensions.get().cloned().ok_or_else(|| {
            tracing::error!(
                "a handler asked for an identity: mount a Gate or a credential layer around it"
            );
            crate::mcp::refusal::Refusal::Misconfigured
        })
    }
}
