//! Serves the `refresh_token` grant, which asks the provider about the person again before it
//! issues new tokens.

use std::time::Duration;

use http::Response;
use tokio::time::{Instant, sleep};

use super::request::Incoming;
use super::route::Route;
use super::token::{ended, required};
use super::{Endpoints, OAuthError};
use crate::base::body::Body;
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::outbound::queue::RejectionLimiter;
use crate::sign_in::Event;
use crate::sign_in::grant::Grant;
use crate::sign_in::keys::REFRESH;
use crate::sign_in::provider::is_spelling_of;
use crate::sign_in::recheck::{BUSY, PATIENCE, POLL, holder};

/// Rate limits on refreshes that reach the provider. Each person is hashed to one of them.
pub(super) struct Pace([RejectionLimiter; 256]);

impl Pace {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| {
            RejectionLimiter::new(30, Duration::from_secs(1))
        }))
    }
}

impl Endpoints {
    /// Issues new tokens for a refresh token.
    ///
    /// Concurrent refreshes of a grant, on any replica, share one call to the provider. So this
    /// loops: it loads the grant, and then issues tokens if the provider's answer is recent, waits
    /// if another request is asking, or else asks itself.
    pub(super) async fn refresh(
        &self,
        request: &Incoming,
        client: &str,
    ) -> Result<Response<Body>, OAuthError> {
        let server = &self.server;
        let token = required(request, "refresh_token")?;
        let id = server.keys.minted(REFRESH, token).ok_or_else(ended)?.grant;
        let deadline = Instant::now() + PATIENCE;
        let mut checks_before = None;
        while Instant::now() < deadline {
            let (mut loaded, route) = self.load(&id, client, request).await?;
            let grant = &loaded.grant;
            let now = clock::unix();
            // The token was issued here and has been replaced, so it may have been stolen.
            let Some(entry) = grant.refresh_token(token, now) else {
                return Err(self.end(grant, "token-reused").await);
            };
            let mut scopes = narrowed(grant, route, request.get("scope"))?;
            let pace = holder(grant).slot(&self.refreshes.0);
            let was_checked_meanwhile = *checks_before.get_or_insert(grant.checks) != grant.checks;
            let is_retry = entry.replaced_at.is_some();
            // A check has just ended, and the request that began it has not stored new tokens yet.
            let was_just_checked = entry.checks != grant.checks && now <= grant.checked_at + 1;
            let is_throttled = pace.wait().is_some() && now <= grant.checked_at + 10;
            let is_recent = was_checked_meanwhile || is_retry || was_just_checked || is_throttled;
            // A check by an earlier release did not record the provider's scopes.
            let is_checked = is_recent && grant.person.scopes.is_some();
            if is_checked {
                let principal = server.principal(grant, &grant.scopes);
                let identity = match route.admit(principal, &mut None).await {
                    Ok(identity) => identity,
                    Err(refusal) => return Err(self.refuse(grant, refusal, "not-admitted").await),
                };
                loaded.grant.user = identity.user_id().to_owned();
                loaded.grant.keep_scopes(identity.scopes());
                scopes.retain(|scope| loaded.grant.scopes.contains(scope));
                if let Some(response) = self.issue(&id, &mut loaded, scopes, Some(token)).await? {
                    server.grants.record(
                        server.audit.as_ref(),
                        Event::Refresh,
                        true,
                        None,
                        &loaded.grant,
                    );
                    return Ok(response);
                }
            } else if grant.checking_until > now || pace.wait().is_some() {
                sleep(POLL).await;
            } else {
                pace.spend();
                let grant = grant.clone();
                if let Err(refusal) = server.recheck(loaded).await {
                    return Err(self.refuse(&grant, refusal, "by-provider").await);
                }
            }
        }
        Err(BUSY.into())
    }

    /// Records a failed refresh. A refusal ends the grant with `reason`, and an outage keeps it.
    async fn refuse(&self, grant: &Grant, refusal: Refusal, reason: &'static str) -> OAuthError {
        self.server.grants.record(
            self.server.audit.as_ref(),
            Event::Refresh,
            false,
            Some(refusal.reason()),
            grant,
        );
        if refusal.status().is_server_error() {
            refusal.into()
        } else {
            self.end(grant, reason).await
        }
    }
}

/// Returns the scopes for the new access token. A client may ask for fewer than the person
/// consented to, and never for more.
fn narrowed(grant: &Grant, route: &Route, asked: Option<&str>) -> Result<Vec<String>, OAuthError> {
    let is_named = |scope: &String| {
        asked
            .unwrap_or_default()
            .split(' ')
            .any(|full| is_spelling_of(full, scope))
    };
    let known = route.grantable(asked);
    for scope in &known {
        // A missing required scope ends the grant instead, so that the client signs in again.
        let is_new = !grant.scopes.contains(scope) && !grant.withheld.contains(scope);
        if is_new && !route.required.contains(scope) {
            return Err(OAuthError(
                "invalid_scope",
                "The person has not granted that scope. Sign in again for it.".into(),
            ));
        }
    }
    if !known.iter().any(is_named) {
        return Ok(grant.scopes.clone());
    }
    Ok(known)
}
