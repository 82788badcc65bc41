//! Finds where the lines and events of a stream end. Every reader of event streams is built on
//! this.

/// Tracks how far into a line and an event a stream has got. It keeps none of the stream's bytes.
#[derive(Clone, Debug, Default)]
pub struct Position {
    /// Whether the last byte was a CR, which an LF may still complete.
    is_after_cr: bool,
    /// Whether the current line has any text.
    is_in_line: bool,
    /// Whether there has been any text since the last blank line.
    is_in_event: bool,
}

/// A run of bytes from a stream. Joined in order, the pieces are the stream.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a> {
    pub kind: PieceKind,
    pub bytes: &'a [u8],
}

/// The role that a [`Piece`] has in the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PieceKind {
    /// All or part of a line's text.
    Text,
    /// The CR or LF that ends a line with text.
    LineEnd,
    /// The CR or LF of a blank line, which ends an event.
    BlankLine,
    /// The LF of a CRLF. The line already ended at the CR, because the next byte may never arrive.
    FeedAfterCr,
}

impl Position {
    /// Moves past the next bytes of the stream.
    pub fn advance(&mut self, mut bytes: &[u8]) {
        // Nothing before the last byte of text affects the position.
        if let Some(last_text) = bytes
            .iter()
            .rposition(|byte| !matches!(byte, b'\r' | b'\n'))
        {
            bytes = &bytes[last_text..];
        }
        while self.next_piece(&mut bytes).is_some() {}
    }

    /// Returns whether an event or comment can be inserted here without changing another event.
    pub fn is_between_events(&self) -> bool {
        !self.is_in_event
    }

    /// Takes the next piece off the front of `chunk`. Returns `None` once `chunk` is empty.
    pub(crate) fn next_piece<'a>(&mut self, chunk: &mut &'a [u8]) -> Option<Piece<'a>> {
        let first = *chunk.first()?;
        let kind = match first {
            b'\n' if self.is_after_cr => PieceKind::FeedAfterCr,
            b'\r' | b'\n' if self.is_in_line => PieceKind::LineEnd,
            b'\r' | b'\n' => PieceKind::BlankLine,
            _ => PieceKind::Text,
        };
        self.is_after_cr = first == b'\r';
        self.is_in_line = kind == PieceKind::Text;
        let mut length = 1;
        match kind {
            PieceKind::Text => {
                self.is_in_event = true;
                length = text_length(chunk);
            }
            PieceKind::BlankLine => self.is_in_event = false,
            PieceKind::LineEnd | PieceKind::FeedAfterCr => {}
        }
        let (bytes, rest) = chunk.split_at(length);
        *chunk = rest;
        Some(Piece { kind, bytes })
    }
}

/// Returns how many bytes come before the first line ending.
pub(super) fn text_length(bytes: &[u8]) -> usize {
    memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len())
}
