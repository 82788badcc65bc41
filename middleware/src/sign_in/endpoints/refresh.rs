//! Serves the `refresh_token` grant, which asks the provider about the person again before it
//! issues new tokens.

use http::Response;
use tokio::time::Instant;

use super::request::Incoming;
use super::route::Route;
use super::token::{ended, required};
use super::{Endpoints, OAuthError};
use crate::base::body::Body;
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::sign_in::Event;
use crate::sign_in::clients::Authenticated;
use crate::sign_in::grant::{Grant, LoginLink};
use crate::sign_in::keys::{REFRESH, encode};
use crate::sign_in::login::TokenSet;
use crate::sign_in::provider::is_spelling_of;
use crate::sign_in::recheck::{BUSY, PATIENCE, Purpose};

impl Endpoints {
    /// Issues new tokens for a refresh token.
    ///
    /// Concurrent refreshes of a person's grants, on any replica, share one call to the provider.
    /// This loops because another request may change the grant before the new tokens are stored.
    pub(super) async fn refresh(
        &self,
        request: &Incoming,
        client: &Authenticated,
    ) -> Result<Response<Body>, OAuthError> {
        let server = &self.server;
        let token = required(request, "refresh_token")?;
        let id = server.keys.minted(REFRESH, token).ok_or_else(ended)?.grant;
        let deadline = Instant::now() + PATIENCE;
        let mut vouched: Option<TokenSet> = None;
        loop {
            let (mut loaded, link) = server.linked(&encode(id)).await?.ok_or_else(ended)?;
            let grant = &mut loaded.grant;
            let route = self.route_of_grant(grant, client, request)?;
            // The token was issued here and has been replaced, so it may have been stolen.
            let Some(entry) = grant.refresh_token(token, clock::unix(), server.refresh_grace)
            else {
                return Err(self.end(grant, "token-reused").await);
            };
            let is_repeated = entry.replaced_at.is_some();
            let mut scopes = narrowed(grant, route, request.get("scope"))?;
            let Some(set) = &vouched else {
                match self.vouch_for(grant, &link, is_repeated).await {
                    Ok(set) => vouched = Some(set),
                    Err(refusal) => return Err(self.refuse(grant, refusal, "by-provider").await),
                }
                continue;
            };
            if let Err(refusal) = self.readmit(grant, route, set).await {
                return Err(self.refuse(grant, refusal, "not-admitted").await);
            }
            grant.client.assurance = client.assurance;
            scopes.retain(|scope| grant.scopes.contains(scope));
            let lifetime = self.lifetime(grant);
            let issued = self.issue(&id, &mut loaded, scopes, lifetime, Some(token));
            if let Some(response) = issued.await? {
                let audit = server.audit.as_ref();
                let grant = &loaded.grant;
                server
                    .grants
                    .record(audit, Event::Refresh, true, None, grant);
                return Ok(response);
            }
            if Instant::now() >= deadline {
                return Err(BUSY.into());
            }
        }
    }

    /// Returns how many seconds a new access token of `grant` may last. No token outlasts the
    /// provider's answer by more than `token_ttl`.
    pub(super) fn lifetime(&self, grant: &Grant) -> u64 {
        let answered_at = grant.answered_at.unwrap_or(grant.created_at);
        // The time of the answer is rounded down.
        let age = clock::unix().saturating_sub(answered_at + 1);
        self.server.token_ttl.saturating_sub(age)
    }

    /// Judges the person of `grant` again, because its code is redeemed long after the provider's
    /// answer. A refusal ends the grant.
    pub(super) async fn judge_again(
        &self,
        grant: &mut Grant,
        link: &LoginLink,
        route: &Route,
    ) -> Result<(), OAuthError> {
        let set = match self.vouch_for(grant, link, true).await {
            Ok(set) => set,
            Err(refusal) => return Err(self.refuse(grant, refusal, "by-provider").await),
        };
        if let Err(refusal) = self.readmit(grant, route, &set).await {
            return Err(self.refuse(grant, refusal, "not-admitted").await);
        }
        Ok(())
    }

    /// Returns the grant's token set, with the provider's answer for this refresh.
    ///
    /// A recent answer serves a client that repeats a refresh, and one that gave up waiting for it.
    async fn vouch_for(
        &self,
        grant: &Grant,
        link: &LoginLink,
        is_repeated: bool,
    ) -> Result<TokenSet, Refusal> {
        let server = &self.server;
        let is_enough = |set: &TokenSet| {
            let was_missed =
                set.answered_for.as_ref() == Some(&grant.id) && set.answer_id != grant.answer_id;
            (is_repeated || was_missed)
                && set.age() <= server.token_ttl / 2
                && server.person_at(set, &grant.resource).is_some()
        };
        let purpose = Purpose::Refresh(grant.id.clone());
        server.vouch(link, purpose, is_enough).await
    }

    /// Brings `grant` up to date with the provider's answer in `set`, and admits its person again.
    async fn readmit(
        &self,
        grant: &mut Grant,
        route: &Route,
        set: &TokenSet,
    ) -> Result<(), Refusal> {
        // A replica that has not loaded this route yet may have read the answer.
        let person = self.server.person_at(set, &grant.resource).ok_or(BUSY)?;
        if person.subject != grant.person.subject {
            return Err(Refusal::InvalidToken(
                "the provider now names someone else".into(),
            ));
        }
        grant.adopt(person, set);
        let principal = self.server.principal(grant, &grant.scopes);
        let identity = route.admit(principal, &mut None).await?;
        grant.user = identity.user_id().to_owned();
        grant.keep_scopes(identity.scopes());
        Ok(())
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
///
/// Many clients repeat their first request's scopes at every refresh. So only a scope that the
/// client could have asked for at the consent, and did not, is an error. Others are left out.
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
        if grant.unasked.contains(scope) && !route.required.contains(scope) {
            return Err(OAuthError(
                "invalid_scope",
                "The person has not granted that scope. Sign in again for it.".into(),
            ));
        }
    }
    if known.iter().any(is_named) {
        return Ok(known);
    }
    Ok(route.still_offered(&grant.scopes))
}
