//! A refresh asks the provider again, once for all who wait on any replica.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use tokio::time::{Instant, sleep, timeout};

use super::request::Incoming;
use super::route::Route;
use super::token::{ended, required};
use super::{Endpoints, OAuthError};
use crate::base::body::Body;
use crate::base::clock;
use crate::base::share::Holder;
use crate::mcp::refusal::Refusal;
use crate::outbound::lookup::Failure;
use crate::outbound::queue::RejectionLimiter;
use crate::outbound::tokens::ProviderTokens;
use crate::sign_in::grant::Grant;
use crate::sign_in::grants::Loaded;
use crate::sign_in::keys::REFRESH;
use crate::sign_in::provider::{Proof, is_spelling_of};
use crate::sign_in::{Event, Server};

/// Clients give up after 10 s.
const PATIENCE: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(50);
const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(2));

/// How often one person's refreshes may reach the provider.
pub(super) struct Pace([RejectionLimiter; 256]);

impl Pace {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| RejectionLimiter::new(30, Duration::from_secs(1))))
    }
}

impl Endpoints {
    pub(super) async fn refresh(
        &self,
        request: &Incoming,
        client: &str,
    ) -> Result<Response<Body>, OAuthError> {
        let (server, token) = (&self.server, required(request, "refresh_token")?);
        let id = server.keys.minted(REFRESH, token).ok_or_else(ended)?.grant;
        let (deadline, mut checks_before) = (Instant::now() + PATIENCE, None);
        while Instant::now() < deadline {
            let (mut loaded, route) = self.load(&id, client, request).await?;
            let (grant, now) = (&loaded.grant, clock::unix());
            // It was issued here, so someone has kept a copy for too long, or stolen one.
            let Some(entry) = grant.refresh_token(token, now) else {
                return Err(self.end(grant, "token-reused").await);
            };
            let scopes = narrowed(grant, route, request.get("scope"))?;
            let pace = holder(grant).slot(&self.refreshes.0);
            let is_checked = *checks_before.get_or_insert(grant.checks) != grant.checks
                || entry.replaced_at.is_some()
                || (pace.wait().is_some() && now <= grant.checked_at + 10);
            if is_checked {
                let replaces = entry.replaced_at.is_none();
                if let Err(refusal) =
                    route.admit(server.principal(grant, route.required.clone()), &mut None).await
                {
                    return Err(self.refuse(grant, refusal, "not-admitted").await);
                }
                if let Some(response) = self.issue(&id, &mut loaded, scopes, replaces).await? {
                    server.grants.record(server.audit.as_ref(), Event::Refresh, true, None, &loaded.grant);
                    return Ok(response);
                }
            } else if grant.checking_until > now || pace.wait().is_some() {
                sleep(POLL).await;
            } else {
                pace.spend();
                let grant = grant.clone();
                // A task, so that a client that hangs up cannot make us lose the provider's only refresh token.
                let check = timeout(PATIENCE, tokio::spawn(Arc::clone(server).check(loaded))).await;
                if let Err(failure) = check.ok().and_then(Result::ok).unwrap_or(Err(BUSY.into())) {
                    return Err(self.refuse(&grant, self.refusal(failure), "by-provider").await);
                }
            }
        }
        Err(BUSY.into())
    }

    /// A no ends the grant, and an outage keeps it.
    async fn refuse(&self, grant: &Grant, refusal: Refusal, reason: &'static str) -> OAuthError {
        self.server.grants.record(
            self.server.audit.as_ref(),
            Event::Refresh,
            false,
            Some(refusal.reason()),
            grant,
        );
        if refusal.status().is_server_error() { refusal.into() } else { self.end(grant, reason).await }
    }
}

impl Server {
    /// Asks the provider about the grant's person and stores its answer, unless another has begun to.
    async fn check(self: Arc<Self>, mut loaded: Loaded) -> Result<(), Failure> {
        let (application, purpose) = (&self.application, loaded.grant.seal_purpose());
        let patience = application.client().settings.timeout;
        let _turn = application.refreshes.turn(holder(&loaded.grant), patience).await.ok_or(BUSY)?;
        let old: ProviderTokens =
            self.keys.open(&purpose, &loaded.grant.tokens).ok_or(Refusal::ExpiredToken)?;
        // Long enough for discovery, the refresh and storing its answer.
        loaded.grant.checking_until = clock::unix() + 3 * patience.as_secs() + 5;
        if !self.grants.save(&loaded).await.map_err(Refusal::from)? {
            return Ok(());
        }
        let id = &loaded.grant.id;
        let proof = async {
            let tokens = application.refresh(old).await?;
            // At once, since the old ones may be dead now.
            self.update(id, |grant| grant.tokens = self.keys.seal(&purpose, &tokens)).await?;
            let proof = timeout(patience, application.identify(&tokens, None)).await.map_err(|_| BUSY)??;
            if proof.person.as_ref().is_some_and(|person| person.subject != loaded.grant.person.subject) {
                return Err(Failure::from(Refusal::InvalidToken(
                    "the provider now names someone else".into(),
                )));
            }
            Ok((proof, tokens))
        };
        let proof = proof.await;
        // After a no, the others wait on until the grant is gone.
        if !matches!(&proof, Err(Failure::Rejected(refusal)) if !refusal.status().is_server_error()) {
            self.update(id, |grant| self.note(grant, proof.as_ref().ok())).await?;
        }
        proof.map(drop)
    }

    fn note(&self, grant: &mut Grant, answer: Option<&(Proof, ProviderTokens)>) {
        grant.checking_until = 0;
        let Some((proof, tokens)) = answer else { return };
        (grant.checked_at, grant.checks) = (clock::unix(), grant.checks + 1);
        if let Some(person) = &proof.person {
            grant.person = person.clone();
            grant.scopes.retain(|scope| self.application.permits(scope, tokens, proof));
        }
    }

    /// Tries through a short outage of the store.
    async fn update(&self, id: &str, change: impl Fn(&mut Grant)) -> Result<(), Refusal> {
        let (deadline, mut failure) = (Instant::now() + PATIENCE, None);
        while Instant::now() < deadline {
            let attempt = async {
                let Some(mut loaded) = self.grants.load(id).await? else { return Ok(true) };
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

fn holder(grant: &Grant) -> Holder {
    Holder::of(&grant.person.subject)
}

/// What the new access token holds. A client may ask for less than was granted, and never for more.
fn narrowed(grant: &Grant, route: &Route, asked: Option<&str>) -> Result<Vec<String>, OAuthError> {
    let is_named =
        |scope: &String| asked.unwrap_or_default().split(' ').any(|full| is_spelling_of(full, scope));
    let known: Vec<String> = route.grantable(asked).into_iter().filter(is_named).collect();
    if known.iter().any(|scope| !grant.scopes.contains(scope)) {
        return Err(OAuthError(
            "invalid_scope",
            "The person has not granted that scope. Sign in again for it.".into(),
        ));
    }
    Ok(if known.is_empty() { grant.scopes.clone() } else { known })
}
