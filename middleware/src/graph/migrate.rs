//! Merging aliases into canonical identities, and purging leftovers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use super::error::InternalResult;
use super::recipient::{self, BROADCAST};
use super::rows::{self, Edge};
use super::schema::{self, SchemaState};
use super::{Error, Scope};
use crate::store::sqlite::transact;

/// Aliases to merge and nodes to purge. It works on a file, and adds nothing of Seatgate's to it.
#[derive(Clone, Debug, Default)]
pub struct Migration {
    aliases: BTreeMap<String, String>,
    purges: BTreeSet<String>,
}

/// One line of a migration's plan. `Display` describes it.
#[derive(Clone, Debug)]
pub struct Change(Step);

#[derive(Clone, Debug)]
enum Step {
    Rewrite {
        edge: EdgeRow,
        source: String,
        target: String,
    },
    DropDuplicate(EdgeRow),
    DropPurged(EdgeRow),
    Delete(String),
    Skip(String),
}

#[derive(Clone, Debug)]
struct EdgeRow {
    id: String,
    source: String,
    kind: String,
    target: String,
}

impl Migration {
    /// Adds a merge, which moves every edge of `old` to `canonical` and deletes `old`.
    ///
    /// # Errors
    ///
    /// Fails if a name is ill-formed or is the broadcast address, or if the merge contradicts an
    /// earlier merge or purge.
    pub fn alias(mut self, old: &str, canonical: &str) -> Result<Self, Error> {
        let old = movable(old)?;
        let canonical = movable(canonical)?;
        if let Some(other) = self.aliases.insert(old.clone(), canonical.clone())
            && other != canonical
        {
            return Err(Error::Invalid(format!(
                "{old} is an alias of two identities: keep one"
            )));
        }
        self.checked()
    }

    /// Adds a purge, which deletes the node `id` with its edges.
    ///
    /// # Errors
    ///
    /// Fails if `id` is ill-formed, is the broadcast address, or is part of a merge.
    pub fn purge(mut self, id: &str) -> Result<Self, Error> {
        self.purges.insert(movable(id)?);
        self.checked()
    }

    /// Lists what [`apply`](Self::apply) would do to the graph at `path`, and changes nothing. This
    /// blocks.
    ///
    /// # Errors
    ///
    /// Fails if there is no graph at `path`, or if it cannot be read.
    pub fn plan(&self, path: impl AsRef<Path>) -> Result<Vec<Change>, Error> {
        let mut db = existing(path.as_ref(), schema::connect_to_look)?;
        Ok(transact(&mut db, TransactionBehavior::Deferred, |db| {
            self.changes(db)
        })?)
    }

    /// Makes the changes to the graph at `path` in one transaction, and returns them. Servers that
    /// have the graph open need a restart afterwards. This blocks.
    ///
    /// # Errors
    ///
    /// Fails if there is no graph at `path`, or if it cannot be written.
    pub fn apply(&self, path: impl AsRef<Path>) -> Result<Vec<Change>, Error> {
        let mut db = existing(path.as_ref(), schema::connect)?;
        Ok(transact(&mut db, TransactionBehavior::Immediate, |db| {
            let changes = self.changes(db)?;
            for Change(step) in &changes {
                step.apply(db)?;
            }
            InternalResult::Ok(changes)
        })?)
    }

    /// Fails unless each node is only one of alias, canonical identity and purged node. Then the
    /// order of the steps cannot matter.
    fn checked(self) -> Result<Self, Error> {
        for (old, canonical) in &self.aliases {
            if self.aliases.contains_key(canonical) {
                let fix = "point each alias straight at the identity that stays";
                return Err(Error::Invalid(format!(
                    "{canonical} is both an alias and canonical: {fix}"
                )));
            }
            if let Some(id) = [old, canonical]
                .into_iter()
                .find(|id| self.purges.contains(*id))
            {
                return Err(Error::Invalid(format!(
                    "{id} is both merged and purged: choose one"
                )));
            }
        }
        Ok(self)
    }

    /// Works out the steps: first the skipped nodes, then the edges, and last the deletions of nodes.
    fn changes(&self, db: &Connection) -> InternalResult<Vec<Change>> {
        let mut steps = Vec::new();
        // Each node that is deleted, and the node that gets its edges. A purged node has none.
        let mut heirs: BTreeMap<&str, Option<&str>> = BTreeMap::new();
        let merges = self
            .aliases
            .iter()
            .map(|(old, canonical)| (old, Some(canonical.as_str())));
        let purges = self.purges.iter().map(|id| (id, None));
        for (id, heir) in merges.chain(purges) {
            if let Some(why) = obstacle(db, id, heir)? {
                steps.push(Step::Skip(format!("{id}: {why}")));
            } else {
                heirs.insert(id, heir);
            }
        }

        // Where an edge's end is after the migration. `None` if its node is purged.
        let new_end = |id: &str| match heirs.get(id) {
            Some(heir) => heir.map(str::to_owned),
            None => Some(id.to_owned()),
        };
        let mut visited = HashSet::new();
        let mut rewritten = HashSet::new();
        for id in heirs.keys() {
            for edge in edges_of(db, id)? {
                if !visited.insert(edge.id.clone()) {
                    continue;
                }
                let (Some(source), Some(target)) = (new_end(&edge.source), new_end(&edge.target))
                else {
                    steps.push(Step::DropPurged(edge));
                    continue;
                };
                let moved = Edge {
                    source: &source,
                    kind: &edge.kind,
                    target: &target,
                };
                let key = [source.clone(), edge.kind.clone(), target.clone()];
                if moved.exists(db)? || !rewritten.insert(key) {
                    steps.push(Step::DropDuplicate(edge));
                } else {
                    steps.push(Step::Rewrite {
                        edge,
                        source,
                        target,
                    });
                }
            }
        }
        for id in heirs.keys() {
            steps.push(Step::Delete((*id).to_owned()));
        }
        Ok(steps.into_iter().map(Change).collect())
    }
}

impl Change {
    /// Returns whether this line changes nothing, and only reports that a node was skipped.
    pub fn is_skip(&self) -> bool {
        matches!(self.0, Step::Skip(_))
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |edge: &EdgeRow| format!("{} {} {}", edge.source, edge.kind, edge.target);
        let text = match &self.0 {
            Step::Rewrite {
                edge,
                source,
                target,
            } => {
                format!(
                    "rewrite edge {} as {source} {} {target}",
                    line(edge),
                    edge.kind
                )
            }
            Step::DropDuplicate(edge) => format!("drop duplicate edge {}", line(edge)),
            Step::DropPurged(edge) => format!("drop edge {} with its purged node", line(edge)),
            Step::Delete(id) => format!("delete node {id}"),
            Step::Skip(why) => format!("skip {why}"),
        };
        // The text is escaped, because callers choose some ids and it goes to a terminal.
        write!(f, "{}", text.escape_debug())
    }
}

impl Step {
    fn apply(&self, db: &Connection) -> InternalResult<()> {
        match self {
            Self::Rewrite {
                edge,
                source,
                target,
            } => edge.rewrite(db, source, target)?,
            Self::DropDuplicate(edge) | Self::DropPurged(edge) => {
                db.prepare_cached("DELETE FROM Edges WHERE id = ?")?
                    .execute([&edge.id])?;
            }
            Self::Delete(id) => {
                db.execute("DELETE FROM Nodes WHERE id = ?", [id])?;
            }
            Self::Skip(_) => {}
        }
        Ok(())
    }
}

impl EdgeRow {
    /// Moves this edge to new ends, and updates the other places that name its old target.
    fn rewrite(&self, db: &Connection, source: &str, target: &str) -> InternalResult<()> {
        let ends =
            "UPDATE Edges SET source = ?2, target = ?3, data = json_set(data, '$.source', ?2, '$.target', ?3)
                    WHERE id = ?1";
        db.prepare_cached(ends)?
            .execute([&self.id, source, target])?;
        if target == self.target {
            return Ok(());
        }
        // A message repeats its parties in its own JSON, and a grant is filed under its granter's user id.
        match self.kind.as_str() {
            "SENT_BY" => rows::patch_node(db, source, serde_json::json!({"from": target}))?,
            "SENT_TO" => rows::patch_node(db, source, serde_json::json!({"to": target}))?,
            kind if kind.parse::<Scope>().is_ok() => {
                let owner = "UPDATE Edges SET user_id = ?2, data = json_set(data, '$.properties.userId', ?2)
                             WHERE id = ?1 AND user_id IS NOT NULL";
                db.prepare_cached(owner)?
                    .execute((&self.id, target.strip_prefix('@')))?;
            }
            _ => {}
        }
        Ok(())
    }
}

/// Says why the node `id` cannot be merged into `heir`, or purged if there is no heir. Returns `None` if it can.
fn obstacle(db: &Connection, id: &str, heir: Option<&str>) -> InternalResult<Option<String>> {
    if let Some(heir) = heir {
        if rows::label(db, heir)?.is_none() {
            return Ok(Some(format!(
                "the canonical node {heir} is missing, so seed it first"
            )));
        }
        if !rows::is_identity(db, heir)? && recipient::shared_label(heir).is_none() {
            return Ok(Some(format!(
                "the canonical node {heir} is not an identity"
            )));
        }
    }
    if rows::label(db, id)?.is_none() {
        return Ok(Some("there is no such node".to_owned()));
    }
    Ok(None)
}

/// Lists the edges into and out of the node `id`, oldest first.
fn edges_of(db: &Connection, id: &str) -> InternalResult<Vec<EdgeRow>> {
    db.prepare_cached(
        "SELECT id, source, type, target FROM Edges WHERE source = ?1 OR target = ?1 ORDER BY +rowid",
    )?
    .query_and_then([id], |row| {
        Ok(EdgeRow { id: row.get(0)?, source: row.get(1)?, kind: row.get(2)?, target: row.get(3)? })
    })?
    .collect()
}

/// Returns the node id for `name`, and refuses the broadcast node. Merging an inbox into that node
/// would publish it, and deleting that node would lose every broadcast.
fn movable(name: &str) -> Result<String, Error> {
    let name = name.trim();
    // `@@name` is how a leftover node may really be spelled, so it is taken as it is.
    let id = if name.starts_with("@@") {
        name.to_owned()
    } else {
        recipient::parse(name)?
    };
    if id == BROADCAST {
        return Err(Error::Invalid(format!(
            "{BROADCAST} cannot be merged or purged: leave it out"
        )));
    }
    Ok(id)
}

/// Connects to the graph at `path` by `connect`. Fails if the file is missing or empty.
fn existing(
    path: &Path,
    connect: fn(&Path) -> Result<(Connection, SchemaState), Error>,
) -> Result<Connection, Error> {
    if path.exists() {
        let (db, content) = connect(path)?;
        if content != SchemaState::Nothing {
            return Ok(db);
        }
    }
    Err(Error::File(format!(
        "there is no identity graph at {}: check the path",
        path.display()
    )))
}
