//! The identity graph as a store of user pins, and the pins on its nodes.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use rusqlite::{Connection, Params};
use serde_json::json;

use super::error::InternalResult;
use super::store::Database;
use super::{Error, Graph, rows, schema};
use crate::identity::pins::{NamePin, NodePins, SQL_TABLE, STAMP_KEY, UserPins};
use crate::store::backend::{Backend, Outcome, Page, StoreFuture, Swap};
use crate::store::sqlite::rows as key_values;
use crate::store::table::Table;
use crate::store::{ErrorKind, StoreError};

/// The backend for the table of user pins inside the graph's file.
struct PinsInGraph(Arc<Database>);

impl UserPins {
    /// Keeps pins in the graph's file, and [honours](Self::honouring) the pins on its nodes.
    pub fn in_graph(graph: &Graph) -> Self {
        let table = Table::new(PinsInGraph(Arc::clone(&graph.store)), STAMP_KEY);
        let pins = Self::new(table).honouring(graph);
        if graph.store.is_read_only() {
            pins.read_only()
        } else {
            pins
        }
    }

    /// Counts the pins on the nodes of `graph` as earlier than any in this store. Freeing a name frees it there too.
    pub fn honouring(self, graph: &Graph) -> Self {
        self.with_nodes(graph.clone())
    }
}

impl Backend for PinsInGraph {
    fn place(&self) -> String {
        "the identity graph".to_owned()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>> {
        self.0
            .read(move |db| Ok(key_values::read(db, SQL_TABLE, &keys)?))
            .map_err(failed)
            .boxed()
    }

    fn scan(&self, prefix: String, cursor: Option<String>) -> StoreFuture<'_, Page> {
        self.0
            .read(move |db| Ok(key_values::scan(db, SQL_TABLE, &prefix, cursor.as_deref())?))
            .map_err(failed)
            .boxed()
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, Outcome> {
        self.0
            .write(move |db| Ok(key_values::swap(db, SQL_TABLE, &swaps)?))
            .map_err(failed)
            .boxed()
    }
}

impl NodePins for Graph {
    fn related_to(&self, claimant: NamePin, ids: [String; 2]) -> StoreFuture<'_, Vec<NamePin>> {
        let found = self.store.read(move |db| {
            let [name, mapped] = ids.map(|id| format!("@{id}"));
            let condition = "node_id COLLATE NOCASE IN (?, ?) OR (issuer = ? AND subject = ?)";
            let mut pins = select(
                db,
                condition,
                [&name, &mapped, &claimant.issuer, &claimant.subject],
            )?;
            if !pins
                .iter()
                .any(|pin| pin.name == claimant.name && pin.issuer == claimant.issuer)
            {
                pins.extend(provider_account(db, &name, claimant)?);
            }
            Ok(pins)
        });
        found.map_err(failed).boxed()
    }

    fn all(&self) -> StoreFuture<'_, Vec<NamePin>> {
        self.store
            .read(|db| select(db, "true", []))
            .map_err(failed)
            .boxed()
    }

    fn release(&self, pins: Vec<NamePin>) -> StoreFuture<'_, ()> {
        let released = self.store.write(move |db| {
            for NamePin { name, issuer, .. } in pins {
                let id = format!("@{name}");
                db.execute(
                    "DELETE FROM SeatgatePins WHERE node_id = ? AND issuer = ?",
                    [&id, &issuer],
                )?;
                forget_provider_account(db, &id)?;
            }
            Ok(())
        });
        released
            .inspect_ok(|()| self.bindings.forget())
            .map_err(failed)
            .boxed()
    }
}

/// Removes the provider's account id from a node, because [`provider_account`] would go on treating it as a pin.
pub(super) fn forget_provider_account(db: &Connection, id: &str) -> InternalResult<()> {
    if rows::is_identity(db, id)? && rows::property(db, id, "providerUserId")?.is_some() {
        rows::patch_node(db, id, json!({"providerUserId": null}))?;
    }
    Ok(())
}

/// Reads the pins on nodes that meet the SQL `condition`.
fn select(db: &Connection, condition: &str, values: impl Params) -> InternalResult<Vec<NamePin>> {
    if !schema::has_table(db, "SeatgatePins")? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT substr(node_id, 2), issuer, subject FROM SeatgatePins WHERE {condition} ORDER BY 1"
    );
    db.prepare_cached(&sql)?
        .query_and_then(values, |row| {
            Ok(NamePin {
                name: row.get(0)?,
                issuer: row.get(1)?,
                subject: row.get(2)?,
            })
        })?
        .collect()
}

/// Makes a pin from the node `id`, if Memory Core's own GitLab login created it at the claimant's issuer. Such a node
/// has no pin, but it has the account's lasting id.
fn provider_account(
    db: &Connection,
    id: &str,
    claimant: NamePin,
) -> InternalResult<Option<NamePin>> {
    // A GitLab subject is the instance's URL, `#`, and the account's id.
    let base = match claimant.subject.rsplit_once('#') {
        Some((base, _)) if base == claimant.issuer => base,
        _ => return Ok(None),
    };
    let is_same_host = |url: String| url.trim_end_matches('/') == base.trim_end_matches('/');
    if !rows::is_identity(db, id)?
        || !rows::property(db, id, "providerBaseUrl")?.is_some_and(is_same_host)
    {
        return Ok(None);
    }
    let subject =
        rows::property(db, id, "providerUserId")?.map(|account| format!("{base}#{account}"));
    Ok(subject.map(|subject| NamePin {
        subject,
        ..claimant
    }))
}

fn failed(error: Error) -> StoreError {
    StoreError::new(ErrorKind::Unavailable, error.to_string()).caused_by(error)
}
