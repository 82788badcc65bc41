//! The `Mcp-*` headers that mirror the body, which whatever routes by them must be able to trust.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::message::Message;
use super::method::name_key;
use super::refusal::Refusal;
use crate::base::headers::{Repeated, only};

struct MirroredHeader(HeaderName, &'static str);

static VERSION: MirroredHeader =
    MirroredHeader(HeaderName::from_static("mcp-protocol-version"), "MCP-Protocol-Version");
static METHOD: MirroredHeader = MirroredHeader(HeaderName::from_static("mcp-method"), "Mcp-Method");
static NAME: MirroredHeader = MirroredHeader(HeaderName::from_static("mcp-name"), "Mcp-Name");

/// A header that is sent must agree with the body, in any revision. Modern requests must send all three.
/// `Mcp-Param-*` is left to the upstream, which alone has the tools' schemas.
pub(crate) fn check(headers: &HeaderMap, message: &Message) -> Result<(), Refusal> {
    let required = message.is_modern() && message.id().is_some();
    let agrees = |MirroredHeader(name, label): &MirroredHeader, equals: &dyn Fn(&[u8]) -> bool| match only(
        headers, name,
    ) {
        Ok(Some(value)) if equals(value.as_bytes().trim_ascii()) => Ok(()),
        Ok(None) if !required => Ok(()),
        Ok(_) | Err(Repeated) => Err(Refusal::HeaderMismatch(label)),
    };
    agrees(&VERSION, &|sent| message.protocol_version().is_none_or(|version| sent == version.as_bytes()))?;
    agrees(&METHOD, &|sent| message.method().map(str::as_bytes) == Some(sent))?;
    match message.name() {
        Some(name) => agrees(&NAME, &|sent| is_encoding_of(sent, name)),
        None if message.method().and_then(name_key).is_some() && headers.contains_key(&NAME.0) => {
            Err(Refusal::HeaderMismatch(NAME.1))
        }
        // Extensions may mirror a member that we do not know.
        None => Ok(()),
    }
}

/// Keeps `Mcp-Name` true for a message that takes the place of `earlier`.
pub(crate) fn follow(headers: &mut HeaderMap, earlier: Option<&Message>, message: &Message) {
    let name = message.name().filter(|name| earlier.and_then(Message::name) != Some(name));
    if let Some((name, sent)) = name.zip(headers.get_mut(&NAME.0)) {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic()) && !name.starts_with("=?");
        let text = if is_plain { name.to_owned() } else { format!("=?base64?{}?=", STANDARD.encode(name)) };
        *sent = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static(""));
    }
}

fn is_encoding_of(sent: &[u8], name: &str) -> bool {
    match sent.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?=")) {
        Some(encoded) => STANDARD.decode(encoded).is_ok_and(|decoded| decoded == name.as_bytes()),
        None => sent.is_ascii() && sent == name.as_bytes(),
    }
}
