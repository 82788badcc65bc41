//! Removes the secrets that a server was given from what it sends.
//!
//! A secret in a message is escaped as JSON, and again if a tool's text is itself JSON. Encoders differ in which
//! characters they escape, so the text is decoded as it is compared. A message can have 16 MiB, so no decoded copy
//! of it is made.

use std::borrow::Cow;

use crate::upstream::REDACTED;

/// A shorter value is not redacted, because ordinary text would match it.
pub const SHORTEST_REDACTED: usize = 8;
/// How many levels of JSON escaping are looked through.
const MOST_LEVELS: usize = 3;

/// Replaces each of `secrets` in `text`, also where it is escaped as JSON or percent-encoded.
pub fn redact<'a, 'b>(
    mut text: Cow<'a, str>,
    secrets: impl IntoIterator<Item = &'b str>,
) -> Cow<'a, str> {
    for secret in secrets {
        // No encoder escapes letters and digits, so this quick search rules out nearly every text.
        let plain_runs = secret.split(|character: char| !character.is_ascii_alphanumeric());
        let longest = plain_runs.max_by_key(|run| run.len()).unwrap_or_default();
        if text.contains(longest) {
            text = replace(&text, secret).into();
        }
    }
    text
}

/// Returns `secrets`, and then the lines of those that have several. A log is redacted one line at a time.
pub fn with_their_lines<'a>(secrets: &[&'a str]) -> Vec<&'a str> {
    let mut all = secrets.to_vec();
    for secret in secrets {
        if secret.contains('\n') {
            let lines = secret.lines().map(str::trim);
            all.extend(lines.filter(|line| line.len() >= SHORTEST_REDACTED));
        }
    }
    all
}

fn replace(text: &str, secret: &str) -> String {
    let Some(first) = secret.chars().next() else {
        return text.to_owned();
    };
    let mut redacted = String::with_capacity(text.len());
    let mut copied = 0;
    for (start, _) in text.match_indices([first, '\\', '%']) {
        if start < copied {
            continue;
        }
        // The deepest level comes first, so that no half of an escaped backslash is left behind.
        for levels in (0..=MOST_LEVELS).rev() {
            if let Some(rest) = strip_secret(&text[start..], secret, levels) {
                redacted.push_str(&text[copied..start]);
                redacted.push_str(REDACTED);
                copied = text.len() - rest.len();
                break;
            }
        }
    }
    redacted.push_str(&text[copied..]);
    redacted
}

/// Returns what follows `secret`, if `text` begins with it under `levels` of JSON escaping.
fn strip_secret<'a>(mut text: &'a str, secret: &str, levels: usize) -> Option<&'a str> {
    for expected in secret.chars() {
        let mut found = take_char(&mut text, levels)?;
        if found == '%' && expected != '%' {
            found = char::from_u32(take_hex(&mut text, 2, levels)?)?;
        }
        if found != expected {
            return None;
        }
    }
    Some(text)
}

/// Takes one character from the start of `text`, under `levels` of JSON escaping.
fn take_char(text: &mut &str, levels: usize) -> Option<char> {
    let Some(outer) = levels.checked_sub(1) else {
        let first = text.chars().next()?;
        *text = &text[first.len_utf8()..];
        return Some(first);
    };
    let first = take_char(text, outer)?;
    if first != '\\' {
        return Some(first);
    }
    match take_char(text, outer)? {
        'b' => Some('\u{8}'),
        'f' => Some('\u{c}'),
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        'u' => take_code_point(text, outer),
        other @ ('"' | '\\' | '/') => Some(other),
        _ => None,
    }
}

/// Takes the digits of a `\u` escape, and the second escape if the two form a surrogate pair.
fn take_code_point(text: &mut &str, levels: usize) -> Option<char> {
    let first = take_hex(text, 4, levels)?;
    if let Some(character) = char::from_u32(first) {
        return Some(character);
    }
    if take_char(text, levels)? != '\\' || take_char(text, levels)? != 'u' {
        return None;
    }
    let second = take_hex(text, 4, levels)?;
    let pair = [u16::try_from(first).ok()?, u16::try_from(second).ok()?];
    char::decode_utf16(pair).next()?.ok()
}

fn take_hex(text: &mut &str, digits: usize, levels: usize) -> Option<u32> {
    let mut number = 0;
    for _ in 0..digits {
        number = number * 16 + take_char(text, levels)?.to_digit(16)?;
    }
    Some(number)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Escapes `text` as the inside of a JSON string: only where needed, with `\/` too, or all but letters and digits.
    fn escape(text: &str, style: usize) -> String {
        let quoted = serde_json::to_string(text).unwrap();
        let least = &quoted[1..quoted.len() - 1];
        match style {
            0 => least.to_owned(),
            1 => least.replace('/', "\\/"),
            _ => {
                let escape_unit = |unit: u16| match u8::try_from(unit) {
                    Ok(byte) if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
                    _ => format!("\\u{unit:04X}"),
                };
                text.encode_utf16().map(escape_unit).collect()
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_secret_is_redacted_whole_under_any_three_escapings(
            secret in "[K-M+/]{2}[K-M0-2+/&%\"\\\\\n\té😀]{6,20}",
            styles in vec(0..3_usize, 0..=3),
        ) {
            let mut text = secret.clone();
            for style in styles {
                text = escape(&text, style);
            }
            let redacted = redact(format!("a {text} z").into(), [secret.as_str()]);
            prop_assert_eq!(redacted, "a [redacted] z");
        }

        #[test]
        fn text_without_a_secret_is_unchanged(text in "key([%\\\\unD8é0-9]|\\\\uD83D){0,40}") {
            let redacted = redact(text.as_str().into(), ["key+a+b+c"]).into_owned();
            prop_assert_eq!(redacted, text);
        }
    }

    #[test]
    fn a_secret_in_a_url_is_redacted() {
        let redacted = redact("GET /?key=ab%2Bcd%2fef%3D failed".into(), ["ab+cd/ef="]);
        assert_eq!(redacted, "GET /?key=[redacted] failed");
    }
}
