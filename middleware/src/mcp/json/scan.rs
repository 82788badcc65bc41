//! Finds where strings, objects and arrays end, by testing many bytes at once.
//!
//! A block of 64 bytes is turned into masks. Bit `n` of a mask describes byte `n` of the block.

use wide::{u8x16, u8x64};

const BLOCK: usize = 64;

/// Returns how many bytes at the start of `bytes`, which is the inside of a string, are valid text.
///
/// The count stops at the closing quote and at a control character. It also stops before any escape
/// but the five commonest, which the caller then has to check.
#[inline]
pub(super) fn text_run(bytes: &[u8]) -> usize {
    let plain = plain_run(bytes);
    match bytes[plain..] {
        [b'\\', b'"' | b'\\' | b'n' | b'r' | b't', ..] => plain + escaped_run(&bytes[plain..]),
        _ => plain,
    }
}

/// Returns the index after the closing quote of the string whose text starts at `at`.
pub(super) fn string_end(bytes: &[u8], at: usize) -> usize {
    let text = bytes.get(at..).unwrap_or_default();
    match find_string_end(text) {
        StringEnd::At(quote) => at + quote + 1,
        StringEnd::Later | StringEnd::AfterEscape => bytes.len(),
    }
}

/// Where a string ends, as far as one piece of its text tells.
#[derive(Debug, PartialEq)]
pub(crate) enum StringEnd {
    /// The closing quote has this index.
    At(usize),
    /// The string goes on.
    Later,
    /// The string goes on, and its next byte follows a backslash that starts an escape.
    AfterEscape,
}

/// Looks for the closing quote in `bytes`, which is a piece of a string that does not start within
/// an escape.
#[inline]
pub(crate) fn find_string_end(bytes: &[u8]) -> StringEnd {
    let plain = plain_run(bytes);
    if bytes.get(plain) == Some(&b'"') {
        return StringEnd::At(plain);
    }
    let mut starts_escaped = false;
    for (index, chunk) in bytes[plain..].chunks(BLOCK).enumerate() {
        let block = Block::of(chunk);
        let escapes = escapes(block.equal_to(b'\\'), starts_escaped);
        let escaped = escapes << 1 | u64::from(starts_escaped);
        let quotes = block.equal_to(b'"') & !escaped;
        if quotes != 0 {
            return StringEnd::At(plain + index * BLOCK + quotes.trailing_zeros() as usize);
        }
        starts_escaped = has_bit(escapes, chunk.len() - 1);
    }
    if starts_escaped {
        StringEnd::AfterEscape
    } else {
        StringEnd::Later
    }
}

/// Returns the length of the object or array at the start of `bytes`.
pub(super) fn container_end(bytes: &[u8]) -> usize {
    let mut open = 0_usize;
    let mut starts_escaped = false;
    let mut starts_in_string = false;
    for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
        let block = Block::of(chunk);
        let escapes = escapes(block.equal_to(b'\\'), starts_escaped);
        let escaped = escapes << 1 | u64::from(starts_escaped);
        let in_string = in_string(block.equal_to(b'"') & !escaped, starts_in_string);
        starts_escaped = has_bit(escapes, BLOCK - 1);
        starts_in_string = has_bit(in_string, BLOCK - 1);

        let openers = (block.equal_to(b'{') | block.equal_to(b'[')) & !in_string;
        let closers = (block.equal_to(b'}') | block.equal_to(b']')) & !in_string;
        let mut brackets = openers | closers;
        while brackets != 0 {
            let position = brackets.trailing_zeros() as usize;
            if has_bit(openers, position) {
                open += 1;
            } else if open > 1 {
                open -= 1;
            } else {
                return index * BLOCK + position + 1;
            }
            brackets &= brackets - 1;
        }
    }
    bytes.len()
}

/// Returns how many bytes come before the first quote, backslash or control character. Most strings
/// are short, so it tests only 16 bytes at a time.
#[inline]
pub(super) fn plain_run(bytes: &[u8]) -> usize {
    let (chunks, tail) = bytes.as_chunks::<16>();
    for (index, chunk) in chunks.iter().enumerate() {
        let chunk = u8x16::from_array(*chunk);
        let special = chunk.simd_eq(b'"') | chunk.simd_eq(b'\\') | chunk.simd_le(0x1f);
        let special = special.to_bitmask();
        if special != 0 {
            return index * 16 + special.trailing_zeros() as usize;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | ..=0x1f);
    chunks.len() * 16 + tail.iter().take_while(is_plain).count()
}

/// Does what [`text_run`] does, and passes over the escapes that prose and source code are full of.
fn escaped_run(bytes: &[u8]) -> usize {
    let mut starts_escaped = false;
    for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
        let block = Block::of(chunk);
        let quotes = block.equal_to(b'"');
        let backslashes = block.equal_to(b'\\');
        let letters = block.equal_to(b'n') | block.equal_to(b'r') | block.equal_to(b't');
        let escapes = escapes(backslashes, starts_escaped);
        let escaped = escapes << 1 | u64::from(starts_escaped);
        let other_escaped = escaped & !(quotes | backslashes | letters);
        let stops = other_escaped | (quotes & !escaped) | block.controls();
        if stops != 0 {
            let position = stops.trailing_zeros() as usize;
            // The run ends before the backslash of an escape that it does not know.
            let backslash = usize::from(has_bit(other_escaped, position));
            return index * BLOCK + position - backslash;
        }
        starts_escaped = has_bit(escapes, BLOCK - 1);
    }
    bytes.len() - usize::from(starts_escaped)
}

/// Up to 64 bytes of a text.
struct Block(u8x64);

impl Block {
    /// Fills up a short `chunk` with NUL, which is a control character.
    #[inline]
    fn of(chunk: &[u8]) -> Self {
        if let Some(whole) = chunk.first_chunk() {
            return Self(u8x64::from_array(*whole));
        }
        let mut padded = [0; BLOCK];
        padded[..chunk.len()].copy_from_slice(chunk);
        Self(u8x64::from_array(padded))
    }

    #[inline]
    fn equal_to(&self, byte: u8) -> u64 {
        self.0.simd_eq(byte).to_bitmask()
    }

    #[inline]
    fn controls(&self) -> u64 {
        self.0.simd_le(0x1f).to_bitmask()
    }
}

/// Returns the mask of those `backslashes` that start an escape. In a row of backslashes, that is
/// the first, the third, and so on.
fn escapes(backslashes: u64, starts_escaped: bool) -> u64 {
    const EVEN: u64 = 0x5555_5555_5555_5555;
    let backslashes = backslashes & !u64::from(starts_escaped);
    let row_starts = backslashes & !(backslashes << 1);
    // Adding a row's lowest bit carries through the row and clears it.
    let even_rows = backslashes & !backslashes.wrapping_add(row_starts & EVEN);
    let odd_rows = backslashes & !even_rows;
    (even_rows & EVEN) | (odd_rows & !EVEN)
}

/// Returns the mask of the bytes from each opening quote up to its closing one. Those are the bytes
/// with an odd number of `quotes` up to them.
fn in_string(quotes: u64, starts_in_string: bool) -> u64 {
    let mut mask = quotes ^ u64::from(starts_in_string);
    for distance in [1, 2, 4, 8, 16, 32] {
        mask ^= mask << distance;
    }
    mask
}

fn has_bit(mask: u64, position: usize) -> bool {
    mask >> position & 1 == 1
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn run_byte_by_byte(bytes: &[u8]) -> usize {
        let mut at = 0;
        loop {
            match bytes[at..] {
                [b'\\', b'"' | b'\\' | b'n' | b'r' | b't', ..] => at += 2,
                [] | [b'"' | b'\\' | ..=0x1f, ..] => return at,
                _ => at += 1,
            }
        }
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn a_run_ends_where_reading_byte_by_byte_would_stop(
            text in r#"([a-zé ]{0,20}|\\[\\"nrt]|(\\\\){1,40}){0,16}"#,
            end in r#"(\\|\\u0041|\\x|\\\x01|"|\x1f|\x7f)?[a"\\]{0,70}"#,
        ) {
            let whole = format!("{text}{end}");
            for length in text.len().saturating_sub(70)..=whole.len() {
                let bytes = &whole.as_bytes()[..length];
                prop_assert_eq!(text_run(bytes), run_byte_by_byte(bytes));
            }
        }

        #[test]
        fn brackets_and_quotes_in_strings_end_nothing(
            texts in prop::collection::vec(r#"([a ]{0,30}|["{}\[\]\n\x01]|\\{1,70}){0,8}"#, 1..5),
        ) {
            let string = json!(texts[0]).to_string();
            let followed = format!(r#"{string},"]""#);
            prop_assert_eq!(string_end(followed.as_bytes(), 1), string.len());
            let text = &string.as_bytes()[1..string.len() - 1];
            for length in 0..=text.len() {
                let backslashes = text[..length].iter().rev().take_while(|&&byte| byte == b'\\');
                let expected = match backslashes.count() % 2 {
                    0 => StringEnd::Later,
                    _ => StringEnd::AfterEscape,
                };
                prop_assert_eq!(find_string_end(&text[..length]), expected);
            }

            let container = json!([{&texts[0]: [texts, {}]}, texts]).to_string();
            let followed = format!(r#"{container},[]]"#);
            prop_assert_eq!(container_end(followed.as_bytes()), container.len());
        }
    }
}
