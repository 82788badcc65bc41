//! Counts that replicas share through Redis.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use redis::Script;
use tokio::time::Instant;

use super::{Charge, RouteLimit};
use crate::store::redis::{Redis, RedisFailure};

const BETWEEN_PROBES: Duration = Duration::from_secs(1);
/// Ends every key in cluster mode. It is a hash tag, so the keys of one script share a slot.
const CLUSTER_SUFFIX: &str = ":{limits}";

/// The algorithm of `memory.rs`, on Redis's clock, so that the replicas' clocks need not agree. A key
/// holds the microsecond at which its allowance is full again, and expires then. The answer is the longest
/// wait and the key that has it, or zeros once all keys are charged.
static TAKE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        r"
        local time = redis.call('TIME')
        local now = time[1] * 1000000 + time[2]
        local full, longest, which = {}, 0, 0
        for i, key in ipairs(KEYS) do
            local interval, period = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
            full[i] = math.max(tonumber(redis.call('GET', key)) or 0, now) + interval
            if full[i] - period - now > longest then
                longest, which = full[i] - period - now, i
            end
        end
        if which == 0 then
            for i, key in ipairs(KEYS) do
                local lifetime = math.ceil((full[i] - now) / 1000)
                redis.call('SET', key, string.format('%.0f', full[i]), 'PX', string.format('%.0f', lifetime))
            end
        end
        return {longest, which}
        ",
    )
});

#[derive(Debug)]
pub(super) struct RedisCounts {
    redis: Redis,
    /// During an outage, when Redis is tried next. Other requests do not wait for it meanwhile.
    next_probe: Mutex<Option<Instant>>,
    is_in_cluster_mode: OnceLock<bool>,
}

impl RedisCounts {
    pub fn new(redis: Redis) -> Self {
        Self {
            redis,
            next_probe: Mutex::new(None),
            is_in_cluster_mode: OnceLock::new(),
        }
    }

    /// `None` while Redis is down.
    pub async fn take<'a>(
        &self,
        charges: &[Charge<'a>],
    ) -> Option<Result<(), (&'a RouteLimit, Duration)>> {
        if let Some(next) = &mut *self.next_probe() {
            if Instant::now() < *next {
                return None;
            }
            *next = Instant::now() + BETWEEN_PROBES;
        }
        match self.run_script(charges).await {
            Ok((wait, which)) => {
                if self.next_probe().take().is_some() {
                    tracing::info!("rate limits are shared through Redis again");
                }
                let over = which.checked_sub(1).and_then(|index| charges.get(index));
                Some(over.map_or(Ok(()), |charge| {
                    Err((charge.to, Duration::from_micros(wait)))
                }))
            }
            Err(error) => {
                if self
                    .next_probe()
                    .replace(Instant::now() + BETWEEN_PROBES)
                    .is_none()
                {
                    tracing::warn!(%error, "until Redis answers, each replica counts rate limits by itself");
                }
                None
            }
        }
    }

    /// Runs [`TAKE`] on the keys of `charges`, and returns its answer.
    async fn run_script(&self, charges: &[Charge<'_>]) -> Result<(u64, usize), RedisFailure> {
        let is_in_cluster_mode = match self.is_in_cluster_mode.get() {
            Some(known) => *known,
            None => {
                let answer = self.redis.is_in_cluster_mode().await?;
                *self.is_in_cluster_mode.get_or_init(|| answer)
            }
        };
        let mut script = TAKE.prepare_invoke();
        for charge in charges {
            let mut key = key(&self.redis, charge);
            if is_in_cluster_mode {
                key.push_str(CLUSTER_SUFFIX);
            }
            let limit = &charge.to.limit;
            let interval = (limit.per / limit.requests.get()).as_micros() as u64;
            script
                .key(key)
                .arg(interval)
                .arg(interval * u64::from(limit.requests.get()));
        }
        self.redis.run(&script).await
    }

    fn next_probe(&self) -> MutexGuard<'_, Option<Instant>> {
        self.next_probe.lock()
    }
}

pub(super) fn key(redis: &Redis, charge: &Charge<'_>) -> String {
    redis.key(&[
        "limit",
        &format!("{:032x}", charge.to.id),
        &format!("{:032x}", charge.bucket),
    ])
}
