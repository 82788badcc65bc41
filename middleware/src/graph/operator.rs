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
    /// `@<user id>`.
    pub node_id: String,
    /// A name to show to people.
    pub display_name: Option<String>,
    /// Such as `agent` or `human`.
    pub account_type: Option<String>,
    /// As it was seeded.
    pub github_login: Option<String>,
    /// As it was seeded.
    pub model_family: Option<String>,
    /// Whether a first request made it, and not a seed.
    pub auto_provisioned: bool,
    /// The kind of credential on that request.
    pub auth_source: Option<String>,
    /// Who may use it. Until there is a pin, the first caller with its user id may.
    pub pins: Vec<Pin>,
    /// The permissions that it holds.
    pub grants: Vec<Grant>,
}

/// The account at one issuer that a user id belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pin {
    /// See [`Identity::issuer`](crate::Identity::issuer).
    pub issuer: String,
    /// See [`Identity::subject`](crate::Identity::subject).
    pub subject: String,
}

impl Graph {
    /// Every identity, in the order of their ids.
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

    /// Hands a user id, with all that is filed under it, to the next account that signs in with it. Returns
    /// the pins that it had. Other processes go on admitting the old account until they restart.
    /// With [`UserPins`](crate::UserPins), call its `unpin`, which frees both and needs no restart.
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
        removed.await.inspect(|_| self.bindings.forget())
    }

    /// Checks the file at `path` without changing it, and says what to fix. This blocks.
    pub fn diagnose(path: impl AsRef<Path>) -> Vec<Finding> {
        let (path, name) = (path.as_ref(), path.as_ref().display());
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

pub(super) fn pins(db: &Connection, id: &str) -> InternalResult<Vec<Pin>> {
    // A graph that is open read-only may be Memory Core's alone.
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
    // A connection that reads nothing opens no log, and so folds none into the file.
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
