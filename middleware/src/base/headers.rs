//! Reading request headers without guessing.

use http::{HeaderMap, HeaderName, HeaderValue};

/// A header that may be sent once was sent more often.
pub(crate) struct Repeated;

/// The value of a header that may be sent at most once.
pub(crate) fn only<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<&'a HeaderValue>, Repeated> {
    let mut values = headers.get_all(name).iter();
    let first = values.next();
    values.next().map_or(Ok(first), |_| Err(Repeated))
}

/// What the names of sign-in's cookies have after any `__Host-`.
pub(crate) const COOKIE_PREFIX: &str = "seatgate-oauth-";

/// Whether a `Cookie` or `Set-Cookie` value has one of sign-in's cookies, which no upstream may read or set.
pub fn is_sign_in_cookie(value: &[u8]) -> bool {
    memchr::memmem::find(value, COOKIE_PREFIX.as_bytes()).is_some()
}

/// Whether a backend could take the two names for one. CGI and its heirs take any punctuation for `_`.
pub fn is_spelling_of(one: &HeaderName, other: &HeaderName) -> bool {
    fn words(name: &HeaderName) -> impl Iterator<Item = &str> {
        name.as_str()
            .split(|char: char| !char.is_ascii_alphanumeric())
    }
    words(one).eq(words(other))
}
