//! Listing a mailbox. It follows the edges into one node, so other tenants' mail costs it nothing.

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
    /// Both.
    All,
}

/// Which messages to list. The default is the first page of the caller's inbox.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MailQuery {
    /// Whose mailbox, if not the caller's. That takes [`Scope::CanReadInboxOf`](super::Scope::CanReadInboxOf).
    pub owner: Option<String>,
    /// Which side of it.
    pub folder: Folder,
    /// Only the messages that are read, or only those that are not.
    pub read: Option<bool>,
    /// Only those from this sender.
    pub from: Option<String>,
    /// Only those with this `partOfThread`.
    pub thread: Option<String>,
    /// Only those with all of these `taggedConcepts`, which may be up to 32.
    pub concepts: Vec<String>,
    /// Also those that Memory Core has archived.
    pub include_archived: bool,
    /// Which part of the list.
    pub page: Page,
}

impl Graph {
    /// Lists messages without their bodies, the last stored first.
    pub async fn messages(
        &self,
        caller: &Tenant,
        mut query: MailQuery,
    ) -> Result<Paged<Mail>, Error> {
        let me = caller.bound()?;
        let owner = query
            .owner
            .as_deref()
            .map_or_else(|| Ok(me.node().to_owned()), recipient::parse)?;
        query.from = query.from.as_deref().map(recipient::parse).transpose()?;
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

/// The newest messages with an edge of type `:kind` into `:end` that pass the filters.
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
    let streams = [
        inbox.then_some(("SENT_TO", owner, None)),
        (inbox && is_identity).then_some(("SENT_TO", BROADCAST, Some(owner))),
        outbox.then_some(("SENT_BY", owner, None)),
    ];

    let mut found: Vec<(i64, String)> = Vec::new();
    let mut newest = db.prepare_cached(&newest())?;
    for (kind, end, not_from) in streams.into_iter().flatten() {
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

    // A note to oneself is on both sides.
    let mut seen = HashSet::new();
    let ids = found.iter().map(|(_, id)| id).filter(|id| seen.insert(*id));
    let Paged {
        items: ids,
        next_offset,
    } = query.page.cut(ids.map(InternalResult::Ok))?;
    let mut items = Vec::new();
    for id in ids {
        items.extend(mailbox::load(db, me, id, reader)?.map(|mail| Mail { body: None, ..mail }));
    }
    Ok(Paged { items, next_offset })
}
