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
    /// The policy that `NEO_MAILBOX_DEFAULT_REPLY_POLICY` names, or this one if that is unset or empty.
    pub fn unless_overridden(self) -> Result<Self, Error> {
        match std::env::var_os(POLICY_VARIABLE)
            .unwrap_or_default()
            .to_string_lossy()
            .trim()
        {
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
    /// Succeeds if the caller may send a message to `to` now. [`send`](Self::send) makes the same decision.
    pub async fn check_send(&self, caller: &Tenant, to: &str) -> Result<(), Error> {
        let me = caller.bound()?;
        let to = recipient::parse(to)?;
        let policy = self.policy;
        self.store
            .read(move |db| may_send(db, me.node(), &to, policy))
            .await
    }

    /// Succeeds if the caller may read the inbox of `owner` now. [`messages`](Self::messages) makes the same
    /// decision.
    pub async fn check_read(&self, caller: &Tenant, owner: &str) -> Result<(), Error> {
        let me = caller.bound()?;
        let owner = recipient::parse(owner)?;
        self.store
            .read(move |db| may_read(db, me.node(), &owner))
            .await
    }
}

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

/// Walks the reader's inbox and not the author's outbox, so that its time tells nothing about the author.
fn has_reached(db: &Connection, author: &str, reader: &str) -> InternalResult<bool> {
    let mut message = db.prepare_cached(
        "SELECT 1 FROM Edges received CROSS JOIN Edges sent ON sent.source = received.source
         WHERE received.target = ? AND received.type = 'SENT_TO' AND sent.type = 'SENT_BY' AND sent.target = ?
         ORDER BY received.rowid DESC LIMIT 1",
    )?;
    Ok(message.exists([reader, author])? || message.exists([BROADCAST, author])?)
}
