//! Asking a provider about a token once for all who wait, and riding out its bad days.
//!
//! Tokens that the provider once vouched for have a queue of their own, and rejections a cache of their own,
//! so junk can neither starve nor evict a known caller.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout};
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::cache::{Cacheable, Digest, ValueCache, of_recent_entries};
use super::client::{BackoffScope, Client, Outage};
use super::queue::{Allowance, CallQueue, RejectionLimiter, left};
use crate::base::clock;
use crate::base::share::Holder;
use crate::base::status::Status;
use crate::mcp::refusal::Refusal;
use parking_lot::Mutex;

/// Room for 10,000 callers with a dozen groups each.
const CACHED_BYTES: u64 = 12 << 20;
const REJECTION_TTL: Duration = Duration::from_secs(10);
const MOST_REFUSALS: usize = 16_384;
/// A token that is rejected again is left alone six times as long, up to this.
const LONGEST_REJECTION: Duration = Duration::from_secs(10 * 60);
/// How long after its last verdict a token still counts as known.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a caller within `stale_grace` waits for a provider that has just failed.
const SHORT_WAIT: Duration = Duration::from_millis(250);
const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(1));

pub struct CachedLookup<V> {
    pub client: Arc<Client>,
    pub cache: ValueCache<V>,
    ttl: Duration,
    /// Rejections and requests to wait, with when they began and how long they hold.
    refusals: Cache<Digest, (Refusal, Instant, Duration)>,
    in_flight: Mutex<HashMap<Digest, InFlight<V>>>,
    known: CallQueue,
    unknown: CallQueue,
    rejections: Allowance,
    /// For asking again about tokens that were rejected.
    repeats: RejectionLimiter,
}

/// Why a token was not proven.
pub enum Failure {
    Rejected(Refusal),
    Outage(Outage),
}

type InFlight<V> = Shared<BoxFuture<'static, Result<V, Refusal>>>;

impl<V: Cacheable> CachedLookup<V> {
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
            repeats: RejectionLimiter::new(rate.min(10), Duration::from_secs(60) / rate),
            client,
        })
    }

    /// The cached value, or else that of `fetch`, which runs once for all who wait for it.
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
        outcome.or_else(|refusal| match refusal {
            Refusal::ProviderUnavailable(wait) => {
                self.stale(digest).ok_or_else(|| self.client.refusal(wait))
            }
            _ => Err(refusal),
        })
    }

    pub fn take_over(&self, earlier: &Self) {
        self.cache.take_over(&earlier.cache, self.ttl);
    }

    pub fn status(&self) -> Status {
        self.cache.add_counts(self.client.status())
    }

    fn stale(&self, digest: &Digest) -> Option<V> {
        let value = self
            .cache
            .known(digest)
            .filter(|value| value.expires_at().is_none_or(|time| time > clock::now()))?;
        let grace = left(value.fresh_until()? + self.client.settings.stale_grace)?;
        Some(value.fresh_for(grace.min(self.ttl)))
    }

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
        // A task, so that a caller who hangs up neither wastes the call nor fails the others. It is spawned
        // outside the lock, which its `InFlightGuard` takes even if a closing runtime drops it at once.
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

    fn may_ask(
        &self,
        digest: &Digest,
        sender: Holder,
        is_known: bool,
    ) -> Result<&CallQueue, Refusal> {
        let mut is_new = !is_known;
        match self
            .refusals
            .get(digest)
            .map(|(refusal, since, time)| (refusal, left(since + time)))
        {
            Some((Refusal::ProviderUnavailable(_), Some(wait))) => {
                return Err(Refusal::ProviderUnavailable(wait));
            }
            Some((Refusal::ProviderUnavailable(_), None)) | None => {}
            Some((refusal, wait)) if wait.or(self.repeats.wait()).is_some() => return Err(refusal),
            Some(_) => is_new = false,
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
        // Those ahead in the queue may have spent the allowance.
        self.may_ask(&digest, sender, is_known)?;
        let is_rejection =
            |(refusal, ..): &(Refusal, _, _)| !matches!(refusal, Refusal::ProviderUnavailable(_));
        let earlier = self.refusals.get(&digest);
        // A token that keeps meeting a fault is paid for once, or its retries would keep all newcomers out.
        let is_new = !is_known && earlier.is_none();
        let rejected_for = earlier.filter(is_rejection).map(|(.., time)| time);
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
        let is_personal = matches!(&outcome, Err(Failure::Outage(outage)) if outage.backoff == BackoffScope::Owner);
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
                    .insert(digest, (refusal.clone(), Instant::now(), time));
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

    /// Honours `Retry-After`. What a provider says about an unknown token never pauses known callers.
    fn hold_back(&self, digest: Digest, is_known: bool, outage: &Outage) {
        let wait = outage.retry_after.unwrap_or_default();
        self.refusals
            .insert(digest, (outage.refusal(), Instant::now(), wait));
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

/// Takes a call off the list however it ends.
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
