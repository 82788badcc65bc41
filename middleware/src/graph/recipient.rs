//! Turning a recipient's name into a node id.

use rusqlite::Connection;
use serde_json::json;

use super::error::{InternalResult, excerpt};
use super::{Error, rows};
use crate::base::clock;

pub(super) const BROADCAST: &str = "AGENT:*";
/// The length of the longest user id with its `@`, in bytes.
const LONGEST: usize = 1025;

/// Returns the node id that `target` stands for. A bare name gets an `@`, `@@name` loses one, and a name
/// with a colon, such as `role:reviewer`, stays as it is. Every [`Graph`](super::Graph) method does this itself.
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

/// Normalizes `target` as [`normalize_target`] does, and refuses a name that is empty, is too long
/// or has control characters.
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

/// Returns the node id for a login that an operator wrote, with or without the `@`. A login may
/// hold colons.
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

/// Returns the node label of a shared address, such as `role:reviewer`, or `None` if `id` is not
/// one. A shared address belongs to no caller, and is created at its first use.
pub(super) fn shared_label(id: &str) -> Option<&'static str> {
    match id.split_once(':')? {
        ("AGENT", "*") => Some("BroadcastSentinel"),
        ("role", _) => Some("ROLE"),
        ("human", _) => Some("HUMAN"),
        _ => None,
    }
}

/// Creates the node of a shared address if it is missing. For any other `id`, it fails unless that
/// is an identity.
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
