//! Adding to a call's arguments without writing the message again.

use std::ops::Range;

use serde_json::Value;

use crate::mcp::json;
use crate::mcp::message::Message;

/// Additions to one `tools/call`. Every byte of it is kept, except a `null` in place of its arguments.
pub(super) struct Splice<'a> {
    message: &'a Message,
    members: Vec<String>,
    edits: Vec<(Range<usize>, String)>,
}

impl<'a> Splice<'a> {
    pub fn new(message: &'a Message) -> Self {
        Self {
            message,
            members: Vec::new(),
            edits: Vec::new(),
        }
    }

    /// Adds an argument that the call does not have.
    pub fn add(&mut self, key: &str, text: &str) {
        self.members
            .push(format!("{}:{}", Value::from(key), Value::from(text)));
    }

    /// Puts `text` at the start of `string`, which is a JSON string within the message.
    pub fn prefix(&mut self, string: &'a str, text: &str) {
        let quoted = Value::from(text).to_string();
        self.insert(string, quoted[1..quoted.len() - 1].to_owned());
    }

    /// The new bytes, or `None` if there is nothing to add.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        if !self.members.is_empty() {
            self.place_members();
        }
        if self.edits.is_empty() {
            return None;
        }
        self.edits.sort_by_key(|(range, _)| range.start);
        let old = self.message.as_bytes();
        let mut kept = 0;
        let mut new = Vec::with_capacity(
            old.len() + self.edits.iter().map(|(_, text)| text.len()).sum::<usize>(),
        );
        for (range, text) in &self.edits {
            new.extend_from_slice(&old[kept..range.start]);
            new.extend_from_slice(text.as_bytes());
            kept = range.end;
        }
        new.extend_from_slice(&old[kept..]);
        Some(new)
    }

    fn place_members(&mut self) {
        let members = self.members.join(",");
        // A call always has `params`, with at least its name in them.
        let params = self.message.params().unwrap_or_default();
        match json::pick(params, ["arguments"]) {
            Ok([Some(null @ "null")]) => {
                let start = self.offset(null);
                self.edits
                    .push((start..start + null.len(), format!("{{{members}}}")));
            }
            Ok([Some(object)]) if json::members(object).next().is_none() => {
                self.insert(object, members)
            }
            Ok([Some(object)]) => self.insert(object, members + ","),
            Ok([None]) | Err(_) => self.insert(params, format!(r#""arguments":{{{members}}},"#)),
        }
    }

    /// Puts `text` after the brace or quote that opens `value`.
    fn insert(&mut self, value: &str, text: String) {
        let at = self.offset(value) + 1;
        self.edits.push((at..at, text));
    }

    fn offset(&self, part: &str) -> usize {
        part.as_ptr().addr() - self.message.as_bytes().as_ptr().addr()
    }
}
