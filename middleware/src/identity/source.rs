//! Defines [`Source`], a verifier with a name and an admission rule, and [`Sources`], the set of
//! sources whose user ids must not collide.

use std::fmt;
use std::sync::Arc;

use futures_util::future::{join_all, select_all};

use super::admission::{Admission, DynAdmission, RequireLogin, bare_name, may_have_prefix};
use super::agents::Agents;
use super::blocks::UserBlocks;
use super::names::begins_with;
use super::pins::UserPins;
use super::principal::Principal;
use super::verifier::{DynVerifier, Verifier};
use crate::base::error::ConfigError;
use crate::base::status::{Finding, Status};

/// The fix for a source at which anyone can get a token.
pub(super) const SAY_WHO_MAY_ENTER: &str =
    "say who may enter in allow_users, allow_groups or require_claims, or set allow_anyone = true";

/// A verifier under a name, with the rule for who may enter through it. Clones share the verifier's cache.
#[derive(Clone)]
pub struct Source {
    pub(super) name: Arc<str>,
    pub(super) verifier: Arc<dyn DynVerifier>,
    /// Further verifiers for the same people's tokens, such as sign-in.
    others: Vec<Arc<dyn DynVerifier>>,
    pub(super) admission: Option<Arc<dyn DynAdmission>>,
    /// Whether the admission says which people may enter.
    says_who_may_enter: bool,
    pub(super) prefix: String,
    pub(super) reserved: Vec<String>,
}

impl Source {
    /// Creates a source that admits everyone whom `verifier` accepts, with their login as user id.
    pub fn new(name: &str, verifier: impl Verifier) -> Self {
        let verifier = Arc::new(verifier);
        Self {
            name: name.into(),
            verifier,
            others: Vec::new(),
            admission: None,
            says_who_may_enter: false,
            prefix: String::new(),
            reserved: Vec::new(),
        }
    }

    /// Adds a second verifier for the same people, such as sign-in.
    ///
    /// It must give a person the same issuer, subject and login as the first verifier does. The
    /// person then has one user id, one admission and the first verifier's
    /// [`kind`](Verifier::kind), whichever token they send. Opaque tokens go only to the first
    /// verifier.
    pub fn also(mut self, verifier: impl Verifier) -> Self {
        self.others.push(Arc::new(verifier));
        self
    }

    /// Admits only those whom `admission` lets in.
    pub fn admission(mut self, admission: impl Admission) -> Self {
        self.says_who_may_enter = Admission::says_who_may_enter(&admission);
        self.admission = Some(Arc::new(admission));
        self
    }

    /// Puts `prefix` before every user id, to keep them apart from those of other sources.
    pub fn user_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Marks tokens that begin with one of `prefixes` as this source's. A route that does not
    /// [`accept`](Sources::accept) this source then refuses them, and does not send them to another
    /// provider as opaque tokens. The usual seat, GitLab and GitHub prefixes are always reserved.
    pub fn reserve_token_prefixes(
        mut self,
        prefixes: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        self.reserved.extend(prefixes.into_iter().map(Into::into));
        self
    }

    /// Replaces all of the source's verifiers with `verifier`, and keeps its name, prefix and
    /// admission.
    pub fn with_verifier(self, verifier: impl Verifier) -> Self {
        Self {
            verifier: Arc::new(verifier),
            others: Vec::new(),
            ..self
        }
    }

    /// Returns the prefix of the source's user ids.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Returns the [`Verifier::kind`] of the source's first verifier.
    pub fn kind(&self) -> &'static str {
        self.verifier.kind()
    }

    /// Returns the source's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the [`Verifier::status`] of the source's first verifier.
    pub fn status(&self) -> Status {
        self.verifier.status()
    }

    /// Runs [`Verifier::diagnose`] for each of the source's verifiers, and returns all findings.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let mut findings = join_all(self.verifiers().map(|verifier| verifier.diagnose()))
            .await
            .concat();
        // With sign-in, clients never see the provider's own login.
        if findings.iter().any(|finding| finding.check == "sign-in") {
            findings.retain(|finding| finding.check != "login");
        }
        if self.is_open_to_strangers() {
            let detail = "anyone can sign up at this issuer, so the source admits nobody";
            findings.push(Finding::fail("admission", detail, SAY_WHO_MAY_ENTER));
        }
        findings
    }

    /// Returns whether the provider has turned out to be public, while nothing says who may enter.
    pub(super) fn is_open_to_strangers(&self) -> bool {
        !self.says_who_may_enter && self.verifier.has_proved_public()
    }

    /// Returns whether the operator chose this caller's name: it is a seat's, the local user's, or
    /// on the allowlist.
    pub(super) fn names_outright(&self, principal: &Principal) -> bool {
        self.verifiers()
            .all(|verifier| matches!(verifier.kind(), "seat-token" | "local-bearer"))
            || self
                .admission
                .as_ref()
                .is_some_and(|it| DynAdmission::lists_by_name(&**it, principal))
    }

    /// Asks only the source's first verifier about `token`. That admits nobody.
    #[cfg(feature = "sign-in")]
    pub(crate) async fn verify(&self, token: &super::token::Token) -> super::verifier::Verdict {
        self.verifier.verify(token).await
    }

    pub(super) fn verifiers(&self) -> impl DoubleEndedIterator<Item = &Arc<dyn DynVerifier>> {
        std::iter::once(&self.verifier).chain(&self.others)
    }

    /// Returns the OAuth issuers of the source's verifiers, with the most recently added first.
    pub(crate) fn authorization_servers(&self) -> Vec<String> {
        self.verifiers()
            .rev()
            .filter_map(|verifier| verifier.authorization_server())
            .collect()
    }

    pub(crate) fn signs_people_in(&self) -> bool {
        self.verifiers()
            .any(|verifier| verifier.authorization_server().is_some() && verifier.signs_people_in())
    }

    /// Resolves when one of the source's verifiers may have changed an earlier verdict.
    pub(crate) async fn changed(&self) {
        select_all(self.verifiers().map(|verifier| verifier.changed())).await;
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source")
            .field("name", &self.name)
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

/// All sources of a deployment. Their user ids must not collide, even where a route accepts only some.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub(super) all: Vec<Source>,
    pub(super) denied: Vec<String>,
    pub(super) opaque: Option<String>,
    accepted: Option<Vec<String>>,
    pub(crate) shared_names: bool,
    pub(super) pins: Option<UserPins>,
    pub(crate) blocks: Option<UserBlocks>,
    pub(super) agents: Option<Agents>,
}

impl Sources {
    /// Creates the set of `sources`. With several, all but one need their own
    /// [`Source::user_prefix`].
    pub fn new(sources: impl IntoIterator<Item = Source>) -> Self {
        Self {
            all: sources.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Declares that equal names at different sources are the same person, so that no prefixes are
    /// needed.
    pub fn shared_names(mut self, shared: bool) -> Self {
        self.shared_names = shared;
        self
    }

    /// Refuses these users, named with their source's prefix and before a profile maps them. A name that
    /// no source could give is an error.
    pub fn deny_users(mut self, users: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.denied.extend(
            users
                .into_iter()
                .map(|user| bare_name(user.as_ref()).to_owned()),
        );
        self
    }

    /// Ties each user id to the first account that used it. Without pins, whoever has a name now
    /// gets the data stored under it.
    pub fn user_pins(mut self, pins: UserPins) -> Self {
        self.pins = Some(pins);
        self
    }

    /// Refuses the users in `blocks`, which can change while the gate runs.
    pub fn user_blocks(mut self, blocks: UserBlocks) -> Self {
        self.blocks = Some(blocks);
        self
    }

    /// Accepts the delegated tokens of `agents`, which callers make from the tokens of these sources.
    pub fn agents(mut self, agents: Agents) -> Self {
        self.agents = Some(agents);
        self
    }

    /// Names the source that verifies opaque tokens, where several sources could.
    pub fn opaque_tokens(mut self, source: impl Into<String>) -> Self {
        self.opaque = Some(source.into());
        self
    }

    /// Accepts tokens only from the named sources. The prefixes of the other sources stay reserved.
    pub fn accept(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.accepted = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Validates the whole set, and returns the accepted sources.
    pub(super) fn checked(&self) -> Result<Vec<Source>, ConfigError> {
        for (at, source) in self.all.iter().enumerate() {
            for earlier in &self.all[..at] {
                self.check_apart(earlier, source)?;
            }
            if source.verifiers().any(|verifier| verifier.is_public()) && !source.says_who_may_enter
            {
                let message = format!(
                    "anyone can get a token for the source {:?}: {SAY_WHO_MAY_ENTER}",
                    source.name
                );
                return Err(ConfigError::new("allow_anyone", message));
            }
        }
        for user in &self.denied {
            self.check_deniable(user)?;
        }
        if let Some(name) = &self.opaque {
            self.check_known("opaque_tokens", name)?;
        }
        for name in self.accepted.iter().flatten() {
            self.check_known("accept", name)?;
        }

        let is_accepted = |source: &&Source| {
            self.accepted
                .as_ref()
                .is_none_or(|names| names.iter().any(|name| name == source.name()))
        };
        let accepted: Vec<Source> = self
            .all
            .iter()
            .filter(is_accepted)
            .map(|source| self.denying(source.clone()))
            .collect();
        if accepted.is_empty() {
            return Err(ConfigError::new(
                "accept",
                "no credential source is accepted: name at least one",
            ));
        }
        let verifiers = || accepted.iter().flat_map(Source::verifiers);
        if verifiers().count() > 1 && verifiers().any(|verifier| verifier.kind() == "local-bearer")
        {
            let message =
                "a local bearer token must be alone on its route: give each route an `accept` list";
            return Err(ConfigError::new("accept", message));
        }
        Ok(accepted)
    }

    /// Makes `source` refuse callers whose login is unknown, if `deny_users` names one of its
    /// users. Such a caller could be the denied person.
    fn denying(&self, mut source: Source) -> Source {
        let is_anothers = |name: &str| {
            self.all.iter().any(|other| {
                other.prefix.len() > source.prefix.len() && begins_with(name, &other.prefix)
            })
        };
        if self
            .denied
            .iter()
            .any(|name| may_have_prefix(name, &source.prefix) && !is_anothers(name))
        {
            source.admission = Some(Arc::new(RequireLogin(source.admission.take())));
        }
        source
    }

    /// Fails unless `name`, the value of `setting`, is the name of a source.
    pub(crate) fn check_known(&self, setting: &'static str, name: &str) -> Result<(), ConfigError> {
        let names: Vec<&str> = self.all.iter().map(Source::name).collect();
        if names.contains(&name) {
            return Ok(());
        }
        Err(ConfigError::new(
            setting,
            format!("there is no source {name:?}: choose among {names:?}"),
        ))
    }

    /// Fails if no source could give the denied `user` id, because it lacks every source's prefix.
    fn check_deniable(&self, user: &str) -> Result<(), ConfigError> {
        let prefixes: Vec<&str> = self
            .all
            .iter()
            .map(|source| source.prefix.as_str())
            .collect();
        if prefixes.is_empty() || prefixes.iter().any(|prefix| begins_with(user, prefix)) {
            return Ok(());
        }
        let fix = format!("begin it with its source's user_prefix, one of {prefixes:?}");
        Err(ConfigError::new(
            "deny_users",
            format!("{user:?} in deny_users would deny nobody: {fix}"),
        ))
    }

    /// Fails if two sources have the same name, or could give two people the same user id.
    fn check_apart(&self, one: &Source, other: &Source) -> Result<(), ConfigError> {
        let a = one.name();
        let b = other.name();
        if a == b {
            return Err(ConfigError::new(
                "name",
                format!("two sources are named {a:?}: rename one"),
            ));
        }
        let nested = |x: &str, y: &str| !y.is_empty() && begins_with(x, y);
        let message = if one.prefix == other.prefix {
            if self.shared_names {
                return Ok(());
            }
            format!(
                "the sources {a:?} and {b:?} could give two people one user id: give one of them its own \
                 user_prefix, or set shared_names = true if equal names are the same person"
            )
        } else if nested(&one.prefix, &other.prefix) || nested(&other.prefix, &one.prefix) {
            format!(
                "of the user_prefix values of {a:?} and {b:?}, one begins with the other: change either"
            )
        } else {
            return Ok(());
        };
        Err(ConfigError::new("user_prefix", message))
    }
}

impl From<Source> for Sources {
    fn from(source: Source) -> Self {
        Self::new([source])
    }
}
