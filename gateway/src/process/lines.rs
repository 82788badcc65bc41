//! A client's lines on stdin, each within a bound.

use std::fmt;
use std::io::{self, BufRead, Read};

use bytes::Bytes;
use seatgate::{Limits, Message, Refusal};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use tokio::sync::mpsc;

/// One line with its ending, or the start of one that is too long.
pub struct Line {
    bytes: Bytes,
    cut: bool,
}

/// Reads ahead by one line. A line that is too long is reported as soon as it passes the limit.
pub fn from_stdin(limits: &Limits) -> mpsc::Receiver<Line> {
    let (sender, receiver) = mpsc::channel(1);
    let limit = limits.max_body();
    std::thread::spawn(move || {
        if let Err(error) = split(io::stdin().lock(), limit, |line| {
            sender.blocking_send(line).is_ok()
        }) {
            tracing::warn!(%error, "cannot read stdin, so the input has ended");
        }
    });
    receiver
}

impl Line {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_blank(&self) -> bool {
        !self.cut && self.bytes.trim_ascii().is_empty()
    }

    pub fn parse(&self, limits: &Limits) -> Result<Message, Refusal> {
        if self.cut {
            return Err(Refusal::TooLarge(limits.max_body()));
        }
        let content = self.bytes.strip_suffix(b"\n").unwrap_or(&self.bytes);
        Message::parse(
            self.bytes
                .slice_ref(content.strip_suffix(b"\r").unwrap_or(content)),
            limits,
        )
    }

    /// Logs the refusal and returns the reply. Only the id ties a reply to its request here, so it is
    /// taken from as much of the line as can be read.
    pub fn refuse(&self, refusal: &Refusal) -> String {
        tracing::warn!(reason = refusal.reason(), "refused a line: {refusal}");
        let mut envelope = Envelope::default();
        let text = self
            .bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&self.bytes);
        let _ = serde_json::Deserializer::from_slice(text).deserialize_map(&mut envelope);
        let mut request = None;
        if envelope.has_method
            && let Some(id) = envelope.id
        {
            let stand_in = format!(r#"{{"jsonrpc":"2.0","id":{id},"method":""}}"#);
            request = Message::parse(stand_in, &Limits::default()).ok();
        }
        refusal.to_json(request.as_ref())
    }
}

fn split(
    mut input: impl BufRead,
    limit: usize,
    mut take: impl FnMut(Line) -> bool,
) -> io::Result<()> {
    let room = limit + "\r\n".len();
    loop {
        let mut bytes = Vec::new();
        input
            .by_ref()
            .take(room as u64)
            .read_until(b'\n', &mut bytes)?;
        let cut = bytes.len() == room && !bytes.ends_with(b"\n");
        if bytes.is_empty()
            || !take(Line {
                bytes: bytes.into(),
                cut,
            })
        {
            return Ok(());
        }
        if cut {
            input.skip_until(b'\n')?;
        }
    }
}

#[derive(Default)]
struct Envelope {
    id: Option<Box<RawValue>>,
    has_method: bool,
}

impl<'de> Visitor<'de> for &mut Envelope {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            self.has_method |= key == "method";
            if key == "id" {
                self.id = Some(members.next_value()?);
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lines(input: &[u8], limit: usize) -> Vec<Line> {
        let mut lines = Vec::new();
        let keep = |line| {
            lines.push(line);
            true
        };
        split(input, limit, keep).unwrap();
        lines
    }

    #[test]
    fn the_limit_does_not_count_the_line_ending() {
        let message = r#"{"jsonrpc":"2.0","method":"a"}"#;
        for ending in ["", "\n", "\r\n"] {
            for (limit, fits) in [(message.len(), true), (message.len() - 1, false)] {
                let line = lines(format!("{message}{ending}").as_bytes(), limit).remove(0);
                assert_eq!(
                    line.parse(&Limits::default().body(limit).unwrap()).is_ok(),
                    fits,
                    "{ending:?}"
                );
            }
        }
    }

    #[test]
    fn a_refused_response_is_not_answered_under_the_servers_id() {
        let line = lines(br#"{"jsonrpc":"2.0","id":4,"result":{"a":1,"a":2}}"#, 99).remove(0);
        assert!(line.refuse(&Refusal::TooLarge(1)).contains(r#""id":null"#));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_line_comes_out_once_and_no_tail_becomes_a_line(input in "[a{}\":\r\n]{0,80}", limit in 1..12_usize) {
            let lines = lines(input.as_bytes(), limit);
            let written = input.split_inclusive('\n').collect::<Vec<_>>();
            prop_assert_eq!(lines.len(), written.len());
            for (line, written) in lines.iter().zip(written) {
                prop_assert!(line.bytes.len() <= limit + 2);
                prop_assert!(line.cut || line.bytes == written);
                prop_assert!(serde_json::from_str::<IgnoredAny>(&line.refuse(&Refusal::TooLarge(1))).is_ok());
            }
        }
    }
}
