//! Reads JSON that [`validate`](super::validate) has accepted. The results for any other text are
//! meaningless.

use std::iter::from_fn;

use super::Key;
use super::scan::{container_end, string_end};

/// An object has this key in a spelling that only a backend which ignores case would match.
#[derive(Debug)]
pub(crate) struct CaseMismatch(pub &'static str);

/// Returns the value of each of `names` in `object`, in one pass.
///
/// # Errors
///
/// Fails if the object has one of the names in another case, such as `Method` for `method`.
pub(crate) fn pick<'a, const N: usize>(
    object: &'a str,
    names: [&'static str; N],
) -> Result<[Option<&'a str>; N], CaseMismatch> {
    pick_among(members(object), names)
}

/// Does what [`pick`] does, for members that have already been found.
pub(crate) fn pick_among<'a, const N: usize>(
    members: impl Iterator<Item = (Key<'a>, &'a str)>,
    names: [&'static str; N],
) -> Result<[Option<&'a str>; N], CaseMismatch> {
    let mut values = [None; N];
    for (key, value) in members {
        if let Some(index) = names.iter().position(|name| key.0 == *name) {
            values[index] = Some(value);
            continue;
        }
        let folded = key.folded();
        if let Some(index) = names
            .iter()
            .position(|name| folded.eq_ignore_ascii_case(name))
        {
            if key.decoded() != names[index] {
                return Err(CaseMismatch(names[index]));
            }
            values[index] = Some(value);
        }
    }
    Ok(values)
}

/// Returns the keys and values of an object as they are written, or nothing for any other value.
pub(crate) fn members(object: &str) -> impl Iterator<Item = (Key<'_>, &str)> {
    members_with_known(object, None)
}

/// Does what [`members`] does, without scanning the value `known`, which is a slice of `object`.
pub(crate) fn members_with_known<'a>(
    object: &'a str,
    known: Option<&'a str>,
) -> impl Iterator<Item = (Key<'a>, &'a str)> {
    let mut rest = object
        .trim_ascii_start()
        .strip_prefix('{')
        .unwrap_or_default();
    from_fn(move || {
        let quoted = rest.trim_ascii_start().strip_prefix('"')?;
        let (key, after) = quoted.split_at_checked(string_end(quoted.as_bytes(), 0))?;
        let value = after
            .trim_ascii_start()
            .strip_prefix(':')?
            .trim_ascii_start();
        let length = match known {
            Some(known) if known.as_ptr() == value.as_ptr() => known.len(),
            _ => value_end(value.as_bytes()),
        };
        let (value, after) = value.split_at_checked(length)?;
        rest = after
            .trim_ascii_start()
            .strip_prefix(',')
            .unwrap_or_default();
        Some((Key(key.strip_suffix('"')?), value))
    })
}

/// Returns the values of the members whose key [resembles](Key::resembles) `name`.
pub(crate) fn alike<'a>(object: &'a str, name: &'static str) -> impl Iterator<Item = &'a str> {
    members(object)
        .filter(move |(key, _)| key.resembles(name))
        .map(|(_, value)| value)
}

/// Returns the elements of an array as they are written, or nothing for any other value.
pub(crate) fn elements(array: &str) -> impl Iterator<Item = &str> {
    let mut rest = array.strip_prefix('[').unwrap_or_default();
    from_fn(move || {
        let value = rest.trim_ascii_start();
        let (element, after) = value.split_at_checked(value_end(value.as_bytes()))?;
        rest = after
            .trim_ascii_start()
            .strip_prefix(',')
            .unwrap_or_default();
        (!element.is_empty()).then_some(element)
    })
}

/// Returns the offset of `part` in `whole`, of which it must be a slice.
pub(crate) fn offset(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

/// The start of an object, one of its keys, or its end. Arrays and scalars produce no event.
pub(crate) enum Event<'a> {
    Open,
    /// A key, and its value as it is written between its quotes if that is a string.
    Key(Key<'a>, Option<&'a str>),
    Close,
}

/// Returns the events for every object in `value`, at any depth, in one pass.
pub(crate) fn events(value: &str) -> impl Iterator<Item = Event<'_>> {
    let bytes = value.as_bytes();
    let mut at = 0;
    from_fn(move || {
        loop {
            at += 1;
            match bytes.get(at - 1)? {
                b'{' => return Some(Event::Open),
                b'}' => return Some(Event::Close),
                b'"' => {
                    let start = at;
                    at = string_end(bytes, start);
                    let Some(rest) = bytes[at..].trim_ascii_start().strip_prefix(b":") else {
                        continue;
                    };
                    let key = Key(value.get(start..at - 1)?);
                    let Some(rest) = rest.trim_ascii_start().strip_prefix(b"\"") else {
                        return Some(Event::Key(key, None));
                    };
                    let start = bytes.len() - rest.len();
                    at = string_end(bytes, start);
                    return Some(Event::Key(key, value.get(start..at - 1)));
                }
                _ => {}
            }
        }
    })
}

/// Returns the length of the value at the start of `bytes`.
fn value_end(bytes: &[u8]) -> usize {
    match bytes.first() {
        Some(b'"') => string_end(bytes, 1),
        Some(b'{' | b'[') => container_end(bytes),
        _ => bytes
            .iter()
            .take_while(|byte| !matches!(byte, b',' | b'}' | b']') && !byte.is_ascii_whitespace())
            .count(),
    }
}
