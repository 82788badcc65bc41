//! A document in Redis: a hash whose field `document` holds what the file would.

use std::sync::LazyLock;

use redis::{Script, ScriptInvocation};

use super::ReadResult;
use crate::base::digest::sha256;
use crate::store::StoreError;
use crate::store::redis::{Redis, RedisFailure, UntrustedServer, WriteOutcome, on_primary};

/// The field `stamp` holds the version. A document that was imported with `HSET` gets one
/// from its first reader, so that it is not hashed at every poll.
const STAMP: &str = "
local version = redis.call('HGET', KEYS[1], 'stamp')
if redis.call('HEXISTS', KEYS[1], 'document') == 0 then
  version = ''
elseif not version then
  version = redis.sha1hex(redis.call('HGET', KEYS[1], 'document'))
  redis.pcall('HSET', KEYS[1], 'stamp', version)
end";

static READ: LazyLock<Script> = LazyLock::new(|| {
    on_primary(&format!(
        "{STAMP}
        if version == ARGV[1] then return {{version, false}} end
        return {{version, redis.call('HGET', KEYS[1], 'document')}}"
    ))
});

/// Finding its own version means that it ran before, and the answer was lost.
static REPLACE: LazyLock<Script> = LazyLock::new(|| {
    on_primary(&format!(
        "{STAMP}
        if version ~= ARGV[1] and version ~= ARGV[2] then return {{0, replicas}} end
        redis.call('HSET', KEYS[1], 'stamp', ARGV[2], 'document', ARGV[3])
        return {{1, replicas}}"
    ))
});

/// Writes the version that is there. Replicas that have this write have every earlier one.
static CONFIRM: LazyLock<Script> = LazyLock::new(|| {
    on_primary(&format!(
        "{STAMP}
        if version ~= ARGV[1] then return {{0, replicas}} end
        redis.call('HSET', KEYS[1], 'stamp', version)
        return {{1, replicas}}"
    ))
});

#[derive(Clone, Debug)]
pub(crate) struct Hash {
    pub redis: Redis,
    pub key: String,
}

impl Hash {
    pub(super) async fn read(&self, known_version: &str) -> Result<ReadResult, StoreError> {
        self.redis.renew();
        let answer = self.redis.run(READ.key(&self.key).arg(known_version)).await;
        let answer: (String, Option<Vec<u8>>) = answer.map_err(|failure| self.explain(&failure))?;
        Ok(match answer {
            (version, Some(bytes)) => ReadResult::Found { bytes, version },
            (version, None) if version.is_empty() => ReadResult::Missing,
            (_, None) => ReadResult::Unchanged,
        })
    }

    pub(super) async fn replace(&self, version: &str, bytes: &[u8]) -> Result<bool, StoreError> {
        self.write(
            REPLACE
                .key(&self.key)
                .arg(version)
                .arg(sha256(bytes).map(|byte| format!("{byte:02x}")).concat())
                .arg(bytes),
        )
        .await
    }

    pub(super) async fn confirm(&self, version: &str) -> Result<bool, StoreError> {
        self.write(CONFIRM.key(&self.key).arg(version)).await
    }

    async fn write(&self, script: &ScriptInvocation<'_>) -> Result<bool, StoreError> {
        match self
            .redis
            .run_replicated(script)
            .await
            .map_err(|failure| self.explain(&failure))?
        {
            WriteOutcome::Declined => Ok(false),
            WriteOutcome::Everywhere => Ok(true),
            WriteOutcome::Partly {
                confirmed,
                replicas,
            } => Err(StoreError::Unconfirmed(format!(
                "Redis at {} has the change, but only {confirmed} of its {replicas} replicas confirmed it, so a \
                 failover could undo it; bring the others back, or if they are gone for good run \
                 `HDEL {} replicated` there, then run this command again",
                self.redis.address(),
                self.key
            ))),
        }
    }

    fn explain(&self, failure: &RedisFailure) -> StoreError {
        let fix = match failure.unfit {
            None => "check that it runs, and its URL, password and CA",
            Some(UntrustedServer::Loading) => "wait until it has finished",
            Some(UntrustedServer::Replica) => "point the URL at the current primary",
            Some(UntrustedServer::TooFewReplicas) => {
                "point the URL at the current primary, or bring its replicas back"
            }
            Some(UntrustedServer::CutOff) => &format!(
                "point the URL at the current primary, or bring a replica back, or if this server is to be the \
                 only one, run `HDEL {} replicated` on it",
                self.key
            ),
        };
        StoreError::Storage(format!("{failure}; {fix}"))
    }
}
