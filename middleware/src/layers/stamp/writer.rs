//! Encoding the values of the stamp's headers.

use bytes::BytesMut;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const IN_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
const IN_LIST: &AsciiSet = &IN_VALUE.add(b',');

/// Enough room for the usual stamp.
const USUAL_HEADERS: usize = 14;
const USUAL_BYTES: usize = 384;

/// Adds headers to a request. Their values share one allocation, and a header with an empty value
/// is left out.
pub(super) struct Writer<'a> {
    headers: &'a mut HeaderMap,
    /// The value that is being written.
    value: BytesMut,
}

impl<'a> Writer<'a> {
    pub fn new(headers: &'a mut HeaderMap) -> Self {
        headers.reserve(USUAL_HEADERS);
        Self {
            headers,
            value: BytesMut::with_capacity(USUAL_BYTES),
        }
    }

    /// Writes any text, percent-encoded where it is not visible ASCII.
    pub fn put(&mut self, name: HeaderName, text: &str) {
        self.encode(text, IN_VALUE);
        self.finish(name);
    }

    /// Writes `items` percent-encoded and separated by commas.
    pub fn put_list(&mut self, name: HeaderName, items: &[String]) {
        for item in items {
            if !self.value.is_empty() && !item.is_empty() {
                self.value.extend_from_slice(b",");
            }
            self.encode(item, IN_LIST);
        }
        self.finish(name);
    }

    /// Writes `parts` one after another, unencoded. They must be visible ASCII that no caller has
    /// chosen.
    pub fn put_plain(&mut self, name: HeaderName, parts: &[&str]) {
        for part in parts {
            self.value.extend_from_slice(part.as_bytes());
        }
        self.finish(name);
    }

    fn encode(&mut self, text: &str, set: &'static AsciiSet) {
        // `fold` has no early exit, so the usual value is cleared in a few vector instructions.
        let is_plain = text.bytes().fold(true, |all, byte| {
            all & byte.is_ascii_graphic() & (byte != b'%') & (byte != b',')
        });
        if is_plain {
            self.value.extend_from_slice(text.as_bytes());
            return;
        }
        for part in utf8_percent_encode(text, set) {
            self.value.extend_from_slice(part.as_bytes());
        }
    }

    /// Makes what has been written so far the value of the header `name`.
    fn finish(&mut self, name: HeaderName) {
        if !self.value.is_empty()
            && let Ok(value) = HeaderValue::from_maybe_shared(self.value.split().freeze())
        {
            self.headers.insert(name, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use http::header::{ALLOW, FROM};
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;

    use super::*;

    fn decoded(text: &str) -> String {
        assert!(text.bytes().all(|byte| byte.is_ascii_graphic()));
        percent_decode_str(text).decode_utf8().unwrap().into_owned()
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn any_text_is_visible_ascii_that_decodes_to_itself(text in "(.|\r|\n|\0|[,% :]){1,12}") {
            let items = [text.clone(), "c".into()];
            let mut headers = HeaderMap::new();
            let mut writer = Writer::new(&mut headers);
            writer.put(FROM, &text);
            writer.put_list(ALLOW, &items);
            prop_assert_eq!(decoded(headers[FROM].to_str().unwrap()), text);
            let listed: Vec<_> = headers[ALLOW].to_str().unwrap().split(',').map(decoded).collect();
            prop_assert_eq!(listed, items);
        }
    }
}
