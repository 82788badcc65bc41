//! Listing a mailbox. A listing follows only the edges into one node, so other tenants' mail does not slow it down.

use std::cmp::Reverse;
use std::collections::HashSet;

use rusqlite::{Connection, named_params};
use serde_json::json;

use super::error::InternalResult;
use super::mailbox::{self, VISIBLE, mark};
use super::recipient::{self, BROADCAST};
use super::tenant::BoundTenant;
use super::{Error, Graph, Mail, Page, Paged, Tenant, rules};

const MOST_CONCEPTS: usize = 32;

/// A side of a mailbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Folder {
    /// What was sent to the owner, and for an identity, the broadcasts of others.
    #[default]
    Inbox,
    /// What the owner sent. No grant opens it.
    Outbox,
    /// The inbox and the outbox together.
    All,
}

/// Which messages to list. The default is the first page of the caller's inbox.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MailQuery {
    /// The owner of the mailbox, if it is not the caller. The caller then needs
    /// [`Scope::CanReadInboxOf`](super::Scope::CanReadInboxOf).
    pub owner: Option<String>,
    /// The side of the mailbox to list.
    pub folder: Folder,
    /// Lists only read messages if it is true, and only unread ones if it is false.
    pub read: Option<bool>,
    /// Lists only the messages from this sender.
    pub from: Option<String>,
    /// Lists only the messages with this `partOfThread`.
    pub thread: Option<String>,
    /// Lists only the messages that have all of these `taggedConcepts`, of which there may be up to
    /// 32.
    pub concepts: Vec<String>,
    /// Whether to include the messages that Memory Core has archived.
    pub include_archived: bool,
    /// The part of the list to return.
    pub page: Page,
}

impl Graph {
    /// Lists messages without their bodies, newest first.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, with [`Error::Unauthorized`] if
    /// they may not read that mailbox, with [`Error::Invalid`] if the query is ill-formed, and with
    /// [`Error::Unavailable`] if the file is busy or failing.
    pub async fn messages(
        &self,
        caller: &Tenant,
        mut query: MailQuery,
    ) -> Result<Paged<Mail>, Error> {
        let me = caller.bound()?;
        let owner = match &query.owner {
            Some(owner) => recipient::parse(owner)?,
            None => me.node().to_owned(),
        };
        if let Some(from) = &query.from {
            query.from = Some(recipient::parse(from)?);
        }
        if query.concepts.len() > MOST_CONCEPTS {
            return Err(Error::Invalid(format!(
                "too many concepts: filter by at most {MOST_CONCEPTS}"
            )));
        }
        if query.folder != Folder::Inbox && owner != me.node() {
            return Err(Error::Unauthorized(format!(
                "only {owner} reads what {owner} sent: ask for the inbox"
            )));
        }
        self.store
            .read(move |db| {
                rules::may_read(db, me.node(), &owner)?;
                list(db, &me, &owner, &query)
            })
            .await
    }
}

/// Returns the SQL that finds the newest messages which have an edge of type `:kind` into `:end`
/// and pass the filters.
pub(super) fn newest() -> String {
    let sent_by = "SELECT 1 FROM Edges WHERE source = m.id AND type = 'SENT_BY' AND target";
    let read_at = mark("readAt");
    let archived_at = mark("archivedAt");
    format!(
        "SELECT e.rowid, m.id FROM Edges e CROSS JOIN Nodes m ON m.id = e.source
         WHERE e.target = :end AND e.type = :kind AND {VISIBLE}
           AND (:from IS NULL OR EXISTS ({sent_by} = :from))
           AND (:not_from IS NULL OR NOT EXISTS ({sent_by} = :not_from))
           AND (:thread IS NULL OR m.data ->> '$.properties.partOfThread' = :thread)
           AND (:read IS NULL OR :read = ({read_at} IS NOT NULL))
           AND (:archived OR {archived_at} IS NULL)
           AND NOT EXISTS (SELECT 1 FROM json_each(:concepts) wanted WHERE NOT EXISTS (
               SELECT 1 FROM json_each(m.data, '$.properties.taggedConcepts') WHERE value = wanted.value))
         ORDER BY e.rowid DESC LIMIT :reach"
    )
}

/// Lists one page of the mailbox of `owner`. The caller must have checked that `me` may read it.
pub(super) fn list(
    db: &Connection,
    me: &BoundTenant,
    owner: &str,
    query: &MailQuery,
) -> InternalResult<Paged<Mail>> {
    let inbox = query.folder != Folder::Outbox;
    let outbox = query.folder != Folder::Inbox;
    let is_identity = recipient::shared_label(owner).is_none();
    let reader = if is_identity { owner } else { me.node() };
    // Each search is an edge's type, the node that it leads to, and a sender whose messages are left out.
    let mut searches = Vec::new();
    if inbox {
        searches.push(("SENT_TO", owner, None));
    }
    if inbox && is_identity {
        searches.push(("SENT_TO", BROADCAST, Some(owner)));
    }
    if outbox {
        searches.push(("SENT_BY", owner, None));
    }

    let mut found: Vec<(i64, String)> = Vec::new();
    let mut newest = db.prepare_cached(&newest())?;
    for (kind, end, not_from) in searches {
        let parameters = named_params! {
            ":kind": kind, ":end": end, ":not_from": not_from, ":user": me.user(), ":reader": reader,
            ":from": query.from, ":thread": query.thread, ":read": query.read,
            ":archived": query.include_archived, ":concepts": json!(query.concepts).to_string(),
            ":reach": query.page.reach(),
        };
        for row in newest.query_map(parameters, |row| row.try_into())? {
            found.push(row?);
        }
    }
    found.sort_unstable_by_key(|(order, _)| Reverse(*order));

    // A message to oneself is in both the inbox and the outbox, and is listed once.
    let mut seen = HashSet::new();
    let ids = found.iter().map(|(_, id)| id).filter(|id| seen.insert(*id));
    let Paged {
        items: ids,
        next_offset,
    } = query.page.cut(ids.map(InternalResult::Ok))?;
    let mut items = Vec::new();
    for id in ids {
        if let Some(mut mail) = mailbox::load(db, me, id, reader)? {
            mail.body = None;
            items.push(mail);
        }
    }
    Ok(Paged { items, next_offset })
}
