//! Nodes and edges as Memory Core stores them.

use rusqlite::{Connection, OptionalExtension};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Error;
use super::error::{InternalResult, excerpt};

pub(super) const IDENTITY: &str = "AgentIdentity";
/// Memory Core's tier for an account that a trusted party vouches for.
pub(super) const TRUST_TIER: &str = "internal-authored";

/// Returns the label of the node `id`, or `None` if there is no such node. The label is empty if
/// the JSON has none or is damaged.
pub(super) fn label(db: &Connection, id: &str) -> InternalResult<Option<String>> {
    let sql =
        "SELECT coalesce(CASE WHEN json_valid(data) THEN CAST(data ->> '$.label' AS TEXT) END, '')
               FROM Nodes WHERE id = ?";
    Ok(db
        .prepare_cached(sql)?
        .query_row([id], |row| row.get(0))
        .optional()?)
}

/// Returns one property of the node `id` as text. A JSON `true` reads as `1`.
pub(super) fn property(db: &Connection, id: &str, name: &str) -> InternalResult<Option<String>> {
    let sql = "SELECT CAST(data ->> ('$.properties.' || ?2) AS TEXT) FROM Nodes WHERE id = ?1";
    Ok(db
        .prepare_cached(sql)?
        .query_row([id, name], |row| row.get(0))
        .optional()?
        .flatten())
}

/// Whether `id` is an identity: it begins with `@`, and its node has the identity label.
pub(super) fn is_identity(db: &Connection, id: &str) -> InternalResult<bool> {
    Ok(id.starts_with('@') && label(db, id)?.as_deref() == Some(IDENTITY))
}

pub(super) fn require_identity(db: &Connection, id: &str) -> InternalResult<()> {
    if is_identity(db, id)? {
        Ok(())
    } else {
        Err(Error::UnknownIdentity(excerpt(id)).into())
    }
}

/// Adds a node. One without an `owner` is visible to all.
pub(super) fn add_node(
    db: &Connection,
    id: &str,
    label: &str,
    owner: Option<&str>,
    mut properties: Value,
) -> InternalResult<()> {
    properties["userId"] = json!(owner);
    let data = json!({"id": id, "label": label, "properties": properties});
    let sql = "INSERT INTO Nodes (id, user_id, data) VALUES (?, ?, ?)";
    db.prepare_cached(sql)?
        .execute((id, owner, data.to_string()))?;
    Ok(())
}

/// Merges `properties` into the node's. A null removes one.
pub(super) fn patch_node(db: &Connection, id: &str, properties: Value) -> InternalResult<()> {
    let patch = json!({"properties": properties}).to_string();
    db.prepare_cached("UPDATE Nodes SET data = json_patch(data, ?) WHERE id = ?")?
        .execute([&patch, id])?;
    Ok(())
}

/// An edge, identified by its two ends and its type.
#[derive(Clone, Copy)]
pub(super) struct Edge<'a> {
    pub source: &'a str,
    pub kind: &'a str,
    pub target: &'a str,
}

impl Edge<'_> {
    pub fn exists(self, db: &Connection) -> InternalResult<bool> {
        let sql = "SELECT 1 FROM Edges WHERE source = ? AND type = ? AND target = ?";
        Ok(db
            .prepare_cached(sql)?
            .exists([self.source, self.kind, self.target])?)
    }

    /// Adds the edge unless it exists, and returns whether it did.
    pub fn add(
        self,
        db: &Connection,
        owner: Option<&str>,
        mut properties: Value,
    ) -> InternalResult<bool> {
        if self.exists(db)? {
            return Ok(false);
        }
        let Self {
            source,
            kind,
            target,
        } = self;
        let id = Uuid::new_v4().to_string();
        properties["weight"] = json!(1);
        properties["userId"] = json!(owner);
        let data = json!({"id": id, "source": source, "target": target, "type": kind, "properties": properties});
        let sql =
            "INSERT INTO Edges (id, user_id, source, target, type, data) VALUES (?, ?, ?, ?, ?, ?)";
        db.prepare_cached(sql)?
            .execute((&id, owner, source, target, kind, data.to_string()))?;
        Ok(true)
    }

    /// Removes the edge, and returns whether it existed.
    pub fn remove(self, db: &Connection) -> InternalResult<bool> {
        let sql = "DELETE FROM Edges WHERE source = ? AND type = ? AND target = ?";
        let removed = db
            .prepare_cached(sql)?
            .execute([self.source, self.kind, self.target])?;
        Ok(removed > 0)
    }
}
