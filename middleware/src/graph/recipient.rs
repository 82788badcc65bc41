//! What a destination's name stands for.

use rusqlite::Connection;
use serde_json::json;

use super::error::{InternalResult, excerpt};
use super::{Error, rows};
use crate::base::clock;

pub(super) const BROADCAST: &str = "AGENT:*";
/// The longest user id, and its `@`.
const LONGEST: usize = 1025;

/// The node id that `target` stands for: a bare name gets an `@`, `@@name` loses one, and a name with a
/// colon, such as `role:reviewer`, stays as it is. Every [`Graph`](super::Graph) method does this itself.
///
/// ```
/// use seatgate::graph::normalize_target;
///
/// assert_eq!(["bob", "@bob", "@@bob"].map(normalize_target), ["@bob"; 3]);
/// assert_eq!(normalize_target("AGENT:*"), "AGENT:*");
/// ```
pub fn normalize_target(target: &str) -> String {
    match target.strip_prefix('@') {
        Some(rest) if rest.starts_with('@') => rest.to_owned(),
        None if !target.contains(':') => format!("@{target}"),
        _ => target.to_owned(),
    }
}

/// The same, for a name that has to name something.
pub(super) fn parse(target: &str) -> Result<String, Error> {
    let id = normalize_target(target);
    if id.len() > LONGEST
        || id.contains(char::is_control)
        || matches!(&*id, "@" | "role:" | "human:")
    {
        return Err(Error::Invalid(format!(
            "{:?} is not a name: write one of at most {LONGEST} bytes, such as @bob, role:reviewer or {BROADCAST}",
            excerpt(target)
        )));
    }
    Ok(id)
}

/// The node of a login as an operator writes it, with or without the `@`. A login may hold colons.
pub(super) fn of_login(login: &str) -> Result<String, Error> {
    let login = login.trim();
    let bare = login.strip_prefix('@').unwrap_or(login);
    if bare.is_empty() || bare.starts_with('@') || shared_label(login).is_some() {
        return Err(Error::Invalid(format!(
            "{:?} is not a login: write a user id, such as ada",
            excerpt(login)
        )));
    }
    parse(&format!("@{bare}"))
}

/// The label of an address that no caller has, and that exists from its first use.
pub(super) fn shared_label(id: &str) -> Option<&'static str> {
    match id.split_once(':')? {
        ("AGENT", "*") => Some("BroadcastSentinel"),
        ("role", _) => Some("ROLE"),
        ("human", _) => Some("HUMAN"),
        _ => None,
    }
}

/// Makes the node of a shared address. Any other has to be an identity already.
pub(super) fn ensure(db: &Connection, id: &str) -> InternalResult<()> {
    match shared_label(id) {
        Some(label) if rows::label(db, id)?.is_none() => rows::add_node(
            db,
            id,
            label,
            None,
            json!({"name": id, "createdAt": clock::timestamp()}),
        ),
        Some(_) => Ok(()),
        None => rows::require_identity(db, id),
    }
}
