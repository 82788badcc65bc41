//! Finds the secrets that the gateway sends to an upstream in what the upstream sends back.
//!
//! Error pages quote the URL and headers of the request. The caller must not learn from them the
//! credentials with which they could go round the gateway.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use memchr::memmem;
use secrecy::SecretString;

use super::unescape::unescape;
use crate::upstream::REDACTED;

/// A value of this length is taken for a secret wherever it stands. A shorter one can be ordinary
/// text by chance.
const DISTINCTIVE_LENGTH: usize = 8;
/// A segment of the upstream's path of this length is taken for a key, as hosted servers put one
/// there.
const KEY_IN_PATH_LENGTH: usize = 16;
/// This many bytes from the start of a longer secret count as the secret, since servers cut what
/// they quote.
const RECOGNIZED_START: usize = 16;
/// How many levels of escaping are removed, as for a percent-encoded URL in JSON inside an HTML
/// page.
const MOST_LEVELS: usize = 3;

/// The values that must not reach a caller.
#[derive(Clone, Default)]
pub(super) struct Secrets(Vec<Secret>);

#[derive(Clone, PartialEq)]
struct Secret {
    value: Vec<u8>,
    place: Place,
}

/// Where an occurrence of a value counts as the secret.
#[derive(Clone, PartialEq)]
enum Place {
    Anywhere,
    /// As a whole word.
    Word,
    /// As a whole word that follows this name, as in `mode=json` or `"mode": ["json"]`.
    After(String),
}

impl Secrets {
    /// Adds the query's values, and the long segments of the path. The configuration admits no user
    /// or password.
    pub fn add_url(&mut self, uri: &Uri) {
        for segment in uri.path().split('/') {
            if segment.len() >= KEY_IN_PATH_LENGTH {
                self.add_secret(segment.as_bytes());
            }
        }
        for parameter in uri.query().unwrap_or_default().split('&') {
            let (name, value) = parameter.split_once('=').unwrap_or(("", parameter));
            self.add_setting(name, value.as_bytes());
            // A key without a name can end in base64's padding.
            if value.bytes().all(|byte| byte == b'=') {
                self.add_setting("", name.as_bytes());
            }
        }
    }

    /// Adds a header's value, and the parts of it that a server may quote alone.
    pub fn add_header(&mut self, name: &HeaderName, value: &HeaderValue) {
        let (scheme, credentials) = split_scheme(name, value);
        if scheme.eq_ignore_ascii_case(b"basic") {
            self.add_basic(credentials);
        }
        if value.is_sensitive() {
            self.add_secret(credentials);
        } else {
            self.add_setting(name.as_str(), credentials);
        }
        // A list such as `a=b; c="d"` is taken apart by the server.
        for item in credentials.split(|byte| b" ,;=\"".contains(byte)) {
            if item.len() >= DISTINCTIVE_LENGTH {
                self.add_secret(item);
            }
        }
    }

    /// Adds a value that is known to be secret, however short it is.
    pub fn add_secret(&mut self, value: &[u8]) {
        self.add(value, &Place::Word);
    }

    /// Whether `text` holds one of the secrets.
    pub fn occur_in(&self, text: &[u8]) -> bool {
        !self.0.is_empty() && !self.find(text, MOST_LEVELS).is_empty()
    }

    /// Returns `text` with `[redacted]` in place of each secret.
    pub fn redact(&self, text: &[u8]) -> Vec<u8> {
        if self.0.is_empty() {
            return text.to_vec();
        }
        let mut found = self.find(text, MOST_LEVELS);
        found.sort_unstable_by_key(|range| range.start);
        let mut redacted = Vec::with_capacity(text.len());
        let mut copied = 0;
        for range in found {
            if range.start >= copied {
                redacted.extend_from_slice(&text[copied..range.start]);
                redacted.extend_from_slice(REDACTED.as_bytes());
            }
            copied = copied.max(range.end);
        }
        redacted.extend_from_slice(&text[copied..]);
        redacted
    }

    /// Adds the password in the base64 of `user:password`, or the user where that is the key.
    fn add_basic(&mut self, encoded: &[u8]) {
        let decoded = STANDARD.decode(encoded).unwrap_or_default();
        if let Some((user, password)) = split_once(&decoded, b':') {
            self.add_setting("user", user);
            self.add_secret(password);
        }
    }

    /// Adds a value that may be a key or a mere setting. A short word or number, such as `json` or
    /// `1`, counts only after its name: clients read error messages, and replacing it everywhere
    /// would damage them.
    fn add_setting(&mut self, name: &str, value: &[u8]) {
        let looks_like_a_key = value.len() > 4
            && value.iter().any(u8::is_ascii_digit)
            && value.iter().any(u8::is_ascii_alphabetic);
        if looks_like_a_key {
            self.add(value, &Place::Word);
        } else {
            self.add(value, &Place::After(name.to_owned()));
        }
    }

    /// Adds `value` and its unescaped forms. Those that are short count only at `place_if_short`.
    fn add(&mut self, value: &[u8], place_if_short: &Place) {
        let mut value = value.to_vec();
        for _ in 0..=MOST_LEVELS {
            let unescaped = unescape(&value);
            let place = if value.len() >= DISTINCTIVE_LENGTH {
                Place::Anywhere
            } else {
                place_if_short.clone()
            };
            let secret = Secret { value, place };
            if !secret.value.is_empty() && !self.0.contains(&secret) {
                self.0.push(secret);
            }
            let Some(unescaped) = unescaped else { return };
            value = unescaped.text;
        }
    }

    /// Returns where secrets stand in `text`, under up to `levels` of escaping.
    fn find(&self, text: &[u8], levels: usize) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for secret in &self.0 {
            let beginning = &secret.value[..secret.value.len().min(RECOGNIZED_START)];
            for start in memmem::find_iter(text, beginning) {
                let pairs = text[start..].iter().zip(&secret.value);
                let end = start + pairs.take_while(|(found, wanted)| found == wanted).count();
                if secret.place.is_between(&text[..start], &text[end..]) {
                    found.push(start..end);
                }
            }
        }
        if levels > 0
            && let Some(unescaped) = unescape(text)
        {
            for range in self.find(&unescaped.text, levels - 1) {
                found.push(unescaped.origins[range.start]..unescaped.origins[range.end]);
            }
        }
        found
    }
}

impl Place {
    /// Whether the place between `before` and `after` is of this kind.
    fn is_between(&self, before: &[u8], after: &[u8]) -> bool {
        let is_word = !before.last().is_some_and(u8::is_ascii_alphanumeric)
            && !after.first().is_some_and(u8::is_ascii_alphanumeric);
        match self {
            Self::Anywhere => true,
            Self::Word => is_word,
            Self::After(name) if name.is_empty() => is_word && before.ends_with(b"?"),
            Self::After(name) => is_word && ends_with_name(before, name.as_bytes()),
        }
    }
}

/// Whether `text` ends with `name` and then only a little punctuation. `X_KEY` counts as `x-key`.
fn ends_with_name(text: &[u8], name: &[u8]) -> bool {
    let is_punctuation = |byte: &&u8| !byte.is_ascii_alphanumeric();
    let punctuation = text.iter().rev().take(8).take_while(is_punctuation).count();
    let text = &text[..text.len() - punctuation];
    let Some(start) = text.len().checked_sub(name.len()) else {
        return false;
    };
    text[start..].iter().zip(name).all(|(found, wanted)| {
        found.eq_ignore_ascii_case(wanted) || (*found, *wanted) == (b'_', b'-')
    })
}

/// Returns the values in `headers` that are marked as sensitive, and are too long to occur by
/// chance. Unlike a mere setting, such a value can be redacted from results without damaging them.
pub(super) fn distinctive_secrets(headers: &HeaderMap) -> Vec<SecretString> {
    let mut secrets = Vec::new();
    for (name, value) in headers {
        let (_, credentials) = split_scheme(name, value);
        if value.is_sensitive()
            && credentials.len() >= DISTINCTIVE_LENGTH
            && let Ok(text) = str::from_utf8(credentials)
        {
            secrets.push(SecretString::from(text));
        }
    }
    secrets
}

/// Splits a value such as `Bearer abc` into its scheme and its secret part. The scheme is empty in
/// a header that has none.
fn split_scheme<'a>(name: &HeaderName, value: &'a HeaderValue) -> (&'a [u8], &'a [u8]) {
    if name.as_str().ends_with("authorization")
        && let Some((scheme, rest)) = split_once(value.as_bytes(), b' ')
    {
        return (scheme, rest.trim_ascii());
    }
    (&[], value.as_bytes())
}

fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let position = memchr::memchr(separator, text)?;
    Some((&text[..position], &text[position + 1..]))
}

/// Replaces the upstream's `address` with `upstream` where it stands as a whole word.
///
/// Error pages quote the host that they were called by. Clients tell protocol revisions apart by
/// these bodies, so nothing but the address itself may change.
pub(super) fn conceal_address(text: &[u8], address: &str) -> Vec<u8> {
    // A host such as `mcp` or `server` is also an ordinary word, unless it is introduced as a host.
    let is_ordinary = address.bytes().all(|byte| byte.is_ascii_alphabetic());
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    let mut concealed = Vec::with_capacity(text.len());
    let mut copied = 0;
    for start in memmem::find_iter(text, address) {
        let before = &text[..start];
        let after = &text[start + address.len()..];
        let is_introduced = ["//", "Host: ", "host: "]
            .iter()
            .any(|lead| before.ends_with(lead.as_bytes()));
        let has_port = matches!(after, [b':', digit, ..] if digit.is_ascii_digit());
        let is_whole_word =
            !before.last().is_some_and(is_word) && !after.first().is_some_and(is_word);
        if is_whole_word && !has_port && (is_introduced || !is_ordinary) {
            concealed.extend_from_slice(&text[copied..start]);
            concealed.extend_from_slice(b"upstream");
            copied = start + address.len();
        }
    }
    concealed.extend_from_slice(&text[copied..]);
    concealed
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn redact(secrets: &Secrets, text: &str) -> String {
        String::from_utf8(secrets.redact(text.as_bytes())).unwrap()
    }

    /// Escapes the punctuation in `text` that `choices` picks, and always the character that begins
    /// an escape.
    fn escape(text: &str, kind: usize, choices: u64) -> String {
        let mut escaped = String::new();
        for byte in text.bytes() {
            let is_chosen = !byte.is_ascii_alphanumeric() && choices >> (byte % 64) & 1 == 1;
            let part = match (kind, byte) {
                (_, _) if !is_chosen && byte != b"%%&&\\"[kind] => char::from(byte).to_string(),
                (0, _) => format!("%{byte:02X}"),
                (1, _) => format!("%{byte:02x}"),
                (2, b'&') => "&amp;".to_owned(),
                (2, _) => format!("&#{byte};"),
                (3, _) => format!("&#x{byte:X};"),
                (_, b'/' | b'\\') => format!("\\{}", char::from(byte)),
                (_, _) => format!("\\u{byte:04x}"),
            };
            escaped.push_str(&part);
        }
        escaped
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(21), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_secret_is_redacted_under_any_three_escapings(
            secret in "[a-zA-Z0-9/+=&<'_ -]{8,24}",
            escapings in vec((0..5_usize, any::<u64>()), 0..=3),
        ) {
            let mut secrets = Secrets::default();
            secrets.add_secret(secret.as_bytes());
            let mut quoted = secret;
            for (kind, choices) in escapings {
                quoted = escape(&quoted, kind, choices);
            }
            prop_assert_eq!(redact(&secrets, &format!("(%20{quoted})")), "(%20[redacted])");
        }

        #[test]
        fn text_without_a_secret_is_unchanged(text in "([%&#;\\\\+ux0-9a-f\\x00é]|&amp;|&#x){0,40}") {
            let mut secrets = Secrets::default();
            secrets.add_secret(b"ZZZZZZZZ");
            prop_assert_eq!(redact(&secrets, &text), text);
        }
    }

    #[test]
    fn a_short_setting_is_redacted_only_after_its_name() {
        let mut secrets = Secrets::default();
        secrets.add_url(&Uri::from_static("http://a/mcp?v=1&mode=error&k=hunter2"));
        assert_eq!(
            redact(
                &secrets,
                r#"{"id":1,"error":"/mcp?v=1&amp;mode=error, {'mode': ['error']}, hunter2"}"#
            ),
            r#"{"id":1,"error":"/mcp?v=[redacted]&amp;mode=[redacted], {'mode': ['[redacted]']}, [redacted]"}"#
        );
    }

    #[test]
    fn a_secret_that_the_server_has_cut_short_is_redacted() {
        let mut secrets = Secrets::default();
        secrets.add_secret(b"sk-live-0123456789abcdefghij");
        assert_eq!(
            redact(&secrets, "sk-live-0123456789ab... is no sk-live- key"),
            "[redacted]... is no sk-live- key"
        );
    }

    #[test]
    fn the_parts_of_a_header_are_redacted_alone() {
        let mut secrets = Secrets::default();
        for (name, value) in [
            ("proxy-authorization", "Basic YWRhOmh1c2g="),
            ("cookie", "a=first-key; b=\"second-key\""),
        ] {
            let name = HeaderName::from_static(name);
            secrets.add_header(&name, &HeaderValue::from_static(value));
        }
        assert_eq!(
            redact(&secrets, "Basic YWRhOmh1c2g= hush hushed second-key"),
            "Basic [redacted] [redacted] hushed [redacted]"
        );
        assert!(secrets.occur_in(b"f\0i\0r\0s\0t\0-\0k\0e\0y\0"));
    }

    #[test]
    fn an_address_is_concealed_and_other_words_are_kept() {
        for (text, address, concealed) in [
            (
                "Invalid Host: mc-server",
                "mc-server",
                "Invalid Host: upstream",
            ),
            (
                "10.0.0.1, 10.0.0.12, 10.0.0.1:9",
                "10.0.0.1",
                "upstream, 10.0.0.12, 10.0.0.1:9",
            ),
            (
                "the server at http://server/",
                "server",
                "the server at http://upstream/",
            ),
        ] {
            let found = conceal_address(text.as_bytes(), address);
            assert_eq!(found, concealed.as_bytes());
        }
    }
}
