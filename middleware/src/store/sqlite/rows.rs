//! The SQL for a table of keys and values. Each function expects to run in a transaction, and takes a table that does
//! not exist for an empty one. Table names are constants of this crate.

use bytes::Bytes;
use rusqlite::{Connection, OptionalExtension, Result, Row};

use super::has_table;
use crate::store::backend::{Outcome, Page, Swap, WRITE_COUNT_KEY};
use crate::store::table::BATCH;

/// The table has row ids, because without them a value of over 1 KB takes a page of its own.
pub(super) fn create(db: &Connection, table: &str) -> Result<()> {
    db.execute_batch(&format!(
        "CREATE TABLE IF NOT EXISTS {table} (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
    ))
}

pub(crate) fn read(db: &Connection, table: &str, keys: &[String]) -> Result<Vec<Option<Bytes>>> {
    if !has_table(db, table)? {
        return Ok(vec![None; keys.len()]);
    }
    let mut query = db.prepare_cached(&format!("SELECT value FROM {table} WHERE key = ?"))?;
    keys.iter()
        .map(|key| query.query_row([key], |row| bytes(row, 0)).optional())
        .collect()
}

/// Reads one page in the order of the keys. The cursor is the first key of the page.
pub(crate) fn scan(
    db: &Connection,
    table: &str,
    prefix: &str,
    cursor: Option<&str>,
) -> Result<Page> {
    let mut page = Page::default();
    if !has_table(db, table)? {
        return Ok(page);
    }
    let sql = format!("SELECT key, value FROM {table} WHERE key >= ? ORDER BY key");
    let mut query = db.prepare_cached(&sql)?;
    let mut rows = query.query([cursor.unwrap_or(prefix)])?;
    while let Some(row) = rows.next()? {
        let key: String = row.get(0)?;
        if !key.starts_with(prefix) {
            break;
        }
        if page.entries.len() == BATCH {
            page.next = Some(key);
            break;
        }
        page.entries.push((key, bytes(row, 1)?));
    }
    Ok(page)
}

pub(crate) fn swap(db: &Connection, table: &str, swaps: &[Swap]) -> Result<Outcome> {
    let keys: Vec<String> = swaps.iter().map(|swap| swap.key.clone()).collect();
    for (swap, current) in swaps.iter().zip(read(db, table, &keys)?) {
        if current != swap.old {
            return Ok(Outcome::Conflict(swap.key.clone()));
        }
    }

    create(db, table)?;
    let mut set =
        db.prepare_cached(&format!("REPLACE INTO {table} VALUES (?, CAST(? AS TEXT))"))?;
    let mut delete = db.prepare_cached(&format!("DELETE FROM {table} WHERE key = ?"))?;
    for swap in swaps.iter().filter(|swap| swap.is_change()) {
        match &swap.new {
            Some(new) => set.execute((&swap.key, &new[..]))?,
            None => delete.execute([&swap.key])?,
        };
    }
    let count =
        format!("INSERT INTO {table} VALUES (?, 1) ON CONFLICT DO UPDATE SET value = value + 1");
    db.prepare_cached(&count)?.execute([WRITE_COUNT_KEY])?;
    Ok(Outcome::Done(()))
}

fn bytes(row: &Row<'_>, column: usize) -> Result<Bytes> {
    Ok(Bytes::copy_from_slice(row.get_ref(column)?.as_bytes()?))
}
