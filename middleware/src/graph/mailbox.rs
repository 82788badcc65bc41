//! Sending a message, reading one, and marking it read.

use rusqlite::{Connection, OptionalExtension, named_params};
use serde::Serialize;
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::error::{InternalResult, excerpt};
use super::recipient::{self, BROADCAST};
use super::rows::{self, Edge};
use super::tenant::BoundTenant;
use super::{Error, Graph, Tenant, rules};
use crate::base::clock;

const LARGEST_MESSAGE: usize = 256 << 10;
/// How deeply a message's details may nest. It is far below the limits of JSON parsers, so that no
/// sender can make an inbox unreadable for its owner's client.
const DEEPEST_DETAIL: usize = 32;
/// The names that a draft's details may not use: the properties that the server sets, and the names
/// that [`Mail`] gives them.
const RESERVED: [&str; 12] = [
    "from",
    "to",
    "userId",
    "sharedEntity",
    "name",
    "subject",
    "bodyText",
    "body",
    "messageId",
    "sentAt",
    "readAt",
    "archivedAt",
];

/// A message to send. Its sender is always the caller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Draft {
    /// The recipient: an identity, `role:…`, `human:…`, or `AGENT:*` for everyone.
    pub to: String,
    /// The line that lists show.
    pub subject: String,
    /// The text.
    pub body: String,
    /// Further properties, such as Memory Core's `priority`, `partOfThread`, `taggedConcepts` and `task`.
    pub details: Map<String, Value>,
}

/// A stored message. It serializes in the shape of Memory Core's results.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Mail {
    /// The message's id, in the form `MESSAGE:<uuid>`.
    pub message_id: String,
    /// The sender's node.
    pub from: String,
    /// The node that it was sent to.
    pub to: String,
    /// The line that lists show.
    pub subject: String,
    /// The text, which lists leave out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<String>,
    /// When the message was sent, in RFC 3339 form.
    pub sent_at: String,
    /// When its recipient marked it read. Each reader of a broadcast has their own mark.
    pub read_at: Option<String>,
    /// The further properties that the sender gave in [`Draft::details`].
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl Draft {
    /// Makes a message without details. With its details, a message may take 256 KiB as JSON,
    /// nested at most 32 deep.
    pub fn new(to: impl Into<String>, subject: impl Into<String>, body: impl Into<String>) -> Self {
        Self {
            to: to.into(),
            subject: subject.into(),
            body: body.into(),
            details: Map::new(),
        }
    }

    /// Checks the draft against the limits, and returns the properties of its node.
    fn into_properties(self) -> Result<Value, Error> {
        if let Some(key) = RESERVED.iter().find(|key| self.details.contains_key(**key)) {
            return Err(Error::Invalid(format!(
                "a message's `{key}` is set by the server: leave it out"
            )));
        }
        if self
            .details
            .values()
            .any(|value| is_deeper_than(DEEPEST_DETAIL, value))
        {
            return Err(Error::Invalid(format!(
                "the message nests over {DEEPEST_DETAIL} deep: flatten it"
            )));
        }
        let mut properties = Value::Object(self.details);
        properties["subject"] = self.subject.into();
        properties["bodyText"] = self.body.into();
        if properties.to_string().len() > LARGEST_MESSAGE {
            return Err(Error::Invalid(format!(
                "the message is over {LARGEST_MESSAGE} bytes: send less"
            )));
        }
        Ok(properties)
    }
}

impl Graph {
    /// Stores a message from the caller, if the rules allow it. The decision and the write are one
    /// transaction, so no message gets past a block that is in force.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, with [`Error::UnknownIdentity`] if
    /// the recipient has none, with [`Error::Unauthorized`] if the rules forbid the message, with
    /// [`Error::Invalid`] if the draft is ill-formed or too large, and with [`Error::Unavailable`]
    /// if the file is busy or failing.
    pub async fn send(&self, caller: &Tenant, draft: Draft) -> Result<Mail, Error> {
        let me = caller.bound()?;
        let to = recipient::parse(&draft.to)?;
        let policy = self.policy;
        let properties = draft.into_properties()?;
        self.store
            .write(move |db| {
                me.require(db)?;
                rules::may_send(db, me.node(), &to, policy)?;
                let id = deliver(db, &me, &to, properties)?;
                readable(db, &me, &id)
            })
            .await
    }

    /// Returns a message that the caller sent, or that is in an inbox which the caller may read.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, and with [`Error::Unavailable`] if
    /// the file is busy or failing. A message that does not exist and one that is someone else's
    /// both give [`Error::Unauthorized`].
    pub async fn message(&self, caller: &Tenant, message_id: &str) -> Result<Mail, Error> {
        let me = caller.bound()?;
        let id = message_id.to_owned();
        self.store.read(move |db| readable(db, &me, &id)).await
    }

    /// Marks a message in the caller's own inbox as read, and returns when it was first marked.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Unbound`] if the caller has no node, with [`Error::Unauthorized`] if
    /// they are not a recipient of such a message, and with [`Error::Unavailable`] if the file is
    /// busy or failing.
    pub async fn mark_read(&self, caller: &Tenant, message_id: &str) -> Result<String, Error> {
        let me = caller.bound()?;
        let id = message_id.to_owned();
        self.store
            .write(move |db| mark_read(db, &me, readable(db, &me, &id)?))
            .await
    }
}

/// The SQL condition that the row `m` is a message which the user `:user` can see. Stored messages
/// are marked as shared, so this alone protects nothing: the rules do.
pub(super) const VISIBLE: &str = "m.data ->> '$.label' = 'MESSAGE'
    AND (m.user_id IS NULL OR m.user_id = :user OR m.data ->> '$.properties.sharedEntity')";

/// Returns the SQL for the mark `name`, such as `readAt`, that `:reader` has put on the message
/// `m`. A broadcast's marks are on the edges to its readers.
pub(super) fn mark(name: &str) -> String {
    format!(
        "coalesce((SELECT max(data ->> '$.properties.{name}') FROM Edges
                   WHERE source = m.id AND type IN ('DELIVERED_TO', 'READ_BY') AND target = :reader),
                  m.data ->> '$.properties.{name}')"
    )
}

/// Loads a message with the marks of `reader`. It does not check that `me` may read it.
pub(super) fn load(
    db: &Connection,
    me: &BoundTenant,
    id: &str,
    reader: &str,
) -> InternalResult<Option<Mail>> {
    let end = |kind| {
        format!(
            "(SELECT target FROM Edges WHERE source = m.id AND type = '{kind}' ORDER BY +rowid)"
        )
    };
    let from = end("SENT_BY");
    let to = end("SENT_TO");
    let read_at = mark("readAt");
    let sql =
        format!("SELECT data, {from}, {to}, {read_at} FROM Nodes m WHERE id = :id AND {VISIBLE}");
    let parameters = named_params! {":id": id, ":user": me.user(), ":reader": reader};
    let mail = db.prepare_cached(&sql)?.query_row(parameters, |row| {
        let mut details = properties_of(id, &row.get::<_, String>(0)?);
        let text = |key| {
            details
                .get(key)
                .and_then(Value::as_str)
                .unwrap_or_default()
                .to_owned()
        };
        let subject = text("subject");
        let body = Some(text("bodyText"));
        let sent_at = text("sentAt");
        details.retain(|key, value| !value.is_null() && !RESERVED.contains(&key.as_str()));
        // The edges decide who may read, so they also say who the parties are. A purged party has none.
        let party = |column| {
            row.get::<_, Option<String>>(column)
                .map(Option::unwrap_or_default)
        };
        let from = party(1)?;
        let to = party(2)?;
        let read_at = row.get(3)?;
        Ok(Mail {
            message_id: id.to_owned(),
            from,
            to,
            subject,
            body,
            sent_at,
            read_at,
            details,
        })
    });
    Ok(mail.optional()?)
}

/// Stores a message and its edges, and returns its id. It does not check that `me` may send it.
pub(super) fn deliver(
    db: &Connection,
    me: &BoundTenant,
    to: &str,
    mut properties: Value,
) -> InternalResult<String> {
    recipient::ensure(db, to)?;
    let id = format!("MESSAGE:{}", Uuid::new_v4());
    let now = clock::timestamp();
    for (key, value) in [
        ("name", properties["subject"].clone()),
        ("from", json!(me.node())),
        ("to", json!(to)),
        ("sentAt", json!(now)),
        ("readAt", Value::Null),
        ("sharedEntity", json!(true)),
    ] {
        properties[key] = value;
    }
    rows::add_node(db, &id, "MESSAGE", Some(me.user()), properties)?;
    for (kind, target) in [("SENT_BY", me.node()), ("SENT_TO", to)] {
        let properties = json!({"timestamp": now, "sharedEntity": true});
        Edge {
            source: &id,
            kind,
            target,
        }
        .add(db, Some(me.user()), properties)?;
    }
    Ok(id)
}

/// Loads a message, and fails unless `me` sent it or may read the inbox that it is in.
fn readable(db: &Connection, me: &BoundTenant, id: &str) -> InternalResult<Mail> {
    match load(db, me, id, me.node())? {
        Some(mail) if mail.from == me.node() || rules::can_read(db, me.node(), &mail.to)? => {
            Ok(mail)
        }
        _ => Err(Error::Unauthorized(format!(
            "there is no message {:?} that you may read",
            excerpt(id)
        ))
        .into()),
    }
}

/// Marks `mail` as read by `me`, and returns when it was first marked.
fn mark_read(db: &Connection, me: &BoundTenant, mail: Mail) -> InternalResult<String> {
    let is_broadcast = mail.to == BROADCAST && mail.from != me.node();
    if !is_broadcast && mail.to != me.node() {
        return Err(
            Error::Unauthorized("only its recipient can mark a message read".into()).into(),
        );
    }
    if let Some(earlier) = mail.read_at {
        return Ok(earlier);
    }
    let id = &mail.message_id;
    let now = clock::timestamp();
    if !is_broadcast {
        rows::patch_node(db, id, json!({"readAt": now}))?;
        return Ok(now);
    }
    let sql = "UPDATE Edges SET data = json_set(data, '$.properties.readAt', ?)
               WHERE source = ? AND type = 'DELIVERED_TO' AND target = ?";
    if db.prepare_cached(sql)?.execute([&now, id, me.node()])? == 0 {
        // The mark goes on a READ_BY edge. A first DELIVERED_TO edge would make Memory Core hide the broadcast from
        // everyone else.
        me.require(db)?;
        let edge = Edge {
            source: id,
            kind: "READ_BY",
            target: me.node(),
        };
        edge.add(db, Some(me.user()), json!({"readAt": now}))?;
    }
    Ok(now)
}

/// Parses a message's properties, or returns none if they cannot be parsed. JavaScript can store
/// text that Rust cannot read, and one such message must not make a whole inbox fail.
fn properties_of(id: &str, data: &str) -> Map<String, Value> {
    let node = serde_json::from_str::<Map<String, Value>>(data);
    match node.map(|mut node| node.remove("properties")) {
        Ok(Some(Value::Object(properties))) => properties,
        _ => {
            tracing::warn!(
                ?id,
                "a message's content cannot be read, so it is shown empty"
            );
            Map::new()
        }
    }
}

/// Whether `value` nests more than `limit` arrays or objects.
fn is_deeper_than(limit: usize, value: &Value) -> bool {
    match value {
        Value::Array(items) => {
            limit == 0 || items.iter().any(|item| is_deeper_than(limit - 1, item))
        }
        Value::Object(items) => {
            limit == 0 || items.values().any(|item| is_deeper_than(limit - 1, item))
        }
        _ => false,
    }
}
