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
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tokio::time::{Instant, timeout};
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::cache::{Cacheable, Digest, ValueCache};
use super::client::{BackoffScope, Client, Outage};
use super::queue::{CallQueue, RejectionLimiter, left};
use crate::base::clock;
use crate::base::status::Status;
use crate::mcp::refusal::Refusal;
use parking_lot::Mutex;

/// Room for 10,000 callers with a dozen groups each.
const CACHED_BYTES: u64 = 12 << 20;
const REJECTION_TTL: Duration = Duration::from_secs(10);
const MOST_REFUSALS: u64 = 4096;
const LARGEST_BURST: u32 = 100;
/// How long after its last verdict a token still counts as known.
const MEMORY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a caller within `stale_grace` waits for a provider that has just failed.
const SHORT_WAIT: Duration = Duration::from_millis(250);
const BUSY: Refusal = Refusal::ProviderUnavailable(Duration::from_secs(1));

pub struct CachedLookup<V> {
    pub client: Arc<Client>,
    pub cache: ValueCache<V>,
    ttl: Duration,
    /// Rejections and requests to wait, with when they end.
    refusals: Cache<Digest, (Refusal, Instant)>,
    in_flight: Mutex<HashMap<Digest, InFlight<V>>>,
    known: CallQueue,
    unknown: CallQueue,
    rejections: RejectionLimiter,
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
        let (ttl, rate) = (settings.cache_ttl.unwrap_or(usual_ttl), settings.rejections_per_minute);
        Arc::new(Self {
            cache: ValueCache::new(CACHED_BYTES, ttl + settings.stale_grace + MEMORY),
            ttl,
            refusals: Cache::builder()
                .max_capacity(MOST_REFUSALS)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            in_flight: Mutex::default(),
            known: CallQueue::new(),
            unknown: CallQueue::new(),
            rejections: RejectionLimiter::new(rate.min(LARGEST_BURST), Duration::from_secs(60) / rate),
            client,
        })
    }

    /// The cached value, or else that of `fetch`, which runs once for all who wait for it.
    pub async fn get_or_fetch<F>(
        self: &Arc<Self>,
        digest: &Digest,
        fetch: impl FnOnce() -> F,
    ) -> Result<V, Refusal>
    where
        F: Future<Output = Result<V, Failure>> + Send + 'static,
    {
        if let Some(value) = self.cache.fresh(digest) {
            return Ok(value);
        }
        let flight = self.join_or_start(*digest, fetch);
        let outcome = if self.client.is_failing() && self.stale(digest).is_some() {
            timeout(SHORT_WAIT, flight).await.unwrap_or(Err(BUSY))
        } else {
            flight.await
        };
        outcome.or_else(|refusal| match refusal {
            Refusal::ProviderUnavailable(_) => self.stale(digest).ok_or(refusal),
            _ => Err(refusal),
        })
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

    fn join_or_start<F>(self: &Arc<Self>, digest: Digest, ask: impl FnOnce() -> F) -> InFlight<V>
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
        let place = match self.may_ask(&digest, is_known).and_then(|queue| queue.join().ok_or(BUSY)) {
            Ok(place) => place,
            Err(refusal) => return settled(Err(refusal)),
        };
        let (guard, answer) = (InFlightGuard(Arc::clone(self), digest), ask());
        let task = async move {
            let (guard, _place) = (guard, place);
            guard.0.fetch(digest, is_known, answer).await
        };
        // A task, so that a caller who hangs up neither wastes the call nor fails the others. It is spawned
        // outside the lock, which its `InFlightGuard` takes even if a closing runtime drops it at once.
        let (sender, outcome) = tokio::sync::oneshot::channel();
        let flight = outcome.map(|outcome| outcome.unwrap_or(Err(BUSY))).boxed().shared();
        in_flight.insert(digest, flight.clone());
        drop(in_flight);
        tokio::spawn(
            task.map(|outcome| drop(sender.send(outcome))).in_current_span().with_current_subscriber(),
        );
        flight
    }

    fn may_ask(&self, digest: &Digest, is_known: bool) -> Result<&CallQueue, Refusal> {
        if let Some((refusal, until)) = self.refusals.get(digest)
            && let Some(wait) = left(until)
        {
            let waiting = matches!(refusal, Refusal::ProviderUnavailable(_));
            return Err(if waiting { Refusal::ProviderUnavailable(wait) } else { refusal });
        }
        let queue = if is_known { &self.known } else { &self.unknown };
        if let Some(wait) = queue.paused_for() {
            tracing::debug!(received = ?wait, fix = "wait that long", "a provider asked for a pause");
            return Err(Refusal::ProviderUnavailable(wait));
        }
        if !is_known && let Some(wait) = self.rejections.wait() {
            let fix = "find who sends bad tokens, or raise rejections_per_minute";
            tracing::debug!(fix, "a new token has to wait, because too many were rejected");
            return Err(Refusal::ProviderUnavailable(wait));
        }
        Ok(queue)
    }

    async fn fetch(
        &self,
        digest: Digest,
        is_known: bool,
        answer: impl Future<Output = Result<V, Failure>>,
    ) -> Result<V, Refusal> {
        let patience = self.client.settings.timeout;
        let _turn = self.may_ask(&digest, is_known)?.turn(patience).await.ok_or(BUSY)?;
        // Those ahead in the queue may have spent the allowance.
        self.may_ask(&digest, is_known)?;
        let epoch = self.cache.miss();
        let late = || Outage::new(format!("no verdict came within {patience:?}"), "wait, or raise `timeout`");
        let outcome = timeout(patience, answer).await.unwrap_or_else(|_| Err(late().into()));
        let is_personal =
            matches!(&outcome, Err(Failure::Outage(outage)) if outage.backoff == BackoffScope::Owner);
        if outcome.is_err() && !is_known && !is_personal {
            self.rejections.spend();
        }
        match outcome {
            Ok(value) => {
                self.client.succeeded();
                Ok(self.cache.keep(digest, value, self.ttl, epoch))
            }
            Err(Failure::Rejected(refusal)) => {
                self.client.succeeded();
                self.cache.forget(&digest);
                self.refusals.insert(digest, (refusal.clone(), Instant::now() + REJECTION_TTL));
                Err(refusal)
            }
            Err(Failure::Outage(outage)) => {
                if is_personal {
                    tracing::warn!(received = outage.cause, fix = outage.fix, "a provider holds up one user");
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
        let Some(wait) = outage.retry_after else { return };
        self.refusals.insert(digest, (outage.refusal(), Instant::now() + wait));
        if matches!(outage.backoff, BackoffScope::Everyone | BackoffScope::UnknownTokens) {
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
