//! Reads and writes server-sent events (SSE), by the rules of the WHATWG HTML standard.
//!
//! A line ends with CR, LF or CRLF, and a blank line ends an event. A chunk of the stream may end
//! anywhere, even between a CR and its LF. A byte-order mark at the start, comments and unknown
//! fields are skipped.
//!
//! ```
//! use seatgate::util::sse;
//!
//! let stream = format!("{}{}", sse::KEEP_ALIVE, sse::message(r#"{"id":1,"result":{}}"#));
//! let events = sse::parse(stream.as_bytes());
//! assert_eq!(events.len(), 1);
//! assert_eq!(events[0].message(), Some(r#"{"id":1,"result":{}}"#));
//! ```

mod decoder;
mod position;
mod raw_event;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use self::decoder::{Decoder, Event, ReadError, events, parse};
pub use self::position::Position;
pub(crate) use self::position::{Piece, PieceKind};
pub(crate) use self::raw_event::{Line, RawEvent};
pub(crate) use self::tokenizer::{Field, Token, Tokenizer};

/// The media type of an event stream.
pub const MEDIA_TYPE: &str = "text/event-stream";

/// A comment that keeps an idle connection open. Clients ignore it.
pub const KEEP_ALIVE: &str = ": keep-alive\n\n";

/// The UTF-8 byte-order mark.
const BOM: &[u8] = "\u{feff}".as_bytes();

/// Returns the event that carries the JSON-RPC message `json`.
///
/// The message takes a single `data` line. A line break in JSON can only be white space, so it
/// becomes a space.
pub fn message(json: &str) -> String {
    const START: &str = "event: message\ndata:";
    const END: &str = "\n\n";
    let mut event = String::with_capacity(START.len() + 1 + json.len() + END.len());
    event.push_str(START);
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\r', b'\n', json.as_bytes()).chain([json.len()]) {
        event.push(' ');
        event.push_str(&json[start..end]);
        start = end + 1;
    }
    event.push_str(END);
    event
}
