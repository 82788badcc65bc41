//! Keeps the token that a person has made for an agent tied to what the provider says about them.
//!
//! Such a token is a grant with one long-lived access token and no refresh token. No client comes
//! to refresh it, so the first request after the provider's answer has grown old asks again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Server;
use super::grant::Grant;
use super::login::TokenSet;
use super::recheck::{BUSY, PATIENCE, Purpose};
use crate::base::clock;
use crate::identity::actor::Actor;
use crate::mcp::refusal::Refusal;
use crate::store::retry::Retry;

/// By how many seconds a provider may end a refresh token before the time that it named.
const CLOCK_ALLOWANCE: u64 = 5;

/// What a person has allowed an agent.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AgentTerms {
    pub name: String,
    /// Globs of tool names.
    pub tools: Vec<String>,
}

impl Grant {
    /// Returns the agent that holds this grant, if a person made it for one.
    pub(super) fn actor(&self) -> Option<Actor> {
        let terms = self.agent.as_ref()?;
        let actor = Actor::named(&terms.name, None).with_id(&self.id);
        Some(actor.with_tools(&terms.tools))
    }
}

impl Server {
    /// Returns from when the provider must be asked again before the tokens of `grant` are
    /// accepted. For a client's grant that is never, because its access tokens expire instead.
    pub(super) fn vouched_until(&self, grant: &Grant) -> u64 {
        match (&grant.agent, self.agent_ttl) {
            (None, _) => u64::MAX,
            (Some(_), None) => 0,
            (Some(_), Some(_)) => {
                self.stale_at(grant.answered_at.unwrap_or_default(), grant.renew_by)
            }
        }
    }

    /// Brings the agent's grant `id` up to date with the provider's answer about its person.
    pub(super) async fn recheck_agent(self: &Arc<Self>, id: &str) -> Result<(), Refusal> {
        if self.agent_ttl.is_none() {
            return Err(Refusal::InvalidToken("agents' tokens are off here".into()));
        }
        self.start_reviews();
        let retry = Retry::within(PATIENCE);
        loop {
            let (mut loaded, mut link) = self.linked(id).await?.ok_or(Refusal::RevokedToken)?;
            let grant = &mut loaded.grant;
            if self.vouched_until(grant) > clock::unix() {
                return Ok(());
            }
            let login = self.grants.login(&link.owner).await?;
            let login = login.ok_or_else(suspended)?.login;
            if login.set(&link.set).is_none() {
                // Its own tokens have lapsed or were lost, so it moves to the person's next login.
                let set = login.freshest_set().ok_or_else(suspended)?;
                link.set.clone_from(&set.name);
                grant.login = Some(link);
                if !self.grants.save(&loaded).await? {
                    retry.pause().await.map_err(|_| BUSY)?;
                }
                continue;
            }

            let is_enough = |set: &TokenSet| {
                self.stale_at(set.answered_at, set.renew_by) > clock::unix()
                    && self.person_at(set, &grant.resource).is_some()
            };
            let set = match self.vouch(&link, Purpose::Other, is_enough).await {
                Ok(set) => set,
                Err(outage) if outage.status().is_server_error() => return Err(outage),
                Err(_) if self.grants.load(id).await?.is_some() => return Err(suspended()),
                Err(_) => return Err(Refusal::RevokedToken),
            };
            let person = self.person_at(&set, &grant.resource).ok_or(BUSY)?;
            if person.subject != grant.person.subject {
                return Err(suspended());
            }
            grant.adopt(person, &set);
            if self.grants.save(&loaded).await? {
                return Ok(());
            }
            retry.pause().await.map_err(|_| BUSY)?;
        }
    }

    /// Returns whether the tokens of `set` have run out or cannot be read. A provider that does
    /// not renew those has said nothing about the person.
    pub(super) fn has_lapsed(&self, set: &TokenSet) -> bool {
        let is_past = |time: u64| time <= clock::unix() + CLOCK_ALLOWANCE;
        match set.tokens(&self.keys) {
            Some(tokens) if tokens.refresh.is_none() => !tokens.lasts(0),
            Some(_) => set.renew_by.is_some_and(is_past),
            None => true,
        }
    }

    /// Returns when an answer from `answered_at` is too old. That is after `token_ttl`, or in time
    /// for a busy agent to keep the provider's refresh token from lapsing at `renew_by`.
    fn stale_at(&self, answered_at: u64, renew_by: Option<u64>) -> u64 {
        let mut lifetime = self.token_ttl;
        if let Some(time) = renew_by
            && time > answered_at
        {
            lifetime = lifetime.min((time - answered_at) / 2);
        }
        // The time of the answer is rounded down.
        answered_at + lifetime + 1
    }
}

/// Returns the refusal for an agent whose person has no login that the gateway can check.
pub(super) fn suspended() -> Refusal {
    let cause = "it is suspended until its owner signs in on the account page again";
    Refusal::InvalidToken(cause.into())
}
