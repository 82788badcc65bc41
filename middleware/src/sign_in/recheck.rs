//! Asking the provider about a grant's person again, once for all who wait on any replica.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::grant::Grant;
use super::grants::Loaded;
use super::keys::{ACCESS, encode, random};
use super::provider::Occasion;
use super::{Server, SignIn};
use crate::base::clock;
use crate::base::share::Holder;
use crate::identity::principal::stored::Person;
use crate::mcp::refusal::Refusal;
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::lookup::Failure;
use crate::outbound::tokens::ProviderTokens;

/// Clients give up after 10 s.
pub(super) const PATIENCE: Duration = Duration::from_secs(8);
pub(super) const POLL: Duration = Duration::from_millis(50);
pub(super) const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(2));
/// In seconds.
const RENEWAL_MARGIN: u64 = 60;

impl SignIn {
    /// The provider's tokens for the holder of our access `token`. They are renewed if they are about to expire, or if
    /// a backend has `refused` the access token.
    pub(crate) async fn provider_tokens(
        &self,
        token: &str,
        refused: Option<&str>,
    ) -> Result<ProviderTokens, Refusal> {
        let server = &self.0;
        let id = encode(
            server
                .keys
                .minted(ACCESS, token)
                .ok_or(Refusal::RevokedToken)?
                .grant,
        );
        let deadline = Instant::now() + PATIENCE;
        let mut checks_before = None;
        while Instant::now() < deadline {
            let loaded = server
                .grants
                .load(&id)
                .await?
                .ok_or(Refusal::RevokedToken)?;
            let grant = loaded.grant.clone();
            let now = clock::unix();
            let tokens: ProviderTokens = server
                .keys
                .open(&grant.seal_purpose(), &grant.tokens)
                .ok_or(Refusal::ExpiredToken)?;
            let lasts = |seconds| {
                refused != Some(&tokens.access)
                    && tokens.expires_at.is_none_or(|time| time > now + seconds)
            };
            if *checks_before.get_or_insert(grant.checks) != grant.checks || lasts(RENEWAL_MARGIN) {
                return Ok(tokens);
            }
            if grant.checking_until > now {
                sleep(POLL).await;
            } else if let Err(refusal) = server.recheck(loaded).await {
                if refusal.status().is_server_error() {
                    return if lasts(1) { Ok(tokens) } else { Err(refusal) };
                }
                server
                    .grants
                    .end(&grant, "by-provider", server.audit.as_ref())
                    .await?;
            }
        }
        Err(BUSY)
    }

    /// The gateway's client at the provider.
    pub(crate) fn credentials(&self) -> &ClientCredentials {
        &self.0.application.credentials
    }
}

impl Server {
    /// Runs as a task, so that a client that hangs up cannot make us lose the provider's only refresh token.
    pub(super) async fn recheck(self: &Arc<Self>, loaded: Loaded) -> Result<(), Refusal> {
        let check = timeout(PATIENCE, tokio::spawn(Arc::clone(self).check(loaded))).await;
        check
            .ok()
            .and_then(Result::ok)
            .ok_or(BUSY)?
            .map_err(|failure| self.refusal(failure))
    }

    /// Logs an outage, and says what it means for the caller.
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

    /// Asks the provider about the grant's person and stores its answer, unless another has begun to.
    async fn check(self: Arc<Self>, mut loaded: Loaded) -> Result<(), Failure> {
        let application = &self.application;
        let purpose = loaded.grant.seal_purpose();
        let patience = application.client().settings.timeout;
        let _turn = application
            .refreshes
            .turn(holder(&loaded.grant), patience)
            .await
            .ok_or(BUSY)?;
        let old: ProviderTokens = self
            .keys
            .open(&purpose, &loaded.grant.tokens)
            .ok_or(Refusal::ExpiredToken)?;
        // Long enough for discovery, the refresh and storing its answer.
        loaded.grant.checking_until = clock::unix() + 3 * patience.as_secs() + 5;
        loaded.grant.checker = encode(random::<12>());
        if !self.grants.save(&loaded).await.map_err(Refusal::from)? {
            return Ok(());
        }
        let id = &loaded.grant.id;
        let proof = async {
            let tokens = application.refresh(old).await?;
            // At once, since the old ones may be dead now.
            self.update(id, |grant| grant.tokens = self.keys.seal(&purpose, &tokens))
                .await?;
            let previous = &loaded.grant.person;
            let audiences = self.scopes.audiences(&loaded.grant.resource);
            let identify = application.identify(&tokens, Occasion::Refresh(previous), audiences);
            let person = timeout(patience, identify).await.map_err(|_| BUSY)??;
            if person.subject != previous.subject {
                return Err(Failure::from(Refusal::InvalidToken(
                    "the provider now names someone else".into(),
                )));
            }
            Ok(person)
        };
        let proof = proof.await;
        // After a no, the others wait on until the grant is gone.
        if !matches!(&proof, Err(Failure::Rejected(refusal)) if !refusal.status().is_server_error())
        {
            self.update(id, |grant| Self::note(grant, proof.as_ref().ok()))
                .await?;
        }
        proof.map(drop)
    }

    /// Ends the turn at the provider, and records what it said about the person, if it answered.
    fn note(grant: &mut Grant, answer: Option<&Person>) {
        grant.checking_until = 0;
        if let Some(person) = answer {
            grant.checked_at = clock::unix();
            grant.checks += 1;
            grant.person = person.clone();
        }
    }

    /// Tries through a short outage of the store.
    async fn update(&self, id: &str, change: impl Fn(&mut Grant)) -> Result<(), Refusal> {
        let deadline = Instant::now() + PATIENCE;
        let mut failure = None;
        while Instant::now() < deadline {
            let attempt = async {
                let Some(mut loaded) = self.grants.load(id).await? else {
                    return Ok(true);
                };
                change(&mut loaded.grant);
                self.grants.save(&loaded).await
            };
            match attempt.await {
                Ok(true) => return Ok(()),
                outcome => failure = outcome.err(),
            }
            sleep(POLL).await;
        }
        Err(failure.map_or(Refusal::StoreUnavailable, Into::into))
    }
}

pub(super) fn holder(grant: &Grant) -> Holder {
    Holder::of(&grant.person.subject)
}
