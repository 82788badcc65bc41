//! Pins in a SQLite file of their own.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rusqlite::TransactionBehavior::{self, Deferred, Immediate};
use rusqlite::{Connection, ErrorCode, OpenFlags};
use tokio::sync::Mutex;

use super::record::{FORMAT_KEY, check_format};
use super::store::{PinError, Store, StoreFuture, Swap};
use super::{UserPins, sql};
use crate::base::error::ConfigError;
use crate::base::status::Finding;
use crate::store::sqlite::create_private;

/// `SGUP`, which tells this file from other SQLite files.
const APPLICATION_ID: i32 = 0x5347_5550;
/// For this process's connection, and then for another process's lock.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const WRITABLE: &str = "let this user write the file and its folder, or set user_pins to a file on a \
                        writable volume that lasts";

struct File {
    path: PathBuf,
    db: Arc<Mutex<Connection>>,
}

impl UserPins {
    /// Keeps pins in the file at `path`, and creates it, for its owner alone, if there is none. Processes on
    /// one machine may share it. This blocks, so call it at start.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        create_private(path).map_err(|error| unusable(path, error))?;
        let db = connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Written at every start, so that a read-only folder shows now and not at someone's first request.
        let install = format!(
            "BEGIN IMMEDIATE; PRAGMA application_id = {APPLICATION_ID}; {}; COMMIT",
            sql::CREATE
        );
        db.execute_batch(&install)
            .map_err(|error| unusable(path, error))?;
        Ok(File::pins(path, db))
    }

    /// Opens the file [`read_only`](Self::read_only). A missing one counts as empty, and stays missing.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let db = if path.try_exists().map_err(|error| unusable(path, error))? {
            connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?
        } else {
            Connection::open_in_memory().map_err(|error| unusable(path, error))?
        };
        Ok(File::pins(path, db).read_only())
    }
}

impl File {
    fn pins(path: &Path, db: Connection) -> UserPins {
        UserPins::new(Self {
            path: path.to_owned(),
            db: Arc::new(Mutex::new(db)),
        })
    }

    fn run<T: Send + 'static>(
        &self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        Box::pin(async move {
            let failed =
                |cause: &dyn Display| PinError::Unavailable(format!("{}: {cause}", self.place()));
            let turn = tokio::time::timeout(LONGEST_WAIT, Arc::clone(&self.db).lock_owned()).await;
            let mut db = turn.map_err(|_| failed(&"too many calls are waiting for it"))?;
            let done = tokio::task::spawn_blocking(move || {
                let transaction = db.transaction_with_behavior(behavior)?;
                let value = work(&transaction)?;
                transaction.commit().map(|()| value)
            });
            done.await
                .map_err(|error| failed(&error))?
                .map_err(|error| failed(&error))
        })
    }

    /// The probe is a file without a name, so nothing is left behind.
    fn check_writable(&self) -> std::io::Result<()> {
        let path = std::path::absolute(&self.path)?;
        if path.exists() {
            OpenOptions::new().write(true).open(&path)?;
        }
        let folder = path.ancestors().skip(1).find(|folder| folder.exists());
        folder.map_or(Ok(()), |folder| tempfile::tempfile_in(folder).map(drop))
    }
}

impl Store for File {
    fn place(&self) -> String {
        self.path.display().to_string()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<String>>> {
        self.run(Deferred, move |db| sql::read(db, &keys))
    }

    fn read_all(&self) -> StoreFuture<'_, Vec<(String, String)>> {
        self.run(Deferred, sql::read_all)
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, bool> {
        self.run(Immediate, move |db| sql::swap(db, &swaps))
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async {
            // Closing any handle on the file drops this process's SQLite locks, so none may be held.
            let _turn = self.db.lock().await;
            let detail = |error| format!("{} cannot be written: {error}", self.place());
            let failure = self.check_writable().err();
            failure
                .map(|error| Finding::fail("user pins", detail(error), WRITABLE))
                .into_iter()
                .collect()
        })
    }
}

/// Refuses a file that is something else, or has a newer format, and leaves it as it is.
fn connect(path: &Path, flags: OpenFlags) -> Result<Connection, ConfigError> {
    // SQLite gives names such as `:memory:` a meaning, but not as part of an absolute path.
    let absolute = std::path::absolute(path).map_err(|error| unusable(path, error))?;
    let examine = || {
        let db = Connection::open_with_flags(absolute, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(LONGEST_WAIT)?;
        let sql = "SELECT application_id = ? OR NOT EXISTS (SELECT 1 FROM sqlite_schema) FROM pragma_application_id";
        let is_ours: bool = db.query_row(sql, [APPLICATION_ID], |row| row.get(0))?;
        let format = sql::read(&db, &[FORMAT_KEY.to_owned()])?.pop().flatten();
        Ok::<_, rusqlite::Error>(is_ours.then_some((db, format)))
    };
    let (db, format) = match examine() {
        Ok(Some(found)) => found,
        Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
            return Err(unusable(path, error));
        }
        _ => {
            let fix = r#"name a file that does not exist yet, or "graph" for the identity graph"#;
            let message = format!("{} is not a file of user pins: {fix}", path.display());
            return Err(ConfigError::new("user_pins", message));
        }
    };
    check_format(&path.display().to_string(), format.as_deref())
        .map_err(|error| ConfigError::new("user_pins", error.to_string()))?;
    Ok(db)
}

fn unusable(path: &Path, cause: impl Display) -> ConfigError {
    ConfigError::new(
        "user_pins",
        format!(
            "cannot keep user pins in {}: {cause}; {WRITABLE}",
            path.display()
        ),
    )
}
