//! Ends grants, token sets and logins. A login ends with the last grant or browser session that
//! needs it, and its tokens are then revoked at the provider.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::Server;
use super::grant::Grant;
use super::login::{Login, TokenSet};
use super::storage::{login_key, to_text};
use crate::base::clock;
use crate::base::share::Holder;
use crate::store::StoreError;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry};

/// How often a gateway looks for logins whose last grant has expired, or was revoked by a command.
const REVIEW_INTERVAL: Duration = Duration::from_secs(600);
/// The name of a token set that no login has. No scope has a quotation mark.
const NO_SET: &str = "\"lapsed\"";

impl Server {
    /// Ends a grant during a request. When this returns, its tokens no longer work in this process.
    pub(super) async fn end(
        self: &Arc<Self>,
        grant: &Grant,
        reason: &'static str,
    ) -> Result<(), StoreError> {
        let ids = std::slice::from_ref(&grant.id);
        let ended = self.grants.end_all(ids, reason, self.audit.as_ref());
        ended.await?.log_warning();
        self.review_soon(grant.owner());
        Ok(())
    }

    /// Acts on the provider's refusal of `refused`: it ends the set, the grants that use it, and
    /// the person's browser sessions. Returns false, and ends nothing, if the set is no longer in
    /// use.
    ///
    /// If the set has only expired, and has no refresh token, the provider has refused nothing. Its
    /// grants then keep their access tokens, and end at their next refresh.
    pub(super) async fn end_set(
        self: &Arc<Self>,
        owner: &str,
        refused: &TokenSet,
    ) -> Result<bool, StoreError> {
        let grants = self.grants.dependents(owner).await?.grants;
        // An agent outlasts a login that has only lapsed, and is suspended until the next one.
        let spares_agents = self.has_lapsed(refused);
        let remove = |login: &mut Login| {
            login.find_set_mut(&refused.id)?;
            let mut ids = Vec::new();
            for grant in &grants {
                if let Some(link) = &grant.login
                    && !(spares_agents && grant.agent.is_some())
                    && login.set(&link.set).is_some_and(|set| set.id == refused.id)
                {
                    ids.push(grant.id.clone());
                }
            }
            login.sets.retain(|set| set.id != refused.id);
            Some(ids)
        };
        let Some(ids) = self.grants.update_login(owner, remove).await?.flatten() else {
            return Ok(false);
        };
        let tokens = refused.tokens(&self.keys);
        if tokens.is_some_and(|tokens| tokens.refresh.is_none() && !tokens.lasts(0)) {
            for id in &ids {
                self.unlink(id).await?;
            }
        } else {
            let audit = self.audit.as_ref();
            let ended = self.grants.end_all(&ids, "by-provider", audit);
            ended.await?.log_warning();
        }
        // The old tokens of one migrated grant say nothing about the browser's later login.
        if refused.migrated_scopes.is_none() {
            self.grants.end_sessions_of(owner).await?;
        }
        Ok(true)
    }

    /// Takes the grant `id` off its token set, so that a later login does not renew it.
    async fn unlink(&self, id: &str) -> Result<(), StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        while let Some(mut loaded) = self.grants.load(id).await? {
            if let Some(link) = &mut loaded.grant.login {
                link.set = NO_SET.to_owned();
            }
            if self.grants.save(&loaded).await? {
                break;
            }
            retry.pause().await?;
        }
        Ok(())
    }

    /// Starts the regular review of logins, unless it runs already.
    pub(super) fn start_reviews(self: &Arc<Self>) {
        self.reviews.call_once(|| {
            tokio::spawn(keep_reviewed(Arc::downgrade(self)));
        });
    }

    /// Reviews the login of `owner` in the background.
    pub(super) fn review_soon(self: &Arc<Self>, owner: String) {
        let server = Arc::clone(self);
        tokio::spawn(async move {
            if let Err(error) = server.review(&owner).await {
                tracing::debug!(%error, "a login could not be reviewed, which is tried again later");
            }
        });
    }

    /// Ends the login of `owner` if nothing needs it any more, and otherwise sets its next review.
    async fn review(&self, owner: &str) -> Result<(), StoreError> {
        // The login is read first. A visit after that changes it, and so makes the write below
        // fail.
        let Some(mut loaded) = self.grants.login(owner).await? else {
            return Ok(());
        };
        let dependents = self.grants.dependents(owner).await?;
        let records = self.grants.records();
        let hold = loaded.login.hold.as_ref().map(|hold| hold.until);
        let held_until = hold.filter(|time| *time > clock::unix());
        if let Some(expiry) = dependents.last_expiry().max(held_until) {
            loaded.login.review_at = expiry;
            // While there is a session, a consent may be about to use any set.
            if dependents.sessions.is_empty() {
                let spare = usize::from(held_until.is_some());
                loaded.login.prune(&dependents.set_names(), spare);
            }
            let swap = loaded.swap();
            if swap.is_change() {
                records.write_quietly(swap).await?;
            }
            return Ok(());
        }
        let mut deletion = Swap {
            key: login_key(owner),
            old: loaded.text,
            new: None,
        };
        if hold.is_some() {
            // Without this record, the person's seats would pass as those of someone who never signed in.
            let mut empty = Login::new(owner.to_owned(), &loaded.login.provider);
            empty.hold.clone_from(&loaded.login.hold);
            deletion.new = Some(to_text(&empty));
        }
        if records.write_quietly(deletion).await? {
            self.revoke_at_provider(&loaded.login).await;
        }
        Ok(())
    }

    /// Asks the provider once to revoke the tokens of a login that has ended.
    async fn revoke_at_provider(&self, login: &Login) {
        let application = &self.application;
        if login.provider != application.name() {
            return;
        }
        let patience = application.client().settings.timeout;
        let holder = Holder::of(&login.owner);
        let Some(_turn) = application.refreshes.turn(holder, patience).await else {
            return;
        };
        for set in &login.sets {
            if let Some(tokens) = set.tokens(&self.keys)
                && let Err(error) = application.revoke(&tokens).await
            {
                tracing::info!(%error, "the provider did not revoke the tokens of a login that has ended");
            }
        }
    }

    async fn review_all_due(&self) -> Result<(), StoreError> {
        self.grants.follower().require_usable().await?;
        for owner in self.grants.logins_to_review().await? {
            self.review(&owner).await?;
        }
        Ok(())
    }
}

/// Reviews the logins that are due, for as long as `server` is in use.
async fn keep_reviewed(server: Weak<Server>) {
    while let Some(server) = server.upgrade() {
        server.grants.follow();
        if let Err(error) = server.review_all_due().await {
            tracing::debug!(%error, "logins could not be reviewed, which is tried again later");
        }
        drop(server);
        sleep(REVIEW_INTERVAL).await;
    }
}
