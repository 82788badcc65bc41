//! Decodes JSON strings, and compares keys in the way that the most lenient backend would.

use std::borrow::Cow;

use unicase::UniCase;

/// An object's key as it is written, between its quotes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key<'a>(pub &'a str);

impl<'a> Key<'a> {
    /// Returns the key with its escapes decoded. Half a surrogate pair becomes U+FFFD, as it does
    /// in Go.
    pub fn decoded(self) -> Cow<'a, str> {
        if !self.0.contains('\\') {
            return self.0.into();
        }
        let mut units: Vec<u16> = Vec::with_capacity(self.0.len());
        let mut chars = self.0.chars();
        while let Some(char) = chars.next() {
            if char != '\\' {
                units.extend_from_slice(char.encode_utf16(&mut [0; 2]));
                continue;
            }
            units.push(match chars.next() {
                Some('u') => chars.by_ref().take(4).fold(0, |unit, hex| {
                    unit << 4 | hex.to_digit(16).unwrap_or(0) as u16
                }),
                Some('b') => 0x08,
                Some('f') => 0x0c,
                Some('n') => 0x0a,
                Some('r') => 0x0d,
                Some('t') => 0x09,
                other => other.map_or(0, |literal| literal as u16),
            });
        }
        String::from_utf16_lossy(&units).into()
    }

    /// Returns the key in a form for comparing without case. If some backend treats two keys as the
    /// same, their folded forms differ at most in ASCII case.
    pub fn folded(self) -> Cow<'a, str> {
        if self.0.bytes().all(|byte| byte.is_ascii() && byte != b'\\') {
            return self.0.into();
        }
        Self::fold(&self.decoded()).into()
    }

    /// Returns whether some backend would read this key as `name`. For example, `User_ID` resembles
    /// `userId`.
    pub fn resembles(self, name: &str) -> bool {
        let letters = |byte: u8| (byte != b'_').then(|| byte.to_ascii_lowercase());
        self.folded()
            .bytes()
            .filter_map(letters)
            .eq(name.bytes().filter_map(letters))
    }

    /// Applies Unicode case folding to `text`.
    ///
    /// The two Turkish i's become `i`, as in Java and .NET. The text ends at its first NUL, where C
    /// stops reading.
    pub fn fold(text: &str) -> String {
        let text = text.split('\0').next().unwrap_or_default();
        UniCase::new(text.replace(['\u{130}', '\u{131}'], "i")).to_folded_case()
    }
}

/// Decodes a JSON string. Returns `None` for any other value, and for a string with a NUL or half a
/// surrogate pair, which backends read differently.
pub(crate) fn string(value: &str) -> Option<Cow<'_, str>> {
    let inner = value.strip_prefix('"')?.strip_suffix('"')?;
    if !inner.contains('\\') {
        return Some(inner.into());
    }
    serde_json::from_str::<String>(value)
        .ok()
        .filter(|text| !text.contains('\0'))
        .map(Cow::Owned)
}
