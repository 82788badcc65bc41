//! Telling the current primary from a server that a failover has left behind, and waiting for replicas so that the
//! next failover loses nothing.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script, ScriptInvocation, cmd};
use tokio::time::{Instant, sleep};

use super::{Redis, RedisFailure, glob_prefix};
use crate::base::status::Finding;

/// How long replicas have to confirm a write. Unasked, they report once a second.
const CONFIRMATION_WAIT: Duration = Duration::from_secs(3);

/// Makes a script that runs only on the current primary. `KEYS[1]` must be a hash. `body` finds the number of replicas,
/// missing ones included, in the variable `replicas`.
pub(super) fn on_primary(body: &str) -> Script {
    Script::new(&format!("{}\n{body}", include_str!("primary.lua")))
}

/// Why a server that answers did not run a script made by [`on_primary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum UntrustedServer {
    Replica,
    Loading,
    /// The server had replicas and now has none, so one of them may have taken over.
    CutOff,
    TooFewReplicas,
    /// An operator has said that replicas are gone for good, and [`Redis::forget_replicas`] has yet to run.
    ReplicasRetired,
}

/// How many of the primary's replicas have a write.
pub(super) struct ReplicaCount {
    pub confirmed: usize,
    /// All replicas, missing ones included.
    pub replicas: usize,
}

impl UntrustedServer {
    /// Interprets the code of a Redis error.
    pub fn from_code(code: &str) -> Option<Self> {
        match code {
            "READONLY" | "MASTERDOWN" => Some(Self::Replica),
            "LOADING" => Some(Self::Loading),
            "CUTOFF" => Some(Self::CutOff),
            "NOREPLICAS" => Some(Self::TooFewReplicas),
            "RETIRED" => Some(Self::ReplicasRetired),
            _ => None,
        }
    }

    /// Completes a sentence that begins "Redis at ADDRESS".
    pub fn cause(self) -> &'static str {
        match self {
            Self::Replica => "is a replica, which can be out of date",
            Self::Loading => "is still loading its data",
            Self::CutOff => "has lost all its replicas, so another primary may have taken over",
            Self::TooFewReplicas => {
                "has fewer replicas than min-replicas-to-write, so another primary may have taken over"
            }
            Self::ReplicasRetired => "is having its replicas counted anew",
        }
    }
}

impl Redis {
    /// Runs a script made by [`on_primary`], and waits for the replicas to have its write.
    ///
    /// The script must write something, and return `replicas`.
    pub(super) async fn run_replicated(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<ReplicaCount, RedisFailure> {
        // WAIT covers only its own connection's writes, and holds up whatever else is sent there.
        let connection = self.connection.separate(CONFIRMATION_WAIT);
        connection
            .ask(|connection| write_and_wait(connection, script))
            .await
    }

    /// Forgets how many replicas the primary had, in every hash of this deployment.
    ///
    /// Each hash keeps its own count, because a script may use only one key. An operator deletes the count from any one
    /// hash, `retired_in`, and this does the same for the others.
    pub(super) async fn forget_replicas(&self, retired_in: &str) -> Result<(), RedisFailure> {
        let mut keys = self.hashes().await.unwrap_or_else(|failure| {
            tracing::warn!(
                fix = "allow the user `+scan`, or run the same HDEL for each of the other hashes",
                "the replicas were retired only for {retired_in}: {failure}"
            );
            Vec::new()
        });
        // `retired_in` comes last, so that the next caller starts again if this is interrupted.
        keys.retain(|key| key != retired_in);
        keys.push(retired_in.to_owned());
        for key in keys {
            self.query::<()>(cmd("HDEL").arg(key).arg(&["replicated", "~replicated"]))
                .await?;
        }
        Ok(())
    }

    /// Lists the keys of this deployment's hashes.
    async fn hashes(&self) -> Result<Vec<String>, RedisFailure> {
        let pattern = glob_prefix(&format!("{}:", self.key(&[])));
        let mut keys = Vec::new();
        let mut cursor = "0".to_owned();
        loop {
            let mut scan = cmd("SCAN");
            scan.arg(&cursor)
                .arg(&["MATCH", &pattern, "COUNT", "1000", "TYPE", "hash"]);
            let (next, page): (String, Vec<String>) = self.query(&scan).await?;
            keys.extend(page);
            if next == "0" {
                return Ok(keys);
            }
            cursor = next;
        }
    }

    /// Checks whether the loss of the server's replicas would be noticed. Returns `None` if `INFO` is allowed, since
    /// then it would be.
    pub(super) async fn diagnose_failover(&self) -> Option<Finding> {
        let check = "redis failover";
        let info = self.query::<String>(cmd("INFO").arg("replication")).await;
        if info.is_ok() {
            return None;
        }
        let replicas = self
            .connection
            .ask(|mut connection| async move { wait(&mut connection, 0).await })
            .await;
        Some(match replicas.ok()? {
            Some(0) => Finding::pass(check, "this server has no replicas"),
            Some(_) => Finding::fail(
                check,
                "this server has replicas and refuses INFO, so it could be cut off from them unnoticed",
                "allow the user `+info`",
            ),
            None => Finding::pass(
                check,
                "not checked, because this server refuses INFO and WAIT",
            ),
        })
    }
}

/// Runs the script, then waits for the replicas by `WAIT`, or by `INFO` where the server denies `WAIT`.
async fn write_and_wait(
    mut connection: MultiplexedConnection,
    script: &ScriptInvocation<'_>,
) -> RedisResult<ReplicaCount> {
    let counted_by_wait = wait(&mut connection, 0).await?;
    let counted_by_info: usize = script.invoke_async(&mut connection).await?;
    let replicas = counted_by_info.max(counted_by_wait.unwrap_or(0));
    let confirmed = if replicas == 0 {
        0
    } else if counted_by_wait.is_some() {
        wait(&mut connection, replicas).await?.unwrap_or(0)
    } else {
        wait_by_offsets(&mut connection, replicas).await?
    };
    Ok(ReplicaCount {
        confirmed,
        replicas,
    })
}

/// Waits until `replicas` replicas have this connection's writes, and returns how many do. Returns `None` if the server
/// refuses the command.
async fn wait(
    connection: &mut MultiplexedConnection,
    replicas: usize,
) -> RedisResult<Option<usize>> {
    let answer = cmd("WAIT")
        .arg(replicas)
        .arg(CONFIRMATION_WAIT.as_millis() as u64)
        .query_async(connection)
        .await;
    match answer {
        Ok(confirmed) => Ok(Some(confirmed)),
        Err(error) if error.code().is_some() => Ok(None),
        Err(error) => Err(error),
    }
}

/// Polls `INFO` until `replicas` replicas have reached the primary's present offset, and returns how many have.
async fn wait_by_offsets(
    connection: &mut MultiplexedConnection,
    replicas: usize,
) -> RedisResult<usize> {
    let start = Instant::now();
    let mut target = None;
    loop {
        let info: String = cmd("INFO")
            .arg("replication")
            .query_async(connection)
            .await?;
        let primary_offset = info
            .lines()
            .find_map(|line| line.strip_prefix("master_repl_offset:")?.parse().ok());
        let target = *target.get_or_insert(primary_offset.unwrap_or(u64::MAX));
        let confirmed = info
            .lines()
            .filter_map(replica_offset)
            .filter(|offset| *offset >= target)
            .count();
        if confirmed >= replicas || start.elapsed() >= CONFIRMATION_WAIT {
            return Ok(confirmed);
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Reads the offset from a line of `INFO` that describes an online replica.
fn replica_offset(line: &str) -> Option<u64> {
    if !line.contains("state=online") {
        return None;
    }
    line.split(',')
        .find_map(|field| field.strip_prefix("offset=")?.parse().ok())
}
