//! Undoes the escaping with which servers quote a request: percent-encoding, HTML entities and
//! backslash escapes.
//!
//! Servers mix these freely, and differ in which characters they escape. Searching the unescaped
//! text finds a secret in all of its spellings.

/// A text with one level of escaping removed.
pub(super) struct Unescaped {
    pub text: Vec<u8>,
    /// For each byte of `text`, and for its end, the position in the escaped text at which it
    /// begins.
    pub origins: Vec<usize>,
}

/// Removes one level of escaping of any kind. Returns `None` if `text` has none.
pub(super) fn unescape(text: &[u8]) -> Option<Unescaped> {
    (0..text.len()).find_map(|position| escape_at(&text[position..]))?;
    let mut unescaped = Vec::with_capacity(text.len());
    let mut origins = Vec::with_capacity(text.len() + 1);
    let mut position = 0;
    while position < text.len() {
        let (meaning, length) =
            escape_at(&text[position..]).unwrap_or((Meaning::Byte(text[position]), 1));
        match meaning {
            Meaning::Byte(byte) => unescaped.push(byte),
            Meaning::Char(char) => unescaped.extend(char.encode_utf8(&mut [0; 4]).bytes()),
            Meaning::Nothing => {}
        }
        origins.resize(unescaped.len(), position);
        position += length;
    }
    origins.push(text.len());
    Some(Unescaped {
        text: unescaped,
        origins,
    })
}

/// What an escape stands for.
enum Meaning {
    Byte(u8),
    Char(char),
    Nothing,
}

/// Returns the meaning and length of the escape with which `text` begins, if it begins with one.
fn escape_at(text: &[u8]) -> Option<(Meaning, usize)> {
    match text {
        [b'%', rest @ ..] => Some((byte(rest.get(..2)?)?, 3)),
        [b'+', ..] => Some((Meaning::Byte(b' '), 1)),
        [b'\\', b'x', rest @ ..] => Some((byte(rest.get(..2)?)?, 4)),
        [b'\\', b'u', rest @ ..] => Some((character(rest.get(..4)?, 16)?, 6)),
        [b'\\', next @ (b'\\' | b'/' | b'"' | b'\''), ..] => Some((Meaning::Byte(*next), 2)),
        [b'&', rest @ ..] => {
            let length = rest.iter().take(10).position(|&byte| byte == b';')?;
            Some((entity(&rest[..length])?, length + 2))
        }
        // In a UTF-16 page, a zero byte stands beside each ASCII character.
        [0, ..] => Some((Meaning::Nothing, 1)),
        _ => None,
    }
}

/// Returns the meaning of what stands between an HTML entity's `&` and `;`.
fn entity(name: &[u8]) -> Option<Meaning> {
    let byte = match name {
        [b'#', b'x' | b'X', digits @ ..] => return character(digits, 16),
        [b'#', digits @ ..] => return character(digits, 10),
        b"amp" => b'&',
        b"apos" => b'\'',
        b"equals" => b'=',
        b"gt" => b'>',
        b"lt" => b'<',
        b"nbsp" => b' ',
        b"plus" => b'+',
        b"quot" => b'"',
        b"sol" => b'/',
        _ => return None,
    };
    Some(Meaning::Byte(byte))
}

fn byte(hex_digits: &[u8]) -> Option<Meaning> {
    u8::try_from(number(hex_digits, 16)?)
        .ok()
        .map(Meaning::Byte)
}

fn character(digits: &[u8], radix: u32) -> Option<Meaning> {
    char::from_u32(number(digits, radix)?).map(Meaning::Char)
}

fn number(digits: &[u8], radix: u32) -> Option<u32> {
    if digits.starts_with(b"+") {
        return None;
    }
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}
