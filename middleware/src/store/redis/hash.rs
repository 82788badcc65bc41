//! The backend for a table in Redis. A table is one hash, so every script uses one key and so one cluster slot.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use redis::{FromRedisValue, Script, ScriptInvocation};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::failover::{UntrustedServer, on_primary};
use super::{Redis, RedisFailure, glob_prefix};
use crate::base::status::Finding;
use crate::store::backend::{Backend, Outcome, Page, StoreFuture, Swap, WRITE_COUNT_KEY};
use crate::store::table::{BATCH, Table};
use crate::store::{ErrorKind, StoreError, Unconfirmed};

/// Takes fields, and returns their values. Lua can pass only a few thousand arguments to one call.
static READ: LazyLock<Script> = LazyLock::new(|| {
    on_primary(
        "local values = {}
         for first = 1, #ARGV, 1000 do
           local last = math.min(first + 999, #ARGV)
           for _, value in ipairs(redis.call('HMGET', KEYS[1], unpack(ARGV, first, last))) do
             values[#values + 1] = value
           end
         end
         return values",
    )
});

/// Takes a cursor, a pattern and a page size.
static SCAN: LazyLock<Script> = LazyLock::new(|| {
    on_primary("return redis.call('HSCAN', KEYS[1], ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3])")
});

/// Takes whether it is being sent again, and then triples of field, old value and new value, where empty means absent.
/// Returns the first field that lacks its old value, or nil after writing.
///
/// If it is sent again and finds all the new values, its first run succeeded and only the answer was lost.
static SWAP: LazyLock<Script> = LazyLock::new(|| {
    on_primary(&format!(
        "local function first_mismatch(offset)
           for at = 2, #ARGV, 3 do
             if (redis.call('HGET', KEYS[1], ARGV[at]) or '') ~= ARGV[at + offset] then return ARGV[at] end
           end
         end
         local conflict = first_mismatch(1)
         if conflict then
           if ARGV[1] == '1' and not first_mismatch(2) then return false end
           return conflict
         end
         redis.call('HINCRBY', KEYS[1], '{WRITE_COUNT_KEY}', 1)
         for at = 2, #ARGV, 3 do
           local field, old, new = ARGV[at], ARGV[at + 1], ARGV[at + 2]
           if new ~= old and new == '' then
             redis.call('HDEL', KEYS[1], field)
           elseif new ~= old then
             redis.call('HSET', KEYS[1], field, new)
           end
         end
         return false"
    ))
});

/// Takes a field and a value. Returns whether the field has that value, and whether the server may have replicas.
static CHECK: LazyLock<Script> = LazyLock::new(|| {
    on_primary(
        "local has_value = redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2]
         local may_have_replicas = replicas > 0 or not replication:find('\\nrole:')
         return {has_value and 1 or 0, may_have_replicas and 1 or 0}",
    )
});

/// Makes a write of no consequence, and returns the number of replicas. A replica that has it has every earlier write.
static TOUCH: LazyLock<Script> = LazyLock::new(|| {
    on_primary(&format!(
        "redis.call('HINCRBY', KEYS[1], '{WRITE_COUNT_KEY}', 1)
         return replicas"
    ))
});

/// One table, in the hash `key`.
struct RedisHash {
    redis: Redis,
    key: String,
    /// When the latest wait for the replicas began, and its warning if it had one. It is locked during a wait.
    last_wait: Mutex<Option<(Instant, Option<Unconfirmed>)>>,
}

impl Redis {
    /// The table in the hash whose key is made of `parts`.
    pub(crate) fn table(&self, parts: &[&str], stamp_key: &'static str) -> Table {
        let hash = RedisHash {
            redis: self.clone(),
            key: self.key(parts),
            last_wait: Mutex::default(),
        };
        Table::new(hash, stamp_key)
    }
}

impl Backend for RedisHash {
    fn place(&self) -> String {
        format!("{} in Redis at {}", self.key, self.redis.address())
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>> {
        Box::pin(async move {
            self.redis.renew();
            let mut script = READ.key(&self.key);
            script.arg(keys);
            let values: Vec<Option<Vec<u8>>> = self.run(&script, &script).await?;
            Ok(values
                .into_iter()
                .map(|value| value.map(Bytes::from))
                .collect())
        })
    }

    fn scan(&self, prefix: String, cursor: Option<String>) -> StoreFuture<'_, Page> {
        Box::pin(async move {
            let mut script = SCAN.key(&self.key);
            script
                .arg(cursor.as_deref().unwrap_or("0"))
                .arg(glob_prefix(&prefix))
                .arg(BATCH);
            let (next, fields): (String, Vec<(String, Vec<u8>)>) =
                self.run(&script, &script).await?;
            let mut page = Page::default();
            for (key, value) in fields {
                page.entries.push((key, value.into()));
            }
            if next != "0" {
                page.next = Some(next);
            }
            Ok(page)
        })
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, Outcome> {
        Box::pin(async move {
            let [first, again] = [false, true].map(|is_sent_again| {
                let mut script = SWAP.key(&self.key);
                script.arg(is_sent_again);
                for swap in &swaps {
                    script
                        .arg(&swap.key)
                        .arg(swap.old.as_deref().unwrap_or_default())
                        .arg(swap.new.as_deref().unwrap_or_default());
                }
                script
            });
            Ok(match self.run(&first, &again).await? {
                Some(key) => Outcome::Conflict(key),
                None => Outcome::Done(()),
            })
        })
    }

    fn confirm(&self, key: String, value: Bytes) -> StoreFuture<'_, Option<Unconfirmed>> {
        Box::pin(async move {
            let mut script = CHECK.key(&self.key);
            script.arg(key).arg(&value[..]);
            let mut warning = None;
            let mut checked = self.run(&script, &script).await;
            if let Ok((true, true)) = checked {
                warning = self.wait_for_replicas().await;
                // The server that was waited for may be a new primary.
                checked = self.run(&script, &script).await;
            }
            match checked {
                Ok((true, _)) => Ok(warning),
                Ok((false, _)) => {
                    let place = self.place();
                    let message =
                        format!("{place} lost the change at once, as in a failover; try again");
                    Err(StoreError::new(ErrorKind::Unavailable, message))
                }
                Err(error) => Ok(warning.or_else(|| Some(could_not_ask(error)))),
            }
        })
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(self.redis.diagnose_durability())
    }
}

impl RedisHash {
    /// Waits for the replicas to have every write so far, and returns a warning if they do not.
    ///
    /// A wait needs a connection of its own, so one runs at a time, and all who queued before it began share its result.
    async fn wait_for_replicas(&self) -> Option<Unconfirmed> {
        let asked_at = Instant::now();
        let mut last_wait = self.last_wait.lock().await;
        if let Some((began, warning)) = &*last_wait
            && *began > asked_at
        {
            return warning.clone();
        }
        let began = Instant::now();
        let warning = match self.redis.run_replicated(&TOUCH.key(&self.key)).await {
            Ok(count) if count.confirmed >= count.replicas => None,
            Ok(count) => Some(Unconfirmed(format!(
                "Redis at {} has the change, but only {} of its {} replicas confirmed it, so a failover could undo \
                 it; bring the others back, or if they are gone for good, {}",
                self.redis.address(),
                count.confirmed,
                count.replicas,
                self.retire_replicas()
            ))),
            Err(failure) => Some(could_not_ask(self.explain(failure))),
        };
        *last_wait = Some((began, warning.clone()));
        warning
    }

    /// Runs `script`, or `again` if it has to be sent again because the connection was lost before the answer.
    async fn run<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
        again: &ScriptInvocation<'_>,
    ) -> Result<T, StoreError> {
        let mut answer = self.send(script, again).await;
        if let Err(failure) = &answer
            && failure.untrusted() == Some(UntrustedServer::ReplicasRetired)
        {
            self.redis
                .forget_replicas(&self.key)
                .await
                .map_err(|failure| self.explain(failure))?;
            answer = self.send(script, again).await;
        }
        answer.map_err(|failure| self.explain(failure))
    }

    async fn send<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
        again: &ScriptInvocation<'_>,
    ) -> Result<T, RedisFailure> {
        let was_sent = AtomicBool::new(false);
        let send = |mut connection| {
            let script = if was_sent.swap(true, Relaxed) {
                again
            } else {
                script
            };
            async move { script.invoke_async(&mut connection).await }
        };
        self.redis.connection.ask(send).await
    }

    /// Adds the fix to a failure.
    fn explain(&self, failure: RedisFailure) -> StoreError {
        let fix = match failure.untrusted() {
            None => general_fix(&failure),
            Some(UntrustedServer::Loading) => "wait until it has finished",
            Some(UntrustedServer::ReplicasRetired) => "try again",
            Some(UntrustedServer::Replica) => "point the URL at the current primary",
            Some(UntrustedServer::TooFewReplicas) => {
                "point the URL at the current primary, or bring its replicas back"
            }
            Some(UntrustedServer::CutOff) => &format!(
                "point the URL at the current primary, or bring a replica back, or if this server is to be the \
                 only one, {}",
                self.retire_replicas()
            ),
        };
        StoreError::new(ErrorKind::Unavailable, format!("{failure}; {fix}")).caused_by(failure)
    }

    /// The remedy for replicas that will not come back.
    fn retire_replicas(&self) -> String {
        format!(
            "run `HDEL {} replicated` on it, which holds for all of Seatgate's state there",
            self.key
        )
    }
}

/// Returns the fix for a failure that has nothing to do with replication.
fn general_fix(failure: &RedisFailure) -> &'static str {
    match failure.code.as_deref() {
        Some("NOPERM") => {
            "allow the user `+@all -@dangerous +info` on every key that begins with key_prefix"
        }
        Some("MISCONF") => "let Redis write to its disk again",
        Some("WRONGTYPE") => "another program uses this key, so set another key_prefix",
        Some("MOVED" | "ASK") => {
            "use an endpoint that serves every key, since redirections in a cluster are not followed"
        }
        _ => "check that it runs, and its URL, password and CA",
    }
}

fn could_not_ask(error: StoreError) -> Unconfirmed {
    Unconfirmed(format!(
        "the change was made, but the replicas could not be asked, so a failover could undo it: {error}"
    ))
}
