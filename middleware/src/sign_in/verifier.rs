//! Judging the tokens that were issued here.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, UNIX_EPOCH};

use super::SignIn;
use super::grant::{AccessToken, Grant};
use super::keys::{ACCESS, GrantId, TokenParts, decode, encode};
use super::login::TokenSet;
use super::storage::InUse;
use crate::base::clock;
use crate::base::status::Finding;
use crate::identity::owner::SeatOwner;
use crate::identity::principal::Principal;
use crate::identity::principal::stored::{Person, ProviderScopes};
use crate::identity::token::Token;
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;
use crate::store::cache::Cached;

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
        let parts = TokenParts::of(ACCESS, token.expose())?;
        if !self.0.grants.follower().is_usable() {
            return None;
        }
        let grant = self.cached(&parts.grant)??;
        let principal = self.holder(&grant, token)?;
        self.0.grants.note_use(&parts.grant, &grant);
        Some(principal)
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        let parts = self.0.keys.minted(ACCESS, token.expose())?;
        let grant = self.cached(&parts.grant)??;
        grant.tokens.first().map(|(_, holder)| holder.clone())
    }

    async fn check_owner(&self, owner: &SeatOwner, login: Option<&str>) -> Result<(), Refusal> {
        self.0.check_owner(owner, login).await
    }

    fn authorization_server(&self) -> Option<String> {
        Some(self.0.url.url().to_owned())
    }

    fn changed(&self) -> impl Future<Output = ()> + Send {
        self.0.grants.follower().changed()
    }

    async fn diagnose(&self) -> Vec<Finding> {
        let grants = &self.0.grants;
        let mut findings = vec![self.0.application.diagnose().await];
        findings.push(match grants.list().await {
            Ok(grants) => Finding::pass("grants", format!("{} are in force", grants.len())),
            Err(error) => Finding::fail("grants", error.to_string(), "check `store` in [sign_in]"),
        });
        findings.extend(grants.records().table.diagnose().await);
        findings
    }
}

impl SignIn {
    /// Judges a token that was issued here, from the cache if that settles it, and otherwise from
    /// the store.
    async fn judge(&self, token: &Token, parts: TokenParts) -> Result<Verdict, StoreError> {
        self.0.grants.follow();
        self.0.grants.follower().require_usable().await?;
        let is_expired = parts.expires_at <= clock::unix();
        let mut grant = match self.cached(&parts.grant) {
            Some(None) => None,
            Some(Some(grant)) if is_expired || self.holder(&grant, token).is_some() => Some(grant),
            // A token that the cached grant lacks may have just been issued, perhaps by another
            // replica.
            _ => self.read(parts.grant).await?,
        };
        if !is_expired
            && grant
                .as_ref()
                .is_some_and(|it| it.vouched_until <= clock::unix())
        {
            match self.0.recheck_agent(&encode(parts.grant)).await {
                Ok(()) => grant = self.read(parts.grant).await?,
                Err(outage) if outage.status().is_server_error() => {
                    return Ok(Verdict::Unavailable(outage));
                }
                Err(refusal) => {
                    let fix = "have the agent's owner sign in on the account page";
                    return Ok(refuse(refusal, fix));
                }
            }
        }
        let Some(grant) = grant else {
            let fix = "sign in again; `seatgate grant list` shows the grants in force";
            return Ok(refuse(Refusal::RevokedToken, fix));
        };
        let Some(principal) = self.holder(&grant, token) else {
            return Ok(refuse(Refusal::ExpiredToken, "have the client refresh it"));
        };
        self.0.grants.note_use(&parts.grant, &grant);
        Ok(Verdict::Valid(principal))
    }

    /// Looks a grant up in the cache. `Some(None)` means that the store is known not to have it.
    fn cached(&self, id: &GrantId) -> Option<Option<Arc<InUse>>> {
        self.0.grants.follower().view().in_use.get(id)
    }

    /// Reads a grant from the store, and caches it or its absence.
    async fn read(&self, id: GrantId) -> Result<Option<Arc<InUse>>, StoreError> {
        let grants = &self.0.grants;
        let cache = &grants.follower().view().in_use;
        let ticket = cache.ticket();
        let mut in_use = None;
        let mut cached = Cached::new(None, 0, None);
        if let Some(mut loaded) = grants.load(&encode(id)).await? {
            self.0.upgrade(&mut loaded.grant).await;
            let grant = self.in_use(&loaded.grant);
            let size = grant.size();
            in_use = Some(Arc::new(grant));
            cached = Cached::new(in_use.clone(), size, Some(&loaded.text));
        }
        cache
            .insert(&grants.records().table, id, cached, ticket)
            .await;
        Ok(in_use)
    }

    fn in_use(&self, grant: &Grant) -> InUse {
        let vouched_until = self.0.vouched_until(grant);
        let holder = |token: &AccessToken| {
            let mut principal = self.0.principal(grant, &token.scopes);
            if let Some(actor) = grant.actor() {
                // An open stream then has the provider asked in time, as a new request would.
                let left = vouched_until.saturating_sub(clock::unix());
                principal = principal
                    .with_actor(actor)
                    .fresh_for(Duration::from_secs(left));
            }
            Some((
                decode(&token.digest)?,
                principal.with_expiry(UNIX_EPOCH + Duration::from_secs(token.expires_at)),
            ))
        };
        InUse {
            provider: grant.provider.clone(),
            fingerprint: self.0.fingerprint(),
            vouched_until,
            tokens: grant.access.iter().filter_map(holder).collect(),
            used_at: AtomicU64::new(grant.last_used_at.unwrap_or_default()),
        }
    }

    /// A grant from another provider names nobody here.
    fn holder(&self, grant: &InUse, token: &Token) -> Option<Principal> {
        let (_, principal) = grant
            .tokens
            .iter()
            .find(|(digest, _)| digest == token.digest())?;
        (grant.provider == self.0.application.name()
            && grant.fingerprint == self.0.fingerprint()
            && (grant.vouched_until == u64::MAX || grant.vouched_until > clock::unix())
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
            .principal(
                &grant.resource,
                scopes,
                grant.client.known_id(),
                application,
            )
            .with_provider_scopes(at_provider);
        match provider.unknown {
            Some([cause, fix]) => principal.with_unknown_scopes(cause, fix),
            None => principal,
        }
    }

    /// Returns the person as the provider's answer in `set` describes them for the route
    /// `resource`. Returns `None` if the answer was read before that route was known.
    pub(super) fn person_at<'a>(&self, set: &'a TokenSet, resource: &str) -> Option<&'a Person> {
        set.answer.at(self.scopes.audiences(resource).as_ref())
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

    /// Returns a number that changes with the secrets and with the settings that decide scopes and agents' tokens.
    fn fingerprint(&self) -> u128 {
        let agents = u128::from(self.agent_ttl.map_or(0, |_| self.token_ttl)) << 64;
        self.keys_fingerprint ^ u128::from(self.scopes.fingerprint()) ^ agents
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
