//! Reads request headers strictly, so that a backend cannot understand them differently.

use http::{HeaderMap, HeaderName, HeaderValue};

/// The error for a header that may be sent once, and was sent more often.
pub(crate) struct Repeated;

/// Returns the value of a header that may be sent at most once.
pub(crate) fn only<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<&'a HeaderValue>, Repeated> {
    let mut values = headers.get_all(name).iter();
    let first = values.next();
    if values.next().is_some() {
        return Err(Repeated);
    }
    Ok(first)
}

/// The start of the name of every cookie that signing in sets, after an optional `__Host-`.
pub(crate) const COOKIE_PREFIX: &str = "seatgate-oauth-";

/// Returns whether a `Cookie` or `Set-Cookie` value holds one of the cookies that signing in sets.
/// No upstream may read or set those.
pub fn is_sign_in_cookie(value: &[u8]) -> bool {
    memchr::memmem::find(value, COOKIE_PREFIX.as_bytes()).is_some()
}

/// Returns whether a backend could take two header names for the same. CGI, WSGI and PHP turn all
/// punctuation into `_`, so to them `X_Api.Key` is `X-Api-Key`.
pub fn is_spelling_of(one: &HeaderName, other: &HeaderName) -> bool {
    fn words(name: &HeaderName) -> impl Iterator<Item = &str> {
        name.as_str()
            .split(|char: char| !char.is_ascii_alphanumeric())
    }
    words(one).eq(words(other))
}
