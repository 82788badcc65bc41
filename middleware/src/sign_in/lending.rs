//! Hands the provider's tokens to routes that act as the caller at their upstream.

use std::sync::atomic::Ordering::Relaxed;

use super::SignIn;
use super::agent_tokens::suspended;
use super::keys::{ACCESS, encode};
use super::login::TokenSet;
use super::recheck::{Purpose, RENEWAL_MARGIN};
use crate::mcp::refusal::Refusal;
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::tokens::ProviderTokens;

impl SignIn {
    /// Returns the provider's tokens for the holder of the gateway's access `token`. They are
    /// renewed if they are about to expire, or if an upstream has `refused` the access token.
    pub(crate) async fn provider_tokens(
        &self,
        token: &str,
        refused: Option<&str>,
    ) -> Result<ProviderTokens, Refusal> {
        let server = &self.0;
        let parts = server.keys.minted(ACCESS, token);
        let id = encode(parts.ok_or(Refusal::RevokedToken)?.grant);
        let (loaded, link) = server.linked(&id).await?.ok_or(Refusal::RevokedToken)?;
        let lasts = |set: &TokenSet, seconds: u64| {
            set.tokens(&server.keys)
                .is_some_and(|tokens| refused != Some(&tokens.access) && tokens.lasts(seconds))
        };
        let is_enough = |set: &TokenSet| lasts(set, RENEWAL_MARGIN);
        let set = match server.vouch(&link, Purpose::Other, is_enough).await {
            Ok(set) => set,
            // In an outage, the old access token serves for as long as it lasts.
            Err(outage) if outage.status().is_server_error() => {
                let stored = server.grants.login(&link.owner).await?;
                match stored.as_ref().and_then(|it| it.login.set(&link.set)) {
                    Some(set) if lasts(set, 1) => set.clone(),
                    _ => return Err(outage),
                }
            }
            Err(_) if loaded.grant.agent.is_some() => return Err(suspended()),
            Err(_) => {
                server.end(&loaded.grant, "by-provider").await?;
                return Err(Refusal::RevokedToken);
            }
        };
        // The set is from before any route passed tokens on, and has the scopes of other clients.
        if set.is_widened() {
            server.end(&loaded.grant, "by-provider").await?;
            return Err(Refusal::RevokedToken);
        }
        let mut tokens = set.tokens(&server.keys).ok_or(Refusal::ExpiredToken)?;
        if server.application.lends_forge_tokens() {
            // A cached copy must be gone before another client's renewal can end the token.
            let expiry = tokens.expires_at;
            tokens.expires_at = expiry.map(|time| time.saturating_sub(RENEWAL_MARGIN));
        }
        Ok(tokens)
    }

    /// Notes that a route sends the provider's access tokens to its upstream, or exchanges them.
    pub(crate) fn pass_tokens_on(&self) {
        self.0.application.passes_tokens.store(true, Relaxed);
    }

    /// Notes that a route sends the provider's access tokens to its upstream.
    pub(crate) fn lend_tokens(&self) {
        self.0.application.lends_tokens.store(true, Relaxed);
    }

    /// Returns a number that changes when a new visit to the provider replaces tokens that may be
    /// cached. GitHub ends a person's oldest token once they have more than ten.
    pub(crate) fn token_generation(&self) -> u64 {
        let view = self.0.grants.follower().view();
        view.replaced_logins.load(Relaxed)
    }

    /// Returns the gateway's client at the provider.
    pub(crate) fn credentials(&self) -> &ClientCredentials {
        &self.0.application.credentials
    }
}
