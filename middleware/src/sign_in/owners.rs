//! Asks the provider about the owners of seats, so that a seat does not outlive its owner.
//!
//! An owner's login is marked as such. The mark stays when the provider refuses the login or its
//! tokens end, which tells that owner from one who has never signed in and cannot be asked about.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::time::Instant;

use super::grant::{LoginLink, owner_of};
use super::login::{Login, SeatHold, TokenSet};
use super::recheck::Purpose;
use super::storage::LOGIN_PREFIX;
use super::{Grants, Server};
use crate::base::clock;
use crate::identity::owner::SeatOwner;
use crate::identity::principal::stored::Person;
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;

/// How long a login keeps its tokens after a seat of its person was minted or used, in seconds.
const HOLD: u64 = 90 * 24 * 60 * 60;
/// How soon an owner who was refused, or could not be judged, is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// The longest wait, in seconds, before an owner without a login is looked for again.
const LONGEST_SEARCH_INTERVAL: u64 = 60;
const MOST_OWNERS: usize = 10_000;

/// The latest verdict on each owner.
pub(super) struct OwnerVerdicts(Cache<SeatOwner, OwnerVerdict>);

#[derive(Clone)]
struct OwnerVerdict {
    outcome: Result<(), Refusal>,
    /// The id of the owner's login, once it has been found.
    login: Option<Arc<str>>,
    fresh_until: Instant,
}

impl OwnerVerdicts {
    pub fn new() -> Self {
        Self(Cache::new(MOST_OWNERS))
    }
}

impl Grants {
    /// Keeps the login of a new seat's `owner`, so that the provider can be asked about them after
    /// their last grant has ended. Returns whether they have a login that the provider has not
    /// refused.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn keep_login_of(&self, owner: &SeatOwner) -> Result<bool, StoreError> {
        let Some(id) = self.login_by_account(owner).await? else {
            return Ok(false);
        };
        let login = self.hold(&id, owner).await?;
        Ok(login.is_some_and(|login| !login.sets.is_empty()))
    }

    /// Returns the id of the login of one of the accounts of `owner`.
    async fn login_by_account(&self, owner: &SeatOwner) -> Result<Option<String>, StoreError> {
        for (issuer, subject) in &owner.accounts {
            let mut person = Person::default();
            person.issuer.clone_from(issuer);
            person.subject.clone_from(subject);
            let id = owner_of(&person);
            if self.login(&id).await?.is_some() {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// Searches all logins for that of `owner`, whom the provider calls `name`.
    async fn login_by_name(
        &self,
        owner: &SeatOwner,
        name: &str,
    ) -> Result<Option<String>, StoreError> {
        let mut found = None;
        let mut scan = self.records().table.scan(LOGIN_PREFIX);
        while let Some(page) = scan.next_page().await? {
            for (_, text) in page {
                let Ok(login) = Login::parse(&text) else {
                    continue;
                };
                // A marked login wins, because the name may have passed to someone else since.
                if login.hold.as_ref().is_some_and(|it| it.user == owner.user) {
                    return Ok(Some(login.owner));
                }
                let mut people = login.sets.iter().flat_map(|set| set.answer.people());
                if people.any(|person| person.login == name) {
                    found = Some(login.owner.clone());
                }
            }
        }
        Ok(found)
    }

    /// Marks the login `id` as that of a seat's `owner`, and returns it.
    async fn hold(&self, id: &str, owner: &SeatOwner) -> Result<Option<Login>, StoreError> {
        let Some(loaded) = self.login(id).await? else {
            return Ok(None);
        };
        let now = clock::unix();
        let hold = loaded.login.hold.as_ref();
        if hold.is_some_and(|hold| hold.until > now + HOLD / 2) {
            return Ok(Some(loaded.login));
        }
        let extend = |login: &mut Login| {
            login.hold = Some(SeatHold {
                user: owner.user.clone(),
                until: now + HOLD,
            });
            login.clone()
        };
        self.update_login(id, extend).await
    }
}

impl Server {
    /// Refuses a seat whose `owner` has signed in, and whom the provider no longer vouches for. The
    /// provider is asked once in each `token_ttl`. `name` is the owner's name without the source's
    /// prefix.
    pub(super) async fn check_owner(
        self: &Arc<Self>,
        owner: &SeatOwner,
        name: Option<&str>,
    ) -> Result<(), Refusal> {
        let mut login = None;
        if let Some(verdict) = self.owners.0.get(owner) {
            if verdict.fresh_until > Instant::now() {
                return verdict.outcome;
            }
            login = verdict.login;
        }
        let judged = Box::pin(self.judge_owner(owner, name, &mut login)).await;
        let lifetime = judged.clone().map_or(RETRY, Duration::from_secs);
        let outcome = judged.map(drop);
        let verdict = OwnerVerdict {
            outcome: outcome.clone(),
            login,
            fresh_until: Instant::now() + lifetime,
        };
        self.owners.0.insert(owner.clone(), verdict);
        outcome
    }

    /// Returns for how many seconds the seats of `owner` may be used. `id` is set to their login's.
    async fn judge_owner(
        self: &Arc<Self>,
        owner: &SeatOwner,
        name: Option<&str>,
        id: &mut Option<Arc<str>>,
    ) -> Result<u64, Refusal> {
        self.start_reviews();
        if id.is_none() {
            let found = match name {
                Some(name) if owner.accounts.is_empty() => {
                    self.grants.login_by_name(owner, name).await?
                }
                _ => self.grants.login_by_account(owner).await?,
            };
            *id = found.map(Arc::from);
        }
        let Some(id) = id.as_deref() else {
            return Ok(self.token_ttl.min(LONGEST_SEARCH_INTERVAL));
        };
        let login = self.grants.hold(id, owner).await?;
        let Some(set) = login.as_ref().and_then(Login::freshest_set) else {
            return Err(suspended(owner));
        };
        let link = LoginLink {
            owner: id.to_owned(),
            set: set.name.clone(),
        };
        let is_recent = |set: &TokenSet| set.age() < self.token_ttl;
        match self.vouch(&link, Purpose::Other, is_recent).await {
            Ok(set) => Ok(self.token_ttl.saturating_sub(set.age())),
            Err(outage) if outage.status().is_server_error() => Err(outage),
            Err(_) => Err(suspended(owner)),
        }
    }
}

fn suspended(owner: &SeatOwner) -> Refusal {
    let fix = "have the owner sign in again, or mint a seat with another owner";
    tracing::info!(owner = ?owner.user, fix, "the provider does not vouch for a seat's owner");
    Refusal::InvalidToken("its owner has to sign in again".into())
}
