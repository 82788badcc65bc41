//! Decides when two tool calls are equal, by writing their parameters in one canonical form.
//!
//! White space, the order of keys and the choice of escapes do not count, because a model or an SDK
//! may change them when it repeats a call. Numbers count as they are written.

use serde_json::Value;

use super::ApprovalArguments;
use crate::mcp::json::{self, Edits, Key};
use crate::mcp::message::Message;

/// The keys of `_meta` that MCP reserves, beside those with [`RESERVED_PREFIX`].
const RESERVED_META: [&str; 4] = ["progressToken", "traceparent", "tracestate", "baggage"];
const RESERVED_PREFIX: &str = "io.modelcontextprotocol/";

/// Returns the canonical parameters of the tool call `message`.
pub(super) fn arguments_of(message: &Message) -> ApprovalArguments {
    let mut arguments = String::new();
    write_value(message.arguments().unwrap_or("{}"), &mut arguments);

    // `_meta` has a progress token and trace ids, which differ with every attempt.
    let others = message
        .params_members()
        .filter(|(key, _)| !matches!(&*key.decoded(), "name" | "arguments" | "_meta"));
    let mut other_params = String::new();
    write_object(others.collect(), &mut other_params);
    ApprovalArguments {
        arguments,
        other_params,
    }
}

/// Returns the text of `message` without the keys of `_meta` that MCP does not reserve, or `None` if
/// it has no such key.
///
/// A tool could read such a key as an argument that no approver has seen. It cannot be compared
/// either, because clients put an id of their own there for each attempt.
pub(super) fn without_custom_meta(message: &Message) -> Option<String> {
    let meta = message.meta()?;
    let mut kept = Vec::new();
    let mut has_custom_key = false;
    for (key, value) in json::members(meta) {
        let name = key.decoded();
        if RESERVED_META.contains(&&*name) || name.starts_with(RESERVED_PREFIX) {
            kept.push(format!("\"{}\":{value}", key.0));
        } else {
            has_custom_key = true;
        }
    }
    if !has_custom_key {
        return None;
    }
    let mut edits = Edits::new(message.text());
    edits.replace(meta, format!("{{{}}}", kept.join(",")));
    edits.apply()
}

/// Appends `value` to `text`. The message's depth limit bounds the recursion.
fn write_value(value: &str, text: &mut String) {
    if value.starts_with('{') {
        write_object(json::members(value).collect(), text);
    } else if value.starts_with('[') {
        text.push('[');
        for (index, element) in json::elements(value).enumerate() {
            if index > 0 {
                text.push(',');
            }
            write_value(element, text);
        }
        text.push(']');
    } else if let Some(string) = json::string(value) {
        text.push_str(&Value::from(string).to_string());
    } else {
        text.push_str(value);
    }
}

fn write_object(mut members: Vec<(Key<'_>, &str)>, text: &mut String) {
    // Some backends take `user_id` and `userID` for one key, and use the last. The sort is stable,
    // so such keys keep their order.
    members
        .sort_by_cached_key(|(key, _)| key.folded().to_ascii_lowercase().replace(['_', '-'], ""));
    text.push('{');
    for (index, (key, value)) in members.into_iter().enumerate() {
        if index > 0 {
            text.push(',');
        }
        write_value(&format!("\"{}\"", key.0), text);
        text.push(':');
        write_value(value, text);
    }
    text.push('}');
}
