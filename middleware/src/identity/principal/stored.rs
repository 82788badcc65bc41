//! Defines [`Person`]: what a provider said about someone, in the form in which a grant stores it.

use serde::{Deserialize, Serialize};

use super::{Credential, Principal, ProviderAccount};
use crate::identity::unknown::{ClaimKind, Unknown};

/// A person as their provider last described them. The fields are part of the stored format of
/// grants.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Person {
    pub issuer: String,
    pub subject: String,
    pub login: String,
    display_name: Option<String>,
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
    /// `application` is the gateway's client id at the provider.
    pub fn principal(
        &self,
        resource: &str,
        scopes: Vec<String>,
        client: &str,
        application: &str,
    ) -> Principal {
        let mut principal = Principal::new(&self.issuer, &self.subject, &self.login)
            .with_groups(self.groups.clone())
            .with_scopes(scopes)
            .with_client(client);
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
