//! Records which session holds each seat's lease, in memory or in Redis.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::mcp::refusal::Refusal;

/// The script for [`LeaseKey::apply`]. It does not rewrite a lease that was just written, which
/// spares a durable Redis one sync for each request.
#[cfg(feature = "redis")]
static APPLY: std::sync::LazyLock<redis::Script> = std::sync::LazyLock::new(|| {
    redis::Script::new(
        "local asker, request, next, term = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
        local holder = redis.call('GET', KEYS[1])
        if holder and holder ~= asker and holder ~= next then return 0 end
        if request == 'release' then
          redis.call('DEL', KEYS[1])
        elseif (holder or request == 'give') and (holder ~= next or redis.call('PTTL', KEYS[1]) < term * 0.9) then
          redis.call('SET', KEYS[1], next, 'PX', term)
        end
        return 1",
    )
});

#[derive(Clone)]
pub(super) enum LeaseStore {
    Memory(Arc<Mutex<MemoryTable>>),
    #[cfg(feature = "redis")]
    Redis(crate::store::redis::Redis),
}

#[derive(Clone, Copy)]
pub(super) enum Operation<'a> {
    /// Gives the seat to this holder.
    Give(&'a str),
    /// Extends the lease. A free seat stays free, so that a stream which outlives its session does
    /// not take the seat back.
    Renew,
    /// Frees the seat.
    Release,
}

/// One seat's place in a store.
#[derive(Clone)]
pub(super) struct LeaseKey {
    store: LeaseStore,
    key: String,
    pub term: Duration,
}

impl LeaseStore {
    pub fn key(&self, [plane, generation, route, seat]: [&str; 4], term: Duration) -> LeaseKey {
        let key = match self {
            Self::Memory(_) => format!("{:?}", [plane, generation, route, seat]),
            #[cfg(feature = "redis")]
            Self::Redis(redis) => redis.key(&["lease", plane, generation, route, seat]),
        };
        LeaseKey {
            store: self.clone(),
            key,
            term,
        }
    }
}

impl LeaseKey {
    /// Applies `request` atomically. It returns `false`, and changes nothing, if someone other than
    /// `asker` holds the seat.
    pub async fn apply(&self, asker: &str, request: Operation<'_>) -> Result<bool, Refusal> {
        match &self.store {
            LeaseStore::Memory(table) => Ok(table.lock().apply(self, asker, request)),
            #[cfg(feature = "redis")]
            LeaseStore::Redis(redis) => {
                let (request, next) = match request {
                    Operation::Give(next) => ("give", next),
                    Operation::Renew => ("renew", asker),
                    Operation::Release => ("release", asker),
                };
                let mut script = APPLY.key(&self.key);
                script
                    .arg(asker)
                    .arg(request)
                    .arg(next)
                    .arg(self.term.as_millis().to_string());
                redis.run(&script).await.map_err(|error| {
                    tracing::warn!(%error, "cannot reach a seat's lease");
                    Refusal::StoreUnavailable
                })
            }
        }
    }
}

/// The holder of each lease, and when it lapses.
#[derive(Default)]
pub(super) struct MemoryTable(HashMap<String, (String, Instant)>);

impl MemoryTable {
    fn apply(&mut self, key: &LeaseKey, asker: &str, request: Operation<'_>) -> bool {
        let now = Instant::now();
        let held = self.0.get_mut(&key.key).filter(|(_, until)| *until > now);
        match (held, request) {
            (Some((holder, _)), _) if holder != asker => return false,
            (_, Operation::Release) => {
                self.0.remove(&key.key);
            }
            (Some((_, until)), Operation::Renew) => *until = now + key.term,
            (None, Operation::Renew) => {}
            (_, Operation::Give(next)) => {
                // Lapsed leases are removed before the table grows.
                if self.0.len() == self.0.capacity() {
                    self.0.retain(|_, (_, until)| *until > now);
                    self.0.reserve(self.0.len());
                }
                self.0
                    .insert(key.key.clone(), (next.to_owned(), now + key.term));
            }
        }
        true
    }
}
