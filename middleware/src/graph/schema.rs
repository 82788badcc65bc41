//! The file's format: telling a graph from any other file, and making one.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, TransactionBehavior};

use super::Error;
use super::error::InternalResult;

const VERSION: i64 = 1;
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// What a file that may be used holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SchemaState {
    Nothing,
    /// A graph without Seatgate's table and indexes.
    MemoryCore,
    Complete,
}

/// Connects to a file that exists, and examines it without changing it.
pub(super) fn connect(path: &Path) -> Result<(Connection, SchemaState), Error> {
    connect_with(path, OpenFlags::SQLITE_OPEN_READ_WRITE)
}

/// The same, for a connection that cannot write.
pub(super) fn connect_to_look(path: &Path) -> Result<(Connection, SchemaState), Error> {
    // A read-only connection leaves behind the write-ahead log that it makes, and a writable one folds a
    // log that it finds into the file. Each is used where it leaves no trace.
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    if Path::new(&log).exists() {
        return connect_with(path, OpenFlags::SQLITE_OPEN_READ_ONLY);
    }
    let (db, content) = connect(path)?;
    db.pragma_update(None, "query_only", true)
        .map_err(|error| unusable(path, error))?;
    Ok((db, content))
}

/// Connects, after making the file and whatever it lacks.
pub(super) fn create(path: &Path) -> Result<Connection, Error> {
    create_private(path).map_err(|error| unusable(path, error))?;
    let (mut db, content) = connect(path)?;
    match db.pragma_update(None, "journal_mode", "WAL") {
        // SQLite does not wait here. The other process is making the same switch, which then holds for all.
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {}
        switched => switched.map_err(|error| unusable(path, error))?,
    }
    if content != SchemaState::Complete {
        install(&mut db).map_err(|error| unusable(path, error))?;
    }
    Ok(db)
}

pub(super) fn empty_in_memory() -> InternalResult<Connection> {
    let mut db = Connection::open_in_memory()?;
    install(&mut db)?;
    Ok(db)
}

pub(super) fn has_table(db: &Connection, name: &str) -> rusqlite::Result<bool> {
    db.prepare_cached("SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?")?
        .exists([name])
}

fn connect_with(path: &Path, flags: OpenFlags) -> Result<(Connection, SchemaState), Error> {
    // SQLite gives names such as `:memory:` and `file:x` a meaning, but not as part of an absolute path.
    let absolute = std::path::absolute(path).map_err(|error| unusable(path, error))?;
    let attempt = || {
        let db = Connection::open_with_flags(absolute, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        db.pragma_update(None, "foreign_keys", true)?;
        db.set_prepared_statement_cache_capacity(32);
        let content = examine(&*db.unchecked_transaction()?)?;
        Ok::<_, rusqlite::Error>(content.map(|content| (db, content)))
    };
    let verdict = match attempt() {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::NotADatabase) => Err(foreign()),
        verdict => verdict.map_err(|error| unusable(path, error))?,
    };
    verdict.map_err(|why| Error::File(format!("{} {why}", path.display())))
}

fn examine(db: &Connection) -> rusqlite::Result<Result<SchemaState, String>> {
    if !db.prepare("SELECT 1 FROM sqlite_schema")?.exists([])? {
        return Ok(Ok(SchemaState::Nothing));
    }
    let has_columns = |table: &str, wanted: &[&str]| {
        let mut column = db.prepare("SELECT 1 FROM pragma_table_info(?) WHERE name = ?")?;
        wanted.iter().try_fold(true, |all, name| {
            Ok::<_, rusqlite::Error>(all && column.exists([table, name])?)
        })
    };
    let mut content = SchemaState::MemoryCore;
    if has_columns("SchemaVersion", &["id", "version"])? {
        for part in ["graph", "seatgate"] {
            let sql = "SELECT CAST(version AS INTEGER) FROM SchemaVersion WHERE id = ?";
            match db
                .query_row(sql, [part], |row| row.get::<_, i64>(0))
                .optional()?
            {
                Some(VERSION) if part == "seatgate" => content = SchemaState::Complete,
                Some(VERSION) | None => {}
                Some(version) => {
                    return Ok(Err(format!(
                        "has {part} schema version {version}, and this release knows only version \
                         {VERSION}: upgrade to a newer release"
                    )));
                }
            }
        }
    }
    let is_graph = has_columns("Nodes", &["id", "user_id", "data"])?
        && has_columns(
            "Edges",
            &["id", "user_id", "source", "target", "type", "data"],
        )?;
    Ok(if is_graph {
        Ok(content)
    } else {
        Err(foreign())
    })
}

fn install(db: &mut Connection) -> rusqlite::Result<()> {
    let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
    db.execute_batch(include_str!("schema.sql"))?;
    // A running Memory Core follows this log to learn of other processes' writes.
    for (entity, table) in [("node", "Nodes"), ("edge", "Edges")] {
        for (event, row) in [("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")] {
            db.execute_batch(&format!(
                "CREATE TRIGGER IF NOT EXISTS {entity}_{event} AFTER {event} ON {table} BEGIN \
                 INSERT INTO GraphLog (entity_id, entity_type) VALUES ({row}.id, '{entity}s'); END"
            ))?;
        }
    }
    db.commit()
}

/// The file holds everyone's mail. SQLite gives its side files the same mode.
fn create_private(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn foreign() -> String {
    "is not an identity graph: name a graph, or a file that does not exist yet".to_owned()
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::File(format!(
        "cannot open {}: {cause}; check the path and its permissions",
        path.display()
    ))
}
