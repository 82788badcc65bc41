//! Ends responses whose credential has died, or that the rules no longer allow.
//!
//! A credential that is withdrawn (revoked, rotated, no longer admitted) ends everything at once. One that
//! merely expires, or cannot be checked, ends listening streams and leaves a running call its grace:
//! cutting a call makes the client repeat its side effects.

mod review;
#[cfg(test)]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use self::review::Review;
use crate::base::body::is_event_stream;
use crate::base::clock;
use crate::identity::Identity;
use crate::identity::authenticator::Authenticator;
use crate::identity::token::Token;
use crate::mcp::refusal::Refusal;
use crate::policy::policies::Policies;
use crate::stage::{Call, Next, StageResult, abort};

pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(300);

/// Most calls are over by then, and are never judged twice.
const FIRST_RECHECK: Duration = Duration::from_millis(250);
/// Keeps a source that changes all the time from making its streams spin.
const SETTLE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(1);
const DEFAULT_FRESHNESS: Duration = Duration::from_secs(30);

/// A route's authenticator and policies, and what has become of it since its streams were opened.
#[derive(Debug)]
pub(crate) struct RouteAuth {
    pub authenticator: Authenticator,
    pub grace: Duration,
    pub policies: Policies,
    state: watch::Sender<RouteState>,
}

#[derive(Clone, Debug)]
pub(crate) enum RouteState {
    Open,
    Draining,
    Replaced(Arc<RouteAuth>),
    Removed,
}

impl RouteAuth {
    pub fn new(authenticator: Authenticator, grace: Duration, policies: Policies) -> Self {
        Self { authenticator, grace, policies, state: watch::Sender::new(RouteState::Open) }
    }

    /// Sets the state. One that is replaced or removed stays so.
    pub fn set_state(&self, state: RouteState) {
        self.state.send_if_modified(|current| {
            let live = matches!(current, RouteState::Open | RouteState::Draining);
            if live {
                *current = state;
            }
            live
        });
    }

    pub fn is_retired(&self) -> bool {
        matches!(*self.state.borrow(), RouteState::Replaced(_) | RouteState::Removed)
    }
}

/// Runs the rest of the stack under watch, first until the response begins and then until it ends.
pub(crate) async fn serve(
    auth: Arc<RouteAuth>,
    token: Token,
    identity: Identity,
    call: &mut Call,
    next: Next<'_>,
) -> StageResult {
    let first_recheck = Instant::now() + FIRST_RECHECK;
    let (admitted_at, listening) = (Arc::clone(&auth), call.is_listening());
    let mut watched =
        CredentialWatch { auth, token, identity, listening, first_recheck, outage_since: None, review: None };
    let mut response = tokio::select! {
        biased;
        outcome = next.run(call) => outcome?,
        // Not a 401, which would invite the client to send the call again.
        () = watched.until_over() => return Err(Refusal::CallInterrupted),
    };
    if abort::is_complete(&response) {
        return Ok(response);
    }
    // Only now has the body been read.
    watched.listening = call.is_listening();
    let review =
        watched.review.insert(Review::new(call.message.as_ref(), &admitted_at.policies, &watched.identity));
    let mut own_events = None;
    if watched.listening && is_event_stream(response.headers()) {
        let (events, filter) = review.listen();
        own_events = Some(events);
        if let Some(filter) = filter {
            response = Box::pin(filter.apply(response)).await?;
        }
    }
    Ok(abort::abort_when(move || async move { watched.until_over().await }, response, call, own_events))
}

struct CredentialWatch {
    auth: Arc<RouteAuth>,
    token: Token,
    identity: Identity,
    listening: bool,
    first_recheck: Instant,
    outage_since: Option<Instant>,
    /// `None` until the response has begun.
    review: Option<Review>,
}

impl CredentialWatch {
    async fn until_over(&mut self) {
        sleep_until(self.first_recheck).await;
        // Boxed, so that the many requests that never get here do not carry its state.
        let cause = Box::pin(self.follow()).await;
        tracing::info!(user = ?self.identity.user_id(), cause, "ended an open response");
    }

    /// Judges the token again whenever the verdict could have changed, and returns why it is over.
    async fn follow(&mut self) -> &'static str {
        loop {
            let auth = Arc::clone(&self.auth);
            let mut state = auth.state.subscribe();
            match &*state.borrow_and_update() {
                RouteState::Replaced(successor) => {
                    self.auth = Arc::clone(successor);
                    continue;
                }
                RouteState::Removed => return "route-removed",
                RouteState::Draining if self.listening => return "draining",
                RouteState::Draining | RouteState::Open => {}
            }
            let grace = if self.listening { Duration::ZERO } else { auth.grace };
            // Neither the state nor the expiry waits for a provider that is slow to answer.
            tokio::select! {
                biased;
                () = expiry(self.identity.clone(), grace) => return Refusal::ExpiredToken.reason(),
                _ = state.changed() => {}
                cause = self.withdrawal(&auth, grace) => return cause,
            }
        }
    }

    /// Resolves when `auth` would no longer serve this request, for any reason but expiry.
    async fn withdrawal(&mut self, auth: &RouteAuth, grace: Duration) -> &'static str {
        let authenticator = &auth.authenticator;
        // New rules do not wait for a provider either.
        if let Err(cause) = self.review(auth).await {
            return cause;
        }
        loop {
            // Polled before the verdict, so that no change slips in between.
            let mut changed = pin!(authenticator.changed());
            let missed = (&mut changed).now_or_never().is_some();
            let verdict = authenticator.authenticate(&self.token, &mut None).await;
            if self.identity.principal().is_expired() {
                // No verdict on an expired token says whether it was also withdrawn.
                return std::future::pending().await;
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
                () = async { if !missed { changed.await; } sleep(SETTLE).await } => {}
            }
        }
    }

    async fn review(&mut self, auth: &RouteAuth) -> Result<(), &'static str> {
        let Some(review) = &mut self.review else { return Ok(()) };
        review.check(&auth.policies, &self.identity).await
    }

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
                let fresh_until = current.principal().fresh_until().unwrap_or(now + DEFAULT_FRESHNESS);
                if current.groups() != self.identity.groups() {
                    self.identity = current;
                }
                Ok(if fresh_until > now { fresh_until } else { now + RETRY })
            }
            // A provider can find a token expired before our clock does.
            Err(
                lapse @ (Refusal::ProviderUnavailable(_)
                | Refusal::StoreUnavailable
                | Refusal::Overloaded
                | Refusal::ExpiredToken),
            ) => {
                let end = *self.outage_since.get_or_insert(now) + grace;
                if end > now { Ok(end.min(now + RETRY)) } else { Err(lapse.reason()) }
            }
            Err(refusal) => Err(refusal.reason()),
        }
    }
}

fn names(identity: &Identity) -> [&str; 3] {
    [identity.user_id(), identity.issuer(), identity.subject()]
}

/// Resolves `grace` after the credential expires. It sleeps in steps, since the wall clock can jump.
async fn expiry(identity: Identity, grace: Duration) {
    let Some(end) = identity.expires_at().and_then(|time| time.checked_add(grace)) else {
        return std::future::pending().await;
    };
    while let Some(left) = end.duration_since(clock::now()).ok().filter(|left| !left.is_zero()) {
        sleep(left.min(DEFAULT_FRESHNESS)).await;
    }
}
