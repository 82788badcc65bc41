//! The service's own storage. Every function takes the [`Tenant`]: writes are tagged with it, and
//! reads filtered by it.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, ErrorCode, TransactionBehavior, named_params};
use seatgate::graph::Tenant;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::arguments::{AddMemory, QueryMemories};

const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_MEMORY: usize = 256 << 10;
const LONGEST_QUERY: usize = 2048;
const MOST_WORDS: usize = 32;
const MOST_RESULTS: u32 = 100;
/// Combining accents, which belong to the letter before them.
const ACCENTS: RangeInclusive<char> = '\u{300}'..='\u{36f}';
const SEARCH: &str = include_str!("search.sql");

#[derive(Clone)]
pub struct Memories(Arc<Mutex<Connection>>);

impl Memories {
    pub fn open(path: &Path) -> Result<Self> {
        let db =
            connect(path).with_context(|| format!("cannot keep memories in {}", path.display()))?;
        Ok(Self(Arc::new(Mutex::new(db))))
    }

    /// Stores `memory` for `tenant`, and returns it with its id and timestamp.
    pub async fn add(&self, tenant: &Tenant, memory: AddMemory) -> Result<Value> {
        let tenant = tenant.clone();
        self.with(move |db| {
            let db = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let stored = insert(&db, &tenant, &memory)?;
            db.commit()?;
            Ok(stored)
        })
        .await
    }

    pub async fn search(&self, tenant: &Tenant, query: QueryMemories) -> Result<Vec<Value>> {
        let tenant = tenant.clone();
        self.with(move |db| search(db, &tenant, &query)).await
    }

    /// Runs `work` with the connection on a blocking thread, since SQLite blocks.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = tokio::time::timeout(PATIENCE, Arc::clone(&self.0).lock_owned());
        let mut db = turn
            .await
            .context("the memories are busy: try again shortly")?;
        tokio::task::spawn_blocking(move || work(&mut db)).await?
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let db = Connection::open(path)?;
    db.busy_timeout(PATIENCE)?;
    let sql = "SELECT user_version, (SELECT count(*) FROM sqlite_schema) FROM pragma_user_version";
    let (version, tables): (u32, u32) = db.query_row(sql, [], |row| row.try_into())?;
    ensure!(
        version == 1 || (version, tables) == (0, 0),
        "it is another program's, or a newer release's"
    );
    if version == 0 {
        #[cfg(unix)]
        std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        match db.pragma_update(None, "journal_mode", "WAL") {
            // Another process is making the same switch.
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {}
            switched => switched?,
        }
        db.execute_batch(concat!(
            "BEGIN IMMEDIATE;",
            include_str!("schema.sql"),
            "COMMIT;"
        ))?;
    }
    Ok(db)
}

/// Stores and indexes one memory. Each tenant has a range of row ids, called a shelf, so that a
/// search reads only the tenant's own part of the index.
fn insert(db: &Connection, tenant: &Tenant, memory: &AddMemory) -> Result<Value> {
    let mut stored = json!(memory);
    ensure!(
        stored.to_string().len() <= LARGEST_MEMORY,
        "the memory is over {LARGEST_MEMORY} bytes: split it"
    );
    stored["id"] = json!(uuid::Uuid::new_v4().to_string());
    stored["timestamp"] = json!(format!("{:.3}", jiff::Timestamp::now()));
    stored["agentIdentity"] = json!(tenant.node_id());

    let user = tenant.user_id();
    let shelve = "INSERT INTO shelves (user_id) SELECT ?1 WHERE NOT EXISTS (SELECT 1 FROM shelves WHERE user_id IS ?1)";
    db.prepare_cached(shelve)?.execute([user])?;
    let store = "INSERT INTO memories (slot, user_id, data)
        SELECT coalesce((SELECT max(slot) + 1 FROM memories WHERE slot >= shelf << 32 AND slot < (shelf + 1) << 32),
                        shelf << 32), ?1, ?2
        FROM shelves WHERE user_id IS ?1";
    let slot = db
        .prepare_cached(store)?
        .insert((user, stored.to_string()))?;
    let text = [&*memory.prompt, &memory.thought, &memory.response].join("\n");
    db.prepare_cached("INSERT INTO words (rowid, text) VALUES (?, ?)")?
        .execute((slot, text))?;
    Ok(stored)
}

fn search(db: &Connection, tenant: &Tenant, query: &QueryMemories) -> Result<Vec<Value>> {
    let limit = query.n_results.unwrap_or(10);
    ensure!(
        (1..=MOST_RESULTS).contains(&limit),
        "nResults is out of range: give 1 to {MOST_RESULTS}"
    );
    let parameters = named_params! {
        ":words": json!(quoted_words(&query.query)?).to_string(),
        ":shelves": visible_shelves(db, tenant)?,
        ":user": tenant.user_id(),
        ":session": query.session_id,
        ":limit": limit,
        ":offset": query.offset.unwrap_or(0),
    };
    db.prepare_cached(SEARCH)?
        .query_and_then(parameters, |row| {
            let mut memory: Value = serde_json::from_str(&row.get::<_, String>(0)?)?;
            memory["relevanceScore"] = row.get::<_, f64>(1)?.into();
            Ok(memory)
        })?
        .collect()
}

/// Returns, as a JSON array, the tenant's own shelf and the shelf without an owner. In
/// single-tenant mode it returns all shelves.
fn visible_shelves(db: &Connection, tenant: &Tenant) -> rusqlite::Result<String> {
    let all = "SELECT json_group_array(shelf) FROM shelves";
    match tenant.user_id() {
        Some(user) => db.query_row(
            &format!("{all} WHERE user_id = ? OR user_id IS NULL"),
            [user],
            |row| row.get(0),
        ),
        None => db.query_row(all, [], |row| row.get(0)),
    }
}

/// Splits `query` into words, and quotes each so that FTS5 takes even `OR` and `NEAR` for text.
///
/// It splits at punctuation, as the index does. Otherwise one "word" could be a phrase of any
/// length.
fn quoted_words(query: &str) -> Result<BTreeSet<String>> {
    ensure!(
        query.len() <= LONGEST_QUERY,
        "the query is over {LONGEST_QUERY} bytes: shorten it"
    );
    let words = query.split(|char: char| !char.is_alphanumeric() && !ACCENTS.contains(&char));
    let words: BTreeSet<String> = words
        .filter(|word| !word.is_empty())
        .map(|word| format!("\"{word}\""))
        .collect();
    ensure!(
        words.len() <= MOST_WORDS,
        "the query has over {MOST_WORDS} words: keep the telling ones"
    );
    Ok(words)
}
