//! Checks a text against RFC 8259's grammar and a depth limit, and refuses an object that repeats a
//! key.

use super::outline::{Outline, OutlinedMember};
use super::repeated::{OpenKey, differ_plainly, find_repeated};
use super::tokens::{expect, literal, number, peek, space, string};

/// Once the open objects have this many keys, memory is reserved for as many as the rest of the
/// text could hold.
const MANY_KEYS: usize = 4096;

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

/// A recursive-descent parser that builds no values. Each method takes the offset at which its part
/// starts, and returns the offset after it.
struct Parser<'a> {
    text: &'a str,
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
            depth,
            caseless,
            keys: Vec::with_capacity(16),
            outline: Outline::new(text),
        }
    }

    fn parse(mut self) -> Result<Outline<'a>, Invalid> {
        let bytes = self.text.as_bytes();
        let end = self.value(space(bytes, 0), 0)?;
        let end = space(bytes, end);
        if end != bytes.len() {
            return Err(Invalid::Syntax(end));
        }
        Ok(self.outline)
    }

    /// Parses a value that is inside `level` objects and arrays. It is inlined, so that only
    /// objects and arrays cost a call.
    #[inline(always)]
    fn value(&mut self, at: usize, level: usize) -> Result<usize, Invalid> {
        let bytes = self.text.as_bytes();
        match peek(bytes, at) {
            b'"' => string(bytes, at).map(|(end, _)| end),
            b'{' | b'[' if level == self.depth => Err(Invalid::TooDeep(self.depth)),
            b'{' => self.object(at, level + 1),
            b'[' => self.array(at, level + 1),
            b't' => literal(bytes, at, "true"),
            b'f' => literal(bytes, at, "false"),
            b'n' => literal(bytes, at, "null"),
            _ => number(bytes, at),
        }
    }

    fn array(&mut self, start: usize, level: usize) -> Result<usize, Invalid> {
        let bytes = self.text.as_bytes();
        let mut at = space(bytes, start + 1);
        if peek(bytes, at) == b']' {
            return Ok(at + 1);
        }
        loop {
            at = space(bytes, self.value(at, level)?);
            if peek(bytes, at) != b',' {
                return expect(bytes, at, b']');
            }
            at = space(bytes, at + 1);
        }
    }

    fn object(&mut self, start: usize, level: usize) -> Result<usize, Invalid> {
        let bytes = self.text.as_bytes();
        let mut at = space(bytes, start + 1);
        if peek(bytes, at) == b'}' {
            return Ok(at + 1);
        }
        let first_key = self.keys.len();
        let mut has_escaped_key = false;
        loop {
            let (after_key, is_escaped) = string(bytes, at)?;
            has_escaped_key |= is_escaped;
            let key = at + 1..after_key - 1;
            self.push_key(key.start, key.end);
            let after_colon = expect(bytes, space(bytes, after_key), b':')?;
            let value_start = space(bytes, after_colon);
            let value_end = self.value(value_start, level)?;
            if level <= 2 {
                self.outline.record(OutlinedMember {
                    object: start as u32,
                    key_start: key.start as u32,
                    key_end: key.end as u32,
                    value_start: value_start as u32,
                    value_end: value_end as u32,
                });
            }
            at = space(bytes, value_end);
            if peek(bytes, at) != b',' {
                break;
            }
            at = space(bytes, at + 1);
        }
        let end = expect(bytes, at, b'}')?;
        self.pop_keys(first_key, level, has_escaped_key)?;
        Ok(end)
    }

    #[inline]
    fn push_key(&mut self, start: usize, end: usize) {
        if self.caseless.is_none() {
            return;
        }
        if self.keys.len() == MANY_KEYS && self.keys.capacity() == MANY_KEYS {
            // Growing by doubling would leave each smaller allocation behind as resident memory.
            let rest = &self.text.as_bytes()[end..];
            let colons = memchr::memchr_iter(b':', rest).count();
            let shortest_members = rest.len() / r#""":0,"#.len();
            self.keys.reserve_exact(colons.min(shortest_members) + 1);
        }
        self.keys.push(OpenKey {
            length_or_hash: (end - start) as u32,
            start: start as u32,
        });
    }

    /// Checks and removes the keys from `first` on, which are those of the object that has just
    /// ended.
    #[inline]
    fn pop_keys(&mut self, first: usize, level: usize, has_escapes: bool) -> Result<(), Invalid> {
        let caseless = self.caseless.is_some_and(|levels| level <= levels);
        let keys = &mut self.keys[first..];
        if (has_escapes || !differ_plainly(self.text.as_bytes(), keys, caseless))
            && let Some(start) = find_repeated(self.text, keys, caseless)
        {
            return Err(Invalid::RepeatedKey(start as usize - 1));
        }
        self.keys.truncate(first);
        Ok(())
    }
}
