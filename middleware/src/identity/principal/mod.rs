//! What a verifier has proved about a token's holder.

#[cfg(feature = "sign-in")]
pub(crate) mod stored;

use crate::base::share::Holder;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::unknown::{ClaimKind, Text, Unknown};

/// A proven subject, not yet admitted or named. Cheap to clone, so verifiers cache it.
///
/// It is known to have no groups, scopes or client but those that it is given. A verifier that could not
/// find them all out says so, as with [`with_unknown_groups`](Self::with_unknown_groups).
#[derive(Clone, Debug)]
pub struct Principal(Arc<Claims>);

/// An account at GitLab or GitHub.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProviderAccount {
    /// `gitlab` or `github`.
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
    /// Issued to a client for these audiences. Its holder can get one with other scopes.
    OAuth(Box<[String]>),
    /// Issued by us for the one route with this URL, whatever audiences that takes from others.
    #[cfg_attr(not(feature = "sign-in"), expect(dead_code))]
    Granted(Box<str>),
    /// Made once and handed over, as a seat's or a personal token is. It has no audience, and is asked for no scope.
    Static,
    /// The verifier did not say. It is asked for scopes, so that none is exempt by omission.
    #[default]
    Unspecified,
}

/// Caches hold thousands, so nothing here keeps spare room.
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
    /// The gateway's own client at the provider, through which the holder signed in.
    application: Option<Box<str>>,
    kept: Box<[(String, Vec<String>)]>,
    unknown: Box<[Unknown]>,
    expires_at: Option<SystemTime>,
    fresh_until: Option<Instant>,
    seat: Option<(Box<str>, u64)>,
    provider: Option<Box<ProviderAccount>>,
    ignores_case: bool,
    anonymous: bool,
    /// Of the issuer and subject, which never change.
    holder: Holder,
}

impl Principal {
    /// `issuer` and `subject` name the holder for good, and own its sessions. `login` becomes the user id.
    /// If any of them is empty, the caller is refused.
    pub fn new(
        issuer: impl Into<String>,
        subject: impl Into<String>,
        login: impl Into<String>,
    ) -> Self {
        let issuer = text(issuer);
        let subject = text(subject);
        let login = text(login);
        let holder = Holder::of((&issuer, &subject));
        Self(Arc::new(Claims {
            issuer,
            subject,
            login,
            holder,
            ..Claims::default()
        }))
    }

    /// Adds a name to show to people.
    pub fn with_display_name(self, name: impl Into<String>) -> Self {
        self.with(|claims| claims.display_name = Some(text(name)))
    }

    /// Makes it an OAuth grant for `audiences`, so that a route's audiences apply.
    pub fn with_audiences(self, audiences: Vec<String>) -> Self {
        self.with(|claims| claims.credential = Credential::OAuth(audiences.into()))
    }

    /// Makes it a static credential, such as an API key, which a route's `required_scopes` do not apply to.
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

    /// Adds the values of a claim, for [`Allowlist::claim`](crate::Allowlist::claim).
    pub fn with_claim(self, name: impl Into<String>, values: Vec<String>) -> Self {
        self.with(|claims| push(&mut claims.kept, (name.into(), values)))
    }

    /// Says that the holder may have more groups than those given, so that every deny rule on a group
    /// applies. `cause` and `fix` are logged for the operator when that decides a call.
    pub fn with_unknown_groups(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Groups, cause, fix))
    }

    /// The same for scopes.
    pub fn with_unknown_scopes(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Scopes, cause, fix))
    }

    /// The same for the OAuth client.
    pub fn with_unknown_client(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Client, cause, fix))
    }

    /// Says that the holder's other tokens may give another login, so that every denial of a user applies.
    pub fn with_unknown_login(self, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        self.with_unknown(Unknown::new(ClaimKind::Login, cause, fix))
    }

    /// From `time` on, the token is refused whatever the verifier says.
    pub fn with_expiry(self, time: SystemTime) -> Self {
        self.with(|claims| claims.expires_at = Some(time))
    }

    /// How long from now this verdict is cached. Open streams are judged again then; the default is 30 s.
    pub fn fresh_for(self, lifetime: Duration) -> Self {
        self.with(|claims| claims.fresh_until = Instant::now().checked_add(lifetime))
    }

    /// Says that the provider ignores ASCII case in user and group names.
    pub fn ignoring_case(self) -> Self {
        self.with(|claims| claims.ignores_case = true)
    }

    /// Who vouches for the subject.
    pub fn issuer(&self) -> &str {
        &self.0.issuer
    }

    /// The issuer's lasting id for the holder.
    pub fn subject(&self) -> &str {
        &self.0.subject
    }

    /// The provider's own name for the holder.
    pub fn login(&self) -> &str {
        &self.0.login
    }

    /// The token's scopes.
    pub fn scopes(&self) -> &[String] {
        &self.0.scopes
    }

    /// The holder's groups.
    pub fn groups(&self) -> &[String] {
        &self.0.groups
    }

    /// The OAuth client that the token was issued to.
    pub fn client(&self) -> Option<&str> {
        self.0.client.as_deref()
    }

    /// Whether [`groups`](Self::groups) are all that the holder has.
    pub fn groups_known(&self) -> bool {
        self.unknown(ClaimKind::Groups).is_none()
    }

    /// Whether [`scopes`](Self::scopes) are all that the token has.
    pub fn scopes_known(&self) -> bool {
        self.unknown(ClaimKind::Scopes).is_none()
    }

    /// Whether a [`client`](Self::client) of `None` means that the token belongs to none.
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

    pub(crate) fn came_through(&self, client: &str) -> bool {
        self.client() == Some(client) || self.0.application.as_deref() == Some(client)
    }

    pub(crate) fn was_requested(&self, scope: &String) -> bool {
        !self.0.roles.contains(scope)
    }

    pub(crate) fn unknown(&self, fact: ClaimKind) -> Option<&Unknown> {
        self.0.unknown.iter().find(|unknown| unknown.fact == fact)
    }

    /// Empty unless the verifier kept the claim.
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
        self.0.expires_at
    }

    pub(crate) fn is_expired(&self) -> bool {
        self.0
            .expires_at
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

    pub(crate) fn provider(&self) -> Option<&ProviderAccount> {
        self.0.provider.as_deref()
    }

    /// Roughly the bytes that its texts take.
    #[cfg(any(feature = "oidc", feature = "gitlab", feature = "github"))]
    pub(crate) fn size(&self) -> usize {
        let claims = &*self.0;
        let texts = [&claims.issuer, &claims.subject, &claims.login].into_iter();
        let audiences = if let Credential::OAuth(audiences) = &claims.credential {
            &audiences[..]
        } else {
            &[]
        };
        let lists = audiences
            .iter()
            .chain(&claims.scopes)
            .chain(&claims.roles)
            .chain(claims.provider_scopes.iter().flatten())
            .chain(&claims.groups);
        let texts = texts
            .chain(&claims.display_name)
            .chain(&claims.client)
            .map(|text| text.len());
        let lists = lists.chain(
            claims
                .kept
                .iter()
                .flat_map(|(name, values)| values.iter().chain([name])),
        );
        let unknown = claims.unknown.iter().map(|unknown| match &unknown.cause {
            Text::Owned(cause) => size_of::<Unknown>() + cause.len(),
            Text::Borrowed(_) => size_of::<Unknown>(),
        });
        texts
            .chain(lists.map(|text| size_of::<String>() + text.len()))
            .chain(unknown)
            .sum()
    }

    /// Compares two user or group names as this principal's provider does.
    pub(crate) fn same_name(&self, one: &str, other: &str) -> bool {
        if self.0.ignores_case {
            one.eq_ignore_ascii_case(other)
        } else {
            one == other
        }
    }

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
