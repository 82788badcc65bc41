//! Finds a key that occurs twice in one object.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher, RandomState};

use super::Key;
use super::scan::string_end;

/// Up to this many keys, comparing every pair is cheaper than hashing.
const FEW_KEYS: usize = 16;

/// A key of an object that is still being parsed. It takes eight bytes, which keeps memory near the
/// text's size.
#[derive(Clone, Copy)]
pub(super) struct OpenKey {
    /// The key's length. [`find_repeated`] overwrites it with the key's hash.
    pub length_or_hash: u32,
    /// The offset just after the key's opening quote.
    pub start: u32,
}

/// Returns whether `keys`, which have no escapes, are few and certainly all differ. If not, only
/// [`find_repeated`] can tell.
#[inline]
pub(super) fn differ_plainly(text: &[u8], keys: &[OpenKey], caseless: bool) -> bool {
    if keys.len() > FEW_KEYS {
        return false;
    }
    let written = |key: &OpenKey| &text[key.start as usize..][..key.length_or_hash as usize];
    // Outside ASCII, two keys of different lengths can differ only in case.
    if caseless && !keys.iter().all(|key| written(key).is_ascii()) {
        return false;
    }
    for (index, key) in keys.iter().enumerate() {
        for earlier in &keys[..index] {
            if earlier.length_or_hash == key.length_or_hash
                && is_same(written(earlier), written(key), caseless)
            {
                return false;
            }
        }
    }
    true
}

/// Returns the start of a key that equals an earlier key of the same object. It sorts and
/// overwrites `keys`, and compares only those whose hashes are equal.
pub(super) fn find_repeated(text: &str, keys: &mut [OpenKey], caseless: bool) -> Option<u32> {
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
            if earlier
                .any(|earlier| is_same(form_of(earlier).as_bytes(), form.as_bytes(), caseless))
            {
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

fn is_same(a: &[u8], b: &[u8], caseless: bool) -> bool {
    if caseless {
        a.eq_ignore_ascii_case(b)
    } else {
        a == b
    }
}
