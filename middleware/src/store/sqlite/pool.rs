//! The connections to one SQLite database, and the way from an async task to one of them.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::store::{ErrorKind, StoreError};

/// How long a call waits for a free connection, before any wait for another process.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

type SharedConnection = Arc<Mutex<Connection>>;

/// Connections for reading, and one for writing, so that a write that waits for another process holds up no read.
///
/// Its methods fail with a [`StoreError`] if the work could not be run, and otherwise return the work's own result.
pub(crate) struct Pool {
    readers: Vec<SharedConnection>,
    writer: Option<SharedConnection>,
}

impl Pool {
    /// Makes a pool of at least one reader. Without a writer, it is read-only.
    pub fn new(readers: Vec<Connection>, writer: Option<Connection>) -> Self {
        let share = |db| Arc::new(Mutex::new(db));
        Self {
            readers: readers.into_iter().map(share).collect(),
            writer: writer.map(share),
        }
    }

    /// Runs `work` on one snapshot of the database.
    pub async fn read<T, E>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
    ) -> Result<Result<T, E>, StoreError>
    where
        T: Send + 'static,
        E: From<rusqlite::Error> + Send + 'static,
    {
        run(&self.readers, TransactionBehavior::Deferred, work).await
    }

    /// Runs `work` as one transaction. It holds the write lock from the start, so what it checks stays true.
    pub async fn write<T, E>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
    ) -> Result<Result<T, E>, StoreError>
    where
        T: Send + 'static,
        E: From<rusqlite::Error> + Send + 'static,
    {
        if self.writer.is_none() {
            let message = "the database was opened read-only";
            return Err(StoreError::new(ErrorKind::InvalidInput, message));
        }
        run(self.writer.as_slice(), TransactionBehavior::Immediate, work).await
    }
}

/// Runs `work` in a transaction, which is committed only if the work succeeds.
pub(crate) fn transact<T, E: From<rusqlite::Error>>(
    db: &mut Connection,
    behavior: TransactionBehavior,
    work: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<T, E> {
    let transaction = db.transaction_with_behavior(behavior)?;
    let value = work(&transaction)?;
    transaction.commit()?;
    Ok(value)
}

/// Waits for the first free connection without taking a thread, then runs the transaction on a blocking thread.
async fn run<T, E>(
    connections: &[SharedConnection],
    behavior: TransactionBehavior,
    work: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
) -> Result<Result<T, E>, StoreError>
where
    T: Send + 'static,
    E: From<rusqlite::Error> + Send + 'static,
{
    let waits = connections
        .iter()
        .map(|db| Box::pin(Arc::clone(db).lock_owned()));
    let Ok((mut db, _, other_waits)) = timeout(LONGEST_QUEUE, select_all(waits)).await else {
        let message = "too many calls are waiting for the database";
        return Err(StoreError::new(ErrorKind::Unavailable, message));
    };
    // The other waits would otherwise take the other connections as those become free.
    drop(other_waits);
    Ok(tokio::task::spawn_blocking(move || transact(&mut db, behavior, work)).await?)
}
