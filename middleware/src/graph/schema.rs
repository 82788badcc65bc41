//! The file's format: telling a graph from any other file, and making one.

use std::path::Path;

use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};

use super::Error;
use super::error::InternalResult;
pub(super) use crate::store::sqlite::has_table;
use crate::store::sqlite::{self, Access, create_private, use_write_ahead_log};

const VERSION: i64 = 1;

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
    connect_with(path, Access::ReadWrite)
}

/// The same, for a connection that cannot write.
pub(super) fn connect_to_look(path: &Path) -> Result<(Connection, SchemaState), Error> {
    // A read-only connection leaves behind the write-ahead log that it makes, and a writable one folds a
    // log that it finds into the file. Each is used where it leaves no trace.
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

/// Connects, after making the file and whatever it lacks.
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

fn connect_with(path: &Path, access: Access) -> Result<(Connection, SchemaState), Error> {
    let attempt = || {
        let db = sqlite::connect(path, access)?;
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

fn foreign() -> String {
    "is not an identity graph: name a graph, or a file that does not exist yet".to_owned()
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::File(format!(
        "cannot open {}: {cause}; check the path and its permissions",
        path.display()
    ))
}
