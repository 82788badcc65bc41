//! Decides whether two definitions of a tool say the same.

use serde_json::{Number, Value};

/// The members of a definition that only some revisions of MCP have. A server, or the gateway's
/// bridge, leaves them out for a client of another revision.
const OPTIONAL_MEMBERS: [&str; 4] = ["execution", "icons", "outputSchema", "title"];

/// Sorts the keys of every object in `value`, and the names in every `required`. Servers that keep
/// those in hash tables send them in another order after each start.
pub(super) fn normalize(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.sort_keys();
            for (key, member) in members {
                if key == "required"
                    && let Value::Array(names) = member
                    && names.iter().all(Value::is_string)
                {
                    names.sort_by(|one, other| one.as_str().cmp(&other.as_str()));
                }
                normalize(member);
            }
        }
        Value::Array(elements) => {
            for element in elements {
                normalize(element);
            }
        }
        _ => {}
    }
}

/// Returns whether `served` is the definition `locked`, which has been normalized.
pub(super) fn is_same_tool(locked: &Value, mut served: Value) -> bool {
    normalize(&mut served);
    let (Value::Object(locked), Value::Object(served)) = (locked, &served) else {
        return false;
    };
    if served.keys().any(|key| !locked.contains_key(key)) {
        return false;
    }
    locked.iter().all(|(key, member)| match served.get(key) {
        Some(other) => is_same(member, other),
        None => OPTIONAL_MEMBERS.contains(&key.as_str()),
    })
}

fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one
                    .iter()
                    .all(|(key, member)| other.get(key).is_some_and(|other| is_same(member, other)))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len()
                && one
                    .iter()
                    .zip(other)
                    .all(|(one, other)| is_same(one, other))
        }
        (Value::Number(one), Value::Number(other)) => is_same_number(one, other),
        _ => one == other,
    }
}

/// Takes `1` for `1.0`. It allows for the last bits of a fraction, which can change on the way
/// through a file.
fn is_same_number(one: &Number, other: &Number) -> bool {
    if !one.is_f64() && !other.is_f64() {
        return one == other;
    }
    let (Some(one), Some(other)) = (one.as_f64(), other.as_f64()) else {
        return false;
    };
    (one - other).abs() <= 4.0 * f64::EPSILON * one.abs()
}
