//! What a provider said of a person, in the form in which grants keep it.

use serde::{Deserialize, Serialize};

use super::{Credential, Principal, ProviderAccount};
use crate::identity::unknown::{ClaimKind, Unknown};

/// Part of the stored format of grants.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Person {
    pub issuer: String,
    pub subject: String,
    pub login: String,
    display_name: Option<String>,
    groups: Vec<String>,
    claims: Vec<(String, Vec<String>)>,
    /// What is not known, why, and the fix.
    unknown: Vec<[String; 3]>,
    /// The forge, the numeric id and the username.
    account: Option<[String; 3]>,
}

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
        }
    }

    /// The person with a token that `client` got for `resource`, through the gateway's `application`.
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
        for [name, cause, fix] in &self.unknown {
            // A kind that a later release added could be anything, so it passes no denial of a user.
            let kind = KINDS
                .iter()
                .find(|(known, _)| known == name)
                .map_or(ClaimKind::Login, |(_, kind)| *kind);
            principal = principal.with_unknown(Unknown::new(kind, cause.clone(), fix.clone()));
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
