//! SQLite: the one way to open a database, and the backend for a table in one.

mod file;
mod pool;
pub(crate) mod rows;

use std::io;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags};

#[cfg(any(test, feature = "sign-in"))]
pub(crate) use self::file::Migration;
pub(crate) use self::file::{FileFormat, SqliteFile};
pub(crate) use self::pool::{Pool, transact};
use super::disk::private_file;

/// How long a statement waits for another process's lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a database is opened for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
}

/// Makes an empty file that only its owner can read, unless there is one. SQLite gives its journals the same mode.
pub(crate) fn create_private(path: &Path) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    match private_file().create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Connects to a database file that exists.
pub(crate) fn connect(path: &Path, access: Access) -> rusqlite::Result<Connection> {
    let flags = match access {
        Access::ReadWrite => OpenFlags::SQLITE_OPEN_READ_WRITE,
        Access::ReadOnly => OpenFlags::SQLITE_OPEN_READ_ONLY,
    };
    // SQLite gives names such as `:memory:` and `file:x` a meaning, but not after a folder.
    let path = Path::new(".").join(path);
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    Ok(db)
}

/// Switches a database to a write-ahead log, with which a write holds up no read.
pub(crate) fn use_write_ahead_log(db: &Connection) -> rusqlite::Result<()> {
    match db.pragma_update(None, "journal_mode", "WAL") {
        // SQLite does not wait here. Another process is making the same switch, which then holds for all.
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => Ok(()),
        outcome => outcome,
    }
}

/// Whether the database has a table or view of this name.
pub(crate) fn has_table(db: &Connection, name: &str) -> rusqlite::Result<bool> {
    db.prepare_cached("SELECT 1 FROM pragma_table_info(?)")?
        .exists([name])
}
