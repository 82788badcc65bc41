//! Telling the current primary from a server that a failover has left behind, and writing so that the next
//! failover loses nothing.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Script, ScriptInvocation, cmd};
use tokio::time::{Instant, sleep};

use super::{Redis, RedisFailure};
use crate::base::status::Finding;

/// How long replicas have to confirm a write. Unasked, they report once a second.
const CONFIRMATION: Duration = Duration::from_secs(3);

/// A script that runs only on the current primary. `KEYS[1]` must be a hash, and `body` finds the number of
/// replicas, missing ones included, in `replicas`.
pub(crate) fn on_primary(body: &str) -> Script {
    Script::new(&format!("{}\n{body}", include_str!("primary.lua")))
}

/// Why a server that answers is not to be believed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum UntrustedServer {
    Replica,
    Loading,
    /// It had replicas and has none, so one of them may have taken over.
    CutOff,
    TooFewReplicas,
}

pub(crate) enum WriteOutcome {
    Declined,
    /// The primary has it, and so has every replica.
    Everywhere,
    /// A failover could undo it.
    Partly {
        confirmed: usize,
        replicas: usize,
    },
}

impl UntrustedServer {
    pub(super) fn of(code: &str) -> Option<Self> {
        match code {
            "READONLY" | "MASTERDOWN" => Some(Self::Replica),
            "LOADING" => Some(Self::Loading),
            "CUTOFF" => Some(Self::CutOff),
            "NOREPLICAS" => Some(Self::TooFewReplicas),
            _ => None,
        }
    }

    pub(super) fn cause(self) -> &'static str {
        match self {
            Self::Replica => "is a replica, which can be out of date",
            Self::Loading => "is still loading its data",
            Self::CutOff => "has lost all its replicas, so another primary may have taken over",
            Self::TooFewReplicas => {
                "has fewer replicas than min-replicas-to-write, so another primary may have taken over"
            }
        }
    }
}

impl Redis {
    /// Runs a script made by [`on_primary`] that returns `{1, replicas}` if it wrote and `{0, replicas}` if
    /// not, then waits for the replicas. It may run twice, and must write again if it does.
    pub(crate) async fn run_replicated(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<WriteOutcome, RedisFailure> {
        // WAIT speaks of its own connection's writes, and holds up whatever else is sent there.
        let connection = self.connection.separate(CONFIRMATION);
        connection
            .ask(|mut connection| async move {
                let counted = wait(&mut connection, 0).await?;
                let (wrote, listed): (bool, usize) = script.invoke_async(&mut connection).await?;
                // A server may deny either of INFO and WAIT.
                let replicas = listed.max(counted.unwrap_or(0));
                let confirmed = match counted {
                    _ if !wrote => return Ok(WriteOutcome::Declined),
                    _ if replicas == 0 => 0,
                    Some(_) => wait(&mut connection, replicas).await?.unwrap_or(0),
                    None => watch_offsets(&mut connection, replicas).await?,
                };
                Ok(if confirmed < replicas {
                    WriteOutcome::Partly {
                        confirmed,
                        replicas,
                    }
                } else {
                    WriteOutcome::Everywhere
                })
            })
            .await
    }

    /// Whether the loss of its replicas would be noticed. Reading shows whether it has happened.
    pub(super) async fn diagnose_failover(&self) -> Option<Finding> {
        let check = "redis failover";
        if self
            .query::<String>(cmd("INFO").arg("replication"))
            .await
            .is_ok()
        {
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

/// How many replicas have this connection's writes. `None` if the server refuses the command.
async fn wait(
    connection: &mut MultiplexedConnection,
    replicas: usize,
) -> RedisResult<Option<usize>> {
    match cmd("WAIT")
        .arg(replicas)
        .arg(CONFIRMATION.as_millis() as u64)
        .query_async(connection)
        .await
    {
        Ok(confirmed) => Ok(Some(confirmed)),
        Err(error) if error.code().is_some() => Ok(None),
        Err(error) => Err(error),
    }
}

/// The same from INFO, for all writes so far.
async fn watch_offsets(
    connection: &mut MultiplexedConnection,
    replicas: usize,
) -> RedisResult<usize> {
    let start = Instant::now();
    let mut written = None;
    loop {
        let info: String = cmd("INFO")
            .arg("replication")
            .query_async(connection)
            .await?;
        let offset = info
            .lines()
            .find_map(|line| line.strip_prefix("master_repl_offset:")?.parse().ok());
        let written = *written.get_or_insert(offset.unwrap_or(u64::MAX));
        let offsets = info
            .lines()
            .filter(|line| line.contains("state=online"))
            .filter_map(|line| {
                line.split(',')
                    .find_map(|field| field.strip_prefix("offset=")?.parse::<u64>().ok())
            });
        let confirmed = offsets.filter(|offset| *offset >= written).count();
        if confirmed >= replicas || start.elapsed() >= CONFIRMATION {
            return Ok(confirmed);
        }
        sleep(Duration::from_millis(50)).await;
    }
}
