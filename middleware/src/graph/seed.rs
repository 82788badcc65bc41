//! The identities and grants that an operator declares.

use std::collections::HashSet;
use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use super::error::InternalResult;
use super::recipient::{self, BROADCAST};
use super::rows::{self, IDENTITY, TRUST_TIER};
use super::schema::{self, SchemaState};
use super::{Error, Grant, permission};
use crate::base::clock;
use crate::store::sqlite::transact;

/// Identities to create and grants to give or take, read with serde from three optional lists:
///
/// ```toml
/// [[identity]]
/// login = "ada"              # optional: githubLogin, displayName, modelFamily, accountType
///
/// [[grant]]                  # and likewise [[revoke]]
/// grantee = "@ada"
/// granter = "role:reviewer"
/// scope = "CAN_READ_INBOX_OF"
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Seed {
    identity: Vec<Entry>,
    grant: Vec<Grant>,
    revoke: Vec<Grant>,
}

/// What seeding changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Seeded {
    /// The nodes that are new, or had only been provisioned and now have the seed's fields.
    pub seeded: Vec<String>,
    /// The nodes that were seeded before, and were left as they are.
    pub kept: Vec<String>,
    /// The grants that are new.
    pub granted: Vec<Grant>,
    /// The grants that were removed.
    pub revoked: Vec<Grant>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "login", deserialize_with = "node_of_login")]
    id: String,
    github_login: Option<String>,
    display_name: Option<String>,
    model_family: Option<String>,
    account_type: Option<String>,
}

impl Seed {
    /// Seeds the graph at `path` in one transaction, and creates the graph if there is none.
    /// Applying the same seed again changes nothing. This blocks.
    ///
    /// # Errors
    ///
    /// Fails, and changes nothing, if the seed contradicts itself, names an unknown identity or
    /// collides with a node that is not an identity, or if the file cannot be used.
    pub fn apply(&self, path: impl AsRef<Path>) -> Result<Seeded, Error> {
        let path = path.as_ref();
        let mut db = self.open_or_create(path)?;
        Ok(transact(&mut db, TransactionBehavior::Immediate, |db| {
            self.write(db)
        })?)
    }

    /// Connects to the graph at `path`. If there is none, it is created only for a seed that will succeed.
    fn open_or_create(&self, path: &Path) -> Result<Connection, Error> {
        if path.exists() {
            let (db, content) = schema::connect(path)?;
            if content != SchemaState::Nothing {
                return Ok(db);
            }
        }
        // The seed is tried in memory first, because a new file cannot be removed once another process has opened it.
        self.write(&schema::empty_in_memory()?)?;
        schema::create(path)
    }

    /// Writes the identities, then the grants, and then the revocations.
    fn write(&self, db: &Connection) -> InternalResult<Seeded> {
        let mut report = Seeded::default();
        let mut listed = HashSet::new();
        for entry in &self.identity {
            if !listed.insert(&entry.id) {
                let message = format!("{} is listed twice: keep one entry", entry.id);
                return Err(Error::Invalid(message).into());
            }
            if entry.apply(db)? {
                report.seeded.push(entry.id.clone());
            } else {
                report.kept.push(entry.id.clone());
            }
        }
        let mut revokes = Vec::new();
        for grant in &self.revoke {
            revokes.push(normalized(grant)?);
        }
        for grant in &self.grant {
            let grant = normalized(grant)?;
            if revokes.contains(&grant) {
                let Grant {
                    grantee,
                    granter,
                    scope,
                } = grant;
                let message = format!(
                    "{grantee} {scope} {granter} is both granted and revoked: keep one entry"
                );
                return Err(Error::Invalid(message).into());
            }
            rows::require_identity(db, &grant.grantee)?;
            recipient::ensure(db, &grant.granter)?;
            let edge = grant.scope.edge(&grant.grantee, &grant.granter);
            if edge.add(db, None, json!({}))? {
                report.granted.push(grant);
            }
        }
        for grant in revokes {
            if permission::revoke(db, grant.scope.edge(&grant.grantee, &grant.granter))? {
                report.revoked.push(grant);
            } else if rows::label(db, &grant.granter)?.is_none() {
                return Err(Error::UnknownIdentity(grant.granter).into());
            }
        }
        Ok(report)
    }
}

impl Entry {
    /// Creates the node, or fills in one that was only provisioned. Returns false if it was seeded
    /// before.
    fn apply(&self, db: &Connection) -> InternalResult<bool> {
        let id = &self.id;
        match rows::label(db, id)?.as_deref() {
            None => {
                let mut properties = self.properties();
                properties["trustTier"] = json!(TRUST_TIER);
                properties["createdAt"] = json!(clock::timestamp());
                rows::add_node(db, id, IDENTITY, None, properties)?;
            }
            Some(IDENTITY)
                if rows::property(db, id, "autoProvisioned")?.as_deref() == Some("1") =>
            {
                let mut properties = self.properties();
                properties["autoProvisioned"] = Value::Null;
                rows::patch_node(db, id, properties)?;
            }
            Some(IDENTITY) => return Ok(false),
            Some(label) => {
                let message =
                    format!("{id} is a node with the label {label:?}: choose another login");
                return Err(Error::Collision(message).into());
            }
        }
        Ok(true)
    }

    fn properties(&self) -> Value {
        json!({
            "name": self.display_name.as_deref().unwrap_or(&self.id[1..]),
            "githubLogin": self.github_login,
            "displayName": self.display_name,
            "modelFamily": self.model_family,
            "accountType": self.account_type.as_deref().unwrap_or("agent"),
        })
    }
}

/// Turns the names in a grant into node ids, and refuses a grant on the broadcast address.
fn normalized(grant: &Grant) -> Result<Grant, Error> {
    let grantee = recipient::parse(&grant.grantee)?;
    let granter = recipient::parse(&grant.granter)?;
    if granter == BROADCAST {
        return Err(Error::Invalid(format!(
            "everyone reads and sends to {BROADCAST}: name another granter"
        )));
    }
    Ok(Grant {
        grantee,
        granter,
        scope: grant.scope,
    })
}

fn node_of_login<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    recipient::of_login(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
