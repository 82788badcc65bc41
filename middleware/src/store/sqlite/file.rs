//! The backend for a table in a SQLite file of its own.
//!
//! SQLite goes on using a file that was deleted or replaced, where no other process can reach it. So every call first
//! checks that the path still leads to the open file, and opens the path anew if it does not.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, MAIN_DB, TransactionBehavior};

use super::{
    Access, Pool, connect, create_private, has_table, rows, transact, use_write_ahead_log,
};
use crate::base::error::ConfigError;
use crate::base::status::Finding;
use crate::store::backend::{Backend, Outcome, Page, StoreFuture, Swap};
use crate::store::disk::blocking;
use crate::store::{ErrorKind, StoreError};

/// A later release that changes a table's format sets this key to something other than `1`.
const FORMAT_KEY: &str = "format";

/// What one kind of SQLite file holds.
pub(crate) struct FileFormat {
    /// What is kept in it, for messages, such as "user pins".
    pub content: &'static str,
    /// The setting that names the file, for messages.
    pub setting: &'static str,
    /// Tells this kind of file from other SQLite files.
    pub application_id: i32,
    pub table: &'static str,
    pub has_write_ahead_log: bool,
    pub migration: Option<Migration>,
}

/// How to read the tables of an earlier format.
pub(crate) struct Migration {
    /// The earlier format's tables. The file has that format if it has the first of them.
    pub tables: &'static [&'static str],
    /// A query that gives their content as the columns `key` and `value`.
    pub select: &'static str,
}

impl Migration {
    /// Moves the earlier format's data into `table`, if the file has any, and closes the file to earlier releases.
    fn apply(&self, db: &Connection, table: &str) -> rusqlite::Result<()> {
        let first = self.tables[0];
        if has_table(db, first)? {
            db.execute_batch(&format!("REPLACE INTO {table} {}", self.select))?;
            // A gateway of an earlier release that still runs then fails, and so admits nobody by stale data.
            for earlier in self.tables {
                db.execute_batch(&format!("DROP TABLE {earlier}"))?;
            }
        }
        // An earlier release would create its tables again, and its gateway would go back to its cache without
        // ever seeing a revocation. This empty index takes the table's name, so that release cannot open the file.
        db.execute_batch(&format!(
            "CREATE INDEX IF NOT EXISTS {first} ON {table} (key) WHERE 0"
        ))
    }
}

pub(crate) struct SqliteFile(Arc<Shared>);

struct Shared {
    path: PathBuf,
    format: &'static FileFormat,
    access: Access,
    open: Mutex<Option<(FileId, Arc<Pool>)>>,
}

/// A file's device and inode. Systems without them do not let an open file be replaced.
type FileId = (u64, u64);

impl SqliteFile {
    /// Opens the file at `path`. For writing, it is created or migrated as needed. For reading, it is left as it is,
    /// and a missing file counts as empty. This blocks.
    pub fn open(
        path: &Path,
        format: &'static FileFormat,
        access: Access,
    ) -> Result<Self, ConfigError> {
        let shared = Shared {
            // The file is opened again later, perhaps from another working directory.
            path: std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
            format,
            access,
            open: Mutex::new(None),
        };
        let invalid = |error: StoreError| match error.kind() {
            ErrorKind::Damaged => {
                ConfigError::new(format.setting, error.to_string()).caused_by(error)
            }
            _ => ConfigError::unavailable(format.setting, error.to_string(), error),
        };
        if access == Access::ReadWrite {
            create_private(path).map_err(|error| invalid(shared.unusable(error)))?;
        }
        shared.pool().map_err(invalid)?;
        Ok(Self(Arc::new(shared)))
    }

    async fn pool(&self) -> Result<Arc<Pool>, StoreError> {
        let shared = Arc::clone(&self.0);
        blocking(move || shared.pool()).await
    }
}

impl Backend for SqliteFile {
    fn place(&self) -> String {
        self.0.path.display().to_string()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>> {
        let table = self.0.format.table;
        Box::pin(async move {
            let pool = self.pool().await?;
            let values = pool.read(move |db| rows::read(db, table, &keys)).await?;
            values.map_err(|error| self.0.failed(error))
        })
    }

    fn scan(&self, prefix: String, cursor: Option<String>) -> StoreFuture<'_, Page> {
        let table = self.0.format.table;
        Box::pin(async move {
            let pool = self.pool().await?;
            let page = pool
                .read(move |db| rows::scan(db, table, &prefix, cursor.as_deref()))
                .await?;
            page.map_err(|error| self.0.failed(error))
        })
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, Outcome> {
        let table = self.0.format.table;
        Box::pin(async move {
            let pool = self.pool().await?;
            let outcome = pool.write(move |db| rows::swap(db, table, &swaps)).await?;
            outcome.map_err(|error| self.0.failed(error))
        })
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async {
            let Err(error) = check_writable(&self.0.path) else {
                return Vec::new();
            };
            let detail = format!("{} cannot be written: {error}", self.place());
            vec![Finding::fail(self.0.format.content, detail, self.0.fix())]
        })
    }
}

impl Shared {
    /// Returns connections to the file that is at the path now. This blocks.
    fn pool(&self) -> Result<Arc<Pool>, StoreError> {
        let mut open = self.open.lock();
        let id = file_id(&self.path).map_err(|error| self.unusable(error))?;
        if let Some((open_id, pool)) = &*open
            && Some(*open_id) == id
        {
            return Ok(Arc::clone(pool));
        }
        // The old connections are closed first, so that they hold no lock on side files that a new database will use.
        *open = None;
        let Some(id) = id else {
            return self.without_file();
        };
        let pool = Arc::new(self.connect_all()?);
        *open = Some((id, Arc::clone(&pool)));
        Ok(pool)
    }

    /// Handles a missing file. A reader gets an empty database. A writer gets an error, because it
    /// created the file, which has therefore been lost.
    fn without_file(&self) -> Result<Arc<Pool>, StoreError> {
        if self.access == Access::ReadWrite {
            let message = format!(
                "{} was deleted, and the {} with it; run `seatgate restore`, or restart the gateway to begin anew",
                self.path.display(),
                self.format.content
            );
            return Err(StoreError::new(ErrorKind::Missing, message));
        }
        let empty = Connection::open_in_memory().map_err(|error| self.failed(error))?;
        Ok(Arc::new(Pool::new(vec![empty], None)))
    }

    /// Opens the file, checks its format, and prepares it for reading or writing.
    fn connect_all(&self) -> Result<Pool, StoreError> {
        let failed = |error| self.failed(error);
        let reader = connect(&self.path, self.access).map_err(failed)?;
        self.check_format(&reader)?;
        if self.access == Access::ReadOnly {
            self.migrate_in_memory(&reader).map_err(failed)?;
            return Ok(Pool::new(vec![reader], None));
        }
        let mut writer = connect(&self.path, self.access).map_err(failed)?;
        self.install(&mut writer).map_err(failed)?;
        Ok(Pool::new(vec![reader], Some(writer)))
    }

    /// Refuses a file that holds something else or has a later format, before anything is written to it.
    fn check_format(&self, db: &Connection) -> Result<(), StoreError> {
        let format = self.format;
        let sql = "SELECT application_id = ? OR NOT EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_application_id";
        let is_ours: bool = db
            .query_row(sql, [format.application_id], |row| row.get(0))
            .map_err(|error| self.failed(error))?;
        if !is_ours {
            return Err(self.foreign());
        }
        let mut values = rows::read(db, format.table, &[FORMAT_KEY.to_owned()])
            .map_err(|error| self.failed(error))?;
        if values.pop().flatten().is_some_and(|version| version != "1") {
            let message = format!(
                "the {} in {} have a later format: upgrade to a newer release",
                format.content,
                self.path.display()
            );
            return Err(StoreError::new(ErrorKind::Damaged, message));
        }
        Ok(())
    }

    /// Creates the table, and moves an earlier format's data into it, in one transaction. It writes at every start, so
    /// that a read-only folder shows then and not at someone's first request.
    fn install(&self, db: &mut Connection) -> rusqlite::Result<()> {
        let format = self.format;
        if format.has_write_ahead_log {
            use_write_ahead_log(db)?;
        }
        transact(db, TransactionBehavior::Immediate, |db| {
            db.pragma_update(None, "application_id", format.application_id)?;
            rows::create(db, format.table)?;
            if let Some(migration) = &format.migration {
                migration.apply(db, format.table)?;
            }
            Ok(())
        })
    }

    /// Lets a read-only connection see an earlier format's data, through a temporary table that is not stored in the file.
    fn migrate_in_memory(&self, db: &Connection) -> rusqlite::Result<()> {
        let table = self.format.table;
        if let Some(migration) = &self.format.migration
            && has_table(db, migration.tables[0])?
            && !has_table(db, table)?
        {
            // The data is copied, because scanning a view page by page would take quadratic time.
            db.execute_batch(&format!(
                "PRAGMA temp_store = MEMORY;
                 CREATE TEMP TABLE {table} (key TEXT PRIMARY KEY, value TEXT);
                 INSERT INTO {table} {}",
                migration.select
            ))?;
        }
        Ok(())
    }

    /// Turns SQLite's error into one with a kind and a fix.
    fn failed(&self, error: rusqlite::Error) -> StoreError {
        let place = self.path.display();
        match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase) => self.foreign().caused_by(error),
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
                let message = format!("another process keeps {place} locked; try again");
                StoreError::new(ErrorKind::Unavailable, message).caused_by(error)
            }
            Some(ErrorCode::DatabaseCorrupt) => {
                let message =
                    format!("{place} is damaged; move it away and run `seatgate restore`");
                StoreError::new(ErrorKind::Damaged, message).caused_by(error)
            }
            _ => self.unusable(error),
        }
    }

    /// Makes the error for a file that holds something else.
    fn foreign(&self) -> StoreError {
        let message = format!(
            "{} is not a file of {}: set {} to a file that does not exist yet",
            self.path.display(),
            self.format.content,
            self.format.setting
        );
        StoreError::new(ErrorKind::Damaged, message)
    }

    /// Makes the error for a file that cannot be read or written.
    fn unusable(&self, cause: impl std::error::Error + Send + Sync + 'static) -> StoreError {
        let message = format!(
            "cannot keep {} in {}: {cause}; {}",
            self.format.content,
            self.path.display(),
            self.fix()
        );
        StoreError::new(ErrorKind::Io, message).caused_by(cause)
    }

    fn fix(&self) -> String {
        format!(
            "let this user write the file and its folder, or set {} to a file on a writable volume that lasts",
            self.format.setting
        )
    }
}

/// Identifies the file at `path`, or returns `None` if there is none.
fn file_id(path: &Path) -> io::Result<Option<FileId>> {
    match std::fs::metadata(path) {
        #[cfg(unix)]
        Ok(file) => {
            use std::os::unix::fs::MetadataExt;
            Ok(Some((file.dev(), file.ino())))
        }
        #[cfg(not(unix))]
        Ok(_) => Ok(Some((0, 0))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Checks that the file and its folder can be written, and leaves nothing behind.
fn check_writable(path: &Path) -> io::Result<()> {
    if path.exists() {
        // The file is opened through SQLite, because closing any other handle on the file would drop this process's locks on it.
        let db = connect(path, Access::ReadWrite).map_err(io::Error::other)?;
        if db.is_readonly(MAIN_DB).map_err(io::Error::other)? {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
    }
    if let Some(folder) = path.ancestors().skip(1).find(|folder| folder.exists()) {
        tempfile::tempfile_in(folder)?;
    }
    Ok(())
}
