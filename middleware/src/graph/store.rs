//! The connections, and the way from an async task to one of them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::Mutex;

use super::Error;
use super::error::InternalResult;
use super::schema::{self, SchemaState};

const READERS: usize = 4;
/// How long a call waits for a connection, before any wait for another process.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

type Shared = Arc<Mutex<Connection>>;

pub(super) struct Store {
    /// Apart from the writer, so that a write that waits for another process holds up no read.
    readers: Vec<Shared>,
    writer: Option<Shared>,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let writer = Some(share(schema::create(path)?));
        let readers = (0..READERS).map(|_| schema::connect(path).map(|(db, _)| share(db)));
        Ok(Self {
            readers: readers.collect::<Result<_, _>>()?,
            writer,
        })
    }

    pub fn open_read_only(path: &Path) -> Result<Self, Error> {
        let is_missing = path.try_exists().is_ok_and(|exists| !exists);
        let db = match (!is_missing)
            .then(|| schema::connect_to_look(path))
            .transpose()?
        {
            None | Some((_, SchemaState::Nothing)) => schema::empty_in_memory()?,
            Some((db, _)) => db,
        };
        Ok(Self {
            readers: vec![share(db)],
            writer: None,
        })
    }

    pub fn is_read_only(&self) -> bool {
        self.writer.is_none()
    }

    /// Runs `work` on one snapshot.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> InternalResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        run(&self.readers, TransactionBehavior::Deferred, work).await
    }

    /// Runs `work` all or nothing. It holds the write lock from the start, so what it checks stays true.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> InternalResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        if self.is_read_only() {
            return Err(Error::Unavailable("it was opened read-only".into()));
        }
        run(self.writer.as_slice(), TransactionBehavior::Immediate, work).await
    }
}

pub(super) fn transact<T>(
    db: &mut Connection,
    behavior: TransactionBehavior,
    work: impl FnOnce(&Connection) -> InternalResult<T>,
) -> InternalResult<T> {
    let transaction = db.transaction_with_behavior(behavior)?;
    let value = work(&transaction)?;
    transaction.commit()?;
    Ok(value)
}

/// Tasks queue here, where waiting takes no thread.
async fn run<T: Send + 'static>(
    pool: &[Shared],
    behavior: TransactionBehavior,
    work: impl FnOnce(&Connection) -> InternalResult<T> + Send + 'static,
) -> Result<T, Error> {
    let first_free = select_all(pool.iter().map(|db| Box::pin(Arc::clone(db).lock_owned())));
    let mut db = tokio::time::timeout(LONGEST_QUEUE, first_free)
        .await
        .map(|(db, _, _other_waits)| db)
        .map_err(|_| Error::Unavailable("too many calls are waiting for it".into()))?;
    let done = tokio::task::spawn_blocking(move || transact(&mut db, behavior, work)).await;
    Ok(done.map_err(|error| Error::Unavailable(error.to_string()))??)
}

fn share(db: Connection) -> Shared {
    Arc::new(Mutex::new(db))
}
