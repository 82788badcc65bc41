//! The graph as a store of user pins, and the pins on its nodes as they bear on those.

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use rusqlite::{Connection, Params};
use serde_json::json;

use super::error::InternalResult;
use super::{Error, Graph, rows, schema};
use crate::identity::pins::store::{NodePins, PinError, Store, StoreFuture, Swap};
use crate::identity::pins::{Holder, UserPins, sql};

struct Table(Arc<super::Store>);

impl UserPins {
    /// Keeps pins in the graph's file, and [honours](Self::honouring) the pins on its nodes.
    pub fn in_graph(graph: &Graph) -> Self {
        let pins = Self::new(Table(Arc::clone(&graph.store))).honouring(graph);
        if graph.store.is_read_only() {
            pins.read_only()
        } else {
            pins
        }
    }

    /// Counts the pins on the nodes of `graph` as earlier than any in this store, and frees them with its own.
    pub fn honouring(self, graph: &Graph) -> Self {
        self.with_nodes(graph.clone())
    }
}

impl Store for Table {
    fn place(&self) -> String {
        "the identity graph".to_owned()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<String>>> {
        self.0
            .read(move |db| Ok(sql::read(db, &keys)?))
            .map_err(failed)
            .boxed()
    }

    fn read_all(&self) -> StoreFuture<'_, Vec<(String, String)>> {
        self.0
            .read(|db| Ok(sql::read_all(db)?))
            .map_err(failed)
            .boxed()
    }

    fn swap(&self, swaps: Vec<Swap>) -> StoreFuture<'_, bool> {
        self.0
            .write(move |db| Ok(sql::swap(db, &swaps)?))
            .map_err(failed)
            .boxed()
    }
}

impl NodePins for Graph {
    fn around(&self, claimant: Holder, ids: [String; 2]) -> StoreFuture<'_, Vec<Holder>> {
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

    fn all(&self) -> StoreFuture<'_, Vec<Holder>> {
        self.store
            .read(|db| select(db, "true", []))
            .map_err(failed)
            .boxed()
    }

    fn release(&self, pins: Vec<Holder>) -> StoreFuture<'_, ()> {
        let released = self.store.write(move |db| {
            for Holder { name, issuer, .. } in pins {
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

/// It would go on standing in for a pin.
pub(super) fn forget_provider_account(db: &Connection, id: &str) -> InternalResult<()> {
    if rows::is_identity(db, id)? && rows::property(db, id, "providerUserId")?.is_some() {
        rows::patch_node(db, id, json!({"providerUserId": null}))?;
    }
    Ok(())
}

fn select(db: &Connection, condition: &str, values: impl Params) -> InternalResult<Vec<Holder>> {
    if !schema::has_table(db, "SeatgatePins")? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT substr(node_id, 2), issuer, subject FROM SeatgatePins WHERE {condition} ORDER BY 1"
    );
    db.prepare_cached(&sql)?
        .query_and_then(values, |row| {
            Ok(Holder {
                name: row.get(0)?,
                issuer: row.get(1)?,
                subject: row.get(2)?,
            })
        })?
        .collect()
}

/// A node from Memory Core's own GitLab login has no pin, but it has the account's lasting id.
fn provider_account(db: &Connection, id: &str, claimant: Holder) -> InternalResult<Option<Holder>> {
    let Some((base, _)) = claimant
        .subject
        .rsplit_once('#')
        .filter(|(base, _)| *base == claimant.issuer)
    else {
        return Ok(None);
    };
    let is_same_host = |url: String| url.trim_end_matches('/') == base.trim_end_matches('/');
    if !rows::is_identity(db, id)?
        || !rows::property(db, id, "providerBaseUrl")?.is_some_and(is_same_host)
    {
        return Ok(None);
    }
    let subject =
        rows::property(db, id, "providerUserId")?.map(|account| format!("{base}#{account}"));
    Ok(subject.map(|subject| Holder {
        subject,
        ..claimant
    }))
}

fn failed(error: Error) -> PinError {
    PinError::Unavailable(error.to_string())
}
