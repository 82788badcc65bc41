//! Checks the `Mcp-*` headers that repeat parts of the body, so that a proxy can route by them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderValue};

use super::message::Message;
use super::method::name_key;
use super::protocol::{METHOD_HEADER, NAME_HEADER, VERSION_HEADER};
use super::refusal::Refusal;

/// What a request holds under one header name.
#[derive(Clone, Copy, PartialEq)]
enum Sent<'a> {
    Missing,
    Once(&'a [u8]),
    Repeated,
}

impl<'a> Sent<'a> {
    fn add(&mut self, value: &'a HeaderValue) {
        *self = match self {
            Self::Missing => Self::Once(value.as_bytes().trim_ascii()),
            Self::Once(_) | Self::Repeated => Self::Repeated,
        };
    }

    /// Returns whether the header is sent once with a right value, or is missing and optional.
    fn agrees(self, is_required: bool, is_right: impl FnOnce(&[u8]) -> bool) -> bool {
        match self {
            Self::Missing => !is_required,
            Self::Once(value) => is_right(value),
            Self::Repeated => false,
        }
    }
}

/// Checks `MCP-Protocol-Version`, `Mcp-Method` and `Mcp-Name` against `message`.
///
/// A modern request must send them, and in any revision a header that is sent must agree with the
/// body. The upstream has to check `Mcp-Param-*`, because only it has the tools' schemas.
///
/// # Errors
///
/// Returns [`Refusal::HeaderMismatch`] with the first header that is missing, repeated or wrong.
pub(crate) fn check(headers: &HeaderMap, message: &Message) -> Result<(), Refusal> {
    let mut version = Sent::Missing;
    let mut method = Sent::Missing;
    let mut name = Sent::Missing;
    // One pass over a few headers is cheaper than hashing three names.
    for (header, value) in headers {
        if !header.as_str().starts_with("mcp-") {
            continue;
        }
        if *header == VERSION_HEADER {
            version.add(value);
        } else if *header == METHOD_HEADER {
            method.add(value);
        } else if *header == NAME_HEADER {
            name.add(value);
        }
    }

    let is_required = message.is_modern() && message.id().is_some();
    let is_its_version = |sent: &[u8]| {
        message
            .protocol_version()
            .is_none_or(|own| sent == own.as_bytes())
    };
    if !version.agrees(is_required, is_its_version) {
        return Err(Refusal::HeaderMismatch("MCP-Protocol-Version"));
    }
    let is_its_method = |sent: &[u8]| message.method().map(str::as_bytes) == Some(sent);
    if !method.agrees(is_required, is_its_method) {
        return Err(Refusal::HeaderMismatch("Mcp-Method"));
    }
    let name_agrees = match message.name() {
        Some(own) => name.agrees(is_required, |sent| is_encoding_of(sent, own)),
        // An extension's method may repeat a member that Seatgate does not know.
        None => name == Sent::Missing || message.method().and_then(name_key).is_none(),
    };
    if !name_agrees {
        return Err(Refusal::HeaderMismatch("Mcp-Name"));
    }
    Ok(())
}

/// Updates `Mcp-Name`, if it was sent, for a `message` that replaces `earlier`.
pub(crate) fn follow(headers: &mut HeaderMap, earlier: Option<&Message>, message: &Message) {
    if let Some(name) = message.name()
        && earlier.and_then(Message::name) != Some(name)
        && let Some(sent) = headers.get_mut(NAME_HEADER)
    {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic()) && !name.starts_with("=?");
        let text = if is_plain {
            name.to_owned()
        } else {
            format!("=?base64?{}?=", STANDARD.encode(name))
        };
        *sent = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static(""));
    }
}

/// Returns whether the header value `sent` is `name`, either as ASCII or as `=?base64?...?=`.
fn is_encoding_of(sent: &[u8], name: &str) -> bool {
    match sent
        .strip_prefix(b"=?base64?")
        .and_then(|rest| rest.strip_suffix(b"?="))
    {
        Some(encoded) => STANDARD
            .decode(encoded)
            .is_ok_and(|decoded| decoded == name.as_bytes()),
        None => sent.is_ascii() && sent == name.as_bytes(),
    }
}
