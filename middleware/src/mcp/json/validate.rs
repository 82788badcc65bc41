//! Checks a text against RFC 8259's grammar and a depth limit, and refuses an object that repeats a
//! key.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher, RandomState};

use super::Key;
use super::scan::{string_end, text_run};
use super::walk::{members, offset};

/// Up to this many keys, comparing every pair is cheaper than hashing.
const FEW_KEYS: usize = 8;
/// Once the open objects have this many keys, memory is reserved for as many as the rest of the
/// text could hold.
const MANY_KEYS: usize = 4096;
/// How many members an [`Outline`] can record.
const MOST_OUTLINED: usize = 12;

/// The reason why a text was refused as JSON. The message never quotes the text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    /// The text breaks JSON's grammar at this byte offset.
    #[error("the body is not valid JSON at byte {0}")]
    Syntax(usize),
    /// The text is nested more than this many levels deep.
    #[error("the body is nested deeper than {0} levels, so flatten it")]
    TooDeep(usize),
    /// The key at this byte offset repeats an earlier key of the same object.
    #[error(
        "the key at byte {0} repeats another, or differs from it only in case, so send each key once"
    )]
    RepeatedKey(usize),
    /// The text is a JSON value of another type than the object that was expected.
    #[error("the body is not a JSON object")]
    NotAnObject,
}

/// Checks that `text`, which must be under 4 GiB, is one JSON value at most `depth` levels deep
/// that repeats no key. In the outer `caseless` levels, keys that differ only in case count as
/// repeated.
pub(crate) fn validate(text: &str, depth: usize, caseless: usize) -> Result<(), Invalid> {
    outline(text, depth, caseless).map(drop)
}

/// Checks `text` as [`validate`] does, and records where the members of its two outer levels are.
pub(crate) fn outline(text: &str, depth: usize, caseless: usize) -> Result<Outline<'_>, Invalid> {
    Parser::new(text, depth, Some(caseless)).parse()
}

/// Checks that `text` is one JSON value at most `depth` levels deep. Keys may repeat.
pub(super) fn check_grammar(text: &str, depth: usize) -> Result<(), Invalid> {
    Parser::new(text, depth, None).parse().map(drop)
}

/// The positions of the members in a text's two outer levels. It saves scanning a message's
/// envelope and `params` a second time.
pub(crate) struct Outline<'a> {
    text: &'a str,
    members: [OutlinedMember; MOST_OUTLINED],
    /// How many members the two levels have, which may be more than were recorded.
    count: usize,
}

/// The byte offsets of one member.
#[derive(Clone, Copy, Default)]
struct OutlinedMember {
    /// Where the object that has the member starts.
    object: u32,
    key_start: u32,
    key_end: u32,
    value_start: u32,
    value_end: u32,
}

impl<'a> Outline<'a> {
    /// Returns the same as [`members`]. `object` is empty, or a slice of the text at one of its two
    /// outer levels.
    pub fn members(&self, object: &'a str) -> impl Iterator<Item = (Key<'a>, &'a str)> {
        let object = object.trim_ascii_start();
        let mut recorded: &[OutlinedMember] = &[];
        let mut start = 0;
        // An object is scanned again only if the outline overflowed.
        let mut to_scan = "";
        if self.count > MOST_OUTLINED {
            to_scan = object;
        } else if !object.is_empty() {
            recorded = &self.members[..self.count];
            start = offset(self.text, object) as u32;
        }
        recorded
            .iter()
            .filter(move |member| member.object == start)
            .map(|member| {
                let key = &self.text[member.key_start as usize..member.key_end as usize];
                let value = &self.text[member.value_start as usize..member.value_end as usize];
                (Key(key), value)
            })
            .chain(members(to_scan))
    }

    fn record(&mut self, member: OutlinedMember) {
        if let Some(slot) = self.members.get_mut(self.count) {
            *slot = member;
        }
        self.count += 1;
    }
}

/// A key of an object that is still being parsed. It takes eight bytes, which keeps memory near the
/// text's size.
#[derive(Clone, Copy)]
struct OpenKey {
    /// The key's length. [`find_repeated_by_hash`] overwrites it with the key's hash.
    length_or_hash: u32,
    /// The offset just after the key's opening quote.
    start: u32,
}

/// A recursive-descent parser that builds no values.
struct Parser<'a> {
    text: &'a str,
    /// The offset of the next byte to read.
    at: usize,
    depth: usize,
    /// In how many outer levels keys are compared without case. `None` allows repeated keys
    /// everywhere.
    caseless: Option<usize>,
    /// The keys of all open objects, outermost first.
    keys: Vec<OpenKey>,
    outline: Outline<'a>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, depth: usize, caseless: Option<usize>) -> Self {
        Self {
            text,
            at: 0,
            depth,
            caseless,
            keys: Vec::with_capacity(16),
            outline: Outline {
                text,
                members: [OutlinedMember::default(); MOST_OUTLINED],
                count: 0,
            },
        }
    }

    fn parse(mut self) -> Result<Outline<'a>, Invalid> {
        self.value(0)?;
        self.skip_space();
        if self.at != self.text.len() {
            return Err(self.syntax());
        }
        Ok(self.outline)
    }

    /// Parses a value that is inside `level` objects and arrays.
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
        let first_key = self.keys.len();
        let object = self.at;
        self.sequence(b'}', |parser| parser.member(object, level))?;
        if let Some(caseless) = self.caseless
            && let Some(start) =
                find_repeated(self.text, &mut self.keys[first_key..], level <= caseless)
        {
            return Err(Invalid::RepeatedKey(start as usize - 1));
        }
        self.keys.truncate(first_key);
        Ok(())
    }

    /// Parses one key and value of the object that starts at the offset `object`.
    fn member(&mut self, object: usize, level: usize) -> Result<(), Invalid> {
        self.skip_space();
        let key_start = self.at + 1;
        self.string()?;
        let key_end = self.at - 1;
        if self.caseless.is_some() {
            self.push_key(key_start, key_end);
        }
        self.skip_space();
        self.expect(b':')?;
        self.skip_space();
        let value_start = self.at;
        self.value(level)?;
        if level <= 2 {
            self.outline.record(OutlinedMember {
                object: object as u32,
                key_start: key_start as u32,
                key_end: key_end as u32,
                value_start: value_start as u32,
                value_end: self.at as u32,
            });
        }
        Ok(())
    }

    fn push_key(&mut self, start: usize, end: usize) {
        if self.keys.len() == MANY_KEYS && self.keys.capacity() == MANY_KEYS {
            // Growing by doubling would leave each smaller allocation behind as resident memory.
            let colons = memchr::memchr_iter(b':', self.rest()).count();
            let shortest_members = self.rest().len() / r#""":0,"#.len();
            self.keys.reserve_exact(colons.min(shortest_members) + 1);
        }
        self.keys.push(OpenKey {
            length_or_hash: (end - start) as u32,
            start: start as u32,
        });
    }

    /// Parses an opening bracket, items separated by commas, and the bracket `close`.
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

    #[inline]
    fn string(&mut self) -> Result<(), Invalid> {
        self.expect(b'"')?;
        loop {
            self.at += text_run(self.rest());
            if self.eat(b'"') {
                return Ok(());
            }
            self.escapes()?;
        }
    }

    /// Parses one or more escapes in a row. Some servers write all text outside ASCII that way.
    fn escapes(&mut self) -> Result<(), Invalid> {
        loop {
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
            if self.peek() != b'\\' {
                return Ok(());
            }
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
        for byte in word.bytes() {
            self.expect(byte)?;
        }
        Ok(())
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

    /// Moves past the next byte if it is `byte`, and returns whether it was.
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == byte;
        self.at += usize::from(found);
        found
    }

    /// Returns the next byte. Past the end it returns NUL, which no grammar rule accepts.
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

/// Returns the start of a key that equals an earlier key of the same object. It may reorder and
/// overwrite `keys`.
fn find_repeated(text: &str, keys: &mut [OpenKey], caseless: bool) -> Option<u32> {
    if keys.len() <= FEW_KEYS && all_differ_plainly(text.as_bytes(), keys) {
        return None;
    }
    find_repeated_by_hash(text, keys, caseless)
}

fn all_differ_plainly(text: &[u8], keys: &[OpenKey]) -> bool {
    for (index, key) in keys.iter().enumerate() {
        for earlier in &keys[..index] {
            if !differ_plainly(&text[earlier.start as usize..], &text[key.start as usize..]) {
                return false;
            }
        }
    }
    true
}

/// Returns whether the keys at the start of `one` and `other` differ without being decoded. They do
/// if they differ in more than case before either has an escape or a byte outside ASCII.
fn differ_plainly(one: &[u8], other: &[u8]) -> bool {
    let is_plain = |byte: u8| byte.is_ascii() && byte != b'\\';
    for (&a, &b) in one.iter().zip(other) {
        if !is_plain(a) || !is_plain(b) {
            return false;
        }
        if !a.eq_ignore_ascii_case(&b) {
            return true;
        }
        if a == b'"' {
            return false;
        }
    }
    false
}

/// Sorts the keys by hash, and compares only those whose hashes are equal.
fn find_repeated_by_hash(text: &str, keys: &mut [OpenKey], caseless: bool) -> Option<u32> {
    // The hash function is randomly keyed, so a caller cannot choose keys that collide.
    let random = RandomState::new();
    for key in keys.iter_mut() {
        let written = &text[key.start as usize..][..key.length_or_hash as usize];
        let form = comparable_form(written, caseless);
        let mut hasher = random.build_hasher();
        if caseless {
            hasher.write(form.to_ascii_lowercase().as_bytes());
        } else {
            hasher.write(form.as_bytes());
        }
        key.length_or_hash = hasher.finish() as u32;
    }
    keys.sort_unstable_by_key(|key| u64::from(key.length_or_hash) << 32 | u64::from(key.start));

    let form_of = |key: &OpenKey| {
        let start = key.start as usize;
        comparable_form(
            &text[start..string_end(text.as_bytes(), start) - 1],
            caseless,
        )
    };
    for same_hash in keys.chunk_by(|a, b| a.length_or_hash == b.length_or_hash) {
        for (index, key) in same_hash.iter().enumerate().skip(1) {
            let form = form_of(key);
            let mut earlier = same_hash[..index].iter();
            if earlier.any(|earlier| is_same(&form_of(earlier), &form, caseless)) {
                return Some(key.start);
            }
        }
    }
    None
}

/// Returns a key, as it is written between its quotes, in the form that [`is_same`] compares.
fn comparable_form(written: &str, caseless: bool) -> Cow<'_, str> {
    if caseless {
        Key(written).folded()
    } else {
        Key(written).decoded()
    }
}

fn is_same(a: &str, b: &str, caseless: bool) -> bool {
    if caseless {
        a.eq_ignore_ascii_case(b)
    } else {
        a == b
    }
}
