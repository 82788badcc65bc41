//! Changes parts of a JSON text, and leaves every other byte as it was.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::Value;

use super::{elements, members, offset};

/// A list of changes to one valid JSON text, which [`apply`](Self::apply) makes all at once.
///
/// The methods name a value by a slice of that text, such as [`members`] and [`elements`] return.
/// No two changes may overlap.
pub(crate) struct Edits<'a> {
    text: &'a str,
    changes: Vec<(Range<usize>, Cow<'static, str>)>,
}

impl<'a> Edits<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            changes: Vec::new(),
        }
    }

    /// Puts `replacement` in place of `part`.
    pub fn replace(&mut self, part: &str, replacement: impl Into<Cow<'static, str>>) {
        let start = offset(self.text, part);
        let replacement = replacement.into();
        match self.changes.last_mut() {
            // Adjacent removals become one change, so cutting a long run of elements takes no
            // memory.
            Some((last, _)) if replacement.is_empty() && last.end == start => {
                last.end += part.len();
            }
            _ => self.changes.push((start..start + part.len(), replacement)),
        }
    }

    /// Inserts `prefix`, escaped, at the start of the JSON string `string`.
    pub fn prefix_string(&mut self, string: &str, prefix: &str) {
        let quoted = Value::from(prefix).to_string();
        self.replace(&string[1..1], quoted[1..quoted.len() - 1].to_owned());
    }

    /// Adds members to the object at `path` within `value`. Each is a key that the object lacks,
    /// and JSON text.
    ///
    /// An object is created wherever the path leads to nothing, or to a value of another type.
    pub fn add_members(&mut self, value: &str, path: &[&str], added: &[(String, String)]) {
        if added.is_empty() {
            return;
        }
        if !value.starts_with('{') {
            self.replace(value, format!("{{{}}}", nested_members(path, added)));
            return;
        }
        if let Some((key, rest)) = path.split_first()
            && let Some(inner) = values_of(value, key).last()
        {
            self.add_members(inner, rest, added);
            return;
        }
        let mut text = nested_members(path, added);
        if !value[1..].trim_ascii_start().starts_with('}') {
            text.push(',');
        }
        self.replace(&value[1..1], text);
    }

    /// Sets the value at `path` within `value` to the JSON text `new`, and creates objects on the
    /// way as needed.
    ///
    /// If a key on the path is repeated, every occurrence is changed, so that all parsers read the
    /// new value.
    pub fn set(&mut self, value: &str, path: &[&str], new: &str) {
        let Some((key, rest)) = path.split_first() else {
            self.replace(value, new.to_owned());
            return;
        };
        let mut is_present = false;
        for inner in values_of(value, key) {
            is_present = true;
            self.set(inner, rest, new);
        }
        if !is_present && let Some((last, parents)) = path.split_last() {
            self.add_members(value, parents, &[((*last).to_owned(), new.to_owned())]);
        }
    }

    /// Removes every member at `path` within `value`.
    pub fn remove(&mut self, value: &str, path: &[&str]) {
        match path {
            [] => {}
            [removed] => {
                let mut removal = Removal::new(value);
                for (key, inner) in members(value) {
                    // A member starts at the quote before its key.
                    let start = offset(value, key.0) - 1;
                    let member = start..offset(value, inner) + inner.len();
                    removal.next_item(member, key.decoded() != *removed, self);
                }
                removal.finish(self);
            }
            [key, rest @ ..] => {
                for inner in values_of(value, key) {
                    self.remove(inner, rest);
                }
            }
        }
    }

    /// Removes each element of `array` for which `keep` returns false. `keep` may edit the elements
    /// that it keeps.
    pub fn retain(&mut self, array: &str, mut keep: impl FnMut(&str, &mut Self) -> bool) {
        let mut removal = Removal::new(array);
        for element in elements(array) {
            let start = offset(array, element);
            let is_kept = keep(element, self);
            removal.next_item(start..start + element.len(), is_kept, self);
        }
        removal.finish(self);
    }

    /// Returns the changed text, or `None` if there are no changes.
    pub fn apply(mut self) -> Option<String> {
        if self.changes.is_empty() {
            return None;
        }
        self.changes
            .sort_by_key(|(range, _)| (range.start, range.end));
        let added: usize = self.changes.iter().map(|(_, text)| text.len()).sum();
        let removed: usize = self.changes.iter().map(|(range, _)| range.len()).sum();
        // The spare byte lets a caller end the line without another copy.
        let mut edited = String::with_capacity(self.text.len() + added - removed + 1);
        let mut copied = 0;
        for (range, replacement) in self.changes {
            edited.push_str(&self.text[copied..range.start]);
            edited.push_str(&replacement);
            copied = range.end;
        }
        edited.push_str(&self.text[copied..]);
        Some(edited)
    }
}

/// Removes items from one array or object, each together with one comma.
///
/// An item that follows a kept item takes the comma before it. Items before the first kept item
/// take the comma after them.
struct Removal<'a> {
    container: &'a str,
    has_kept_any: bool,
    previous_end: usize,
    /// Where the removed items before the first kept item start.
    leading_start: Option<usize>,
}

impl<'a> Removal<'a> {
    fn new(container: &'a str) -> Self {
        Self {
            container,
            has_kept_any: false,
            previous_end: 0,
            leading_start: None,
        }
    }

    /// Keeps or removes the next item, which spans `item` within the container.
    fn next_item(&mut self, item: Range<usize>, is_kept: bool, edits: &mut Edits<'_>) {
        if is_kept {
            self.has_kept_any = true;
            if let Some(start) = self.leading_start.take() {
                edits.replace(&self.container[start..item.start], "");
            }
        } else if self.has_kept_any {
            edits.replace(&self.container[self.previous_end..item.end], "");
        } else {
            self.leading_start.get_or_insert(item.start);
        }
        self.previous_end = item.end;
    }

    fn finish(self, edits: &mut Edits<'_>) {
        if let Some(start) = self.leading_start {
            edits.replace(&self.container[start..self.previous_end], "");
        }
    }
}

/// Returns the values of `object`'s members that are named exactly `key`.
pub(super) fn values_of<'a>(object: &'a str, key: &str) -> impl Iterator<Item = &'a str> {
    members(object)
        .filter(move |(name, _)| name.decoded() == key)
        .map(|(_, value)| value)
}

/// Writes `added` inside one object for each key of `path`, such as `"a":{"b":1,"c":2}`.
fn nested_members(path: &[&str], added: &[(String, String)]) -> String {
    if let Some((key, rest)) = path.split_first() {
        return format!("{}:{{{}}}", Value::from(*key), nested_members(rest, added));
    }
    let members: Vec<String> = added
        .iter()
        .map(|(key, value)| format!("{}:{value}", Value::from(key.as_str())))
        .collect();
    members.join(",")
}
