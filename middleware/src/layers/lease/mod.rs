//! The layer that allows each seat one live session.

mod store;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{HeaderMap, Method, StatusCode};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use self::store::{LeaseKey, LeaseStore, Operation};
use crate::base::digest::sha256;
use crate::base::error::ConfigError;
use crate::mcp::SESSION_ID;
use crate::mcp::message::Message;
use crate::mcp::method::INITIALIZE;
use crate::mcp::refusal::Refusal;
use crate::stage::interruption::Interruption;
use crate::stage::order::LayerKind;
use crate::stage::{Call, Next, Stage, StageResult, abort, stage_layer};

const DEFAULT_TERM: Duration = Duration::from_secs(30);

/// Refuses a seat's second live session on one route, with [`Refusal::SeatInUse`].
///
/// A session holds its seat's lease while it has a request or stream open, and for a term after
/// that. It gives the lease up with `DELETE`, or when the service no longer knows it. Requests
/// without a session, as all are from revision 2026-07-28 on, and callers that are not seats are
/// not limited.
///
/// Mount it inside [`SessionLayer`](crate::SessionLayer), or give it to
/// [`GateBuilder::single_session`](crate::GateBuilder::single_session). Clones share their leases.
#[derive(Clone)]
pub struct SingleSessionLayer {
    route: Arc<str>,
    store: LeaseStore,
    term: Duration,
}

impl SingleSessionLayer {
    /// Creates a layer that keeps its leases in memory. `route` names the endpoint, and a seat has
    /// one lease on each.
    pub fn new(route: &str) -> Self {
        Self {
            route: route.into(),
            store: LeaseStore::Memory(Arc::default()),
            term: DEFAULT_TERM,
        }
    }

    /// Keeps leases in Redis, so that replicas agree. It costs each request of a session one round
    /// trip.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn redis(mut self, redis: &crate::store::redis::Redis) -> Self {
        self.store = LeaseStore::Redis(redis.clone());
        self
    }

    /// Sets how long a silent session keeps its seat. The default is 30 seconds.
    ///
    /// # Errors
    ///
    /// Fails unless `term` is between a second and a day.
    pub fn lease(mut self, term: Duration) -> Result<Self, ConfigError> {
        if !(Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60)).contains(&term) {
            return Err(ConfigError::new(
                "session_lease",
                "the lease must be between 1s and 24h",
            ));
        }
        self.term = term;
        Ok(self)
    }
}

impl fmt::Debug for SingleSessionLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SingleSessionLayer")
            .field("route", &self.route)
            .finish_non_exhaustive()
    }
}

stage_layer!(SingleSessionLayer, SingleSession);

impl Stage for SingleSessionLayer {
    const NAME: &'static str = "lease";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let caller = call.identity()?;
        if !call.passed.contains(LayerKind::Session) {
            tracing::error!(
                "SingleSessionLayer needs checked session ids: mount SessionLayer outside it"
            );
            return Err(Refusal::Misconfigured);
        }
        let session = holder_of(call.request.headers());
        let opens = call.message.as_ref().and_then(Message::method) == Some(INITIALIZE);
        if !opens && session.is_none() {
            return next.run(call).await;
        }
        let Some((plane, generation)) = caller.principal().seat() else {
            return next.run(call).await;
        };
        let key = self.store.key(
            [
                plane,
                &generation.to_string(),
                &self.route,
                caller.subject(),
            ],
            self.term,
        );
        let lease = Lease::new(key, session)?;
        if call.method != Method::DELETE {
            return serve(lease, call, next).await;
        }
        // A session that has lost its seat may still be ended. Whatever the service says, its
        // client is done.
        let outcome = next.run(call).await;
        lease.release().await;
        outcome
    }
}

/// Takes `lease`, runs the call, and keeps the lease until the response ends. After an
/// `initialize`, the lease passes to the new session.
async fn serve(mut lease: Lease, call: &mut Call, next: Next<'_>) -> StageResult {
    lease.take(lease.holder.clone()).await?;
    let interruption = call.interruption.clone().unwrap_or_default();
    let outcome = tokio::select! {
        biased;
        outcome = next.run(call) => outcome,
        () = lease.keep(&interruption) => Err(Refusal::CallInterrupted),
    };
    let status = outcome.as_ref().ok().map(|response| response.status());
    if let Ok(response) = &outcome
        && response.status().is_success()
        && let Some(session) = holder_of(response.headers())
        && session != lease.holder
    {
        lease.take(session).await?;
        lease.provisional = false;
    } else if lease.provisional || status == Some(StatusCode::NOT_FOUND) {
        // The lease is released before the client gets the answer, since it will initialize again
        // at once.
        lease.release().await;
        return outcome;
    }
    let response = outcome?;
    if !abort::is_still_arriving(&response) {
        return Ok(response);
    }
    let lost = async move { lease.keep(&interruption).await };
    let own = abort::OwnEvents::default();
    Ok(abort::abort_when(lost, (), response, call, own))
}

/// One request's claim on a seat.
struct Lease {
    key: LeaseKey,
    holder: String,
    /// Whether the lease is held for an `initialize`, whose session has no id yet.
    provisional: bool,
    renewed: Instant,
}

impl Lease {
    fn new(key: LeaseKey, session: Option<String>) -> Result<Self, Refusal> {
        let provisional = session.is_none();
        let holder = match session {
            Some(session) => session,
            None => random_holder()?,
        };
        Ok(Self {
            key,
            holder,
            provisional,
            renewed: Instant::now(),
        })
    }

    /// Gives the seat to `holder`, if it is free or this request holds it.
    async fn take(&mut self, holder: String) -> Result<(), Refusal> {
        self.renewed = Instant::now();
        if !self
            .key
            .apply(&self.holder, Operation::Give(&holder))
            .await?
        {
            self.provisional = false;
            let fix = "end the other session, wait for its lease to lapse, or mint a seat for each client";
            tracing::debug!(
                expected = "a free seat",
                received = "a second session",
                fix,
                "a seat is in use"
            );
            return Err(Refusal::SeatInUse);
        }
        self.holder = holder;
        Ok(())
    }

    /// Renews the lease for as long as it is polled. If another session takes it, this sets
    /// `interruption` and resolves.
    async fn keep(&mut self, interruption: &Interruption) {
        loop {
            sleep_until(self.renewed + self.key.term / 3).await;
            self.renewed = Instant::now();
            if self.key.apply(&self.holder, Operation::Renew).await == Ok(false) {
                let cause = Refusal::SeatInUse.reason();
                tracing::info!(cause, "ended an open response");
                interruption.set(cause);
                return;
            }
        }
    }

    /// Frees the seat. If the store cannot be reached, the lease lapses by itself.
    async fn release(mut self) {
        drop(self.key.apply(&self.holder, Operation::Release).await);
        self.provisional = false;
    }
}

/// A client that gives up on its `initialize` must be able to try again at once.
impl Drop for Lease {
    fn drop(&mut self) {
        if self.provisional
            && let Ok(runtime) = Handle::try_current()
        {
            let key = self.key.clone();
            let holder = std::mem::take(&mut self.holder);
            runtime.spawn(async move { key.apply(&holder, Operation::Release).await });
        }
    }
}

/// Returns the name under which the session in `headers` holds a lease. It is a digest of the id,
/// so that it has a fixed size and Redis learns no session id.
fn holder_of(headers: &HeaderMap) -> Option<String> {
    headers
        .get(SESSION_ID)
        .map(|id| URL_SAFE_NO_PAD.encode(sha256(id)))
}

fn random_holder() -> Result<String, Refusal> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|_| Refusal::Overloaded)?;
    Ok(URL_SAFE_NO_PAD.encode(bytes))
}
