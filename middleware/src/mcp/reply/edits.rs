//! Changing parts of a JSON text, and leaving every other byte as it was.

use std::borrow::Cow;
use std::ops::Range;

use crate::mcp::json::{elements, offset};

/// The parts of a text that are to be replaced. They must not overlap.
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

    /// `part` is a slice of the text.
    pub fn replace(&mut self, part: &str, with: impl Into<Cow<'static, str>>) {
        let start = offset(self.text, part);
        let with = with.into();
        match self.changes.last_mut() {
            Some((last, _)) if with.is_empty() && last.end == start => last.end += part.len(),
            _ => self.changes.push((start..start + part.len(), with)),
        }
    }

    /// Cuts out of `array` each element that `keep` refuses, and one comma with it. `keep` may edit those
    /// that it keeps.
    pub fn retain(&mut self, array: &str, mut keep: impl FnMut(&str, &mut Self) -> bool) {
        let mut kept_any = false;
        let mut last_end = 0;
        let mut leading = None;
        for element in elements(array) {
            let start = offset(array, element);
            if keep(element, self) {
                kept_any = true;
                if let Some(first) = leading.take() {
                    self.replace(&array[first..start], "");
                }
            } else if kept_any {
                self.replace(&array[last_end..start + element.len()], "");
            } else {
                leading.get_or_insert(start);
            }
            last_end = start + element.len();
        }
        if let Some(first) = leading {
            self.replace(&array[first..last_end], "");
        }
    }

    /// The new text, or `None` if it is the old one.
    pub fn applied(mut self) -> Option<String> {
        if self.changes.is_empty() {
            return None;
        }
        self.changes.sort_by_key(|(range, _)| range.start);
        let mut edited = String::with_capacity(self.text.len() + 64);
        let mut copied = 0;
        for (range, with) in self.changes {
            edited.extend([&self.text[copied..range.start], &with]);
            copied = range.end;
        }
        Some(edited + &self.text[copied..])
    }
}
