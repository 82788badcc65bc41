//! Refreshes a connection's access token, once for all who wait on any replica, and revokes tokens.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::record::{Grant, LONGEST_SECRET, Stored};
use super::{Connector, store_failed};
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::Outage;
use crate::outbound::oauth::OAuthError;
use crate::outbound::tokens::ProviderTokens;
use crate::store::Versioned;

/// How long a request waits for a refresh. Clients give up after 10 s.
const PATIENCE: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(100);
/// How long the third party may take over a refresh. With a probe, it is less than the lock lasts.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the outcome of a refresh is offered to a store that fails. It may hold the only
/// refresh token.
const STORE_PATIENCE: Duration = Duration::from_secs(10 * 60);
/// How many seconds pass before another refresh, after an outage.
const OUTAGE_PAUSE: u64 = 2;
/// How many seconds pass before another refresh, after a refusal that may not be final.
const REFUSAL_PAUSE: u64 = 60;

/// Why a token is refreshed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Due,
    /// The upstream answered 401 to it.
    Refused,
}

impl Connector {
    /// Tries to replace the access token of `stale`, and returns the connection as it is then. It
    /// still has that token if the refresh failed or takes long. The error is the store's outage.
    pub(super) async fn renew(
        &self,
        key: &str,
        stale: &Stored,
        cause: Cause,
    ) -> Result<Option<Stored>, Refusal> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let Some(read) = self.read(key).await.map_err(store_failed)? else {
                return Ok(None);
            };
            let is_locked = match &read.record.grant {
                Some(grant)
                    if read.record.has_secret_of(stale)
                        && grant.can_refresh()
                        && grant.retry_at <= clock::unix()
                        && Instant::now() < deadline =>
                {
                    grant.is_locked()
                }
                _ => return Ok(Some(read.record)),
            };
            if is_locked {
                sleep(POLL).await;
                continue;
            }
            // As a task, so that a client that hangs up cannot lose the only refresh token.
            let task = tokio::spawn(self.clone().refresh(read, cause));
            if let Ok(Ok(outcome)) = timeout_at(deadline, task).await {
                outcome?;
            }
        }
    }

    /// Revokes the tokens of `stored` at the server that issued them, if it offers that.
    pub(super) async fn revoke_tokens(&self, stored: &Stored) -> Result<bool, OAuthError> {
        let (Some(third_party), Some(grant)) = (&self.0.oauth, &stored.grant) else {
            return Ok(false);
        };
        let Some(endpoint) = &grant.authority.revocation_endpoint else {
            return Ok(false);
        };
        let application = third_party.application(&grant.authority, endpoint)?;
        let client = application.client();
        let Some(refresh) = &grant.refresh else {
            client.revoke(endpoint, &stored.secret).await?;
            return Ok(true);
        };
        client.revoke(endpoint, refresh).await?;
        // Not every server ends the access token with its refresh token, or can revoke one at all.
        drop(client.revoke(endpoint, &stored.secret).await);
        Ok(true)
    }

    /// Locks the connection, spends its refresh token, and stores the outcome. It does nothing if
    /// the connection has changed since it was read.
    async fn refresh(self, mut read: Versioned<Stored>, cause: Cause) -> Result<(), Refusal> {
        let Some(grant) = &mut read.record.grant else {
            return Ok(());
        };
        grant.refresh_began_at = Some(clock::unix());
        let grant = grant.clone();
        let locked = self.0.records.replace_quietly(&read).await;
        if !locked.map_err(store_failed)? {
            return Ok(());
        }
        let outcome = self.ask(&grant).await;
        let mut stored = read.record;
        if let Err(error) = &outcome {
            tracing::warn!(
                route = stored.route,
                user = stored.user,
                %error,
                fix = "if this lasts for everyone, run `seatgate doctor`",
                "a third party did not refresh a token"
            );
        }
        if !self.store_outcome(&stored, &outcome, cause).await? && outcome.is_ok() {
            // The connection was removed meanwhile, and whoever removed it had only the old tokens.
            apply(&mut stored, &outcome, cause);
            drop(self.revoke_tokens(&stored).await);
        }
        Ok(())
    }

    /// Sends the refresh token. A refresh without an answer can cost the connection, so after one
    /// nobody else's token is sent until the third party answers again.
    async fn ask(&self, grant: &Grant) -> Result<ProviderTokens, OAuthError> {
        let (Some(third_party), Some(refresh)) = (&self.0.oauth, &grant.refresh) else {
            let outage = Outage::new("the route does not use OAuth", "connect again");
            return Err(before_sending(outage));
        };
        let endpoint = &grant.authority.token_endpoint;
        let application = third_party.application(&grant.authority, endpoint);
        let application = application.map_err(before_sending)?;
        if third_party.is_silent.load(Relaxed) {
            application.probe(endpoint).await.map_err(before_sending)?;
        }
        let client = application.client().timeout(REFRESH_TIMEOUT);
        let outcome = client.refresh(endpoint, refresh, &[]).await;
        let is_silent = outcome.as_ref().is_err_and(is_unanswered);
        third_party.is_silent.store(is_silent, Relaxed);
        outcome
    }

    /// Stores the outcome of the refresh of `locked`, through conflicts and outages of the store.
    /// Returns false if the connection has been removed.
    async fn store_outcome(
        &self,
        locked: &Stored,
        outcome: &Result<ProviderTokens, OAuthError>,
        cause: Cause,
    ) -> Result<bool, Refusal> {
        let key = locked.record_key();
        let deadline = Instant::now() + STORE_PATIENCE;
        while Instant::now() < deadline {
            match self.0.records.get(&key).await {
                Ok(None) => return Ok(false),
                Ok(Some(read)) if !read.record.has_secret_of(locked) => return Ok(true),
                Ok(Some(mut read)) => {
                    apply(&mut read.record, outcome, cause);
                    if let Ok(written) = self.0.records.replace(&read).await
                        && written.log_warning()
                    {
                        return Ok(true);
                    }
                }
                Err(_) => {}
            }
            sleep(POLL).await;
        }
        Err(Refusal::StoreUnavailable)
    }
}

/// Whether `token` can stand in a header and in a variable.
pub(super) fn is_sendable(token: &str) -> bool {
    token.len() <= LONGEST_SECRET && token.bytes().all(|byte| byte.is_ascii_graphic())
}

/// Returns `outage` as the failure of a refresh whose token was not sent.
fn before_sending(mut outage: Outage) -> OAuthError {
    outage.may_have_acted = false;
    outage.into()
}

/// Whether the third party may have replaced the refresh token in an answer that was lost.
fn is_unanswered(error: &OAuthError) -> bool {
    matches!(error, OAuthError::Unavailable(outage) if outage.may_have_acted())
}

/// Changes `stored` by the outcome of its refresh, and unlocks it.
fn apply(stored: &mut Stored, outcome: &Result<ProviderTokens, OAuthError>, cause: Cause) {
    let Some(grant) = &mut stored.grant else {
        return;
    };
    let now = clock::unix();
    grant.refresh_began_at = None;
    match outcome {
        // The old refresh token is spent, so the new one is kept although the rest is useless.
        Ok(tokens) if !is_sendable(&tokens.access) => {
            if tokens.refresh.is_some() {
                grant.refresh.clone_from(&tokens.refresh);
            }
            grant.retry_at = now + OUTAGE_PAUSE;
        }
        Ok(tokens) => {
            grant.keeps_refresh_token = tokens.refresh.is_none() || tokens.refresh == grant.refresh;
            grant.adopt(tokens);
            if cause == Cause::Refused {
                grant.forced_at = now;
            }
            stored.secret.clone_from(&tokens.access);
            stored.renewals += 1;
            stored.refused_at = None;
        }
        Err(OAuthError::Refused(response)) if response.is_about_the_grant() => {
            grant.refresh = None;
            grant.expires_at = Some(0);
            stored.refused_at = Some(now);
        }
        // Connecting again also replaces a registration that the third party has forgotten.
        Err(OAuthError::Refused(response))
            if response.ends_refresh_token()
                || (grant.authority.is_registered && response.status == 401) =>
        {
            grant.retry_at = now + REFUSAL_PAUSE;
            stored.refused_at = Some(now);
        }
        Err(error) if is_unanswered(error) => {
            grant.interrupt();
            grant.retry_at = now + OUTAGE_PAUSE;
        }
        Err(_) => grant.retry_at = now + OUTAGE_PAUSE,
    }
}
