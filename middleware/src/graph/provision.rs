//! Whether a caller may have the node `@<user id>`, and what has to be written before they do.

use rusqlite::Connection;
use serde_json::{Value, json};

use super::error::{InternalError, InternalResult};
use super::operator::pins;
use super::rows::{self, IDENTITY, TRUST_TIER};
use super::{Error, Tenant, recipient};
use crate::base::clock;

/// A caller's claim to a node.
#[derive(Clone)]
pub(super) struct BindRequest {
    pub tenant: Tenant,
    pub node: String,
    pub may_provision: bool,
    pub shared_names: bool,
}

/// Whether a caller has a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BindState {
    Unbound,
    Bound,
    /// The caller may have the node, but it or the caller's pin has yet to be written.
    Unrecorded,
}

impl BindRequest {
    /// Decides the claim without writing. Fails if the node is someone else's, or if the user id
    /// cannot have one.
    pub fn judge(&self, db: &Connection) -> InternalResult<BindState> {
        let exists = match rows::label(db, &self.node)?.as_deref() {
            Some(IDENTITY) => true,
            Some(label) => return Err(self.collision(&format!("a node with the label {label:?}"))),
            None => false,
        };
        let is_pinned = self.check_pins(db)?;
        if exists {
            return Ok(if is_pinned {
                BindState::Bound
            } else {
                BindState::Unrecorded
            });
        }
        if !self.may_provision {
            return Ok(BindState::Unbound);
        }
        // Mail and grants meant for `@@name` would go to `@name`.
        if recipient::parse(&self.node)? != self.node {
            return Err(
                Error::Invalid("a user id that begins with `@` cannot have a node".into()).into(),
            );
        }
        Ok(BindState::Unrecorded)
    }

    /// Writes the node and the pin, if they are still missing. It judges again under the write
    /// lock, so that of several processes only the first writes.
    pub fn record(&self, db: &Connection) -> InternalResult<BindState> {
        let state = self.judge(db)?;
        if state != BindState::Unrecorded {
            return Ok(state);
        }
        if rows::label(db, &self.node)?.is_none() {
            rows::add_node(db, &self.node, IDENTITY, None, self.properties())?;
        }
        if let Some(identity) = self.tenant.identity() {
            let sql =
                "INSERT OR IGNORE INTO SeatgatePins (node_id, issuer, subject) VALUES (?, ?, ?)";
            db.execute(sql, [&self.node, identity.issuer(), identity.subject()])?;
        }
        Ok(BindState::Bound)
    }

    /// Fails if the node is pinned to someone else, and otherwise returns whether the caller needs
    /// no new pin. A caller on stdio needs none: they have no subject, and can open the file
    /// anyway.
    fn check_pins(&self, db: &Connection) -> InternalResult<bool> {
        let Some(identity) = self.tenant.identity() else {
            return Ok(true);
        };
        let pins = pins(db, &self.node)?;
        match pins.iter().find(|pin| pin.issuer == identity.issuer()) {
            Some(pin) if pin.subject == identity.subject() => Ok(true),
            Some(_) => Err(self.collision("pinned to another subject")),
            None if !pins.is_empty() && !self.shared_names => {
                Err(self.collision("pinned to another issuer"))
            }
            None if self.is_another_account(db)? => {
                Err(self.collision("another account's at this provider"))
            }
            None => Ok(false),
        }
    }

    /// Whether the node records another account at the caller's provider. A node from Memory Core's
    /// own GitLab login has no pin, but it has the account's lasting id.
    fn is_another_account(&self, db: &Connection) -> InternalResult<bool> {
        let Some(account) = self.tenant.provider() else {
            return Ok(false);
        };
        let property = |name| rows::property(db, &self.node, name);
        let is_same_host =
            |url: String| url.trim_end_matches('/') == account.base_url.trim_end_matches('/');
        Ok(property("providerBaseUrl")?.is_some_and(is_same_host)
            && property("providerUserId")?.is_some_and(|id| id != account.user_id))
    }

    fn collision(&self, what: &str) -> InternalError {
        Error::Collision(format!("{:?} is {what}", self.node)).into()
    }

    /// Returns the properties of a newly provisioned node.
    fn properties(&self) -> Value {
        let tenant = &self.tenant;
        let now = clock::timestamp();
        let mut properties = json!({
            "name": tenant.display_name(),
            "description": "Provisioned by Seatgate at its first request.",
            "accountType": "agent",
            "participationStatus": "active",
            "trustTier": TRUST_TIER,
            "autoProvisioned": true,
            "authSource": tenant.source(),
            "createdAt": now,
            "lastAuthenticatedAt": now,
        });
        if let Some(account) = tenant.provider() {
            for (key, value) in [
                ("authProvider", account.provider),
                ("providerBaseUrl", &account.base_url),
                ("providerUserId", &account.user_id),
                ("providerUsername", &account.username),
                ("providerDisplayName", &account.display_name),
            ] {
                properties[key] = value.into();
            }
        }
        properties
    }
}
