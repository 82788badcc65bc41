//! Converts a call's arguments to the CEL value `args`. It converts only the parts that a condition
//! reads.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use cel::common::types::{
    CelBool, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelString, CelUInt,
};
use cel::common::value::Val;

use super::Failure;
use crate::mcp::json::{self, Key, elements};
use crate::mcp::refusal::Refusal;

/// The most values that one condition may read. A CEL value takes far more memory than its JSON,
/// and a condition may loop over all of them.
const MOST_VALUES: usize = 10_000;
const DEEPEST: usize = 32;

/// The keys that a condition mentions.
#[derive(Debug, Default)]
pub(super) struct Wanted {
    /// The keys that it reads from `args` itself.
    pub top: BTreeSet<String>,
    /// The keys that it reads from any nested object.
    pub inner: BTreeSet<String>,
    /// Whether it also uses `args` as a whole, and so can reach any key.
    pub whole: bool,
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        !self.whole && self.top.is_empty()
    }

    /// Builds the CEL map of the arguments that the condition can reach.
    pub fn read<'a>(&self, arguments: &Arguments<'a>) -> Result<CelMap<'a>, Failure> {
        let twins =
            || ambiguous("two keys of the arguments differ only in case, so send each once".into());
        let members = arguments.members().ok_or_else(twins)?;
        Reader {
            wanted: self,
            room: MOST_VALUES,
        }
        .object(members.iter().copied(), 0)
    }
}

/// A call's arguments, walked once for all conditions.
pub(in crate::policy::rules) struct Arguments<'a> {
    text: &'a str,
    /// The top-level keys that any condition mentions, folded and in lower case.
    mentioned: &'a HashSet<String>,
    members: OnceCell<Option<Vec<(Key<'a>, &'a str)>>>,
}

impl<'a> Arguments<'a> {
    pub fn new(text: Option<&'a str>, mentioned: &'a HashSet<String>) -> Self {
        Self {
            text: text.unwrap_or("{}"),
            mentioned,
            members: OnceCell::new(),
        }
    }

    /// Returns the top-level members. Past [`MOST_VALUES`] of them, it keeps only those that some
    /// condition mentions. It returns `None` if two keys differ only in case.
    fn members(&self) -> Option<&[(Key<'a>, &'a str)]> {
        self.members.get_or_init(|| self.read_members()).as_deref()
    }

    fn read_members(&self) -> Option<Vec<(Key<'a>, &'a str)>> {
        // The message's depth was bounded when it was parsed.
        json::validate(self.text, usize::MAX, usize::MAX).ok()?;
        let mut members = Vec::new();
        for (index, (key, value)) in json::members(self.text).enumerate() {
            if index > MOST_VALUES {
                let folded = key.folded().to_ascii_lowercase();
                if folded != "__proto__" && !self.mentioned.contains(&folded) {
                    continue;
                }
            }
            members.push((key, value));
        }
        Some(members)
    }
}

/// Converts JSON text to CEL values, and counts them against [`MOST_VALUES`].
struct Reader<'w> {
    wanted: &'w Wanted,
    room: usize,
}

impl Reader<'_> {
    fn object<'a>(
        &mut self,
        members: impl Iterator<Item = (Key<'a>, &'a str)>,
        depth: usize,
    ) -> Result<CelMap<'a>, Failure> {
        let mentioned = if depth == 0 {
            &self.wanted.top
        } else {
            &self.wanted.inner
        };
        let mut map = HashMap::new();
        for (key, value) in members {
            let name = key.decoded();
            let is_mentioned = mentioned.contains(&*name);
            if !is_mentioned {
                refuse_look_alike(key, mentioned)?;
            }
            if is_mentioned || depth > 0 || self.wanted.whole {
                map.insert(
                    CelMapKey::String(name.into()),
                    self.value(value, depth + 1)?,
                );
            }
        }
        Ok(map.into())
    }

    fn value<'a>(&mut self, value: &'a str, depth: usize) -> Result<Box<dyn Val + 'a>, Failure> {
        if self.room == 0 || depth > DEEPEST {
            return Err(Failure::Failed(
                "the arguments that it reads have over 10,000 values or 32 levels",
            ));
        }
        self.room -= 1;
        Ok(match value.as_bytes().first() {
            Some(b'{') => Box::new(self.object(json::members(value), depth)?),
            Some(b'[') => {
                let items = elements(value).map(|item| self.value(item, depth + 1));
                Box::new(CelList::from(items.collect::<Result<Vec<_>, _>>()?))
            }
            Some(b'"') => {
                let text = json::string(value)
                    .ok_or(Failure::Failed("a string has a NUL or is not text"))?;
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
    Some(Box::new(CelDouble::from(
        text.parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())?,
    )))
}

/// Refuses a key that a backend could take for one of the `mentioned` keys. A condition would find
/// `owner` absent, while a backend that ignores case finds it in `Owner`, and JavaScript inherits
/// it from `__proto__`.
fn refuse_look_alike(key: Key<'_>, mentioned: &BTreeSet<String>) -> Result<(), Failure> {
    let folded = key.folded();
    if folded == "__proto__" {
        return Err(ambiguous(
            "the arguments have a key `__proto__`, so leave that out".into(),
        ));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_many_keys_each_condition_sees_a_bounded_number_and_every_one_that_matters() {
        let many: String = (0..30_000)
            .map(|index| format!(r#""k{index}":0,"#))
            .collect();
        let wanted = Wanted {
            top: ["owner".into()].into(),
            ..Wanted::default()
        };
        let mentioned = ["owner".into()].into();
        for (last, is_read) in [("owner", true), ("Owner", false), ("__proto__", false)] {
            let text = format!(r#"{{{many}"{last}":1}}"#);
            let arguments = Arguments::new(Some(&text), &mentioned);
            assert_eq!(wanted.read(&arguments).is_ok(), is_read);
            assert_eq!(
                arguments.members.get().unwrap().as_ref().unwrap().len(),
                MOST_VALUES + 2
            );
        }
    }
}
