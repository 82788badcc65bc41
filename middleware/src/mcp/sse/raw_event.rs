//! Reads and replaces the data of a buffered event, and keeps the rest of it as the server framed
//! it.
//!
//! The standard allows a byte-order mark only at the start of a stream, but clients that decode
//! line by line skip one on any line. A filter has to see all that a client might, so this code
//! skips it on any line too.

use std::borrow::Cow;
use std::iter::from_fn;

use super::BOM;
use super::position::text_length;

/// The lines of one event, with their line endings.
#[derive(Clone, Copy)]
pub(crate) struct RawEvent<'a>(pub &'a [u8]);

/// One line of a buffered event.
pub(crate) struct Line<'a> {
    /// The byte-order mark before the text, or nothing.
    bom: &'a [u8],
    pub text: &'a [u8],
    /// CR, LF or CRLF. It is empty if the stream ended within the line.
    pub ending: &'a [u8],
}

impl<'a> RawEvent<'a> {
    /// Returns the values of the `data` lines, joined by line feeds.
    pub fn data(self) -> Cow<'a, [u8]> {
        let mut values = self.lines().filter_map(|line| line.data());
        let mut data = Cow::Borrowed(values.next().unwrap_or_default());
        for value in values {
            data.to_mut().push(b'\n');
            data.to_mut().extend_from_slice(value);
        }
        data
    }

    /// Writes the event to `out`, with `data` in place of its own data.
    ///
    /// The new data goes where the last `data` line was. If `data` is empty, the event gets no
    /// `data` line, and a client takes only its id.
    pub fn write_with_data(self, data: &str, out: &mut Vec<u8>) {
        let mut data_lines_left = self.lines().filter(|line| line.data().is_some()).count();
        for line in self.lines() {
            out.extend_from_slice(line.bom);
            if line.data().is_none() {
                out.extend_from_slice(line.text);
                out.extend_from_slice(line.ending);
                continue;
            }
            data_lines_left -= 1;
            if data_lines_left == 0 && !data.is_empty() {
                line.write_data_in_same_style(data, out);
            }
        }
    }

    fn lines(self) -> impl Iterator<Item = Line<'a>> {
        let mut rest = self.0;
        from_fn(move || {
            if rest.is_empty() {
                return None;
            }
            let line = Line::first_of(rest);
            rest = &rest[line.bom.len() + line.text.len() + line.ending.len()..];
            Some(line)
        })
    }
}

impl<'a> Line<'a> {
    /// Returns the first line of `bytes`.
    pub fn first_of(bytes: &'a [u8]) -> Self {
        let bom_length = if bytes.starts_with(BOM) { BOM.len() } else { 0 };
        let (bom, rest) = bytes.split_at(bom_length);
        let (text, rest) = rest.split_at(text_length(rest));
        let ending = match rest {
            [b'\r', b'\n', ..] => &rest[..2],
            [_, ..] => &rest[..1],
            [] => rest,
        };
        Self { bom, text, ending }
    }

    /// Returns the line's value if it is a `data` field.
    pub fn data(&self) -> Option<&'a [u8]> {
        match self.text.strip_prefix(b"data")? {
            [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
            _ => None,
        }
    }

    /// Returns whether the line looks like a field or a comment, as opposed to other text such as
    /// bare JSON.
    pub fn has_plain_name(&self) -> bool {
        let mut name = self.text.iter().take_while(|&&byte| byte != b':');
        name.all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    }

    /// Writes `data` as `data` lines that have this line's ending, and its space after the colon.
    fn write_data_in_same_style(&self, data: &str, out: &mut Vec<u8>) {
        let separator = if self.ending.is_empty() {
            b"\n"
        } else {
            self.ending
        };
        out.reserve(data.len() + 64);
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', data.as_bytes()).chain([data.len()]) {
            if start > 0 {
                out.extend_from_slice(separator);
            }
            let value = &data[start..end];
            start = end + 1;
            out.extend_from_slice(b"data:");
            // A client drops the first space, so a value that starts with one needs another.
            if self.text.starts_with(b"data: ") || value.starts_with(' ') {
                out.push(b' ');
            }
            out.extend_from_slice(value.as_bytes());
        }
        out.extend_from_slice(self.ending);
    }
}
