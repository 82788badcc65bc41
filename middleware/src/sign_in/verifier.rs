//! Judging the tokens that were issued here.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, UNIX_EPOCH};

use super::SignIn;
use super::grant::{AccessToken, Grant};
use super::grants::InUse;
use super::keys::{ACCESS, GrantId, TokenParts, decode, encode};
use super::store::GrantError;
use crate::base::clock;
use crate::base::status::Finding;
use crate::identity::principal::Principal;
use crate::identity::principal::stored::ProviderScopes;
use crate::identity::token::Token;
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;

impl Verifier for SignIn {
    fn kind(&self) -> &'static str {
        "sign-in"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        if !token.expose().starts_with(ACCESS) {
            return Verdict::NotMine;
        }
        let Some(parts) = self.0.keys.minted(ACCESS, token.expose()) else {
            return refuse(
                Refusal::InvalidToken("it was not issued here".into()),
                "copy it whole, or sign in again",
            );
        };
        match Box::pin(self.judge(token, parts)).await {
            Ok(verdict) => verdict,
            Err(error) => {
                tracing::debug!(received = %error, fix = "check the store of [sign_in]", "a token cannot be checked");
                Verdict::Unavailable(Refusal::StoreUnavailable)
            }
        }
    }

    fn recall(&self, token: &Token) -> Option<Principal> {
        let parts =
            TokenParts::of(ACCESS, token.expose()).filter(|_| self.0.grants.is_current())?;
        self.holder(&*self.0.grants.0.in_use.get(&parts.grant)??, token)
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        let grant = self
            .0
            .grants
            .0
            .in_use
            .get(&self.0.keys.minted(ACCESS, token.expose())?.grant)??;
        grant.tokens.first().map(|(_, holder)| holder.clone())
    }

    fn authorization_server(&self) -> Option<String> {
        Some(self.0.url.url().to_owned())
    }

    async fn changed(&self) {
        self.0.grants.0.changed.notified().await;
    }

    async fn diagnose(&self) -> Vec<Finding> {
        let store = match self.0.grants.list().await {
            Ok(grants) => Finding::pass("grants", format!("{} are in force", grants.len())),
            Err(error) => Finding::fail("grants", error.to_string(), "check `store` in [sign_in]"),
        };
        [self.0.application.diagnose().await, store]
            .into_iter()
            .chain(self.0.grants.0.store.diagnose().await)
            .collect()
    }
}

impl SignIn {
    async fn judge(&self, token: &Token, parts: TokenParts) -> Result<Verdict, GrantError> {
        let grants = &self.0.grants;
        if !grants.is_current() {
            grants.follow().await?;
        }
        let is_expired = parts.expires_at <= clock::unix();
        // A token that the copy lacks may be another replica's latest.
        let is_enough = |grant: &Option<Arc<InUse>>| {
            grant
                .as_ref()
                .is_none_or(|grant| is_expired || self.holder(grant, token).is_some())
        };
        let grant = match grants.0.in_use.get(&parts.grant).filter(is_enough) {
            Some(grant) => grant,
            None => self.read(parts.grant).await?,
        };
        Ok(match grant.map(|grant| self.holder(&grant, token)) {
            None => refuse(
                Refusal::RevokedToken,
                "sign in again; `seatgate grant list` shows the grants in force",
            ),
            Some(Some(principal)) => Verdict::Valid(principal),
            Some(None) => refuse(Refusal::ExpiredToken, "have the client refresh it"),
        })
    }

    async fn read(&self, id: GrantId) -> Result<Option<Arc<InUse>>, GrantError> {
        let shared = &self.0.grants.0;
        let seen = shared.seen.load(SeqCst);
        let mut grant = None;
        if let Some(mut loaded) = self.0.grants.load(&encode(id)).await? {
            self.0.upgrade(&mut loaded.grant).await;
            grant = Some(Arc::new(self.in_use(&loaded.grant)));
        }
        shared.in_use.insert(id, grant.clone());
        // It may have ended, and been looked for in the copy, between the read and now.
        if shared.seen.load(SeqCst) != seen {
            shared.in_use.invalidate(&id);
        }
        Ok(grant)
    }

    fn in_use(&self, grant: &Grant) -> InUse {
        let holder = |token: &AccessToken| {
            let principal = self.0.principal(grant, &token.scopes);
            Some((
                decode(&token.digest)?,
                principal.with_expiry(UNIX_EPOCH + Duration::from_secs(token.expires_at)),
            ))
        };
        InUse {
            provider: grant.provider.clone(),
            keys: self.0.fingerprint(),
            tokens: grant.access.iter().filter_map(holder).collect(),
        }
    }

    /// A grant from another provider names nobody here.
    fn holder(&self, grant: &InUse, token: &Token) -> Option<Principal> {
        let (_, principal) = grant
            .tokens
            .iter()
            .find(|(digest, _)| digest == token.digest())?;
        (grant.provider == self.0.application.name()
            && grant.keys == self.0.fingerprint()
            && !principal.is_expired())
        .then(|| principal.clone())
    }
}

impl super::Server {
    /// Returns the holder of a token of `grant` that was issued with the `consented` scopes.
    pub(super) fn principal(&self, grant: &Grant, consented: &[String]) -> Principal {
        let provider = grant
            .person
            .scopes
            .clone()
            .unwrap_or_else(ProviderScopes::unrecorded);
        let scopes = self.scopes.permitted(&grant.resource, consented, &provider);
        let mut at_provider = provider.held;
        for scope in &scopes {
            if self.scopes.is_granted_by_person(scope) && !at_provider.contains(scope) {
                at_provider.push(scope.clone());
            }
        }
        let application = &self.application.credentials.id;
        let principal = grant
            .person
            .principal(&grant.resource, scopes, &grant.client.id, application)
            .with_provider_scopes(at_provider);
        match provider.unknown {
            Some([cause, fix]) => principal.with_unknown_scopes(cause, fix),
            None => principal,
        }
    }

    /// Brings a grant from a release that did not record the provider's scopes up to date, in
    /// memory. If its person cannot be read again, its access tokens count as expired, so that the
    /// client refreshes.
    pub(super) async fn upgrade(&self, grant: &mut Grant) {
        if grant.person.scopes.is_some() {
            return;
        }
        let Some(tokens) = self.keys.open(&grant.seal_purpose(), &grant.tokens) else {
            grant.access.clear();
            return;
        };
        let audiences = self.scopes.audiences(&grant.resource);
        match self
            .application
            .reread(grant.person.clone(), &tokens, audiences)
            .await
        {
            Ok(person) if person.subject == grant.person.subject => grant.person = person,
            _ => grant.access.clear(),
        }
    }

    /// Returns a number that changes with the secrets and with the settings that decide scopes.
    fn fingerprint(&self) -> u128 {
        self.keys_fingerprint ^ u128::from(self.scopes.fingerprint())
    }
}

fn refuse(refusal: Refusal, fix: &str) -> Verdict {
    tracing::debug!(
        received = refusal.reason(),
        fix,
        "a token from signing in is refused"
    );
    Verdict::Invalid(refusal)
}
