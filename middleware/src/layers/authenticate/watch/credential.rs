//! Verifies the token of a running call or an open stream again, whenever the verdict could have
//! changed.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};

use super::review::PolicyRecheck;
use super::route_auth::{RouteAuth, RouteState};
use crate::base::clock;
use crate::identity::Identity;
use crate::identity::source::Source;
use crate::identity::token::Token;
use crate::mcp::message::Message;
use crate::mcp::method::LISTEN;
use crate::mcp::refusal::Refusal;
use crate::policy::policies::Policies;

/// How old a request is when it is first judged again. Most calls are over by then.
const FIRST_RECHECK: Duration = Duration::from_millis(250);
/// The pause after a source reports a change, so that frequent changes do not cause a busy loop.
const SETTLE: Duration = Duration::from_millis(50);
/// How soon a token that could not be checked is tried again.
const RETRY: Duration = Duration::from_secs(1);
/// How long a verdict is trusted if its verifier does not say.
const DEFAULT_FRESHNESS: Duration = Duration::from_secs(30);

/// Tells when a caller loses access, so that work which runs for them can stop. It comes from
/// [`Gate::watch`](crate::Gate::watch).
pub struct CredentialWatch {
    auth: Arc<RouteAuth>,
    token: Arc<Token>,
    identity: Identity,
    /// Whether the response only waits for notifications. Such a stream gets no grace period.
    listening: bool,
    first_recheck: Instant,
    outage_since: Option<Instant>,
    /// Whether a reload has taken an issuer from the caller's source since the token was last
    /// verified.
    has_lost_issuer: bool,
    /// `None` until the request's message is known.
    pub(super) review: Option<PolicyRecheck>,
}

impl CredentialWatch {
    /// Returns the identity of the token's holder.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Waits until the gate would end a running call of this caller, and returns the cause, such as
    /// `revoked-token`. That is at once after a revocation, and `expiry_grace` after an expiry, a
    /// rotation or the start of an outage.
    pub async fn ended(mut self) -> &'static str {
        self.follow().await
    }

    pub(crate) fn new(
        auth: Arc<RouteAuth>,
        token: Arc<Token>,
        identity: Identity,
        listening: bool,
    ) -> Self {
        let first_recheck = Instant::now() + FIRST_RECHECK;
        Self {
            auth,
            token,
            identity,
            listening,
            first_recheck,
            outage_since: None,
            has_lost_issuer: false,
            review: None,
        }
    }

    /// Waits until the request is old enough to be judged a second time.
    pub(super) async fn first_recheck(&self) {
        sleep_until(self.first_recheck).await;
    }

    /// Also ends the watch once the rules no longer allow `message`, which `policies` have let
    /// `caller` send. `message` is `None` for a GET or DELETE.
    pub(super) fn review_message(
        &mut self,
        message: Option<&Message>,
        policies: &Policies,
        caller: &Identity,
    ) {
        self.listening |= message.and_then(Message::method) == Some(LISTEN);
        self.review = Some(PolicyRecheck::new(message, policies, caller));
    }

    /// Resolves when the request must end. It logs the cause and returns it.
    pub(super) async fn until_over(&mut self) -> &'static str {
        // Boxed, so that the many requests that never get here do not carry its state.
        let cause = Box::pin(self.follow()).await;
        tracing::info!(user = ?self.identity.user_id(), cause, "ended an open response");
        cause
    }

    /// Judges the token again whenever the verdict could have changed, and returns why it is over.
    async fn follow(&mut self) -> &'static str {
        loop {
            let auth = Arc::clone(&self.auth);
            let mut state = auth.state.subscribe();
            match &*state.borrow_and_update() {
                RouteState::Replaced(successor) => {
                    let trusted = self.issuers_at(successor);
                    let issuers = self.issuers_at(&auth);
                    self.has_lost_issuer |= issuers.iter().any(|issuer| !trusted.contains(issuer));
                    self.auth = Arc::clone(successor);
                    continue;
                }
                RouteState::Removed => return "route-removed",
                RouteState::Draining if self.listening => return "draining",
                RouteState::Draining | RouteState::Open => {}
            }
            let grace = if self.listening {
                Duration::ZERO
            } else {
                auth.grace
            };
            let caller = self.identity.clone();
            // These run side by side, so that a slow provider cannot delay a block, an expiry or a
            // reload.
            tokio::select! {
                biased;
                () = auth.authenticator.until_blocked(&caller) => return Refusal::UserBlocked.reason(),
                () = expiry(&caller, grace) => return Refusal::ExpiredToken.reason(),
                _ = state.changed() => {}
                cause = self.withdrawal(&auth, grace) => return cause,
            }
        }
    }

    /// Resolves when `auth` would no longer serve this request, for any reason but expiry.
    async fn withdrawal(&mut self, auth: &RouteAuth, grace: Duration) -> &'static str {
        let authenticator = &auth.authenticator;
        // The rules are checked first, so that a slow provider cannot delay them.
        if let Err(cause) = self.review(auth).await {
            return cause;
        }
        loop {
            // This is polled before the token is verified, so that a change during that check is
            // not lost.
            let mut changed = pin!(authenticator.changed());
            let has_changed = (&mut changed).now_or_never().is_some();
            let next_change = async {
                if !has_changed {
                    changed.await;
                }
                sleep(SETTLE).await;
            };
            let mut verdict = authenticator.authenticate(&self.token, &mut None).await;
            // A rotated token only starts the grace period, unless its seat was also shut out.
            if matches!(verdict, Err(Refusal::StaleGeneration))
                && let Err(refusal) = authenticator.authenticate_successor(&self.identity).await
            {
                verdict = Err(refusal);
            }
            // Providers refuse an expired token in many ways. Only `RevokedToken` shows that it was
            // withdrawn.
            let has_only_expired = self.identity.principal().is_expired()
                && verdict.as_ref().err() != Some(&Refusal::RevokedToken);
            if (has_only_expired || verdict.as_ref().is_err_and(is_lapse))
                && let Err(refusal) = self.readmit(auth).await
                && !is_lapse(&refusal)
            {
                return refusal.reason();
            }
            if has_only_expired {
                next_change.await;
                continue;
            }
            let recheck_at = match self.next_recheck(verdict, grace) {
                Ok(time) => time,
                Err(cause) => return cause,
            };
            if let Err(cause) = self.review(auth).await {
                return cause;
            }
            tokio::select! {
                () = sleep_until(recheck_at) => {}
                () = next_change => {}
            }
        }
    }

    /// Admits the caller by what their token last proved, when the token itself cannot be verified.
    /// So a grace period does not outlast a reload that shuts them out.
    async fn readmit(&self, auth: &RouteAuth) -> Result<Identity, Refusal> {
        let Some(source) = self.source_at(auth) else {
            return Err(Refusal::NotAdmitted);
        };
        if self.has_lost_issuer {
            return Err(Refusal::NotAdmitted);
        }
        let principal = self.identity.principal().clone();
        let unexpired = principal.with_expiry(clock::now() + DEFAULT_FRESHNESS);
        auth.authenticator.admit(source, unexpired, &mut None).await
    }

    /// Returns the caller's source as `auth` has it, or `None` if that route does not accept it.
    fn source_at<'a>(&self, auth: &'a RouteAuth) -> Option<&'a Source> {
        let mut sources = auth.authenticator.sources().iter();
        sources.find(|source| source.name() == self.identity.source_name())
    }

    /// Returns the OAuth issuers that the caller's source trusts at `auth`.
    fn issuers_at(&self, auth: &RouteAuth) -> Vec<String> {
        let source = self.source_at(auth);
        source
            .map(Source::authorization_servers)
            .unwrap_or_default()
    }

    /// Judges the request's message again, if the rules or the caller's rights have changed.
    async fn review(&mut self, auth: &RouteAuth) -> Result<(), &'static str> {
        let Some(review) = &mut self.review else {
            return Ok(());
        };
        review.check(&auth.policies, &self.identity).await
    }

    /// Returns when to verify the token again after `verdict`, or else why the request must end
    /// now.
    fn next_recheck(
        &mut self,
        verdict: Result<Identity, Refusal>,
        grace: Duration,
    ) -> Result<Instant, &'static str> {
        let now = Instant::now();
        match verdict {
            Ok(current) if names(&current) != names(&self.identity) => Err("renamed"),
            Ok(current) => {
                self.outage_since = None;
                self.has_lost_issuer = false;
                let fresh_until = current
                    .principal()
                    .fresh_until()
                    .unwrap_or(now + DEFAULT_FRESHNESS);
                if !current.has_rights_of(&self.identity) {
                    self.identity = current;
                }
                Ok(if fresh_until > now {
                    fresh_until
                } else {
                    now + RETRY
                })
            }
            Err(lapse) if is_lapse(&lapse) => {
                let end = *self.outage_since.get_or_insert(now) + grace;
                if end > now {
                    Ok(end.min(now + RETRY))
                } else {
                    Err(lapse.reason())
                }
            }
            Err(refusal) => Err(refusal.reason()),
        }
    }
}

/// Returns whether `refusal` only means that the token has run out or cannot be checked now, and
/// not that its holder has lost access. A provider can find a token expired before our clock does.
fn is_lapse(refusal: &Refusal) -> bool {
    matches!(
        refusal,
        Refusal::ProviderUnavailable(_)
            | Refusal::ProviderMisconfigured(_)
            | Refusal::StoreUnavailable
            | Refusal::Overloaded
            | Refusal::StaleGeneration
            | Refusal::ExpiredToken
    )
}

fn names(identity: &Identity) -> [&str; 3] {
    [identity.user_id(), identity.issuer(), identity.subject()]
}

/// Resolves `grace` after the credential expires. It sleeps in steps, since the wall clock can
/// jump.
async fn expiry(identity: &Identity, grace: Duration) {
    let Some(end) = identity
        .expires_at()
        .and_then(|time| time.checked_add(grace))
    else {
        return std::future::pending().await;
    };
    while let Ok(left) = end.duration_since(clock::now())
        && !left.is_zero()
    {
        sleep(left.min(DEFAULT_FRESHNESS)).await;
    }
}
