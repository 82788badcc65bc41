//! Pins in a SQLite table, whether the file is their own or an identity graph. Each function expects to be
//! in a transaction.

use rusqlite::{Connection, OptionalExtension, Result};

use super::store::Swap;

pub(crate) const CREATE: &str = "CREATE TABLE IF NOT EXISTS SeatgateUserPins (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID";

pub(crate) fn read(db: &Connection, keys: &[String]) -> Result<Vec<Option<String>>> {
    if !has_table(db)? {
        return Ok(vec![None; keys.len()]);
    }
    keys.iter().map(|key| get(db, key)).collect()
}

pub(crate) fn read_all(db: &Connection) -> Result<Vec<(String, String)>> {
    if !has_table(db)? {
        return Ok(Vec::new());
    }
    db.prepare("SELECT key, value FROM SeatgateUserPins")?
        .query_map([], |row| row.try_into())?
        .collect()
}

pub(crate) fn swap(db: &Connection, swaps: &[Swap]) -> Result<bool> {
    db.execute(CREATE, [])?;
    for swap in swaps {
        if get(db, &swap.key)? != swap.old {
            return Ok(false);
        }
    }
    for Swap { key, new, .. } in swaps.iter().filter(|swap| swap.new != swap.old) {
        match new {
            Some(new) => db
                .prepare_cached("REPLACE INTO SeatgateUserPins VALUES (?, ?)")?
                .execute([key, new]),
            None => db
                .prepare_cached("DELETE FROM SeatgateUserPins WHERE key = ?")?
                .execute([key]),
        }?;
    }
    Ok(true)
}

fn has_table(db: &Connection) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = 'SeatgateUserPins'")?
        .exists([])
}

fn get(db: &Connection, key: &str) -> Result<Option<String>> {
    let mut query = db.prepare_cached("SELECT value FROM SeatgateUserPins WHERE key = ?")?;
    query.query_row([key], |row| row.get(0)).optional()
}
