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
