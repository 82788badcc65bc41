//! What one tenant allows another: an edge from the grantee to the granter, whose type is the scope.

use std::fmt;
use std::str::FromStr;

use rusqlite::Connection;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;

use super::error::{InternalResult, excerpt};
use super::rows::{self, Edge};
use super::{Error, Graph, Page, Paged, Tenant, recipient};

/// What a grant means for the grantee. As text it is Memory Core's name, such as `CAN_REPLY_TO`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// The grantee may read the granter's inbox.
    CanReadInboxOf,
    /// The grantee may send the granter direct messages.
    CanReplyTo,
    /// The grantee may not send the granter direct messages, whatever else holds.
    BlockedBy,
    /// This scope is stored for Memory Core, and allows nothing in Seatgate.
    CanReadMemoriesOf,
    /// This scope is stored for Memory Core, and allows nothing in Seatgate.
    CanReadSessionsOf,
}

/// One permission.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Grant {
    /// The node that holds the permission.
    pub grantee: String,
    /// The node whose inbox the permission is about.
    pub granter: String,
    /// What the permission allows or forbids.
    pub scope: Scope,
}

impl Graph {
    /// Gives the identity `to` this scope on the caller. Returns false if `to` had it already.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, with [`Error::Invalid`] or
    /// [`Error::UnknownIdentity`] if `to` names no identity, and with [`Error::Unavailable`] if the
    /// file is busy or failing.
    pub async fn grant(&self, caller: &Tenant, to: &str, scope: Scope) -> Result<bool, Error> {
        let me = caller.bound()?;
        let grantee = recipient::parse(to)?;
        self.store
            .write(move |db| {
                me.require(db)?;
                rows::require_identity(db, &grantee)?;
                scope
                    .edge(&grantee, me.node())
                    .add(db, Some(me.user()), json!({}))
            })
            .await
    }

    /// Takes this scope on the caller away from `to`. Returns whether `to` had it.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, with [`Error::Invalid`] or
    /// [`Error::UnknownIdentity`] if `to` names no identity, and with [`Error::Unavailable`] if the
    /// file is busy or failing.
    pub async fn revoke(&self, caller: &Tenant, to: &str, scope: Scope) -> Result<bool, Error> {
        let me = caller.bound()?;
        let grantee = recipient::parse(to)?;
        self.store
            .write(move |db| revoke(db, scope.edge(&grantee, me.node())))
            .await
    }

    /// Lists the grants that the caller holds or has given, oldest first.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, and with [`Error::Unavailable`] if
    /// the file is busy or failing.
    pub async fn permissions(&self, caller: &Tenant, page: Page) -> Result<Paged<Grant>, Error> {
        let me = caller.bound()?;
        self.store
            .read(move |db| {
                let mut grants = db.prepare_cached(GRANTS)?;
                let parameters = (me.node(), json!(Scope::ALL).to_string(), page.reach());
                page.cut(grants.query_and_then(parameters, Grant::from_row)?)
            })
            .await
    }
}

/// The SQL that lists the grants of the node `?1`. The `+` before `rowid` stops SQLite from reading
/// all of the node's mail edges in order to avoid a sort.
pub(super) const GRANTS: &str = "
    SELECT source, target, type, +rowid FROM Edges
    WHERE source = ?1 AND type IN (SELECT value FROM json_each(?2))
    UNION
    SELECT source, target, type, +rowid FROM Edges
    WHERE target = ?1 AND type IN (SELECT value FROM json_each(?2))
    ORDER BY 4 LIMIT ?3";

/// Removes a grant, and returns whether it existed. An unknown grantee is an error, so that a
/// mistyped name does not look like a grant that is gone.
pub(super) fn revoke(db: &Connection, edge: Edge<'_>) -> InternalResult<bool> {
    let existed = edge.remove(db)?;
    if !existed {
        rows::require_identity(db, edge.source)?;
    }
    Ok(existed)
}

impl Grant {
    pub(super) fn from_row(row: &rusqlite::Row<'_>) -> InternalResult<Self> {
        Ok(Self {
            grantee: row.get(0)?,
            granter: row.get(1)?,
            scope: row.get::<_, String>(2)?.parse()?,
        })
    }
}

impl Scope {
    pub(super) const ALL: [Self; 5] = [
        Self::CanReadInboxOf,
        Self::CanReplyTo,
        Self::BlockedBy,
        Self::CanReadMemoriesOf,
        Self::CanReadSessionsOf,
    ];

    /// Returns the edge that stores a grant of this scope.
    pub(super) fn edge<'a>(self, grantee: &'a str, granter: &'a str) -> Edge<'a> {
        Edge {
            source: grantee,
            kind: self.name(),
            target: granter,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::CanReadInboxOf => "CAN_READ_INBOX_OF",
            Self::CanReplyTo => "CAN_REPLY_TO",
            Self::BlockedBy => "BLOCKED_BY",
            Self::CanReadMemoriesOf => "CAN_READ_MEMORIES_OF",
            Self::CanReadSessionsOf => "CAN_READ_SESSIONS_OF",
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Scope {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        for scope in Self::ALL {
            if scope.name() == text {
                return Ok(scope);
            }
        }
        let names = Self::ALL.map(Self::name).join(", ");
        Err(Error::Invalid(format!(
            "{:?} is not a scope: choose among {names}",
            excerpt(text)
        )))
    }
}

impl Serialize for Scope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Scope {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
