//! Defines [`Principal`]: the facts that a verifier has established about a token's holder.

#[cfg(feature = "sign-in")]
pub(crate) mod stored;

use crate::base::share::Holder;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::actor::Actor;
use super::agents::Derived;
use super::owner::SeatOwner;
use super::unknown::{ClaimKind, Text, Unknown};

/// A verified token's holder, who has not yet been admitted or given a user id. It is cheap to
/// clone, so verifiers cache it.
///
/// A principal is taken to have no groups, scopes or client other than those that it is given. A
/// verifier that could not find them all must say so, as with
/// [`with_unknown_groups`](Self::with_unknown_groups).
#[derive(Clone, Debug)]
pub struct Principal(Arc<Claims>, Option<Arc<Derived>>);

/// An account at GitLab or GitHub.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderAccount {
    /// The kind of provider: `gitlab` or `github`.
    pub provider: &'static str,
    /// The instance's URL.
    pub base_url: String,
    /// The numeric id, which never changes.
    pub user_id: String,
    /// The login, which its owner can change.
    pub username: String,
    /// The name on the profile.
    pub display_name: String,
}

/// What kind of thing a token is, which decides whether a route's audiences and scopes apply to it.
#[derive(Clone, Debug, Default)]
pub(crate) enum Credential {
    /// An OAuth token for these audiences. Its holder can get another one with more scopes.
    OAuth(Box<[String]>),
    /// A token from signing in, which is valid only for the route with this URL.
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    Granted(Box<str>),
    /// A long-lived key, such as a seat token or a personal access token. Audiences and required
    /// scopes do not apply to it.
    Static,
    /// The verifier did not say. Required scopes apply, so that no token is exempt by omission.
    #[default]
    Unspecified,
}

/// The fields of a [`Principal`]. Caches hold thousands, so they are boxed slices without spare
/// capacity.
#[derive(Clone, Debug, Default)]
struct Claims {
    issuer: Box<str>,
    subject: Box<str>,
    login: Box<str>,
    display_name: Option<Box<str>>,
    credential: Credential,
    scopes: Box<[String]>,
    /// Those of the scopes that an administrator assigned, and no client can ask for.
    roles: Box<[String]>,
    /// For a token that was made from a provider's token: the scopes of that one.
    provider_scopes: Option<Box<[String]>>,
    groups: Box<[String]>,
    client: Option<Box<str>>,
    actor: Option<Actor>,
    /// The gateway's own client at the provider, through which the holder signed in.
    application: Option<Box<str>>,
    kept: Box<[(String, Vec<String>)]>,
    unknown: Box<[Unknown]>,
    expires_at: Option<SystemTime>,
    fresh_until: Option<Instant>,
    seat: Option<(Box<str>, u64)>,
    owner: Option<Arc<SeatOwner>>,
    provider: Option<Box<ProviderAccount>>,
    ignores_case: bool,
    anonymous: bool,
    /// The key of the caller's share of limited resources, derived from the issuer and subject.
    holder: Holder,
}

impl Principal {
    /// Creates a principal. `issuer` and `subject` identify the holder permanently, and own their
    /// sessions. `login` becomes the user id. If any of the three is empty, the caller is refused.
    pub fn new(
        issuer: impl Into<String>,
        subject: impl Into<String>,
        login: impl Into<String>,
    ) -> Self {
        let issuer = text(issuer);
        let subject = text(subject);
        let login = text(login);
        let holder = Holder::of((&issuer, &subject));
        let claims = Claims {
            issuer,
            subject,
            login,
            holder,
            ..Claims::default()
        };
        Self(Arc::new(claims), None)
    }

    /// Adds a name to show to people.
    pub fn with_display_name(self, name: impl Into<String>) -> Self {
        self.with(|claims| claims.display_name = Some(text(name)))
    }

    /// Marks the token as an OAuth token for `audiences`, so that a route checks its audience.
    pub fn with_audiences(self, audiences: Vec<String>) -> Self {
        self.with(|claims| claims.credential = Credential::OAuth(audiences.into()))
    }

    /// Marks the token as a static credential, such as an API key. A route's `required_scopes` do
    /// not apply to it.
    pub fn into_static(self) -> Self {
        self.with(|claims| claims.credential = Credential::Static)
    }

    /// Adds the token's scopes.
    pub fn with_scopes(self, scopes: Vec<String>) -> Self {
        self.with(|claims| claims.scopes = scopes.into())
    }

    /// Adds the scopes of the provider's token from which this token was made, as at a sign-in.
    ///
    /// Policies must then allow each call twice: with the token's own scopes, and with `scopes` in
    /// their place. A client therefore cannot get past a deny rule by leaving a scope out.
    pub fn with_provider_scopes(self, scopes: Vec<String>) -> Self {
        self.with(|claims| claims.provider_scopes = Some(scopes.into()))
    }

    /// Adds the holder's groups.
    pub fn with_groups(self, groups: Vec<String>) -> Self {
        self.with(|claims| claims.groups = groups.into())
    }

    /// Adds the OAuth client that the token was issued to.
    pub fn with_client(self, client: impl Into<String>) -> Self {
        self.with(|claims| claims.client = Some(text(client)))
    }

    /// Says that the token is held by `actor`, which acts for this principal.
    ///
    /// Policies must then allow each call for the actor, for each of its ancestors, and for the
    /// principal alone.
    pub fn with_actor(self, actor: Actor) -> Self {
        self.with(|claims| claims.actor = Some(actor))
    }

    /// Adds the values of a claim, for [`Allowlist::claim`](crate::Allowlist::claim).
    pub fn with_claim(self, name: impl Into<String>, values: Vec<String>) -> Self {
        self.with(|claims| push(&mut claims.kept, (name.into(), values)))
    }

    /// Says that the holder may have more groups than those given, so that every deny rule on a group
    /// applies. `cause` and `fix` are logged for the operator when that decides a call.
    pub fn with_unknown_groups(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Groups, cause, fix))
    }

    /// Says that the token may have more scopes than those given, so that every deny rule on a
    /// scope applies. `cause` and `fix` are logged when that decides a call.
    pub fn with_unknown_scopes(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Scopes, cause, fix))
    }

    /// Says that the token's OAuth client is not known, so that every deny rule on the client
    /// applies. `cause` and `fix` are logged when that decides a call.
    pub fn with_unknown_client(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Client, cause, fix))
    }

    /// Says that the holder's other tokens may give another login, so that every denial of a user applies.
    pub fn with_unknown_login(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Login, cause, fix))
    }

    /// Sets the time from which the token is refused, whatever the verifier says.
    pub fn with_expiry(mut self, time: SystemTime) -> Self {
        if let Some(derived) = &mut self.1 {
            Arc::make_mut(derived).expires_at = time;
        }
        self.with(|claims| claims.expires_at = Some(time))
    }

    /// Names the person who answers for this holder. The token is refused while they are blocked or
    /// denied, or while their provider refuses them.
    pub fn with_owner(self, owner: SeatOwner) -> Self {
        self.with(|claims| claims.owner = Some(Arc::new(owner)))
    }

    /// Sets how long from now this verdict holds. Open streams are judged again after that. The
    /// default is 30 s.
    pub fn fresh_for(self, lifetime: Duration) -> Self {
        self.with(|claims| claims.fresh_until = Instant::now().checked_add(lifetime))
    }

    /// Says that the provider ignores ASCII case in user and group names.
    pub fn ignoring_case(self) -> Self {
        self.with(|claims| claims.ignores_case = true)
    }

    /// Returns the issuer that vouches for the subject.
    pub fn issuer(&self) -> &str {
        &self.0.issuer
    }

    /// Returns the issuer's permanent id for the holder.
    pub fn subject(&self) -> &str {
        &self.0.subject
    }

    /// Returns the provider's name for the holder.
    pub fn login(&self) -> &str {
        &self.0.login
    }

    /// Returns the token's scopes.
    pub fn scopes(&self) -> &[String] {
        &self.0.scopes
    }

    /// Returns the holder's groups.
    pub fn groups(&self) -> &[String] {
        &self.0.groups
    }

    /// Returns the OAuth client that the token was issued to.
    pub fn client(&self) -> Option<&str> {
        self.0.client.as_deref()
    }

    /// Returns the agent that acts for this principal, if the token is an agent's.
    pub fn actor(&self) -> Option<&Actor> {
        match &self.1 {
            Some(derived) => derived.actor.as_ref(),
            None => self.0.actor.as_ref(),
        }
    }

    /// Returns whether [`groups`](Self::groups) lists all of the holder's groups.
    pub fn groups_known(&self) -> bool {
        self.unknown(ClaimKind::Groups).is_none()
    }

    /// Returns whether [`scopes`](Self::scopes) lists all of the token's scopes.
    pub fn scopes_known(&self) -> bool {
        self.unknown(ClaimKind::Scopes).is_none()
    }

    /// Returns whether the client is known. If it is, a [`client`](Self::client) of `None` means
    /// that the token belongs to no client.
    pub fn client_known(&self) -> bool {
        self.unknown(ClaimKind::Client).is_none()
    }

    pub(crate) fn with_unknown(self, unknown: Unknown) -> Self {
        self.with(|claims| push(&mut claims.unknown, unknown))
    }

    #[cfg(feature = "oidc")]
    pub(crate) fn with_roles(self, roles: Vec<String>) -> Self {
        self.with(|claims| claims.roles = roles.into())
    }

    pub(crate) fn provider_scopes(&self) -> Option<&[String]> {
        self.0.provider_scopes.as_deref()
    }

    /// Returns whether the token was issued to `client`, or comes from a sign-in through the
    /// gateway's application `client`.
    pub(crate) fn came_through(&self, client: &str) -> bool {
        self.client() == Some(client) || self.0.application.as_deref() == Some(client)
    }

    /// Returns whether a client can request `scope`. It cannot request a role, which an
    /// administrator assigns.
    pub(crate) fn was_requested(&self, scope: &String) -> bool {
        !self.0.roles.contains(scope)
    }

    pub(crate) fn unknown(&self, fact: ClaimKind) -> Option<&Unknown> {
        self.0.unknown.iter().find(|unknown| unknown.fact == fact)
    }

    /// Returns the values of the claim `name`. They are empty unless the verifier kept that claim.
    pub(crate) fn claim(&self, name: &str) -> &[String] {
        self.0
            .kept
            .iter()
            .find(|(kept, _)| kept == name)
            .map_or(&[], |(_, values)| values)
    }

    /// The holder of a local bearer token that has no user.
    pub(crate) fn anonymous(issuer: &str) -> Self {
        Self::new(issuer, "", "")
            .into_static()
            .with(|claims| claims.anonymous = true)
    }

    pub(crate) fn with_seat(self, plane: impl Into<String>, generation: u64) -> Self {
        self.into_static()
            .with(|claims| claims.seat = Some((text(plane), generation)))
    }

    #[cfg(any(feature = "gitlab", feature = "github"))]
    pub(crate) fn with_provider(self, account: ProviderAccount) -> Self {
        self.with(|claims| claims.provider = Some(Box::new(account)))
    }

    pub(crate) fn holder(&self) -> Holder {
        self.0.holder
    }

    /// Returns whether issuer, subject and login are all present, or the principal is anonymous on
    /// purpose.
    pub(crate) fn names_someone(&self) -> bool {
        self.0.anonymous || ![self.issuer(), self.subject(), self.login()].contains(&"")
    }

    pub(crate) fn display_name(&self) -> Option<&str> {
        self.0
            .display_name
            .as_deref()
            .filter(|name| !name.is_empty())
    }

    pub(crate) fn credential(&self) -> &Credential {
        &self.0.credential
    }

    pub(crate) fn expires_at(&self) -> Option<SystemTime> {
        let own = self.derived().map(|derived| derived.expires_at);
        self.0.expires_at.into_iter().chain(own).min()
    }

    /// Returns this principal as the holder of a delegated token that was made from their own.
    pub(crate) fn with_derived(self, derived: Arc<Derived>) -> Self {
        Self(self.0, Some(derived))
    }

    pub(crate) fn derived(&self) -> Option<&Derived> {
        self.1.as_deref()
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.expires_at()
            .is_some_and(|time| time <= crate::base::clock::now())
    }

    pub(crate) fn fresh_until(&self) -> Option<Instant> {
        self.0.fresh_until
    }

    pub(crate) fn seat(&self) -> Option<(&str, u64)> {
        self.0
            .seat
            .as_ref()
            .map(|(plane, generation)| (&**plane, *generation))
    }

    pub(crate) fn owner(&self) -> Option<&SeatOwner> {
        self.0.owner.as_deref()
    }

    pub(crate) fn provider(&self) -> Option<&ProviderAccount> {
        self.0.provider.as_deref()
    }

    /// Estimates the bytes that the principal's strings take, to weigh it in a cache.
    #[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
    pub(crate) fn size(&self) -> usize {
        fn list_size(list: &[String]) -> usize {
            list.iter()
                .map(|text| size_of::<String>() + text.len())
                .sum()
        }
        let claims = &*self.0;
        let mut size = claims.issuer.len() + claims.subject.len() + claims.login.len();
        size += claims.display_name.as_deref().map_or(0, str::len);
        size += claims.client.as_deref().map_or(0, str::len);
        size += list_size(&claims.scopes) + list_size(&claims.roles) + list_size(&claims.groups);
        size += claims.provider_scopes.as_deref().map_or(0, list_size);
        size += claims.actor.as_ref().map_or(0, Actor::size);
        if let Credential::OAuth(audiences) = &claims.credential {
            size += list_size(audiences);
        }
        for (name, values) in &claims.kept {
            size += size_of::<String>() + name.len() + list_size(values);
        }
        for unknown in &claims.unknown {
            size += size_of::<Unknown>();
            if let Text::Owned(cause) = &unknown.cause {
                size += cause.len();
            }
        }
        size
    }

    /// Compares two user or group names as this principal's provider does.
    pub(crate) fn same_name(&self, one: &str, other: &str) -> bool {
        if self.0.ignores_case {
            one.eq_ignore_ascii_case(other)
        } else {
            one == other
        }
    }

    /// Applies `change`, and first copies the fields if another clone shares them.
    fn with(mut self, change: impl FnOnce(&mut Claims)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

fn push<T>(items: &mut Box<[T]>, item: T) {
    *items = std::mem::take(items).into_iter().chain([item]).collect();
}

fn text(text: impl Into<String>) -> Box<str> {
    text.into().into()
}
