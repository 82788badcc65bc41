//! Asks the provider about a person again, once for all who wait on any replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Server;
use super::grant::LoginLink;
use super::keys::{encode, random};
use super::login::{Login, TokenSet};
use super::logins::LoadedLogin;
use super::provider::TokenOrigin;
use crate::base::clock;
use crate::base::share::Holder;
use crate::identity::principal::stored::ProviderAnswer;
use crate::mcp::refusal::Refusal;
use crate::outbound::lookup::Failure;
use crate::outbound::tokens::ProviderTokens;

/// How long a request waits for the provider. Clients give up after 10 s.
pub(super) const PATIENCE: Duration = Duration::from_secs(8);
pub(super) const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(2));
/// How many seconds before its expiry the provider's access token is replaced.
pub(super) const RENEWAL_MARGIN: u64 = 60;
const POLL: Duration = Duration::from_millis(50);
/// How old an answer may be, in seconds, that serves a person who is over their rate of checks.
const THROTTLED_AGE: u64 = 10;

/// Says what the provider's answer is needed for.
#[derive(Clone, PartialEq)]
pub(super) enum Purpose {
    /// The refresh of the grant with this id.
    Refresh(String),
    /// A new visit to the provider, whose tokens are about to join the login.
    NewVisit,
    /// A consent, a browser's session, or a token for an upstream.
    Other,
}

/// One question to the provider, about the holder of one token set.
struct Check {
    owner: String,
    set: TokenSet,
    purpose: Purpose,
}

impl Server {
    /// Returns the token set that `link` names, with a current answer from the provider.
    ///
    /// The stored answer serves if `is_enough` accepts it, or if it arrives during this call.
    /// Otherwise the provider is asked. A 5xx refusal is an outage. Any other means that the set is
    /// gone, and the person has to log in again.
    pub(super) async fn vouch(
        self: &Arc<Self>,
        link: &LoginLink,
        purpose: Purpose,
        is_enough: impl Fn(&TokenSet) -> bool,
    ) -> Result<TokenSet, Refusal> {
        let deadline = Instant::now() + PATIENCE;
        let started_at = clock::unix();
        let mut first_answer = None;
        while Instant::now() < deadline {
            let loaded = self.grants.login(&link.owner).await?;
            let loaded = loaded.ok_or(Refusal::RevokedToken)?;
            let set = loaded.login.set(&link.set).ok_or(Refusal::RevokedToken)?;
            let set = set.clone();
            let first_answer = first_answer.get_or_insert_with(|| set.answer_id.clone());
            // The extra second allows for the clock of the replica that asked.
            let is_new = *first_answer != set.answer_id && set.answered_at + 1 >= started_at;
            let is_throttled = self.application.refresh_limits.is_throttled(&link.owner);
            // A person over the limit on refreshes gets a recent answer, and does not have to wait.
            let is_recent_enough =
                is_throttled && purpose != Purpose::Other && set.age() <= THROTTLED_AGE;
            if is_new || is_recent_enough || is_enough(&set) {
                return Ok(set);
            }
            if is_throttled || set.locked_until > clock::unix() {
                sleep(POLL).await;
                continue;
            }
            let check = Check {
                owner: link.owner.clone(),
                set,
                purpose: purpose.clone(),
            };
            // As a task, so that a client that hangs up cannot lose the only refresh token.
            let task = tokio::spawn(Arc::clone(self).check(loaded, check));
            match timeout_at(deadline, task).await {
                Ok(Ok(outcome)) => outcome?,
                _ => break,
            }
        }
        Err(BUSY)
    }

    /// Asks the provider about the earlier tokens of `owner`, before a new visit stores the set
    /// `name`. If it refuses them, the grants and sessions that rest on them end.
    ///
    /// Otherwise a login after a password reset would bring back the clients and browsers of
    /// whoever had the old password. The error is an outage.
    pub(super) async fn check_earlier_login(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
    ) -> Result<(), Refusal> {
        let provider = self.application.name();
        let login = self.grants.login_or_new(owner, provider).await?.login;
        // Grants rest on the set that is being replaced, and sessions on the freshest one.
        let Some(set) = login.set(name).or_else(|| login.freshest_set()) else {
            return Ok(());
        };
        let is_unused = self.grants.dependents(owner).await?.last_expiry().is_none();
        let is_ended_anyway = self.application.ends_earlier_tokens().await;
        if is_unused || is_ended_anyway.map_err(|outage| self.refusal(outage.into()))? {
            return Ok(());
        }
        let link = LoginLink {
            owner: owner.to_owned(),
            set: set.name.clone(),
        };
        match self.vouch(&link, Purpose::NewVisit, |_| false).await {
            Err(outage) if outage.status().is_server_error() => Err(outage),
            _ => Ok(()),
        }
    }

    /// Logs an outage, and returns what `failure` means for the caller.
    pub(super) fn refusal(&self, failure: Failure) -> Refusal {
        match failure {
            Failure::Rejected(refusal) => refusal,
            Failure::Outage(outage) => {
                let client = self.application.client();
                client.failed(&outage);
                client.refusal(outage.retry_after.unwrap_or(Duration::from_secs(2)))
            }
        }
    }

    /// Locks the set, asks the provider, and stores its answer. It does nothing if the login has
    /// changed since it was loaded.
    async fn check(self: Arc<Self>, mut loaded: LoadedLogin, check: Check) -> Result<(), Refusal> {
        let application = &self.application;
        let patience = application.client().settings.timeout;
        let holder = Holder::of(&check.owner);
        let turn = application.refreshes.turn(holder, patience).await;
        let _turn = turn.ok_or(BUSY)?;
        if let Some(set) = loaded.login.find_set_mut(&check.set.id) {
            // Long enough for discovery, the refresh, reading the person and storing the answer.
            let mut longest = application.refresh_timeout() + 3 * patience;
            if self.is_of_another_application(set) {
                longest += patience;
            }
            set.locked_until = clock::unix() + longest.as_secs() + 5;
            set.lock_id = encode(random::<12>());
        }
        if !self.grants.records().write_quietly(loaded.swap()).await? {
            return Ok(());
        }
        application.refresh_limits.spend(&check.owner);

        let refusal = match self.ask(&check).await {
            Ok(answer) => return self.store_answer(&check, answer).await,
            Err(failure) => self.refusal(failure),
        };
        if refusal.status().is_server_error() {
            self.update_set(&check, |set| set.locked_until = 0).await?;
        } else if !self.end_set(&check.owner, &check.set).await? {
            // A new visit has replaced the set meanwhile, so the refusal is about nothing in use.
            return Ok(());
        } else if check.purpose != Purpose::NewVisit {
            // A review revokes the login's other tokens, which can end a new visit's tokens too.
            self.review_soon(check.owner.clone());
        }
        Err(refusal)
    }

    /// Renews the set's tokens, and returns what the provider says about their holder.
    async fn ask(&self, check: &Check) -> Result<ProviderAnswer, Failure> {
        let old = check.set.tokens(&self.keys).ok_or(Refusal::ExpiredToken)?;
        // At a forge, a renewal ends the access token that an upstream server is being sent.
        if self.application.lends_forge_tokens() && old.lasts(RENEWAL_MARGIN) {
            match self.identify_again(check, &old).await {
                Err(Failure::Rejected(refusal)) if !refusal.status().is_server_error() => {}
                outcome => {
                    // This moves the tokens to the current secret.
                    let store = |set: &mut TokenSet| set.store_tokens(&self.keys, &old);
                    self.update_set(check, store).await?;
                    return outcome;
                }
            }
        }
        // The application is tried first, so that a mistyped `client_id` signs nobody out.
        let is_accepted = check.purpose == Purpose::NewVisit
            || (self.is_of_another_application(&check.set) && self.application.is_accepted().await);
        let tokens = self.application.refresh(old, is_accepted).await?;
        // The new tokens are stored before anything else can fail, because the old ones are spent.
        let store = |set: &mut TokenSet| {
            set.store_tokens(&self.keys, &tokens);
            set.unread_since.get_or_insert_with(clock::unix);
        };
        self.update_set(check, store).await?;
        self.identify_again(check, &tokens).await
    }

    /// Returns whether `client_id` has changed since the provider last accepted the tokens of `set`.
    fn is_of_another_application(&self, set: &TokenSet) -> bool {
        let current = &self.application.credentials.id;
        set.application.as_ref().is_some_and(|id| id != current)
    }

    /// Returns the holder of `tokens`, who must still be the set's person.
    async fn identify_again(
        &self,
        check: &Check,
        tokens: &ProviderTokens,
    ) -> Result<ProviderAnswer, Failure> {
        let application = &self.application;
        let mut previous = check.set.answer.clone();
        // An access token that can no longer be verified is an outage at first. If that lasts, or a
        // new visit has just succeeded, the token is read as a new visit would read it.
        let unread_since = check.set.unread_since;
        let has_lasted = unread_since.is_some_and(|time| time + self.token_ttl < clock::unix());
        if has_lasted || check.purpose == Purpose::NewVisit {
            previous.has_jwt = false;
        }
        let routes = self.scopes.all_audiences();
        let identify = application.identify(tokens, TokenOrigin::Refresh(&previous), routes);
        let patience = application.client().settings.timeout;
        let answer = timeout(patience, identify).await.map_err(|_| BUSY)??;
        if !previous.people().any(|known| answer.names(&known.subject)) {
            return Err(Refusal::InvalidToken("the provider now names someone else".into()).into());
        }
        Ok(answer)
    }

    /// Stores the provider's answer, and unlocks the set. A migrated set then joins the shared one.
    async fn store_answer(&self, check: &Check, answer: ProviderAnswer) -> Result<(), Refusal> {
        let mut shared_name = None;
        if let Some(scopes) = &check.set.migrated_scopes {
            // The earlier release asked the provider for fewer scopes, so only those that it gave
            // count.
            let mut scopes = scopes.clone();
            scopes.retain(|scope| answer.may_grant(scope));
            shared_name = self.exact_set_name(&scopes).await.ok();
        }
        let now = clock::unix();
        let answer_id = encode(random::<12>());
        let store = |login: &mut Login| {
            if let Some(set) = login.find_set_mut(&check.set.id) {
                set.answer = answer.clone();
                set.answer_id.clone_from(&answer_id);
                set.answered_at = now;
                set.application = Some(self.application.credentials.id.clone());
                set.unread_since = None;
                set.answered_for = match &check.purpose {
                    Purpose::Refresh(grant) => Some(grant.clone()),
                    Purpose::NewVisit | Purpose::Other => None,
                };
                set.locked_until = 0;
            }
            if let Some(name) = &shared_name {
                login.merge(&check.set.id, name, now.saturating_sub(self.token_ttl));
            }
        };
        self.grants.update_login(&check.owner, store).await?;
        Ok(())
    }

    /// Changes the set that is being checked, unless it has been replaced.
    async fn update_set(
        &self,
        check: &Check,
        change: impl Fn(&mut TokenSet),
    ) -> Result<(), Refusal> {
        let update = |login: &mut Login| {
            if let Some(set) = login.find_set_mut(&check.set.id) {
                change(set);
            }
        };
        self.grants.update_login(&check.owner, update).await?;
        Ok(())
    }
}
