//! Who may send to whom, and who may read which inbox.

use std::str::FromStr;

use rusqlite::Connection;

use super::error::{InternalResult, excerpt};
use super::recipient::{self, BROADCAST};
use super::{Error, Graph, Scope, Tenant, rows};

const POLICY_VARIABLE: &str = "NEO_MAILBOX_DEFAULT_REPLY_POLICY";

/// Whether a direct message needs the recipient's consent. As text it is `open` or `blocked`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyPolicy {
    /// Anyone who is not blocked may send.
    #[default]
    Open,
    /// The sender needs [`Scope::CanReplyTo`], or a message from the recipient. Use this among tenants.
    Blocked,
}

impl ReplyPolicy {
    /// Returns the policy that the variable `NEO_MAILBOX_DEFAULT_REPLY_POLICY` names, or this one
    /// if the variable is unset or empty.
    ///
    /// # Errors
    ///
    /// Fails if the variable is neither `open` nor `blocked`.
    pub fn unless_overridden(self) -> Result<Self, Error> {
        let value = std::env::var_os(POLICY_VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim() {
            "" => Ok(self),
            text => text
                .parse()
                .map_err(|error| Error::Invalid(format!("{POLICY_VARIABLE}: {error}"))),
        }
    }
}

impl FromStr for ReplyPolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "open" => Ok(Self::Open),
            "blocked" => Ok(Self::Blocked),
            _ => Err(Error::Invalid(format!(
                "{:?} is not a reply policy: write open or blocked",
                excerpt(text)
            ))),
        }
    }
}

impl Graph {
    /// Checks that the caller may send a message to `to` now, as [`send`](Self::send) does.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unauthorized`] if they may not, with [`Error::Unbound`] if they have no
    /// node, with [`Error::Invalid`] or [`Error::UnknownIdentity`] if `to` names no recipient, and
    /// with [`Error::Unavailable`] if the file is busy or failing.
    pub async fn check_send(&self, caller: &Tenant, to: &str) -> Result<(), Error> {
        let me = caller.bound()?;
        let to = recipient::parse(to)?;
        let policy = self.policy;
        self.store
            .read(move |db| may_send(db, me.node(), &to, policy))
            .await
    }

    /// Checks that the caller may read the inbox of `owner` now, as [`messages`](Self::messages)
    /// does.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unauthorized`] if they may not, with [`Error::Unbound`] if they have no
    /// node, with [`Error::Invalid`] if `owner` is ill-formed, and with [`Error::Unavailable`] if
    /// the file is busy or failing.
    pub async fn check_read(&self, caller: &Tenant, owner: &str) -> Result<(), Error> {
        let me = caller.bound()?;
        let owner = recipient::parse(owner)?;
        self.store
            .read(move |db| may_read(db, me.node(), &owner))
            .await
    }
}

/// Fails unless `sender` may send a message to `to`.
pub(super) fn may_send(
    db: &Connection,
    sender: &str,
    to: &str,
    policy: ReplyPolicy,
) -> InternalResult<()> {
    if to == sender || recipient::shared_label(to).is_some() {
        return Ok(());
    }
    rows::require_identity(db, to)?;
    if Scope::BlockedBy.edge(sender, to).exists(db)? {
        return Err(Error::Unauthorized(format!("{to} has blocked messages from {sender}")).into());
    }
    if policy == ReplyPolicy::Open
        || Scope::CanReplyTo.edge(sender, to).exists(db)?
        || has_reached(db, to, sender)?
    {
        return Ok(());
    }
    let fix = format!(
        "ask for {}, or wait for a message from them",
        Scope::CanReplyTo
    );
    Err(Error::Unauthorized(format!("{to} takes no messages from {sender}: {fix}")).into())
}

/// Fails unless `reader` may read the inbox of `owner`.
pub(super) fn may_read(db: &Connection, reader: &str, owner: &str) -> InternalResult<()> {
    if can_read(db, reader, owner)? {
        return Ok(());
    }
    Err(Error::Unauthorized(format!(
        "no {} permission for {owner}",
        Scope::CanReadInboxOf
    ))
    .into())
}

pub(super) fn can_read(db: &Connection, reader: &str, owner: &str) -> InternalResult<bool> {
    Ok(owner == reader
        || owner == BROADCAST
        || Scope::CanReadInboxOf.edge(reader, owner).exists(db)?)
}

/// Whether `author` has sent `reader` a message, directly or by broadcast. It searches the reader's
/// inbox and not the author's outbox, so that the time it takes reveals nothing about the author.
fn has_reached(db: &Connection, author: &str, reader: &str) -> InternalResult<bool> {
    let mut message = db.prepare_cached(
        "SELECT 1 FROM Edges received CROSS JOIN Edges sent ON sent.source = received.source
         WHERE received.target = ? AND received.type = 'SENT_TO' AND sent.type = 'SENT_BY' AND sent.target = ?
         ORDER BY received.rowid DESC LIMIT 1",
    )?;
    Ok(message.exists([reader, author])? || message.exists([BROADCAST, author])?)
}
