//! Collects the fields of a stream into whole events of bounded size, as a client does.

use std::mem::take;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

use super::{Field, Token, Tokenizer};
use crate::base::body::BoxError;

/// The fields between two blank lines. Bytes that are not UTF-8 are replaced with U+FFFD.
///
/// An event may have no data: MCP servers send an `id` or a `retry` by itself, for the client to
/// resume with.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// The event's type, from its last `event` field. An empty type counts as none.
    pub kind: Option<String>,
    /// The values of the event's `data` fields, joined by line feeds.
    pub data: Option<String>,
    /// The value of the event's last `id` field.
    pub id: Option<String>,
    /// How many milliseconds the client should wait before it reconnects.
    pub retry: Option<u64>,
}

impl Event {
    /// Returns the JSON-RPC message that this event carries: its data, unless that is blank or the
    /// event has a type other than `message`.
    pub fn message(&self) -> Option<&str> {
        if !matches!(self.kind.as_deref(), None | Some("message")) {
            return None;
        }
        self.data.as_deref().filter(|data| !data.trim().is_empty())
    }
}

/// The reason why an event stream could not be read to its end.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// An event is larger than the limit, which is given in bytes.
    #[error("an event is over the limit of {0} bytes")]
    TooLarge(usize),
    /// The connection under the stream failed.
    #[error("the event stream broke off")]
    Transport(#[source] BoxError),
}

/// Turns the chunks of one stream into [`Event`]s. An event that the stream's end cuts short is
/// never returned.
pub struct Decoder {
    tokenizer: Tokenizer,
    limit: usize,
    /// The bytes in the current event's values, plus one for each finished field.
    size: usize,
    /// The current event, without its data.
    event: Event,
    /// The current event's data, with a line feed after each finished line.
    data: Vec<u8>,
    /// The value of the current field, if that is not `data`.
    value: Vec<u8>,
}

impl Decoder {
    /// Creates a decoder that accepts at most `limit` bytes of field values in one event.
    pub fn new(limit: usize) -> Self {
        Self {
            tokenizer: Tokenizer::default(),
            limit,
            size: 0,
            event: Event::default(),
            data: Vec::new(),
            value: Vec::new(),
        }
    }

    /// Takes bytes off the front of `chunk` until an event is complete. Returns `None` once `chunk`
    /// is empty.
    ///
    /// # Errors
    ///
    /// Returns [`ReadError::TooLarge`] as soon as an event passes the limit. Stop reading the
    /// stream then.
    pub fn next_event(&mut self, chunk: &mut &[u8]) -> Result<Option<Event>, ReadError> {
        while let Some(token) = self.tokenizer.next_token(chunk) {
            match token {
                Token::Value(field, bytes) => {
                    self.size += bytes.len();
                    self.check_size()?;
                    if field == Field::Data {
                        self.data.extend_from_slice(bytes);
                    } else {
                        self.value.extend_from_slice(bytes);
                    }
                }
                Token::EndOfField(field) => {
                    self.check_size()?;
                    self.size += 1;
                    self.end_field(field);
                }
                Token::EndOfEvent => {
                    let event = self.end_event();
                    if event != Event::default() {
                        return Ok(Some(event));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Returns how many bytes of an unfinished event the decoder holds.
    pub fn buffered(&self) -> usize {
        self.size
    }

    fn check_size(&self) -> Result<(), ReadError> {
        if self.size > self.limit {
            return Err(ReadError::TooLarge(self.limit));
        }
        Ok(())
    }

    /// Stores the field's value. The standard has a client ignore an id with a NUL, and a delay
    /// that is no number.
    fn end_field(&mut self, field: Field) {
        let value = into_text(take(&mut self.value));
        match field {
            Field::Data => self.data.push(b'\n'),
            Field::Event if value.is_empty() => self.event.kind = None,
            Field::Event => self.event.kind = Some(value),
            Field::Id if value.contains('\0') => {}
            Field::Id => self.event.id = Some(value),
            Field::Retry => {
                if value.bytes().all(|byte| byte.is_ascii_digit())
                    && let Ok(milliseconds) = value.parse()
                {
                    self.event.retry = Some(milliseconds);
                }
            }
        }
    }

    fn end_event(&mut self) -> Event {
        self.size = 0;
        let mut event = take(&mut self.event);
        let mut data = take(&mut self.data);
        // The last line feed is not part of the data.
        if data.pop().is_some() {
            event.data = Some(into_text(data));
        }
        event
    }
}

/// Returns the complete events in `bytes`, which is the start of a stream.
pub fn parse(mut bytes: &[u8]) -> Vec<Event> {
    let mut decoder = Decoder::new(usize::MAX);
    let mut events = Vec::new();
    while let Ok(Some(event)) = decoder.next_event(&mut bytes) {
        events.push(event);
    }
    events
}

/// Decodes a stream of chunks into events of at most `limit` bytes each. The stream ends after its
/// first error.
pub fn events<S, E>(chunks: S, limit: usize) -> impl Stream<Item = Result<Event, ReadError>>
where
    S: Stream<Item = Result<Bytes, E>>,
    E: Into<BoxError>,
{
    let start = (Box::pin(chunks), Decoder::new(limit), Bytes::new());
    stream::try_unfold(start, |(mut chunks, mut decoder, mut chunk)| async move {
        loop {
            let mut unread = &chunk[..];
            if let Some(event) = decoder.next_event(&mut unread)? {
                let rest = chunk.slice_ref(unread);
                return Ok(Some((event, (chunks, decoder, rest))));
            }
            // An idle stream must not keep its last chunk in memory.
            drop(chunk);
            let Some(next) = chunks.next().await else {
                return Ok(None);
            };
            chunk = next.map_err(|error| ReadError::Transport(error.into()))?;
        }
    })
}

/// Decodes UTF-8, and copies the bytes only if some of them have to be replaced.
fn into_text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}
