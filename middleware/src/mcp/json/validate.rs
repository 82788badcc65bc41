//! RFC 8259's grammar, a depth limit, and no key twice in one object.

use super::walk::{members, offset};
use std::hash::{BuildHasher, Hasher, RandomState};

use super::Key;
use super::walk::string_end;

/// Up to this many keys, comparing every pair is cheaper than hashing.
const FEW_KEYS: usize = 8;
/// With this many keys open, room is taken for as many as the text could hold.
const MANY_KEYS: usize = 4096;
const MOST_OUTLINED: usize = 12;

/// Why a text was refused, and at which byte. It never quotes the text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Invalid {
    #[error("the body is not valid JSON at byte {0}")]
    Syntax(usize),
    #[error("the body is nested deeper than {0} levels, so flatten it")]
    TooDeep(usize),
    #[error(
        "the key at byte {0} repeats another, or differs from it only in case, so send each key once"
    )]
    Twin(usize),
}

/// Checks that `text`, which is under 4 GiB, is one JSON value at most `depth` levels deep. In the outer
/// `caseless` levels, keys that differ only in case count as the same.
pub(crate) fn validate(text: &str, depth: usize, caseless: usize) -> Result<(), Invalid> {
    outline(text, depth, caseless).map(drop)
}

/// The same, and notes where the members of the two outer levels are.
pub(crate) fn outline(text: &str, depth: usize, caseless: usize) -> Result<Outline<'_>, Invalid> {
    let outline = Outline {
        text,
        members: [[0; 5]; MOST_OUTLINED],
        count: 0,
    };
    let mut parser = Parser {
        text,
        at: 0,
        depth,
        caseless,
        keys: Vec::with_capacity(16),
        outline,
    };
    parser.value(0)?;
    parser.skip_space();
    if parser.at == text.len() {
        Ok(parser.outline)
    } else {
        Err(parser.syntax())
    }
}

/// Spares a message's envelope and `params` a second walk.
pub(crate) struct Outline<'a> {
    text: &'a str,
    /// Where the object of each starts, and where its key and its value start and end.
    members: [[u32; 5]; MOST_OUTLINED],
    /// Of all, even if they did not fit.
    count: usize,
}

impl<'a> Outline<'a> {
    /// What [`members`] gives for `object`, which is a slice of the text at one of its two outer levels, or empty.
    pub fn members(&self, object: &'a str) -> impl Iterator<Item = (Key<'a>, &'a str)> {
        let object = object.trim_ascii_start();
        let noted = self.members.get(..self.count);
        let start = (!object.is_empty()).then(|| offset(self.text, object) as u32);
        let part = |start: u32, end: u32| &self.text[start as usize..end as usize];
        let own = noted
            .unwrap_or_default()
            .iter()
            .filter(move |member| Some(member[0]) == start);
        let own = own.map(move |&[_, key, key_end, value, value_end]| {
            (Key(part(key, key_end)), part(value, value_end))
        });
        own.chain(members(if noted.is_some() { "" } else { object }))
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    caseless: usize,
    /// For each key of the open objects, its length (later its hash) and where it starts.
    keys: Vec<(u32, u32)>,
    outline: Outline<'a>,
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
        let object = self.at;
        self.sequence(b'}', |parser| {
            parser.skip_space();
            let start = parser.at + 1;
            parser.string()?;
            parser.note_key(start);
            let end = parser.at - 1;
            parser.skip_space();
            parser.expect(b':')?;
            parser.skip_space();
            let value = parser.at;
            parser.value(level)?;
            if level <= 2 {
                let Outline { members, count, .. } = &mut parser.outline;
                members.get_mut(*count).into_iter().for_each(|slot| {
                    *slot = [object, start, end, value, parser.at].map(|at| at as u32)
                });
                *count += 1;
            }
            Ok(())
        })?;
        let twin = find_twin(self.text, &mut self.keys[first..], level <= self.caseless);
        self.keys.truncate(first);
        twin.map_or(Ok(()), |start| Err(Invalid::Twin(start as usize - 1)))
    }

    fn note_key(&mut self, start: usize) {
        if self.keys.len() == MANY_KEYS && self.keys.capacity() == MANY_KEYS {
            // Each doubling would leave a copy behind.
            let colons = memchr::memchr_iter(b':', self.rest()).count();
            self.keys
                .reserve_exact(colons.min(self.rest().len() / r#""":0,"#.len()) + 1);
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
                [
                    b'\\',
                    b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                    ..,
                ] => 2,
                [b'\\', b'u', a, b, c, d, ..]
                    if [a, b, c, d].iter().all(|hex| hex.is_ascii_hexdigit()) =>
                {
                    6
                }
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
        let count = self
            .rest()
            .iter()
            .take_while(|byte| byte.is_ascii_digit())
            .count();
        self.at += count;
        if count > 0 {
            Ok(())
        } else {
            Err(self.syntax())
        }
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
        if self.eat(byte) {
            Ok(())
        } else {
            Err(self.syntax())
        }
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
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // The lowest set bit is in the first byte below `limit`.
    let below =
        |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7);
    let special = |word: u64| {
        below(word ^ (ONES * 0x22), 1) | below(word ^ (ONES * 0x5c), 1) | below(word, 0x20)
    };
    let is_special = |byte: u8| (byte == b'"') | (byte == b'\\') | (byte < 0x20);
    // `fold` has no early exit, so each block is tested in a few vector instructions.
    let is_plain = |block: &&[u8; 32]| {
        !block
            .iter()
            .fold(false, |any, &byte| any | is_special(byte))
    };
    let mut at = 0;
    while let Some(word) = bytes[at..].first_chunk() {
        match special(u64::from_le_bytes(*word)) {
            0 => at += 8,
            found => return at + found.trailing_zeros() as usize / 8,
        }
        // Most strings have ended by now.
        if at == 16 {
            at += bytes[at..]
                .as_chunks()
                .0
                .iter()
                .take_while(is_plain)
                .count()
                * 32;
        }
    }
    at + bytes[at..]
        .iter()
        .take_while(|&&byte| !is_special(byte))
        .count()
}

/// Where a key starts that equals an earlier one.
fn find_twin(text: &str, keys: &mut [(u32, u32)], caseless: bool) -> Option<u32> {
    let form = |start: u32, end: usize| {
        let key = Key(&text[start as usize..end]);
        if caseless {
            key.folded()
        } else {
            key.decoded()
        }
    };
    let same = |a: &str, b: &str| {
        if caseless {
            a.eq_ignore_ascii_case(b)
        } else {
            a == b
        }
    };
    if keys.len() <= FEW_KEYS {
        let mut forms = [const { std::borrow::Cow::Borrowed("") }; FEW_KEYS];
        return keys
            .iter()
            .enumerate()
            .find_map(|(index, &(length, start))| {
                forms[index] = form(start, (start + length) as usize);
                forms[..index]
                    .iter()
                    .any(|earlier| same(earlier, &forms[index]))
                    .then_some(start)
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
            alike[..index]
                .iter()
                .any(|other| same(&form_at(other.1), &form_at(alike[index].1)))
        };
        (1..alike.len()).find(is_twin).map(|index| alike[index].1)
    })
}
