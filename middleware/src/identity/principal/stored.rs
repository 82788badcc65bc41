//! Defines [`Person`]: what a provider said about someone, in the form in which a grant stores it.

use serde::{Deserialize, Serialize};

use super::{Credential, Principal, ProviderAccount};
use crate::identity::audience::Audiences;
use crate::identity::unknown::{ClaimKind, Unknown};

/// A person as their provider last described them. The fields are part of the stored format of
/// grants.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Person {
    pub issuer: String,
    pub subject: String,
    pub login: String,
    pub display_name: Option<String>,
    groups: Vec<String>,
    claims: Vec<(String, Vec<String>)>,
    /// For each unknown fact: its name in [`KINDS`], the cause and the fix.
    unknown: Vec<[String; 3]>,
    /// For a GitLab or GitHub account: `gitlab` or `github`, the numeric id and the username.
    account: Option<[String; 3]>,
    /// `None` in a grant from a release that did not record the provider's scopes.
    #[serde(default)]
    pub scopes: Option<ProviderScopes>,
}

/// What the provider said about a person's scopes.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct ProviderScopes {
    /// The scopes and roles of the provider's token. Deny rules see all of them.
    pub held: Vec<String>,
    /// The scopes and roles that count for this route, and that a client may therefore be given.
    pub grantable: Vec<String>,
    /// Why `held` may be incomplete, and how the operator can fix that.
    pub unknown: Option<[String; 2]>,
}

/// What one set of a provider's tokens says about a person, for every route. Logins store it.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct ProviderAnswer {
    pub person: Person,
    /// The access token's audiences, if `person` is its holder. That description then counts only
    /// at routes that would accept the token.
    pub audiences: Option<Vec<String>>,
    /// The person at the other routes, if there were any.
    pub elsewhere: Option<Person>,
    /// Whether the access token was a JWT of the issuer's that could be verified.
    pub has_jwt: bool,
    /// When the person last proved who they are, by the ID token, in Unix seconds.
    #[serde(skip)]
    pub auth_time: Option<u64>,
}

impl ProviderAnswer {
    /// Returns an answer that describes `person` alike for every route.
    pub fn of(person: Person) -> Self {
        Self {
            person,
            audiences: None,
            elsewhere: None,
            has_jwt: false,
            auth_time: None,
        }
    }

    /// Returns the person at a route with these audiences, if the answer has a description for it.
    pub fn at(&self, route: Option<&Audiences>) -> Option<&Person> {
        match (&self.audiences, route) {
            (Some(received), Some(route)) if !route.accepts(received) => self.elsewhere.as_ref(),
            _ => Some(&self.person),
        }
    }

    /// Returns each description of the person.
    pub fn people(&self) -> impl Iterator<Item = &Person> {
        std::iter::once(&self.person).chain(&self.elsewhere)
    }

    /// Returns whether the answer is about the account `subject`.
    pub fn names(&self, subject: &str) -> bool {
        self.people().any(|person| person.subject == subject)
    }

    /// Returns whether the provider has given `scope`, for some route.
    pub fn may_grant(&self, scope: &String) -> bool {
        let mut scopes = self.people().filter_map(|person| person.scopes.as_ref());
        scopes.any(|scopes| scopes.grantable.contains(scope))
    }
}

impl ProviderScopes {
    /// Reads the scopes of a provider's token that the route would accept.
    pub fn of(principal: &Principal) -> Self {
        let unknown = principal.unknown(ClaimKind::Scopes);
        Self {
            held: principal.scopes().to_vec(),
            grantable: principal.scopes().to_vec(),
            unknown: unknown.map(|it| [it.cause.to_string(), it.fix.to_string()]),
        }
    }

    /// Returns the scopes of a person about whom nothing is on record.
    pub fn unrecorded() -> Self {
        Self {
            unknown: Some([
                "the grant does not record the provider's scopes".to_owned(),
                "have the client refresh its token".to_owned(),
            ]),
            ..Self::default()
        }
    }
}

/// The stored names of the facts that can be unknown. Scopes are in [`ProviderScopes`].
const KINDS: [(&str, ClaimKind); 3] = [
    ("login", ClaimKind::Login),
    ("subject", ClaimKind::Subject),
    ("groups", ClaimKind::Groups),
];

impl Person {
    pub fn of(principal: &Principal) -> Self {
        let unknown = |(name, kind): (&str, ClaimKind)| {
            principal
                .unknown(kind)
                .map(|unknown| [name, &unknown.cause, &unknown.fix].map(str::to_owned))
        };
        Self {
            issuer: principal.issuer().to_owned(),
            subject: principal.subject().to_owned(),
            login: principal.login().to_owned(),
            display_name: principal.display_name().map(str::to_owned),
            groups: principal.groups().to_vec(),
            claims: principal.0.kept.to_vec(),
            unknown: KINDS.into_iter().filter_map(unknown).collect(),
            account: principal
                .provider()
                .map(|it| [it.provider, &it.user_id, &it.username].map(str::to_owned)),
            scopes: Some(ProviderScopes::of(principal)),
        }
    }

    /// Returns the name by which the person knows their account. At a forge that is the username,
    /// even where user ids are numeric.
    pub fn account_name(&self) -> &str {
        match &self.account {
            Some([_, _, username]) => username,
            None => &self.login,
        }
    }

    /// Returns whether the provider left out the person's groups or one of their names.
    pub fn has_unknown_facts(&self) -> bool {
        !self.unknown.is_empty()
    }

    /// Returns a principal with the person's names, and without their groups, claims or scopes.
    pub fn names(&self) -> Principal {
        let mut principal = Principal::new(&self.issuer, &self.subject, &self.login);
        for unknown in self.unknown_facts() {
            if unknown.fact != ClaimKind::Groups {
                principal = principal.with_unknown(unknown);
            }
        }
        principal
    }

    /// Makes the person's groups unknown, for the reason in `unknown`.
    pub fn forget_groups(&mut self, unknown: &Unknown) {
        self.groups.clear();
        self.unknown
            .push(["groups", &unknown.cause, &unknown.fix].map(str::to_owned));
    }

    /// Removes the kept claims whose names `is_void` picks.
    pub fn forget_claims(&mut self, is_void: impl Fn(&str) -> bool) {
        self.claims.retain(|(name, _)| !is_void(name));
    }

    fn unknown_facts(&self) -> impl Iterator<Item = Unknown> {
        self.unknown.iter().map(|[name, cause, fix]| {
            // A kind that a later release added could be anything, so it passes no denial of a user.
            let kind = match KINDS.iter().find(|(known, _)| known == name) {
                Some((_, kind)) => *kind,
                None => ClaimKind::Login,
            };
            Unknown::new(kind, cause.clone(), fix.clone())
        })
    }

    /// Returns the person as the holder of a token that `client` got for `resource` with `scopes`.
    /// `application` is the gateway's client id at the provider. `client` is `None` for an
    /// unverified one.
    pub fn principal(
        &self,
        resource: &str,
        scopes: Vec<String>,
        client: Option<&str>,
        application: &str,
    ) -> Principal {
        let mut principal = Principal::new(&self.issuer, &self.subject, &self.login)
            .with_groups(self.groups.clone())
            .with_scopes(scopes);
        principal = match client {
            Some(client) => principal.with_client(client),
            None => principal.with_unknown_client(
                "the client's metadata document was not fetched",
                "add its host to client_document_hosts, and have the person sign in again",
            ),
        };
        for unknown in self.unknown_facts() {
            principal = principal.with_unknown(unknown);
        }
        if let Some([forge, user_id, username]) = self.account.clone() {
            let provider = if forge == "github" {
                "github"
            } else {
                "gitlab"
            };
            let base_url = self.issuer.clone();
            let display_name = self.display_name.clone().unwrap_or_default();
            let account = ProviderAccount {
                provider,
                base_url,
                user_id,
                username,
                display_name,
            };
            principal = principal.ignoring_case().with_provider(account);
        }
        principal.with(|claims| {
            claims.credential = Credential::Granted(resource.into());
            claims.application = Some(application.into());
            claims.display_name = self.display_name.as_deref().map(Into::into);
            claims.kept = self.claims.clone().into();
        })
    }
}
