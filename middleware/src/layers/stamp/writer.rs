//! Writing the stamp's headers, into a request's map or as lines.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const IN_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
const IN_LIST: &AsciiSet = &IN_VALUE.add(b',');

/// A header whose value is empty is left out.
pub(super) enum Writer<'a> {
    Map(&'a mut HeaderMap),
    Lines(&'a mut String),
}

impl Writer<'_> {
    /// For anyone's text, which it encodes.
    #[inline]
    pub fn put(&mut self, name: &'static str, text: &str) {
        self.put_with(name, |value| encode(text, IN_VALUE, value));
    }

    pub fn put_list(&mut self, name: &'static str, items: &[String]) {
        self.put_with(name, |value| {
            for (index, item) in items.iter().filter(|item| !item.is_empty()).enumerate() {
                value.push_str(if index == 0 { "" } else { "," });
                encode(item, IN_LIST, value);
            }
        });
    }

    /// For visible ASCII that no caller has chosen.
    #[inline]
    pub fn put_plain(&mut self, name: &'static str, text: &str) {
        self.put_with(name, |value| value.push_str(text));
    }

    /// The same for what `write` appends.
    #[inline]
    pub fn put_with(&mut self, name: &'static str, write: impl FnOnce(&mut String)) {
        match self {
            Self::Lines(lines) => {
                let start = lines.len();
                lines.push_str(name);
                lines.push_str(": ");
                write(lines);
                if lines.len() == start + name.len() + 2 {
                    lines.truncate(start)
                } else {
                    lines.push_str("\r\n")
                }
            }
            Self::Map(headers) => {
                let mut value = String::new();
                write(&mut value);
                insert(headers, name, value);
            }
        }
    }
}

fn insert(headers: &mut HeaderMap, name: &'static str, value: String) {
    if let Some(value) = HeaderValue::try_from(value)
        .ok()
        .filter(|value| !value.is_empty())
    {
        headers.insert(HeaderName::from_static(name), value);
    }
}

fn encode(text: &str, set: &'static AsciiSet, value: &mut String) {
    // `fold` has no early exit, so the usual value is cleared in a few vector instructions.
    if text.bytes().fold(true, |all, byte| {
        all & byte.is_ascii_graphic() & (byte != b'%') & (byte != b',')
    }) {
        value.push_str(text);
    } else {
        value.extend(utf8_percent_encode(text, set));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn lines_say_what_the_map_does_whatever_the_text(text in "(.|\r|\n|\0|[,% :]){0,12}") {
            let mut map = HeaderMap::new();
            let mut lines = String::new();
            for mut writer in [Writer::Map(&mut map), Writer::Lines(&mut lines)] {
                writer.put("a", &text);
                writer.put_list("b", &[text.clone(), "c".into()]);
            }
            let written = map.iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()));
            prop_assert_eq!(lines, written.collect::<String>());
        }
    }
}
