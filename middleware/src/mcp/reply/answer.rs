//! Finds out how a call ended by scanning its reply as it passes, without buffering any of it.

use crate::mcp::json::{StringEnd, find_string_end};
use crate::mcp::sse::{Field, Token, Tokenizer};

/// The way in which a server answered a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Result,
    /// A result whose `isError` is true.
    FailedResult,
    /// A JSON-RPC error, with its code if that is a short integer.
    Error(Option<i64>),
}

/// Looks for the [`Answer`] in a reply. It does not validate, so its finding means nothing if the
/// reply is not JSON.
pub(crate) struct AnswerScanner {
    /// `None` if the reply is plain JSON.
    events: Option<Tokenizer>,
    message: MessageScanner,
}

impl AnswerScanner {
    pub fn new(is_event_stream: bool) -> Self {
        Self {
            events: is_event_stream.then(Tokenizer::default),
            message: MessageScanner::default(),
        }
    }

    /// Returns the answer, once the whole message that holds it has been fed.
    pub fn answer(&self) -> Option<Answer> {
        self.message.answer
    }

    /// Scans the next bytes of the reply.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        let Some(events) = &mut self.events else {
            self.message.feed(bytes);
            return;
        };
        while self.message.answer.is_none()
            && let Some(token) = events.next_token(&mut bytes)
        {
            match token {
                Token::Value(Field::Data, data) => self.message.feed(data),
                Token::EndOfEvent => self.message = MessageScanner::default(),
                Token::Value(..) | Token::EndOfField(_) => {}
            }
        }
    }
}

/// Follows the keys in the two outer levels of one JSON-RPC message.
#[derive(Default)]
struct MessageScanner {
    /// How many objects and arrays are open.
    depth: usize,
    is_in_string: bool,
    is_after_backslash: bool,
    /// The latest string, number or literal.
    word: Word,
    /// The key whose value is being read in the message, and the key within that value.
    keys: [Member; 2],
    /// What the message has shown so far.
    found: Option<Answer>,
    /// What the message showed, once it is complete.
    answer: Option<Answer>,
}

/// The keys that decide the answer.
#[derive(Clone, Copy, Default, PartialEq)]
enum Member {
    #[default]
    Other,
    Result,
    Error,
    IsError,
    Code,
}

impl MessageScanner {
    fn feed(&mut self, mut bytes: &[u8]) {
        while self.answer.is_none()
            && let Some((&byte, rest)) = bytes.split_first()
        {
            if self.is_in_string && !self.is_after_backslash {
                bytes = self.read_string(bytes);
            } else {
                self.read_byte(byte);
                bytes = rest;
            }
        }
    }

    /// Reads up to the end of the current string, and returns the bytes that follow it. A word with
    /// an escape keeps its backslash, and so matches no key of interest.
    fn read_string<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let end = find_string_end(bytes);
        if let StringEnd::At(quote) = end {
            self.word.extend(&bytes[..quote]);
            self.is_in_string = false;
            return &bytes[quote + 1..];
        }
        self.word.extend(bytes);
        self.is_after_backslash = end == StringEnd::AfterEscape;
        &[]
    }

    /// Reads a byte outside a string, or one that follows a backslash.
    fn read_byte(&mut self, byte: u8) {
        match byte {
            _ if self.is_after_backslash => self.is_after_backslash = false,
            b'"' => {
                self.is_in_string = true;
                self.word.clear();
            }
            b'{' | b'[' => self.open_container(),
            b':' => self.end_key(),
            b',' => self.end_value(),
            b'}' | b']' => {
                self.end_value();
                self.depth = self.depth.saturating_sub(1);
                if self.depth == 0 {
                    self.answer = self.found;
                }
            }
            b' ' | b'\t' | b'\r' | b'\n' => {}
            _ => self.word.extend(&[byte]),
        }
    }

    fn open_container(&mut self) {
        match (self.depth, self.keys[0]) {
            (1, Member::Result) => self.found = Some(Answer::Result),
            (1, Member::Error) => self.found = Some(Answer::Error(None)),
            _ => {}
        }
        self.depth += 1;
        self.word.clear();
    }

    fn end_key(&mut self) {
        if let 1 | 2 = self.depth {
            self.keys[self.depth - 1] = match self.word.get() {
                b"result" => Member::Result,
                b"error" => Member::Error,
                b"isError" => Member::IsError,
                b"code" => Member::Code,
                _ => Member::Other,
            };
        }
        self.word.clear();
    }

    fn end_value(&mut self) {
        match (self.depth, self.keys) {
            (2, [Member::Result, Member::IsError]) if self.word.get() == b"true" => {
                self.found = Some(Answer::FailedResult);
            }
            (2, [Member::Error, Member::Code]) => {
                let code = str::from_utf8(self.word.get()).unwrap_or_default();
                self.found = Some(Answer::Error(code.parse().ok()));
            }
            _ => {}
        }
        for key in self.keys.iter_mut().skip(self.depth.saturating_sub(1)) {
            *key = Member::Other;
        }
        self.word.clear();
    }
}

/// A buffer for a token of up to eight bytes. A longer token reads as empty.
#[derive(Default)]
struct Word {
    bytes: [u8; 8],
    length: usize,
}

impl Word {
    fn extend(&mut self, more: &[u8]) {
        let end = self.length.saturating_add(more.len());
        if let Some(free) = self.bytes.get_mut(self.length..end) {
            free.copy_from_slice(more);
        }
        self.length = end;
    }

    fn clear(&mut self) {
        self.length = 0;
    }

    fn get(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn the_answer_is_found_whatever_surrounds_it_and_however_it_is_split(
            text in r#"(["\\{}\[\]:,\n]|isError|true|error|data|[a-z ]){0,12}"#,
            kind in 0..4_usize,
            framing in 0..4_usize,
            size in 1..40_usize,
        ) {
            let decoy = json!({"isError": true, "error": {"code": 1}, "result": {}, "data": text, &text: [text]});
            let (message, expected) = [
                (json!({"id": text, "result": {"content": [decoy], "z": decoy}}), Answer::Result),
                (json!({"id": 1, "result": {"isError": false, "z": true}}), Answer::Result),
                (json!({"id": 1, "result": {"a": decoy, "isError": true, "z": text}}), Answer::FailedResult),
                (json!({"error": {"code": -32602, "data": decoy}, "id": text}), Answer::Error(Some(-32602))),
            ][kind].clone();
            let progress = format!(": {{\"\r\nid: {{\"result\":{{}}}}\ndata: {}\n\n", json!({"method": "m", "params": decoy}));
            let reply = [
                message.to_string(),
                format!("{message:#}"),
                format!("{progress}event: message\r\ndata: {message}\r\n\r\n"),
                format!("{progress}data: {}\n\n", format!("{message:#}").replace('\n', "\ndata: ")),
            ];
            let mut scanner = AnswerScanner::new(framing >= 2);
            for chunk in reply[framing].as_bytes().chunks(size) {
                scanner.feed(chunk);
            }
            prop_assert_eq!(scanner.answer(), Some(expected));
        }
    }
}
