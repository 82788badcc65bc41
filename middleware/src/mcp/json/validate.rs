//! RFC 8259's grammar, a depth limit, and no key twice in one object.

use std::hash::{BuildHasher, Hasher, RandomState};

use super::Key;
use super::walk::string_end;

/// Up to this many keys, comparing every pair is cheaper than hashing.
const FEW_KEYS: usize = 8;
/// With this many keys open, room is taken for as many as the text could hold.
const MANY_KEYS: usize = 4096;

/// Why a text was refused, and at which byte. It never quotes the text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Invalid {
    #[error("the body is not valid JSON at byte {0}")]
    Syntax(usize),
    #[error("the body is nested deeper than {0} levels, so flatten it")]
    TooDeep(usize),
    #[error("the key at byte {0} repeats another, or differs from it only in case, so send each key once")]
    Twin(usize),
}

/// Checks that `text`, which is under 4 GiB, is one JSON value at most `depth` levels deep. In the outer
/// `caseless` levels, keys that differ only in case count as the same.
pub(crate) fn validate(text: &str, depth: usize, caseless: usize) -> Result<(), Invalid> {
    let mut parser = Parser { text, at: 0, depth, caseless, keys: Vec::with_capacity(16) };
    parser.value(0)?;
    parser.skip_space();
    if parser.at == text.len() { Ok(()) } else { Err(parser.syntax()) }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    caseless: usize,
    /// For each key of the open objects, its length (later its hash) and where it starts.
    keys: Vec<(u32, u32)>,
}

impl<'a> Parser<'a> {
    fn value(&mut self, level: usize) -> Result<(), Invalid> {
        self.skip_space();
        match self.peek() {
            b'{' | b'[' if level == self.depth => Err(Invalid::TooDeep(self.depth)),
            b'{' => self.object(level + 1),
            b'[' => self.sequence(b']', |parser| parser.value(level + 1)),
            b'"' => self.string(),
            b't' => self.literal("true"),
            b'f' => self.literal("false"),
            b'n' => self.literal("null"),
            _ => self.number(),
        }
    }

    fn object(&mut self, level: usize) -> Result<(), Invalid> {
        let first = self.keys.len();
        self.sequence(b'}', |parser| {
            parser.skip_space();
            let start = parser.at + 1;
            parser.string()?;
            parser.note_key(start);
            parser.skip_space();
            parser.expect(b':')?;
            parser.value(level)
        })?;
        let twin = find_twin(self.text, &mut self.keys[first..], level <= self.caseless);
        self.keys.truncate(first);
        twin.map_or(Ok(()), |start| Err(Invalid::Twin(start as usize - 1)))
    }

    fn note_key(&mut self, start: usize) {
        if self.keys.len() == MANY_KEYS {
            // Room that is never written costs no memory, whereas each doubling leaves a copy behind.
            self.keys.reserve_exact(self.rest().len() / r#""":0,"#.len() + 1);
        }
        self.keys.push(((self.at - 1 - start) as u32, start as u32));
    }

    fn sequence(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        self.at += 1;
        self.skip_space();
        if self.eat(close) {
            return Ok(());
        }
        loop {
            item(self)?;
            self.skip_space();
            if !self.eat(b',') {
                return self.expect(close);
            }
        }
    }

    fn string(&mut self) -> Result<(), Invalid> {
        self.expect(b'"')?;
        loop {
            self.at += plain_run(self.rest());
            if self.eat(b'"') {
                return Ok(());
            }
            self.at += match self.rest() {
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|hex| hex.is_ascii_hexdigit()) => 6,
                _ => return Err(self.syntax()),
            };
        }
    }

    fn number(&mut self) -> Result<(), Invalid> {
        self.eat(b'-');
        if !self.eat(b'0') {
            self.digits()?;
        }
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            self.at += usize::from(matches!(self.peek(), b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Invalid> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count > 0 { Ok(()) } else { Err(self.syntax()) }
    }

    fn literal(&mut self, word: &str) -> Result<(), Invalid> {
        word.bytes().try_for_each(|byte| self.expect(byte))
    }

    fn skip_space(&mut self) {
        while matches!(self.peek(), b' ' | b'\t' | b'\n' | b'\r') {
            self.at += 1;
        }
    }

    fn expect(&mut self, byte: u8) -> Result<(), Invalid> {
        if self.eat(byte) { Ok(()) } else { Err(self.syntax()) }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.at += usize::from(found);
        found
    }

    /// NUL past the end, which no rule accepts.
    fn peek(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn syntax(&self) -> Invalid {
        Invalid::Syntax(self.at)
    }
}

/// How many bytes come before the first quote, backslash or control character.
fn plain_run(bytes: &[u8]) -> usize {
    let is_special = |byte: u8| (byte == b'"') | (byte == b'\\') | (byte < 0x20);
    // `fold` has no early exit, so each block is tested in a few vector instructions.
    let is_plain = |block: &&[u8; 16]| !block.iter().fold(false, |any, &byte| any | is_special(byte));
    let whole = bytes.as_chunks().0.iter().take_while(is_plain).count() * 16;
    whole + bytes[whole..].iter().take_while(|&&byte| !is_special(byte)).count()
}

/// Where a key starts that equals an earlier one.
fn find_twin(text: &str, keys: &mut [(u32, u32)], caseless: bool) -> Option<u32> {
    let form = |start: u32, end: usize| {
        let key = Key(&text[start as usize..end]);
        if caseless { key.folded() } else { key.decoded() }
    };
    let same = |a: &str, b: &str| if caseless { a.eq_ignore_ascii_case(b) } else { a == b };
    if keys.len() <= FEW_KEYS {
        let mut forms = [const { std::borrow::Cow::Borrowed("") }; FEW_KEYS];
        return keys.iter().enumerate().find_map(|(index, &(length, start))| {
            forms[index] = form(start, (start + length) as usize);
            forms[..index].iter().any(|earlier| same(earlier, &forms[index])).then_some(start)
        });
    }
    // The hash is keyed, so a caller cannot pick keys that collide. Eight bytes a key keep memory near the body's size.
    let keyed = RandomState::new();
    for (slot, start) in keys.iter_mut() {
        let mut hasher = keyed.build_hasher();
        let form = form(*start, (*start + *slot) as usize);
        if caseless {
            hasher.write(form.to_ascii_lowercase().as_bytes());
        } else {
            hasher.write(form.as_bytes());
        }
        *slot = hasher.finish() as u32;
    }
    keys.sort_unstable_by_key(|&(hash, start)| u64::from(hash) << 32 | u64::from(start));
    let form_at = |start: u32| form(start, string_end(text.as_bytes(), start as usize) - 1);
    keys.chunk_by(|a, b| a.0 == b.0).find_map(|alike| {
        let is_twin = |&index: &usize| {
            alike[..index].iter().any(|other| same(&form_at(other.1), &form_at(alike[index].1)))
        };
        (1..alike.len()).find(is_twin).map(|index| alike[index].1)
    })
}
