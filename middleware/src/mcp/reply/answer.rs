//! Telling how a call ended from its reply as that passes, in JSON or in events, without holding any of it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Result,
    /// With `isError`.
    FailedResult,
    /// With its code.
    Error(Option<i64>),
}

/// Follows the two outer levels of each object. It judges nothing, so on text that is not JSON it may say anything.
#[derive(Default)]
pub(crate) struct AnswerScanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Whether the rest of this line is an event's id, name or comment.
    skips_line: bool,
    /// Whether this is the `data:` before an event's text.
    in_field_name: bool,
    mid_line: bool,
    /// The start of the latest string or number, and its length.
    word: ([u8; 8], usize),
    /// The member of the message that is open, and the one in that.
    keys: [Member; 2],
    found: Option<Answer>,
    answer: Option<Answer>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Member {
    #[default]
    Other,
    Result,
    Error,
    IsError,
    Code,
}

impl AnswerScanner {
    /// Known once the message that holds it is complete.
    pub fn answer(&self) -> Option<Answer> {
        self.answer
    }

    pub fn feed(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first().filter(|_| self.answer.is_none()) {
            if self.in_string && !self.escaped && !matches!(byte, b'"' | b'\\' | b'\n') {
                let plain = memchr::memchr3(b'"', b'\\', b'\n', bytes).unwrap_or(bytes.len());
                bytes[..plain.min(9)]
                    .iter()
                    .for_each(|&byte| self.note(byte));
                bytes = &bytes[plain..];
            } else {
                self.take(byte);
                bytes = rest;
            }
        }
    }

    fn take(&mut self, byte: u8) {
        if matches!(byte, b'\r' | b'\n') {
            (self.in_string, self.escaped, self.skips_line, self.mid_line) =
                (false, false, false, false);
            return;
        }
        // No line of JSON begins with one of these letters.
        if !std::mem::replace(&mut self.mid_line, true) {
            self.skips_line =
                matches!(byte, b'i' | b'e' | b'r') || (byte == b':' && self.depth == 0);
            self.in_field_name = byte == b'd';
        }
        match byte {
            _ if self.skips_line => {}
            _ if self.in_field_name => self.in_field_name = byte != b':',
            _ if self.escaped => self.escaped = false,
            b'\\' if self.in_string => (self.escaped, self.word.1) = (true, usize::MAX / 2),
            b'"' if self.in_string => self.in_string = false,
            b'"' => (self.in_string, self.word.1) = (true, 0),
            b'{' | b'[' => self.open(),
            b':' => self.key(),
            b',' => self.value(),
            b'}' | b']' => {
                self.value();
                self.depth = self.depth.saturating_sub(1);
                self.answer = self.found.filter(|_| self.depth == 0);
            }
            b' ' | b'\t' => {}
            _ => self.note(byte),
        }
    }

    fn open(&mut self) {
        match (self.depth, self.keys[0]) {
            (1, Member::Result) => self.found = Some(Answer::Result),
            (1, Member::Error) => self.found = Some(Answer::Error(None)),
            _ => {}
        }
        (self.depth, self.word.1) = (self.depth + 1, 0);
    }

    fn key(&mut self) {
        let member = match self.word() {
            b"result" => Member::Result,
            b"error" => Member::Error,
            b"isError" => Member::IsError,
            b"code" => Member::Code,
            _ => Member::Other,
        };
        if let Some(key) = self
            .depth
            .checked_sub(1)
            .and_then(|level| self.keys.get_mut(level))
        {
            *key = member;
        }
        self.word.1 = 0;
    }

    fn value(&mut self) {
        match (self.depth, self.keys) {
            (2, [Member::Result, Member::IsError]) if self.word() == b"true" => {
                self.found = Some(Answer::FailedResult)
            }
            (2, [Member::Error, Member::Code]) => {
                self.found = Some(Answer::Error(
                    str::from_utf8(self.word())
                        .ok()
                        .and_then(|code| code.parse().ok()),
                ));
            }
            _ => {}
        }
        self.keys
            .iter_mut()
            .skip(self.depth.saturating_sub(1))
            .for_each(|key| *key = Member::Other);
        self.word.1 = 0;
    }

    fn note(&mut self, byte: u8) {
        self.word
            .0
            .get_mut(self.word.1)
            .into_iter()
            .for_each(|slot| *slot = byte);
        self.word.1 = self.word.1.saturating_add(1);
    }

    fn word(&self) -> &[u8] {
        self.word.0.get(..self.word.1).unwrap_or_default()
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
            let mut scanner = AnswerScanner::default();
            reply[framing].as_bytes().chunks(size).for_each(|chunk| scanner.feed(chunk));
            prop_assert_eq!(scanner.answer(), Some(expected));
        }
    }
}
