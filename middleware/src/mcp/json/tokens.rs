//! Checks strings, numbers and literals against RFC 8259's grammar.
//!
//! Each function takes the offset at which its token starts, and returns the offset after it.

use super::Invalid;
use super::scan::{plain_run, text_run};

/// Checks a string, and also returns whether it has an escape.
#[inline(always)]
pub(super) fn string(bytes: &[u8], at: usize) -> Result<(usize, bool), Invalid> {
    let start = expect(bytes, at, b'"')?;
    let end = start + plain_run(&bytes[start..]);
    if peek(bytes, end) == b'"' {
        return Ok((end + 1, false));
    }
    Ok((rest_of_string(bytes, end)?, true))
}

pub(super) fn number(bytes: &[u8], mut at: usize) -> Result<usize, Invalid> {
    if peek(bytes, at) == b'-' {
        at += 1;
    }
    at = match peek(bytes, at) {
        b'0' => at + 1,
        _ => digits(bytes, at)?,
    };
    if peek(bytes, at) == b'.' {
        at = digits(bytes, at + 1)?;
    }
    if matches!(peek(bytes, at), b'e' | b'E') {
        at += 1;
        if matches!(peek(bytes, at), b'+' | b'-') {
            at += 1;
        }
        at = digits(bytes, at)?;
    }
    Ok(at)
}

pub(super) fn literal(bytes: &[u8], mut at: usize, word: &str) -> Result<usize, Invalid> {
    for byte in word.bytes() {
        at = expect(bytes, at, byte)?;
    }
    Ok(at)
}

/// Checks that `byte` is at `at`.
#[inline]
pub(super) fn expect(bytes: &[u8], at: usize, byte: u8) -> Result<usize, Invalid> {
    if peek(bytes, at) == byte {
        Ok(at + 1)
    } else {
        Err(Invalid::Syntax(at))
    }
}

/// Passes over any white space.
#[inline]
pub(super) fn space(bytes: &[u8], mut at: usize) -> usize {
    while matches!(peek(bytes, at), b' ' | b'\t' | b'\n' | b'\r') {
        at += 1;
    }
    at
}

/// Returns the byte at `at`. Past the end it returns NUL, which no grammar rule accepts.
#[inline]
pub(super) fn peek(bytes: &[u8], at: usize) -> u8 {
    bytes.get(at).copied().unwrap_or(0)
}

/// Checks a string from `at`, which is inside it and not within an escape.
#[inline(never)]
fn rest_of_string(bytes: &[u8], mut at: usize) -> Result<usize, Invalid> {
    loop {
        at += text_run(&bytes[at..]);
        if peek(bytes, at) == b'"' {
            return Ok(at + 1);
        }
        at = escapes(bytes, at)?;
    }
}

/// Checks one or more escapes in a row. Some servers write all text outside ASCII that way.
fn escapes(bytes: &[u8], mut at: usize) -> Result<usize, Invalid> {
    loop {
        at += match bytes[at..] {
            [
                b'\\',
                b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                ..,
            ] => 2,
            [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => 6,
            _ => return Err(Invalid::Syntax(at)),
        };
        if peek(bytes, at) != b'\\' {
            return Ok(at);
        }
    }
}

fn digits(bytes: &[u8], start: usize) -> Result<usize, Invalid> {
    let mut at = start;
    while peek(bytes, at).is_ascii_digit() {
        at += 1;
    }
    if at == start {
        return Err(Invalid::Syntax(at));
    }
    Ok(at)
}
