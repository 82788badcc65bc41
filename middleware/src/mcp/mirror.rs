//! The `Mcp-*` headers that mirror the body, which whatever routes by them must be able to trust.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::message::Message;
use super::method::name_key;
use super::protocol::{METHOD_HEADER, NAME_HEADER, VERSION_HEADER};
use super::refusal::Refusal;

struct MirroredHeader(HeaderName, &'static str);

static VERSION: MirroredHeader = MirroredHeader(VERSION_HEADER, "MCP-Protocol-Version");
static METHOD: MirroredHeader = MirroredHeader(METHOD_HEADER, "Mcp-Method");
static NAME: MirroredHeader = MirroredHeader(NAME_HEADER, "Mcp-Name");

/// A header that is sent must agree with the body, in any revision. Modern requests must send all three.
/// `Mcp-Param-*` is left to the upstream, which alone has the tools' schemas.
pub(crate) fn check(headers: &HeaderMap, message: &Message) -> Result<(), Refusal> {
    let required = message.is_modern() && message.id().is_some();
    // For each, whether it was sent and what it holds, unless it was sent twice.
    let mut sent: [Option<Option<&[u8]>>; 3] = [None; 3];
    for (name, value) in headers
        .iter()
        .filter(|(name, _)| name.as_str().starts_with("mcp-"))
    {
        if let Some(index) = [&VERSION, &METHOD, &NAME]
            .iter()
            .position(|mirrored| mirrored.0 == name)
        {
            sent[index] = Some(sent[index].is_none().then(|| value.as_bytes().trim_ascii()));
        }
    }
    let [version, method, name] = sent;
    let agrees =
        |header: &MirroredHeader, sent: Option<Option<&[u8]>>, equals: &dyn Fn(&[u8]) -> bool| {
            sent.map_or(!required, |value| value.is_some_and(equals))
                .then_some(())
                .ok_or(Refusal::HeaderMismatch(header.1))
        };
    agrees(&VERSION, version, &|sent| {
        message
            .protocol_version()
            .is_none_or(|version| sent == version.as_bytes())
    })?;
    agrees(&METHOD, method, &|sent| {
        message.method().map(str::as_bytes) == Some(sent)
    })?;
    match message.name() {
        Some(own) => agrees(&NAME, name, &|sent| is_encoding_of(sent, own)),
        None if name.is_some() && message.method().and_then(name_key).is_some() => {
            Err(Refusal::HeaderMismatch(NAME.1))
        }
        // Extensions may mirror a member that we do not know.
        None => Ok(()),
    }
}

/// Keeps `Mcp-Name` true for a message that takes the place of `earlier`.
pub(crate) fn follow(headers: &mut HeaderMap, earlier: Option<&Message>, message: &Message) {
    let name = message
        .name()
        .filter(|name| earlier.and_then(Message::name) != Some(name));
    if let Some((name, sent)) = name.zip(headers.get_mut(&NAME.0)) {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic()) && !name.starts_with("=?");
        let text = if is_plain {
            name.to_owned()
        } else {
            format!("=?base64?{}?=", STANDARD.encode(name))
        };
        *sent = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static(""));
    }
}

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
