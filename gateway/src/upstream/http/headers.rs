//! Which headers cross the hop between the gateway and an upstream.

use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Uri};
use seatgate::Refusal;
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::{is_spelling_of, is_stamp};

/// The headers that every request to one upstream gets.
pub(super) struct FixedHeaders {
    host: Option<HeaderValue>,
    /// The operator's headers. Each replaces a client's header of that name, in any spelling.
    pub configured: HeaderMap,
}

impl FixedHeaders {
    /// Creates the fixed headers of the upstream at `uri`.
    pub fn new(uri: &Uri, configured: HeaderMap) -> Self {
        let host = uri
            .authority()
            .and_then(|authority| HeaderValue::from_str(authority.as_str()).ok());
        Self { host, configured }
    }

    /// Turns the headers of a request that has passed its gate into those for the upstream. hyper
    /// adds the length.
    pub fn apply(&self, headers: &mut HeaderMap) {
        let mut unwanted = Vec::new();
        for name in headers.keys() {
            if stops_at_the_gateway(name.as_str()) || self.replaces(name) {
                unwanted.push(name.clone());
            }
        }
        for name in unwanted {
            headers.remove(name);
        }
        headers.remove(header::CONTENT_LENGTH);
        join_cookies(headers);
        if let Some(host) = &self.host {
            headers.insert(header::HOST, host.clone());
        }
        // Replies are filtered and redacted here, so none may be compressed. Without this header,
        // any coding is allowed.
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        for (name, value) in &self.configured {
            headers.insert(name, value.clone());
        }
    }

    fn replaces(&self, name: &HeaderName) -> bool {
        self.configured.keys().any(|own| is_spelling_of(name, own))
    }
}

/// Adds the caller's upstream token to `headers`, in place of whatever the client sent under that name.
///
/// # Errors
///
/// Fails if the token cannot stand in a header.
pub(super) fn add_token(headers: &mut HeaderMap, token: &UpstreamToken) -> Result<(), Refusal> {
    let (name, value) = match token.header() {
        Some(name) => {
            while let Some(other) = headers
                .keys()
                .find(|other| is_spelling_of(other, name))
                .cloned()
            {
                headers.remove(other);
            }
            (name.clone(), HeaderValue::from_str(token.expose()))
        }
        None => {
            let bearer = ["Bearer ", token.expose()].concat();
            (header::AUTHORIZATION, HeaderValue::try_from(bearer))
        }
    };
    let mut value = value.map_err(|_| Refusal::Misconfigured)?;
    value.set_sensitive(true);
    headers.insert(name, value);
    Ok(())
}

/// Whether an operator may set the header `name` with `[[route.upstream_header]]`.
pub fn is_settable(name: &HeaderName) -> bool {
    let belongs_to_http = [
        header::ACCEPT,
        header::ACCEPT_ENCODING,
        header::EXPECT,
        header::HOST,
        header::PROXY_AUTHORIZATION,
    ]
    .contains(name);
    let belongs_to_the_message = ["mcp-", "content-", "last-event-id"]
        .iter()
        .any(|start| name.as_str().starts_with(start));
    !(belongs_to_http || belongs_to_the_message || is_hop_by_hop(name.as_str()) || is_stamp(name))
}

/// Removes the headers of a reply that describe the upstream's connection, framing or software.
pub(super) fn remove_hop_headers(headers: &mut HeaderMap) {
    let mut unwanted = Vec::new();
    for option in list_items(headers, &header::CONNECTION) {
        if !option.eq_ignore_ascii_case(b"keep-alive") {
            unwanted.extend(HeaderName::from_bytes(option));
        }
    }
    for name in unwanted {
        headers.remove(name);
    }
    while let Some(name) = headers.keys().find(|name| is_about_the_hop(name.as_str())) {
        headers.remove(name.clone());
    }
}

/// Returns the comma-separated items in all values of the header `name`.
pub(super) fn list_items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
}

fn is_about_the_hop(name: &str) -> bool {
    matches!(name, "content-length" | "server") || is_hop_by_hop(name)
}

/// Whether a client's header is not passed on.
///
/// The gateway has checked where a browser's request comes from. A server that saw `Sec-Fetch-Site`
/// without `Origin` would refuse a page that is allowed, as Go's `CrossOriginProtection` does.
fn stops_at_the_gateway(name: &str) -> bool {
    matches!(name, "origin" | "expect") || name.starts_with("sec-fetch-") || is_hop_by_hop(name)
}

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "keep-alive"
            | "proxy-connection"
            | "http2-settings"
    )
}

/// Puts all cookies on one line, as HTTP/1.1 requires. An HTTP/2 client may have split them.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(header::COOKIE);
    if cookies.iter().nth(1).is_none() {
        return;
    }
    let cookies: Vec<&[u8]> = cookies.iter().map(HeaderValue::as_bytes).collect();
    if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
        headers.insert(header::COOKIE, joined);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replys_headers_of_one_hop_are_left_out() {
        let mut headers = HeaderMap::new();
        for (name, value) in [
            ("a", "1"),
            ("b", "2"),
            ("a", "3"),
            ("connection", "keep-alive, B"),
            ("upgrade", "c"),
            ("keep-alive", "max=9, timeout=2"),
            ("server", "d"),
        ] {
            headers.append(name, HeaderValue::from_static(value));
        }
        remove_hop_headers(&mut headers);
        assert_eq!(format!("{headers:?}"), r#"{"a": "1", "a": "3"}"#);
    }
}
