//! Splits an event stream into the values of its fields as it passes, without buffering them.

use super::{BOM, PieceKind, Position};

/// The length of the longest field name, with a byte-order mark before it.
const LONGEST_NAME: usize = BOM.len() + "retry".len();

/// A field that the standard defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Data,
    Event,
    Id,
    Retry,
}

/// What a [`Tokenizer`] found. Comments and unknown fields produce no token.
pub(crate) enum Token<'a> {
    /// All or part of a field's value.
    Value(Field, &'a [u8]),
    /// The end of a field's line. The CR or LF is the last byte that was taken from the chunk.
    EndOfField(Field),
    /// A blank line.
    EndOfEvent,
}

/// Turns the chunks of one stream into [`Token`]s.
#[derive(Default)]
pub(crate) struct Tokenizer {
    position: Position,
    state: State,
    /// The start of the current line's field name, which may arrive in several chunks.
    name: [u8; LONGEST_NAME],
    name_length: usize,
    is_past_first_line: bool,
}

/// The part of the current line that comes next.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Name,
    /// The colon has been read. One space may follow, which is not part of the value.
    AfterColon(Field),
    Value(Field),
    /// The line is a comment or an unknown field.
    Ignored,
}

impl Tokenizer {
    /// Takes bytes off the front of `chunk` until it has a token. Returns `None` once `chunk` is
    /// empty.
    pub fn next_token<'a>(&mut self, chunk: &mut &'a [u8]) -> Option<Token<'a>> {
        loop {
            let piece = self.position.next_piece(chunk)?;
            let token = match piece.kind {
                PieceKind::Text => self.read_text(piece.bytes),
                PieceKind::LineEnd => self.end_line().map(Token::EndOfField),
                PieceKind::BlankLine => {
                    self.is_past_first_line = true;
                    Some(Token::EndOfEvent)
                }
                PieceKind::FeedAfterCr => None,
            };
            if token.is_some() {
                return token;
            }
        }
    }

    fn read_text<'a>(&mut self, mut text: &'a [u8]) -> Option<Token<'a>> {
        while let Some((&byte, rest)) = text.split_first() {
            match self.state {
                State::Name => {
                    self.read_name(byte);
                    text = rest;
                }
                State::AfterColon(field) => {
                    self.state = State::Value(field);
                    if byte == b' ' {
                        text = rest;
                    }
                }
                State::Value(field) => return Some(Token::Value(field, text)),
                State::Ignored => break,
            }
        }
        None
    }

    fn read_name(&mut self, byte: u8) {
        if byte == b':' {
            self.state = self.named_field().map_or(State::Ignored, State::AfterColon);
        } else if self.name_length < LONGEST_NAME {
            self.name[self.name_length] = byte;
            self.name_length += 1;
        } else {
            self.state = State::Ignored;
        }
    }

    /// Prepares for the next line, and returns the field of the line that ended.
    fn end_line(&mut self) -> Option<Field> {
        let field = match self.state {
            // A line without a colon is a field with an empty value.
            State::Name => self.named_field(),
            State::AfterColon(field) | State::Value(field) => Some(field),
            State::Ignored => None,
        };
        self.state = State::Name;
        self.name_length = 0;
        self.is_past_first_line = true;
        field
    }

    fn named_field(&self) -> Option<Field> {
        let mut name = &self.name[..self.name_length];
        if !self.is_past_first_line {
            name = name.strip_prefix(BOM).unwrap_or(name);
        }
        match name {
            b"data" => Some(Field::Data),
            b"event" => Some(Field::Event),
            b"id" => Some(Field::Id),
            b"retry" => Some(Field::Retry),
            _ => None,
        }
    }
}
