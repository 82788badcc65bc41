//! Grants in Redis: a hash of their texts, two sorted sets that index it, and a list of the latest endings.

use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use redis::{FromRedisValue, Script, ScriptInvocation};

use super::{ENDINGS, GrantError, Row, Store, StoreFuture};
use crate::base::status::Finding;
use crate::sign_in::Grants;
use crate::store::redis::{Redis, WriteOutcome, on_primary};

/// A grant's field is `g:` and its id. `o:` and the id holds its owner.
const COMMON: &str = "
local grants, by_expiry, by_owner, endings = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local function delete(id)
  redis.call('ZREM', by_owner, (redis.call('HGET', grants, 'o:' .. id) or '') .. ':' .. id)
  redis.call('ZREM', by_expiry, id)
  return redis.call('HDEL', grants, 'g:' .. id, 'o:' .. id) > 0
end
";

macro_rules! script {
    ($body:literal) => {{
        static SCRIPT: LazyLock<Script> = LazyLock::new(|| on_primary(&[COMMON, $body].concat()));
        &*SCRIPT
    }};
}

struct Keys {
    redis: Redis,
    keys: [String; 4],
}

impl Grants {
    /// Keeps grants in Redis, which must persist them.
    pub fn in_redis(redis: &Redis) -> Self {
        let keys =
            ["texts", "by-expiry", "by-owner", "endings"].map(|part| redis.key(&["grants", part]));
        Self::new(Keys {
            redis: redis.clone(),
            keys,
        })
    }
}

impl Keys {
    fn call(
        &self,
        script: &'static Script,
        arguments: impl IntoIterator<Item = String>,
    ) -> ScriptInvocation<'static> {
        let mut call = script.key(&self.keys[..]);
        call.arg(arguments.into_iter().collect::<Vec<_>>());
        call
    }

    fn run<T: FromRedisValue + Send + 'static>(
        &self,
        call: ScriptInvocation<'static>,
    ) -> StoreFuture<'_, T> {
        Box::pin(async move {
            self.redis
                .run(&call)
                .await
                .map_err(|failure| GrantError(failure.to_string()))
        })
    }
}

impl Store for Keys {
    fn get(&self, id: String) -> StoreFuture<'_, Option<String>> {
        self.run(self.call(
            script!("return redis.call('HGET', grants, 'g:' .. ARGV[1])"),
            [id],
        ))
    }

    fn swap(&self, old: Option<String>, row: Row) -> StoreFuture<'_, bool> {
        // Finding its own text means that it ran before, and the answer was lost.
        let script = script!(
            "local id, owner, expires_at, old, new = unpack(ARGV)
             local text = redis.call('HGET', grants, 'g:' .. id) or ''
             if text ~= old and text ~= new then return 0 end
             redis.call('HSET', grants, 'g:' .. id, new, 'o:' .. id, owner)
             redis.call('ZADD', by_expiry, expires_at, id)
             redis.call('ZADD', by_owner, 0, owner .. ':' .. id)
             return 1"
        );
        self.run(self.call(
            script,
            [
                row.id,
                row.owner,
                row.expires_at.to_string(),
                old.unwrap_or_default(),
                row.text,
            ],
        ))
    }

    fn end(&self, id: String) -> StoreFuture<'_, bool> {
        let script = script!(
            "if not delete(ARGV[1]) then return {0, replicas} end
             redis.call('HINCRBY', grants, 'ended', 1)
             redis.call('LPUSH', endings, ARGV[1])
             redis.call('LTRIM', endings, 0, ARGV[2] - 1)
             return {1, replicas}"
        );
        Box::pin(async move {
            match self
                .redis
                .run_replicated(&self.call(script, [id, ENDINGS.to_string()]))
                .await
            {
                Ok(WriteOutcome::Declined) => Ok(false),
                Ok(WriteOutcome::Everywhere) => Ok(true),
                Ok(WriteOutcome::Partly {
                    confirmed,
                    replicas,
                }) => Err(GrantError(format!(
                    "the grant has ended, but only {confirmed} of Redis's {replicas} replicas confirmed that, so a \
                     failover could undo it"
                ))),
                Err(failure) => Err(GrantError(failure.to_string())),
            }
        })
    }

    fn list(&self, owner: Option<String>) -> StoreFuture<'_, Vec<String>> {
        let script = script!(
            "local texts = {}
             for _, entry in ipairs(redis.call('ZRANGEBYLEX', by_owner, ARGV[1], ARGV[2])) do
               texts[#texts + 1] = redis.call('HGET', grants, 'g:' .. entry:match('[^:]*$')) or nil
             end
             return texts"
        );
        let range = owner.map_or(["-".into(), "+".into()], |owner| {
            [format!("[{owner}:"), format!("({owner};")]
        });
        self.run(self.call(script, range))
    }

    fn endings(&self, seen: u64) -> StoreFuture<'_, (u64, Vec<String>)> {
        self.redis.renew();
        let script = script!(
            "local count = tonumber(redis.call('HGET', grants, 'ended') or 0)
             local later = count - ARGV[1]
             return {count, later > 0 and redis.call('LRANGE', endings, 0, later - 1) or {}}"
        );
        self.run(self.call(script, [seen.to_string()]))
    }

    fn forget_copies(&self) -> StoreFuture<'_, ()> {
        let script =
            script!("redis.call('HINCRBY', grants, 'ended', 1) redis.call('LPUSH', endings, '')");
        self.run(self.call(script, []))
    }

    fn prune(&self, now: u64) -> StoreFuture<'_, ()> {
        let script = script!(
            "for _, id in ipairs(redis.call('ZRANGEBYSCORE', by_expiry, 0, '(' .. ARGV[1], 'LIMIT', 0, 1000)) do
               delete(id)
             end"
        );
        self.run(self.call(script, [now.to_string()]))
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(self.redis.diagnose_durability())
    }
}
