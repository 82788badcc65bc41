//! What only an operator may see and do. None of it takes a caller, so none of it belongs behind a tool.

use std::path::Path;

use rusqlite::{Connection, MAIN_DB};
use serde::Serialize;
use serde_json::json;

use super::error::InternalResult;
use super::rows::{self, IDENTITY};
use super::schema::{self, SchemaState};
use super::user_pins::forget_provider_account;
use super::{Error, Grant, Graph, Scope, recipient};
use crate::base::status::Finding;
use crate::store::sqlite::{self, Access};

/// An identity in the graph.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct IdentityNode {
    /// The node's id, in the form `@<user id>`.
    pub node_id: String,
    /// A name to show to people.
    pub display_name: Option<String>,
    /// The kind of account, such as `agent` or `human`.
    pub account_type: Option<String>,
    /// The GitHub login that the seed gave.
    pub github_login: Option<String>,
    /// The model family that the seed gave.
    pub model_family: Option<String>,
    /// Whether the node was created by a caller's first request, and not by a seed.
    pub auto_provisioned: bool,
    /// The kind of credential on the request that created the node.
    pub auth_source: Option<String>,
    /// The accounts that may use the node. Until there is a pin, the first caller with its user id
    /// may.
    pub pins: Vec<Pin>,
    /// The permissions that it holds.
    pub grants: Vec<Grant>,
}

/// The account at one issuer that a user id belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pin {
    /// The account's issuer, as [`Identity::issuer`](crate::Identity::issuer) gives it.
    pub issuer: String,
    /// The account's subject, as [`Identity::subject`](crate::Identity::subject) gives it.
    pub subject: String,
}

impl Graph {
    /// Lists every identity, in the order of their ids.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unavailable`] if the file is busy or failing.
    pub async fn identities(&self) -> Result<Vec<IdentityNode>, Error> {
        self.store
            .read(|db| {
                identity_ids(db)?
                    .into_iter()
                    .map(|id| describe(db, id))
                    .collect()
            })
            .await
    }

    /// Hands a user id, with all that is filed under it, to the next account that signs in with it.
    /// Returns the pins that it had.
    ///
    /// Other processes go on admitting the old account until they restart. If you use
    /// [`UserPins`](crate::UserPins), call its `unpin` instead, which also frees the node and needs
    /// no restart.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Invalid`] if `login` is ill-formed, with [`Error::UnknownIdentity`] if
    /// it has no node, and with [`Error::Unavailable`] if the file is busy or failing.
    pub async fn unpin(&self, login: &str) -> Result<Vec<Pin>, Error> {
        let id = recipient::of_login(login)?;
        let removed = self.store.write(move |db| {
            let pins = pins(db, &id)?;
            if pins.is_empty() {
                rows::require_identity(db, &id)?;
            }
            db.execute("DELETE FROM SeatgatePins WHERE node_id = ?", [&id])?;
            forget_provider_account(db, &id)?;
            Ok(pins)
        });
        let pins = removed.await?;
        self.bindings.forget();
        Ok(pins)
    }

    /// Checks the file at `path` without changing it, and says what to fix. This blocks.
    pub fn diagnose(path: impl AsRef<Path>) -> Vec<Finding> {
        let path = path.as_ref();
        let name = path.display();
        if path.try_exists().is_ok_and(|exists| !exists) {
            return vec![Finding::pass(
                "graph",
                format!("{name} will be created at the first start"),
            )];
        }
        let finding = examine(path).unwrap_or_else(|fault| {
            Finding::fail(
                "graph",
                Error::from(fault).to_string(),
                "correct the graph's path, or restore the file",
            )
        });
        vec![finding]
    }
}

/// Lists the pins on the node `id`.
pub(super) fn pins(db: &Connection, id: &str) -> InternalResult<Vec<Pin>> {
    // A graph that Memory Core made lacks this table until Seatgate opens it for writing.
    if !schema::has_table(db, "SeatgatePins")? {
        return Ok(Vec::new());
    }
    db.prepare_cached("SELECT issuer, subject FROM SeatgatePins WHERE node_id = ? ORDER BY issuer")?
        .query_and_then([id], |row| {
            Ok(Pin {
                issuer: row.get(0)?,
                subject: row.get(1)?,
            })
        })?
        .collect()
}

fn identity_ids(db: &Connection) -> InternalResult<Vec<String>> {
    // `A` follows `@`, so this reads only the ids that begin with one.
    let sql = "SELECT id FROM Nodes WHERE id >= '@' AND id < 'A'
               AND CASE WHEN json_valid(data) THEN data ->> '$.label' END = ? ORDER BY id";
    db.prepare(sql)?
        .query_and_then([IDENTITY], |row| Ok(row.get(0)?))?
        .collect()
}

fn describe(db: &Connection, id: String) -> InternalResult<IdentityNode> {
    let property = |name| rows::property(db, &id, name);
    let mut held = db.prepare_cached(
        "SELECT source, target, type FROM Edges
         WHERE source = ? AND type IN (SELECT value FROM json_each(?)) ORDER BY type, target",
    )?;
    let grants = held.query_and_then([&id, &json!(Scope::ALL).to_string()], Grant::from_row)?;
    Ok(IdentityNode {
        display_name: property("displayName")?.or(property("name")?),
        account_type: property("accountType")?,
        github_login: property("githubLogin")?,
        model_family: property("modelFamily")?,
        auto_provisioned: property("autoProvisioned")?.as_deref() == Some("1"),
        auth_source: property("authSource")?,
        pins: pins(db, &id)?,
        grants: grants.collect::<InternalResult<_>>()?,
        node_id: id,
    })
}

/// Checks that the file is a graph, is not damaged, and can be written.
fn examine(path: &Path) -> InternalResult<Finding> {
    let name = path.display();
    let (db, content) = schema::connect_to_look(path)?;
    let damage: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if damage != "ok" {
        return Ok(Finding::fail(
            "graph",
            format!("{name} is damaged: {damage}"),
            "restore it from a backup",
        ));
    }
    // This connection reads nothing, so it does not open the write-ahead log or checkpoint it into the file.
    if sqlite::connect(path, Access::ReadWrite)?.is_readonly(MAIN_DB)? {
        let fix = "let this user write the file and its folder";
        return Ok(Finding::fail(
            "graph",
            format!("{name} cannot be written"),
            fix,
        ));
    }
    let count = if content == SchemaState::Nothing {
        0
    } else {
        identity_ids(&db)?.len()
    };
    Ok(Finding::pass(
        "graph",
        format!("{name} is sound; identities: {count}"),
    ))
}
