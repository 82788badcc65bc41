//! The file's format: telling a graph from any other file, and making one.

use std::path::Path;

use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};

use super::Error;
use super::error::InternalResult;
pub(super) use crate::store::sqlite::has_table;
use crate::store::sqlite::{self, Access, create_private, use_write_ahead_log};

const VERSION: i64 = 1;

/// What a usable file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SchemaState {
    Nothing,
    /// A graph without Seatgate's table and indexes.
    MemoryCore,
    Complete,
}

/// What a file holds, or why it cannot be used. The reason completes a sentence that begins with the file's path.
type Verdict = Result<SchemaState, String>;

/// Connects to a file that exists, and examines it without changing it.
pub(super) fn connect(path: &Path) -> Result<(Connection, SchemaState), Error> {
    connect_with(path, Access::ReadWrite)
}

/// Connects to a file that exists, with a connection that cannot write, and examines the file.
pub(super) fn connect_to_look(path: &Path) -> Result<(Connection, SchemaState), Error> {
    // A read-only connection leaves behind any write-ahead log that it creates, and a writable one checkpoints an
    // existing log into the file. So a read-only connection is used only if there is a log already.
    let mut log = path.as_os_str().to_owned();
    log.push("-wal");
    if Path::new(&log).exists() {
        return connect_with(path, Access::ReadOnly);
    }
    let (db, content) = connect(path)?;
    db.pragma_update(None, "query_only", true)
        .map_err(|error| unusable(path, error))?;
    Ok((db, content))
}

/// Creates the file and whatever tables it lacks, and connects to it.
pub(super) fn create(path: &Path) -> Result<Connection, Error> {
    create_private(path).map_err(|error| unusable(path, error))?;
    let (mut db, content) = connect(path)?;
    use_write_ahead_log(&db).map_err(|error| unusable(path, error))?;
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

/// Connects to a file that exists, and refuses it unless it is empty or a graph of this version.
fn connect_with(path: &Path, access: Access) -> Result<(Connection, SchemaState), Error> {
    let why = match connect_and_examine(path, access) {
        Ok((db, Ok(content))) => return Ok((db, content)),
        Ok((_, Err(why))) => why,
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::NotADatabase) => foreign(),
        Err(error) => return Err(unusable(path, error)),
    };
    Err(Error::File(format!("{} {why}", path.display())))
}

fn connect_and_examine(path: &Path, access: Access) -> rusqlite::Result<(Connection, Verdict)> {
    let db = sqlite::connect(path, access)?;
    db.pragma_update(None, "foreign_keys", true)?;
    db.set_prepared_statement_cache_capacity(32);
    let verdict = examine(&*db.unchecked_transaction()?)?;
    Ok((db, verdict))
}

/// Finds out what the database holds, from its tables and their versions.
fn examine(db: &Connection) -> rusqlite::Result<Verdict> {
    if !db.prepare("SELECT 1 FROM sqlite_schema")?.exists([])? {
        return Ok(Ok(SchemaState::Nothing));
    }
    let mut content = SchemaState::MemoryCore;
    if has_columns(db, "SchemaVersion", &["id", "version"])? {
        for part in ["graph", "seatgate"] {
            let sql = "SELECT CAST(version AS INTEGER) FROM SchemaVersion WHERE id = ?";
            let version: Option<i64> = db.query_row(sql, [part], |row| row.get(0)).optional()?;
            match version {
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
    let edge_columns = ["id", "user_id", "source", "target", "type", "data"];
    if !has_columns(db, "Nodes", &["id", "user_id", "data"])?
        || !has_columns(db, "Edges", &edge_columns)?
    {
        return Ok(Err(foreign()));
    }
    Ok(Ok(content))
}

/// Whether `table` exists and has all of the `wanted` columns.
fn has_columns(db: &Connection, table: &str, wanted: &[&str]) -> rusqlite::Result<bool> {
    let mut column = db.prepare("SELECT 1 FROM pragma_table_info(?) WHERE name = ?")?;
    for &name in wanted {
        if !column.exists([table, name])? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Creates the tables, indexes and triggers that the database lacks.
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

fn foreign() -> String {
    "is not an identity graph: name a graph, or a file that does not exist yet".to_owned()
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::File(format!(
        "cannot open {}: {cause}; check the path and its permissions",
        path.display()
    ))
}
