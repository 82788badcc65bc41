//! Asks a provider about a token once for all requests that wait for it, and handles its outages.
//!
//! A token is *known* if the provider has accepted it before. Known tokens have their own queue,
//! and rejections have their own cache, so invalid tokens cannot delay or evict a known caller.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout};
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::cache::{Cacheable, Digest, ValueCache, of_recent_entries};
use super::client::{BackoffScope, Client, Outage};
use super::queue::{Allowance, CallQueue, TokenBucket, left};
use crate::base::clock;
use crate::base::share::Holder;
use crate::base::status::Status;
use crate::mcp::refusal::Refusal;

/// The size of the cache, which is enough for 10,000 callers with a dozen groups each.
const CACHED_BYTES: u64 = 12 << 20;
/// How long the provider is not asked again about a token that it has rejected once.
const REJECTION_TTL: Duration = Duration::from_secs(10);
const MOST_REFUSALS: usize = 16_384;
/// Each further rejection of a token is cached six times as long as the last, up to this time.
const LONGEST_REJECTION: Duration = Duration::from_secs(10 * 60);
/// How long after its last verdict a token still counts as known.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a caller within `stale_grace` waits for a provider that has just failed.
const SHORT_WAIT: Duration = Duration::from_millis(250);
const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(1));

/// The cache and the queues in front of one provider.
pub struct CachedLookup<V> {
    pub client: Arc<Client>,
    pub cache: ValueCache<V>,
    ttl: Duration,
    refusals: Cache<Digest, RecentRefusal>,
    in_flight: Mutex<HashMap<Digest, InFlight<V>>>,
    known: CallQueue,
    unknown: CallQueue,
    /// Limits the failed calls about tokens that have not been seen before.
    rejections: Allowance,
    /// Limits the calls about tokens that the provider has already rejected.
    repeats: TokenBucket,
}

/// How the latest call about a token failed: with a rejection, or with an outage.
#[derive(Clone)]
struct RecentRefusal {
    refusal: Refusal,
    since: Instant,
    /// How long the refusal is repeated without asking the provider again.
    lifetime: Duration,
}

impl RecentRefusal {
    fn new(refusal: Refusal, lifetime: Duration) -> Self {
        Self {
            refusal,
            since: Instant::now(),
            lifetime,
        }
    }

    fn is_rejection(&self) -> bool {
        !matches!(self.refusal, Refusal::ProviderUnavailable(_))
    }
}

/// The reason why a call did not show a token to be valid.
pub enum Failure {
    Rejected(Refusal),
    Outage(Outage),
}

type InFlight<V> = Shared<BoxFuture<'static, Result<V, Refusal>>>;

impl<V: Cacheable> CachedLookup<V> {
    /// Creates a lookup that caches answers for `usual_ttl`, unless the client's settings name
    /// another time.
    pub fn new(client: Arc<Client>, usual_ttl: Duration) -> Arc<Self> {
        let settings = &client.settings;
        let ttl = settings.cache_ttl.unwrap_or(usual_ttl);
        let rate = settings.rejections_per_minute;
        Arc::new(Self {
            cache: ValueCache::new(CACHED_BYTES, ttl + settings.stale_grace + MEMORY),
            ttl,
            refusals: of_recent_entries(MOST_REFUSALS),
            in_flight: Mutex::default(),
            known: CallQueue::new(),
            unknown: CallQueue::new(),
            rejections: Allowance::new(rate),
            repeats: TokenBucket::new(rate.min(10), Duration::from_secs(60) / rate),
            client,
        })
    }

    /// Returns the cached value for `digest`, or else runs `fetch` once for all who wait for it.
    /// `sender` returns whose share of the queue the call uses.
    ///
    /// During an outage, a value that is within `stale_grace` is returned instead of an error.
    ///
    /// # Errors
    ///
    /// Fails if the provider rejects the token, or cannot be asked now.
    pub async fn get_or_fetch<F>(
        self: &Arc<Self>,
        digest: &Digest,
        sender: impl FnOnce() -> Holder,
        fetch: impl FnOnce() -> F,
    ) -> Result<V, Refusal>
    where
        F: Future<Output = Result<V, Failure>> + Send + 'static,
    {
        if let Some(value) = self.cache.fresh(digest) {
            return Ok(value);
        }
        let flight = self.join_or_start(*digest, sender(), fetch);
        let outcome = if self.client.is_failing() && self.stale(digest).is_some() {
            timeout(SHORT_WAIT, flight).await.unwrap_or(Err(BUSY))
        } else {
            flight.await
        };
        match outcome {
            Err(Refusal::ProviderUnavailable(wait)) => {
                self.stale(digest).ok_or_else(|| self.client.refusal(wait))
            }
            outcome => outcome,
        }
    }

    /// Copies the cached values of `earlier`, which this lookup replaces in a reload.
    pub fn take_over(&self, earlier: &Self) {
        self.cache.take_over(&earlier.cache, self.ttl);
    }

    /// Returns the counters of the provider and of the cache.
    pub fn status(&self) -> Status {
        self.cache.add_counts(self.client.status())
    }

    /// Returns the cached value if its token has not expired and it is within `stale_grace`.
    fn stale(&self, digest: &Digest) -> Option<V> {
        let value = self.cache.known(digest)?;
        if value.expires_at().is_some_and(|time| time <= clock::now()) {
            return None;
        }
        let grace = left(value.fresh_until()? + self.client.settings.stale_grace)?;
        Some(value.fresh_for(grace.min(self.ttl)))
    }

    /// Returns the running call about `digest`, or starts one if the limits allow it.
    fn join_or_start<F>(
        self: &Arc<Self>,
        digest: Digest,
        sender: Holder,
        ask: impl FnOnce() -> F,
    ) -> InFlight<V>
    where
        F: Future<Output = Result<V, Failure>> + Send + 'static,
    {
        let settled = |outcome| std::future::ready(outcome).boxed().shared();
        let mut in_flight = self.in_flight.lock();
        if let Some(flight) = in_flight.get(&digest) {
            return flight.clone();
        }
        // A call that has just ended left its outcome in one of the caches.
        if let Some(value) = self.cache.fresh(&digest) {
            return settled(Ok(value));
        }
        let is_known = self.cache.known(&digest).is_some();
        let place = match self
            .may_ask(&digest, sender, is_known)
            .and_then(|queue| queue.join(sender).ok_or(BUSY))
        {
            Ok(place) => place,
            Err(refusal) => return settled(Err(refusal)),
        };
        let guard = InFlightGuard(Arc::clone(self), digest);
        let answer = ask();
        let task = async move {
            let guard = guard;
            let _place = place;
            guard.0.fetch(digest, sender, is_known, answer).await
        };
        // The call runs as a task, so that it goes on for the others if this caller hangs up. It is
        // spawned after the lock is released: a runtime that is shutting down drops the task at
        // once, and its `InFlightGuard` then takes the lock.
        let (finish, outcome) = tokio::sync::oneshot::channel();
        let flight = outcome
            .map(|outcome| outcome.unwrap_or(Err(BUSY)))
            .boxed()
            .shared();
        in_flight.insert(digest, flight.clone());
        drop(in_flight);
        tokio::spawn(
            task.map(|outcome| drop(finish.send(outcome)))
                .in_current_span()
                .with_current_subscriber(),
        );
        flight
    }

    /// Returns the queue for a call about `digest`, or the refusal if the provider must not be
    /// asked now.
    fn may_ask(
        &self,
        digest: &Digest,
        sender: Holder,
        is_known: bool,
    ) -> Result<&CallQueue, Refusal> {
        let mut is_new = !is_known;
        if let Some(recent) = self.refusals.get(digest) {
            let wait = left(recent.since + recent.lifetime);
            if recent.is_rejection() {
                if wait.is_some() || self.repeats.wait().is_some() {
                    return Err(recent.refusal);
                }
                is_new = false;
            } else if let Some(wait) = wait {
                return Err(Refusal::ProviderUnavailable(wait));
            }
        }
        let queue = if is_known { &self.known } else { &self.unknown };
        if let Some(wait) = queue.paused_for() {
            tracing::debug!(received = ?wait, fix = "wait that long", "a provider asked for a pause");
            return Err(Refusal::ProviderUnavailable(wait));
        }
        if is_new && let Some(wait) = self.rejections.wait(sender) {
            let fix = "find who sends bad tokens, or raise rejections_per_minute";
            tracing::debug!(
                fix,
                "a new token has to wait, because too many were rejected"
            );
            return Err(Refusal::ProviderUnavailable(wait));
        }
        Ok(queue)
    }

    /// Waits for a turn in the queue, runs the call `answer`, and caches its outcome.
    async fn fetch(
        &self,
        digest: Digest,
        sender: Holder,
        is_known: bool,
        answer: impl Future<Output = Result<V, Failure>>,
    ) -> Result<V, Refusal> {
        let patience = self.client.settings.timeout;
        let _turn = self
            .may_ask(&digest, sender, is_known)?
            .turn(sender, patience)
            .await
            .ok_or(BUSY)?;
        // The calls ahead in the queue may have used up the allowance.
        self.may_ask(&digest, sender, is_known)?;
        let earlier = self.refusals.get(&digest);
        // Only a token's first failure counts against the allowance. Otherwise its retries during
        // an outage would keep all new callers out.
        let is_new = !is_known && earlier.is_none();
        let rejected_for = earlier
            .filter(RecentRefusal::is_rejection)
            .map(|rejection| rejection.lifetime);
        let epoch = self.cache.miss();
        let late = || {
            Outage::new(
                format!("no verdict came within {patience:?}"),
                "wait, or raise `timeout`",
            )
        };
        let outcome = timeout(patience, answer)
            .await
            .unwrap_or_else(|_| Err(late().into()));
        let is_personal = match &outcome {
            Err(Failure::Outage(outage)) => outage.backoff == BackoffScope::Owner,
            _ => false,
        };
        if rejected_for.is_some() {
            self.repeats.spend();
        } else if outcome.is_err() && is_new && !is_personal {
            self.rejections.spend(sender);
        }
        match outcome {
            Ok(value) => {
                self.client.succeeded();
                self.refusals.remove(&digest);
                Ok(self.cache.keep(digest, value, self.ttl, epoch))
            }
            Err(Failure::Rejected(refusal)) => {
                self.client.succeeded();
                self.cache.forget(&digest);
                let time =
                    rejected_for.map_or(REJECTION_TTL, |time| LONGEST_REJECTION.min(time * 6));
                self.refusals
                    .insert(digest, RecentRefusal::new(refusal.clone(), time));
                Err(refusal)
            }
            Err(Failure::Outage(outage)) => {
                if is_personal {
                    tracing::warn!(
                        received = outage.cause,
                        fix = outage.fix,
                        "a provider holds up one user"
                    );
                } else {
                    self.client.failed(&outage);
                }
                self.hold_back(digest, is_known, &outage);
                Err(outage.refusal())
            }
        }
    }

    /// Pauses calls for as long as the provider's `Retry-After` asks. An answer about an unknown
    /// token never pauses the calls about known ones.
    fn hold_back(&self, digest: Digest, is_known: bool, outage: &Outage) {
        let wait = outage.retry_after.unwrap_or_default();
        self.refusals
            .insert(digest, RecentRefusal::new(outage.refusal(), wait));
        if matches!(
            outage.backoff,
            BackoffScope::Everyone | BackoffScope::UnknownTokens
        ) {
            self.unknown.pause(wait);
        }
        if is_known && outage.backoff == BackoffScope::Everyone {
            self.known.pause(wait);
        }
    }
}

/// Removes a call from `in_flight` when it is dropped, however the call ended.
struct InFlightGuard<V>(Arc<CachedLookup<V>>, Digest);

impl<V> Drop for InFlightGuard<V> {
    fn drop(&mut self) {
        self.0.in_flight.lock().remove(&self.1);
    }
}

impl From<Outage> for Failure {
    fn from(outage: Outage) -> Self {
        Self::Outage(outage)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Rejected(refusal)
    }
}
