//! Decides whether a verified caller may enter. A valid token alone does not always admit its
//! holder.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::name_list::NameList;
use super::principal::Principal;
use super::unknown::{ClaimKind, Unknown};
use crate::mcp::refusal::Refusal;

/// How many of the listed users the log of a refusal names.
const MOST_LOGGED: usize = 20;

/// The claims that a stranger's token can have too. Requiring one of them does not say who may
/// enter.
#[rustfmt::skip]
const IMPERSONAL: &[&str] = &[
    "iss", "aud", "client_id", "azp", "appid", "cid", "scope", "scp", "typ", "token_use", "gty", "ver", "idtyp",
    "email_verified", "phone_number_verified", "amr", "acr", "name", "given_name", "family_name", "nickname", "locale",
    // Whoever runs a CI job chooses these.
    "ref", "ref_type", "ref_path", "ref_protected", "base_ref", "head_ref", "environment", "environment_protected",
    "deployment_tier", "event_name", "workflow", "job_workflow_ref", "runner_environment", "repository_visibility",
    "project_visibility", "pipeline_source", "user_access_level", "pipeline_slug", "build_branch", "step_key",
    "project", "terraform_project_name", "terraform_workspace_name", "terraform_run_phase",
];

/// Decides who among a source's users may enter. It runs on every request, cached verdict or not.
pub trait Admission: Send + Sync + 'static {
    /// Decides whether `principal` may enter.
    ///
    /// # Errors
    ///
    /// Returns the refusal for a caller who may not, which is usually [`Refusal::NotAdmitted`].
    fn admit(&self, principal: &Principal) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Returns whether the admission limits which people may enter, or admits everyone on purpose.
    /// A source at which anyone can get a token requires that. It is asked once, when the source is
    /// built.
    fn says_who_may_enter(&self) -> bool {
        true
    }

    /// Returns whether the admission lists `principal` by name. A name that a
    /// [`Profile`](crate::Profile) reserves is admitted only then.
    fn lists_by_name(&self, _principal: &Principal) -> bool {
        false
    }
}

/// Admits by the provider's own names for users, groups and OAuth clients.
///
/// A caller must be a listed user or in a listed group, if either list is given. If clients are listed,
/// the token must also have been issued to one of them, so a token that belongs to no application is
/// refused. It must also have every listed claim. An allowlist with no entries admits nobody.
#[derive(Clone, Debug, Default)]
pub struct Allowlist {
    users: NameList,
    /// The logins of those users that are written as `login:id`, by id.
    pinned: BTreeMap<String, NameList>,
    groups: Vec<String>,
    clients: Vec<String>,
    claims: Vec<(String, Vec<String>)>,
    anyone: bool,
}

impl Allowlist {
    /// Creates an allowlist that admits everyone whom the provider knows, unless lists are added to
    /// it.
    pub fn anyone() -> Self {
        Self {
            anyone: true,
            ..Self::default()
        }
    }

    /// Adds `users` to the allowlist. A leading `@` is dropped.
    pub fn users(mut self, users: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut names = Vec::new();
        for user in users {
            let name = bare_name(user.as_ref());
            if let Some((login, id)) = name.split_once(':') {
                let logins = self.pinned.entry(id.to_owned()).or_default();
                logins.extend([login.to_owned()]);
            }
            names.push(name.to_owned());
        }
        self.users.extend(names);
        self
    }

    /// Adds `groups` to the allowlist. A leading `@` is dropped, and `acme/*` stands for every
    /// group below `acme`.
    pub fn groups(mut self, groups: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.groups.extend(
            groups
                .into_iter()
                .map(|group| bare_name(group.as_ref()).to_owned()),
        );
        self
    }

    /// Adds OAuth `clients`, one of which a token must have been issued to.
    pub fn clients(mut self, clients: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.clients.extend(
            clients
                .into_iter()
                .map(|client| client.as_ref().trim().to_owned()),
        );
        self
    }

    /// Requires the claim `name` to equal, or list, one of `values`. The verifier must keep that claim:
    /// see `OidcBuilder::keep_claims` and [`Principal::with_claim`].
    pub fn claim(
        mut self,
        name: impl Into<String>,
        values: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.claims
            .push((name.into(), values.into_iter().map(Into::into).collect()));
        self
    }

    /// Returns the logins of the entries `login:id` that have the id of the GitLab or GitHub account
    /// of `caller`.
    fn pinned_logins(&self, caller: &Principal) -> Option<&NameList> {
        self.pinned.get(&caller.provider()?.user_id)
    }

    /// Returns whether the lists of users, groups and clients admit `caller`. Claims are checked
    /// separately.
    fn admits(&self, caller: &Principal) -> bool {
        let person = if self.users.is_empty() && self.groups.is_empty() {
            self.anyone || !self.clients.is_empty() || !self.claims.is_empty()
        } else {
            self.pinned_logins(caller).is_some()
                || has_caller(&self.users, caller)
                || self.groups.iter().any(|entry| is_member(caller, entry))
        };
        person
            && (self.clients.is_empty()
                || self
                    .clients
                    .iter()
                    .any(|client| caller.came_through(client)))
    }
}

impl Admission for Allowlist {
    async fn admit(&self, principal: &Principal) -> Result<(), Refusal> {
        for (claim, expected) in &self.claims {
            let received = principal.claim(claim);
            if !received.iter().any(|value| expected.contains(value)) {
                let fix = "have the provider put the claim in this token, or change require_claims";
                tracing::info!(
                    claim,
                    ?expected,
                    ?received,
                    fix,
                    "a token lacks a required claim's value"
                );
                return Err(Refusal::NotAdmitted);
            }
        }
        if self.admits(principal) {
            return Ok(());
        }
        for (fact, list) in [
            (ClaimKind::Groups, &self.groups),
            (ClaimKind::Client, &self.clients),
        ] {
            if !list.is_empty()
                && let Some(Unknown { cause, fix, .. }) = principal.unknown(fact)
            {
                tracing::debug!(
                    received = &**cause,
                    fix = &**fix,
                    "the allowlist needs what is not known"
                );
            }
        }
        let received = (principal.login(), principal.groups(), principal.client());
        let fix = "add the user, one of the groups or the client to the source's allow_users, allow_groups or allow_clients";
        let users = self.users.as_slice();
        let expected = format!(
            "users {:?} ({} in all), groups {:?}, clients {:?}",
            &users[..users.len().min(MOST_LOGGED)],
            users.len(),
            self.groups,
            self.clients
        );
        tracing::info!(expected, ?received, fix, "a caller is not on the allowlist");
        Err(Refusal::NotAdmitted)
    }

    fn lists_by_name(&self, principal: &Principal) -> bool {
        // A listed account that renames itself to a reserved name was not listed by that name.
        let pinned = self.pinned_logins(principal);
        pinned.is_some_and(|logins| has_caller(logins, principal))
            || has_caller(&self.users, principal)
    }

    /// A list of clients does not say who may enter, because anyone with an account can use a client.
    fn says_who_may_enter(&self) -> bool {
        let is_personal = |(claim, _): &(String, _)| !IMPERSONAL.contains(&claim.as_str());
        let admits_nobody = self.clients.is_empty() && self.claims.is_empty();
        self.anyone
            || admits_nobody
            || !(self.users.is_empty() && self.groups.is_empty())
            || self.claims.iter().any(is_personal)
    }
}

/// Wraps a source's admission where `deny_users` names one of its users. It refuses a caller whose
/// login is unknown, because they could be that user.
pub(super) struct RequireLogin(pub Option<Arc<dyn DynAdmission>>);

impl Admission for RequireLogin {
    async fn admit(&self, principal: &Principal) -> Result<(), Refusal> {
        if let Some(Unknown { cause, fix, .. }) = principal.unknown(ClaimKind::Login) {
            let expected = "a user id that deny_users can be checked against";
            tracing::warn!(
                expected,
                received = &**cause,
                fix = &**fix,
                "a caller could be a denied user"
            );
            return Err(Refusal::NotAdmitted);
        }
        match &self.0 {
            Some(admission) => DynAdmission::admit(&**admission, principal).await,
            None => Ok(()),
        }
    }

    fn lists_by_name(&self, principal: &Principal) -> bool {
        self.0
            .as_ref()
            .is_some_and(|admission| DynAdmission::lists_by_name(&**admission, principal))
    }
}

/// Returns whether the denied `name` could belong to a source with `prefix`. A mapped id, which
/// contains `--`, always could, because mapping may have changed the prefix.
pub(crate) fn may_have_prefix(name: &str, prefix: &str) -> bool {
    super::names::begins_with(name, prefix) || name.contains("--")
}

/// Returns whether `users` names `caller`. With numeric user ids, the account's username counts too,
/// unless it is all digits and could pass for another account's id.
fn has_caller(users: &NameList, caller: &Principal) -> bool {
    users.has(caller.login(), caller)
        || caller.provider().is_some_and(|account| {
            let is_number = account.username.bytes().all(|byte| byte.is_ascii_digit());
            !is_number && users.has(&account.username, caller)
        })
}

fn is_member(caller: &Principal, entry: &str) -> bool {
    caller
        .groups()
        .iter()
        .any(|group| covers(caller, entry, group))
}

/// Returns whether `entry`, a group or a pattern such as `acme/*`, matches `group`. Case is
/// compared as the provider of `caller` does.
pub(crate) fn covers(caller: &Principal, entry: &str, group: &str) -> bool {
    match entry
        .strip_suffix('*')
        .filter(|parent| parent.ends_with('/'))
    {
        Some(parent) => group
            .get(..parent.len())
            .is_some_and(|start| caller.same_name(parent, start)),
        None => caller.same_name(entry, group),
    }
}

/// Strips surrounding spaces and one leading `@` from a name in a list.
pub(crate) fn bare_name(name: &str) -> &str {
    let name = name.trim();
    name.strip_prefix('@').unwrap_or(name)
}

/// [`Admission`] as a trait object.
pub(super) trait DynAdmission: Send + Sync {
    fn admit<'a>(&'a self, principal: &'a Principal) -> BoxFuture<'a, Result<(), Refusal>>;

    fn lists_by_name(&self, principal: &Principal) -> bool;
}

impl<A: Admission> DynAdmission for A {
    fn admit<'a>(&'a self, principal: &'a Principal) -> BoxFuture<'a, Result<(), Refusal>> {
        Box::pin(Admission::admit(self, principal))
    }

    fn lists_by_name(&self, principal: &Principal) -> bool {
        Admission::lists_by_name(self, principal)
    }
}
