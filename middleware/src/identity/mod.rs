//! Who is calling.

pub(crate) mod admission;
pub(crate) mod audience;
pub(crate) mod authenticator;
pub(crate) mod blocks;
pub(crate) mod groups;
pub(crate) mod names;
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

use self::names::is_among;
use self::principal::{Principal, ProviderAccount};
use crate::base::scopes::RouteScopes;
use crate::base::share::Holder;

/// The source of an identity that a test has made up.
pub(crate) const UNVERIFIED: &str = "testing";

/// A verified and admitted caller. Immutable, cheap to clone, and made only by the authenticate layer
/// or, marked as unverified, by `seatgate::testing`.
///
/// It is in the extensions of every request that passed a credential layer, except for a local bearer
/// token that has no user.
#[derive(Clone, Debug)]
pub struct Identity(Arc<IdentityInner>, Aliases, ScopeView);

/// Which scopes an [`Identity`] shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ScopeView {
    /// Those of the token that was sent.
    Token,
    /// Those of the provider's token from which it was made.
    Provider,
}

/// The other names that the account has had, if any. They count for denials alone.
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
    /// The id to file this caller's data under. No two people share one.
    pub fn user_id(&self) -> &str {
        self.0.mapped.as_deref().unwrap_or_else(|| self.name())
    }

    /// The id with its source's prefix, before a profile maps it. Rules and `deny_users` match this. With
    /// [`UserPins`](crate::UserPins) it is the first that the account had.
    pub fn name(&self) -> &str {
        self.0
            .prefixed
            .as_deref()
            .unwrap_or_else(|| self.principal().login())
    }

    /// A name to show to people. The caller may have chosen it, so decide nothing by it.
    pub fn display_name(&self) -> &str {
        self.principal()
            .display_name()
            .unwrap_or_else(|| self.name())
    }

    /// The issuer's own lasting id for the caller.
    pub fn subject(&self) -> &str {
        self.principal().subject()
    }

    /// Who vouches for the subject.
    pub fn issuer(&self) -> &str {
        self.principal().issuer()
    }

    /// The kind of credential: `oidc`, `gitlab-pat`, `github-pat`, `seat-token`, `local-bearer`, or a
    /// verifier's own.
    pub fn source(&self) -> &'static str {
        self.0.source
    }

    /// The name of the [`Source`](crate::Source) that verified the credential.
    pub fn source_name(&self) -> &str {
        &self.0.source_name
    }

    /// The scopes in the token.
    pub fn scopes(&self) -> &[String] {
        match (self.2, self.provider_scopes()) {
            (ScopeView::Provider, Some(scopes)) => scopes,
            _ => self.principal().scopes(),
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

    /// Whether the token holds `scope`, or one that implies it.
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

    /// The groups that the provider named.
    pub fn groups(&self) -> &[String] {
        self.principal().groups()
    }

    /// The OAuth client that the token was issued to.
    pub fn client(&self) -> Option<&str> {
        self.principal().client()
    }

    /// When the credential stops being valid, if it says.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.principal().expires_at()
    }

    /// A seat's plane.
    pub fn plane(&self) -> Option<&str> {
        self.principal().seat().map(|(plane, _)| plane)
    }

    /// A seat token's generation.
    pub fn generation(&self) -> Option<u64> {
        self.principal().seat().map(|(_, generation)| generation)
    }

    /// The account at GitLab or GitHub.
    pub fn provider(&self) -> Option<&ProviderAccount> {
        self.principal().provider()
    }

    /// The caller's `@node` in the identity graph, if it is bound to one.
    pub fn node_id(&self) -> Option<&str> {
        self.0.node_id.as_deref()
    }

    /// Whether [`groups`](Self::groups) are all that the caller has. If not, let no denial by group miss.
    pub fn groups_known(&self) -> bool {
        self.principal().groups_known()
    }

    /// Whether [`scopes`](Self::scopes) are all that the token has.
    pub fn scopes_known(&self) -> bool {
        self.principal().scopes_known()
    }

    /// Whether a [`client`](Self::client) of `None` means that the token belongs to none.
    pub fn client_known(&self) -> bool {
        self.principal().client_known()
    }

    pub(crate) fn new(facts: IdentityInner) -> Self {
        Self(Arc::new(facts), None, ScopeView::Token)
    }

    /// For a token from signing in, returns the caller with the scopes of their provider's token.
    /// A call is allowed only if it is allowed to that identity too.
    pub(crate) fn at_provider(&self) -> Option<Self> {
        self.provider_scopes()?;
        Some(Self(
            Arc::clone(&self.0),
            self.1.clone(),
            ScopeView::Provider,
        ))
    }

    /// The same caller under the name that is pinned to them.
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

    /// A local bearer token without a user: it may enter, and there is nobody to stamp.
    pub(crate) fn is_anonymous(&self) -> bool {
        self.principal().login().is_empty()
    }

    /// Whether `name` is this caller's, ignoring case where the provider does.
    #[cfg(feature = "rules")]
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.principal().same_name(self.name(), name)
    }

    /// Whether `name` could be meant for this caller, which is enough for a denial. Case is ignored at any
    /// provider, and the mapped id counts too, since that is the one that people copy from a backend. So
    /// does every name that the account has had.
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
