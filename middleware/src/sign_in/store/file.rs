//! Grants in a SQLite file.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, OptionalExtension, TransactionBehavior, params};
use tokio::sync::Mutex;

use super::{ENDINGS, GrantError, Row, Store, StoreFuture};
use crate::base::error::ConfigError;
use crate::sign_in::Grants;
use crate::store::sqlite::create_private;

/// `SGGR`, which tells this file from other SQLite files.
const APPLICATION_ID: i32 = 0x5347_4752;
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS grants (id TEXT PRIMARY KEY, owner TEXT NOT NULL, expires_at INTEGER NOT NULL, text TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS grants_by_owner ON grants (owner);
    CREATE TABLE IF NOT EXISTS endings (number INTEGER PRIMARY KEY, id TEXT NOT NULL)";

/// With a connection for each, no read waits for a write's sync.
struct File {
    reader: Arc<Mutex<Connection>>,
    writer: Arc<Mutex<Connection>>,
}

impl Grants {
    /// Keeps grants in the file at `path`, and creates it, for its owner alone, if there is none. Processes on one
    /// machine may share it. This blocks, so call it at start.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        create_private(path).map_err(|error| unusable(path, error))?;
        let writer = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        let install = format!(
            "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; PRAGMA application_id = {APPLICATION_ID}; {SCHEMA}; COMMIT"
        );
        writer
            .execute_batch(&install)
            .map_err(|error| unusable(path, error))?;
        let reader = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        Ok(Self::new(File {
            reader: Arc::new(reader.into()),
            writer: Arc::new(writer.into()),
        }))
    }

    /// Opens the file for a look. A missing one counts as empty, and stays missing.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let db = if path.metadata().is_ok_and(|file| file.len() > 0) {
            connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?
        } else {
            let empty =
                Connection::open_in_memory().and_then(|db| db.execute_batch(SCHEMA).map(|()| db));
            empty.map_err(|error| unusable(path, error))?
        };
        let db = Arc::new(Mutex::new(db));
        Ok(Self::new(File {
            reader: Arc::clone(&db),
            writer: db,
        }))
    }
}

impl File {
    fn run<T: Send + 'static>(
        &self,
        writes: bool,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        let (db, behavior) = if writes {
            (&self.writer, TransactionBehavior::Immediate)
        } else {
            (&self.reader, TransactionBehavior::Deferred)
        };
        Box::pin(async move {
            let failed = |cause: &dyn Display| GrantError(cause.to_string());
            let turn = tokio::time::timeout(LONGEST_WAIT, Arc::clone(db).lock_owned()).await;
            let mut db = turn.map_err(|_| failed(&"too many calls are waiting for the file"))?;
            let done = tokio::task::spawn_blocking(move || {
                let transaction = db.transaction_with_behavior(behavior)?;
                work(&transaction).and_then(|value| transaction.commit().map(|()| value))
            });
            done.await
                .map_err(|error| failed(&error))?
                .map_err(|error| failed(&error))
        })
    }
}

impl Store for File {
    fn get(&self, id: String) -> StoreFuture<'_, Option<String>> {
        self.run(false, move |db| {
            db.query_row("SELECT text FROM grants WHERE id = ?", [id], |row| {
                row.get(0)
            })
            .optional()
        })
    }

    fn swap(
        &self,
        old: Option<String>,
        Row {
            id,
            owner,
            expires_at,
            text,
        }: Row,
    ) -> StoreFuture<'_, bool> {
        let expires_at = expires_at as i64;
        self.run(true, move |db| {
            let written = match old {
                None => db.execute(
                    "INSERT OR IGNORE INTO grants VALUES (?, ?, ?, ?)",
                    params![id, owner, expires_at, text],
                ),
                Some(old) => db.execute(
                    "UPDATE grants SET expires_at = ?, text = ? WHERE id = ? AND text = ?",
                    params![expires_at, text, id, old],
                ),
            };
            Ok(written? == 1)
        })
    }

    fn end(&self, id: String) -> StoreFuture<'_, bool> {
        self.run(true, move |db| {
            let existed = db.execute("DELETE FROM grants WHERE id = ?", [&id])? == 1;
            if existed {
                db.execute("INSERT INTO endings (id) VALUES (?)", [id])?;
                db.execute(
                    "DELETE FROM endings WHERE number <= ?",
                    [db.last_insert_rowid() - ENDINGS as i64],
                )?;
            }
            Ok(existed)
        })
    }

    fn list(&self, owner: Option<String>) -> StoreFuture<'_, Vec<String>> {
        let sql = if owner.is_some() {
            "SELECT text FROM grants WHERE owner = ?"
        } else {
            "SELECT text FROM grants WHERE ? IS NULL"
        };
        self.run(false, move |db| {
            db.prepare(sql)?
                .query_map([owner], |row| row.get(0))?
                .collect()
        })
    }

    fn endings(&self, seen: u64) -> StoreFuture<'_, (u64, Vec<String>)> {
        self.run(false, move |db| {
            let count: i64 = db
                .prepare_cached("SELECT coalesce(max(number), 0) FROM endings")?
                .query_row([], |row| row.get(0))?;
            let mut later = db.prepare_cached("SELECT id FROM endings WHERE number > ?")?;
            let ids = later
                .query_map([seen as i64], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            Ok((count as u64, ids))
        })
    }

    fn forget_copies(&self) -> StoreFuture<'_, ()> {
        self.run(true, |db| {
            db.execute("INSERT INTO endings (id) VALUES ('')", [])
                .map(drop)
        })
    }

    fn prune(&self, now: u64) -> StoreFuture<'_, ()> {
        self.run(true, move |db| {
            db.execute("DELETE FROM grants WHERE expires_at < ?", [now as i64])
                .map(drop)
        })
    }
}

/// Refuses a file that is something else, and leaves it as it is.
fn connect(path: &Path, flags: OpenFlags) -> Result<Connection, ConfigError> {
    let absolute = std::path::absolute(path).map_err(|error| unusable(path, error))?;
    let examine = || {
        let db = Connection::open_with_flags(absolute, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(LONGEST_WAIT)?;
        let sql = "SELECT application_id = ? OR NOT EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_application_id";
        db.query_row(sql, [APPLICATION_ID], |row| row.get(0))
            .map(|is_ours: bool| is_ours.then_some(db))
    };
    examine()
        .map_err(|error| unusable(path, error))?
        .ok_or_else(|| unusable(path, "it holds something else"))
}

fn unusable(path: &Path, cause: impl Display) -> ConfigError {
    let fix =
        "set `store` to a file of its own, in a folder that this user can write and that lasts";
    ConfigError::new(
        "store",
        format!("cannot keep grants in {}: {cause}; {fix}", path.display()),
    )
}
