//! Who holds which seat, in memory or in Redis.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::mcp::refusal::Refusal;

/// A lease that was just written is not written again, which spares a durable Redis a sync per request.
#[cfg(feature = "redis")]
static ASK: std::sync::LazyLock<redis::Script> = std::sync::LazyLock::new(|| {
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
pub(super) enum Ledger {
    Memory(Arc<Mutex<Table>>),
    #[cfg(feature = "redis")]
    Redis(crate::store::redis::Redis),
}

#[derive(Clone, Copy)]
pub(super) enum Request<'a> {
    /// Sets the holder, also of a free seat.
    Give(&'a str),
    /// Leaves a free seat free, so that a stream that outlives its session does not take the seat back.
    Renew,
    Release,
}

/// One seat's place in a ledger.
#[derive(Clone)]
pub(super) struct Slot {
    ledger: Ledger,
    key: String,
    pub term: Duration,
}

impl Ledger {
    pub fn slot(&self, [plane, generation, route, seat]: [&str; 4], term: Duration) -> Slot {
        let key = match self {
            Self::Memory(_) => format!("{:?}", [plane, generation, route, seat]),
            #[cfg(feature = "redis")]
            Self::Redis(redis) => redis.key(&["lease", plane, generation, route, seat]),
        };
        Slot { ledger: self.clone(), key, term }
    }
}

impl Slot {
    /// Grants the request in one step, or answers `false` if someone other than `asker` holds the seat.
    pub async fn ask(&self, asker: &str, request: Request<'_>) -> Result<bool, Refusal> {
        match &self.ledger {
            Ledger::Memory(table) => {
                Ok(table.lock().unwrap_or_else(PoisonError::into_inner).ask(self, asker, request))
            }
            #[cfg(feature = "redis")]
            Ledger::Redis(redis) => {
                let (request, next) = match request {
                    Request::Give(next) => ("give", next),
                    Request::Renew => ("renew", asker),
                    Request::Release => ("release", asker),
                };
                let mut script = ASK.key(&self.key);
                script.arg(asker).arg(request).arg(next).arg(self.term.as_millis().to_string());
                redis.run(&script).await.map_err(|error| {
                    tracing::warn!(%error, "cannot reach a seat's lease");
                    Refusal::StoreUnavailable
                })
            }
        }
    }
}

/// Holders, and when their leases lapse.
#[derive(Default)]
pub(super) struct Table(HashMap<String, (String, Instant)>);

impl Table {
    fn ask(&mut self, slot: &Slot, asker: &str, request: Request<'_>) -> bool {
        let now = Instant::now();
        let held = self.0.get_mut(&slot.key).filter(|(_, until)| *until > now);
        match (held, request) {
            (Some((holder, _)), _) if holder != asker => return false,
            (_, Request::Release) => drop(self.0.remove(&slot.key)),
            (Some((_, until)), Request::Renew) => *until = now + slot.term,
            (None, Request::Renew) => {}
            (_, Request::Give(next)) => {
                // Lapsed leases make room before the table grows.
                if self.0.len() == self.0.capacity() {
                    self.0.retain(|_, (_, until)| *until > now);
                    self.0.reserve(self.0.len());
                }
                self.0.insert(slot.key.clone(), (next.to_owned(), now + slot.term));
            }
        }
        true
    }
}
