//! Pins in one Redis hash, which replicas share.

use std::sync::LazyLock;

use futures_util::future::BoxFuture;
use redis::Script;

use super::UserPins;
use super::store::{PinError, Store, StoreFuture, Swap};
use crate::base::status::Finding;
use crate::store::redis::{Redis, RedisFailure};

/// Takes triples of field, old value and new value. No value is empty, so empty stands for absent.
static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "for at = 1, #ARGV, 3 do
           if (redis.call('HGET', KEYS[1], ARGV[at]) or '') ~= ARGV[at + 1] then return 0 end
         end
         for at = 1, #ARGV, 3 do
           if ARGV[at + 2] ~= '' and ARGV[at + 2] ~= ARGV[at + 1] then
             redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 2])
           elseif ARGV[at + 2] ~= ARGV[at + 1] then
             redis.call('HDEL', KEYS[1], ARGV[at])
           end
         end
         return 1",
    )
});

struct Hash {
    redis: Redis,
    key: String,
}

impl UserPins {
    /// Keeps pins in Redis, which must persist them.
    pub fn in_redis(redis: &Redis) -> Self {
        Self::new(Hash {
            redis: redis.clone(),
            key: redis.key(&["pins"]),
        })
    }
}

impl Store for Hash {
    fn place(&self) -> String {
        format!("{} at {}", self.key, self.redis.address())
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<String>>> {
        Box::pin(async move {
            self.redis
                .query(redis::cmd("HMGET").arg(&self.key).arg(keys))
                .await
                .map_err(failed)
        })
    }

    fn read_all(&self) -> StoreFuture<'_, Vec<(String, String)>> {
        Box::pin(async {
            self.redis
                .query(redis::cmd("HGETALL").arg(&self.key))
                .await
                .map_err(failed)
        })
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            let mut script = SWAP.key(&self.key);
            for Swap { key, old, new } in swaps {
                script
                    .arg(key)
                    .arg(old.unwrap_or_default())
                    .arg(new.unwrap_or_default());
            }
            self.redis.run(&script).await.map_err(failed)
        })
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(self.redis.diagnose_durability())
    }
}

fn failed(failure: RedisFailure) -> PinError {
    PinError::Unavailable(failure.to_string())
}
