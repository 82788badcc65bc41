//! `args`: as much of a call's arguments as a condition reads, as CEL values.

use std::collections::{BTreeSet, HashMap};

use cel::common::types::{
    CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::Val;

use super::Failure;
use crate::mcp::json::{self, Key, elements};
use crate::mcp::refusal::Refusal;

/// A value takes far more memory here than in JSON, and a condition may loop over all of them.
const MOST_VALUES: usize = 10_000;
const DEEPEST: usize = 32;

/// The keys that a condition mentions.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    /// Those of `args` itself.
    pub top: BTreeSet<String>,
    /// Those of any other object.
    pub inner: BTreeSet<String>,
    /// Whether it also uses `args` as a whole, and so can reach any key.
    pub whole: bool,
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        !self.whole && self.top.is_empty()
    }

    pub fn read<'a>(&self, arguments: &'a str) -> Result<CelMap<'a>, Failure> {
        // The message's depth was bounded when it was parsed.
        if json::validate(arguments, usize::MAX, usize::MAX).is_err() {
            return Err(ambiguous("two keys of the arguments differ only in case, so send each once".into()));
        }
        Reader { wanted: self, room: MOST_VALUES }.object(arguments, 0)
    }
}

struct Reader<'w> {
    wanted: &'w Wanted,
    room: usize,
}

impl Reader<'_> {
    fn object<'a>(&mut self, object: &'a str, depth: usize) -> Result<CelMap<'a>, Failure> {
        let mentioned = if depth == 0 { &self.wanted.top } else { &self.wanted.inner };
        let mut map = HashMap::new();
        for (key, value) in json::members(object) {
            let name = key.decoded();
            let is_mentioned = mentioned.contains(&*name);
            if !is_mentioned {
                refuse_look_alike(key, mentioned)?;
            }
            if is_mentioned || depth > 0 || self.wanted.whole {
                map.insert(CelMapKey::String(name.into()), self.value(value, depth + 1)?);
            }
        }
        Ok(map.into())
    }

    fn value<'a>(&mut self, value: &'a str, depth: usize) -> Result<Box<dyn Val + 'a>, Failure> {
        self.room = self
            .room
            .checked_sub(1)
            .filter(|_| depth <= DEEPEST)
            .ok_or(Failure::Failed("the arguments that it reads have over 10,000 values or 32 levels"))?;
        Ok(match value.as_bytes().first() {
            Some(b'{') => Box::new(self.object(value, depth)?),
            Some(b'[') => {
                let items = elements(value).map(|item| self.value(item, depth + 1));
                Box::new(CelList::from(items.collect::<Result<Vec<_>, _>>()?))
            }
            Some(b'"') => {
                let text = json::string(value).ok_or(Failure::Failed("a string has a NUL or is not text"))?;
                Box::new(CelString::from(text))
            }
            Some(b't' | b'f') => Box::new(CelBool::from(value == "true")),
            Some(b'n') => Box::new(CelNull),
            _ => number(value).ok_or(Failure::Failed("a number is out of range"))?,
        })
    }
}

fn number<'a>(text: &str) -> Option<Box<dyn Val + 'a>> {
    if let Ok(whole) = text.parse::<i64>() {
        return Some(Box::new(CelInt::from(whole)));
    }
    if let Ok(large) = text.parse::<u64>() {
        return Some(Box::new(CelUInt::from(large)));
    }
    Some(Box::new(CelDouble::from(text.parse::<f64>().ok().filter(|number| number.is_finite())?)))
}

/// A condition would find `owner` absent where a backend that ignores case finds it in `Owner`, or where
/// JavaScript inherits it from `__proto__`.
fn refuse_look_alike(key: Key<'_>, mentioned: &BTreeSet<String>) -> Result<(), Failure> {
    let folded = key.folded();
    if folded == "__proto__" {
        return Err(ambiguous("the arguments have a key `__proto__`, so leave that out".into()));
    }
    let is_alike = |name: &&String| {
        if name.is_ascii() {
            folded.eq_ignore_ascii_case(name)
        } else {
            folded.eq_ignore_ascii_case(&Key::fold(name))
        }
    };
    match mentioned.iter().find(is_alike) {
        Some(name) => Err(ambiguous(format!("write the argument exactly as `{name}`"))),
        None => Ok(()),
    }
}

fn ambiguous(cause: String) -> Failure {
    Failure::Ambiguous(Refusal::MalformedMessage(cause.into()))
}
