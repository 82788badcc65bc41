//! One JSON-RPC message: the original bytes, and what was read from them.

use bytestring::ByteString;
use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::json::{self, Key};
use super::limits::Limits;
use super::method::{LONGEST_NAME, TOOLS_CALL, name_key};
use super::protocol::{self, META_VERSION};
use super::refusal::Refusal;

pub(crate) const PROTO: &str = "__proto__";

/// A request, notification or response that every JSON parser reads the same way. Cheap to clone.
#[derive(Clone)]
pub struct Message(Arc<Parsed>);

#[derive(Clone)]
struct Parsed {
    text: ByteString,
    id: Option<Range<usize>>,
    params: Option<Range<usize>>,
    arguments: Option<Range<usize>>,
    method: Option<Name>,
    name: Option<Name>,
    /// Where the backend runs another tool than `name`.
    tool: Option<String>,
    version: Option<String>,
}

/// A string of the message.
#[derive(Clone)]
enum Name {
    At(Range<usize>),
    /// One with escapes, or one whose message is not kept.
    Copied(Box<str>),
}

impl Message {
    /// Parses one message, or refuses it: a batch, anything but UTF-8 JSON, a repeated key at any depth,
    /// or a key of the envelope or of `params` in a spelling that only some backends would match.
    pub fn parse(bytes: impl Into<Bytes>, limits: &Limits) -> Result<Self, Refusal> {
        let bytes: Bytes = bytes.into();
        if bytes.len() > limits.body {
            return Err(Refusal::TooLarge(limits.body));
        }
        let whole = ByteString::try_from(bytes)
            .map_err(|_| malformed("the body is not UTF-8, so encode it as that"))?;
        let text = &*whole;
        match text.trim_ascii_start().chars().next() {
            Some('{') => {}
            Some('[') => {
                return Err(malformed(
                    "batches are not taken, so send each message by itself",
                ));
            }
            Some('\u{feff}') => {
                return Err(malformed(
                    "the body begins with a byte-order mark, so leave that out",
                ));
            }
            _ => return Err(malformed("the body must be one JSON-RPC object")),
        }
        let outline = json::outline(text, limits.depth, 2)
            .map_err(|invalid| malformed(invalid.to_string()))?;

        let [version, id, method, params, result, error, proto] = pick(
            outline.members(text),
            [
                "jsonrpc", "id", "method", "params", "result", "error", PROTO,
            ],
        )?;
        refuse_proto(proto)?;
        if version.and_then(json::string).as_deref() != Some("2.0") {
            return Err(malformed("`jsonrpc` must be \"2.0\""));
        }
        if [method, result, error].iter().flatten().count() != 1 {
            return Err(malformed(
                "a message has exactly one of `method`, `result` and `error`",
            ));
        }
        let is_id = |id: &str| id.starts_with(|first: char| matches!(first, '"' | '-' | '0'..='9'));
        if id.is_some_and(|id| !(is_id(id) || id == "null" && error.is_some())) {
            return Err(malformed("`id` must be a string or a number"));
        }
        let method = method.map(|method| text_of("method", method)).transpose()?;
        let params = object("params", params)?;
        let Params {
            name,
            arguments,
            version,
        } = method
            .as_deref()
            .map(|method| read_params(method, id, outline.members(params.unwrap_or_default())))
            .transpose()?
            .unwrap_or_default();

        let span = |part: &str| json::offset(text, part)..json::offset(text, part) + part.len();
        let id = id.map(span);
        let params = params.map(span);
        let arguments = arguments.map(span);
        let [method, name] = [method, name].map(|name| match name? {
            Cow::Borrowed(name) => Some(Name::At(span(name))),
            Cow::Owned(name) => Some(Name::Copied(name.into())),
        });
        Ok(Self(Arc::new(Parsed {
            text: whole,
            id,
            params,
            arguments,
            method,
            name,
            tool: None,
            version,
        })))
    }

    /// The bytes as they were sent, with any argument that a [`TenancyLayer`](crate::TenancyLayer) has added.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.text.as_bytes()
    }

    /// The id as JSON text, such as `7` or `"a"`. A notification has none.
    pub fn id(&self) -> Option<&str> {
        self.part(&self.0.id)
    }

    /// The method. A response has none.
    pub fn method(&self) -> Option<&str> {
        self.text_of(&self.0.method)
    }

    /// What the method acts on, as `Mcp-Name` mirrors it: a tool's or prompt's name, a resource's URI or a task's id.
    pub fn name(&self) -> Option<&str> {
        self.text_of(&self.0.name)
    }

    /// The tool's name, if this is a `tools/call`. Behind a [`Profile`](crate::Profile) it is the tool that the
    /// backend will run, which may be only a part of [`name`](Self::name).
    pub fn tool(&self) -> Option<&str> {
        self.0
            .tool
            .as_deref()
            .or(self.name())
            .filter(|_| self.method() == Some(TOOLS_CALL))
    }

    /// The `params` object as JSON text.
    pub fn params(&self) -> Option<&str> {
        self.part(&self.0.params)
    }

    /// The `arguments` object of a `tools/call` or `prompts/get` as JSON text.
    pub fn arguments(&self) -> Option<&str> {
        self.part(&self.0.arguments)
    }

    /// The protocol revision in `_meta`, which only revisions from 2026-07-28 on put there.
    pub fn protocol_version(&self) -> Option<&str> {
        self.0.version.as_deref()
    }

    /// Notes which tool the backend runs for the name that was called.
    pub(crate) fn resolve_tool(&mut self, run_for: fn(&str) -> &str) {
        if let Some(tool) = self
            .tool()
            .map(run_for)
            .filter(|tool| Some(*tool) != self.tool())
        {
            let tool = tool.to_owned();
            Arc::make_mut(&mut self.0).tool = Some(tool);
        }
    }

    /// Returns the JSON text, of which [`params`](Self::params) and the other parts are slices.
    pub(crate) fn text(&self) -> &str {
        &self.0.text
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.0.text.as_bytes().clone()
    }

    /// A copy that does not count against the budget for bodies.
    pub(crate) fn detached(&self) -> Self {
        Self(Arc::new(Parsed {
            text: ByteString::from(&*self.0.text),
            ..Parsed::clone(&self.0)
        }))
    }

    /// A copy with only the id and the names, which does not keep the body in memory.
    pub(crate) fn stub(&self) -> Self {
        let id = self.id().unwrap_or_default();
        let short = |name: &str| name[..name.floor_char_boundary(LONGEST_NAME)].to_owned();
        let copied = |name: &str| Name::Copied(short(name).into());
        Self(Arc::new(Parsed {
            text: id.into(),
            id: self.0.id.as_ref().map(|_| 0..id.len()),
            params: None,
            arguments: None,
            method: self.method().map(copied),
            name: self.name().map(copied),
            tool: self.0.tool.as_deref().map(short),
            version: None,
        }))
    }

    /// Takes over from the message that this one replaces which tool the backend runs.
    pub(crate) fn replacing(mut self, earlier: Option<&Self>) -> Self {
        Arc::make_mut(&mut self.0).tool = earlier.and_then(|earlier| earlier.0.tool.clone());
        self
    }

    pub(crate) fn is_modern(&self) -> bool {
        self.protocol_version().is_some_and(protocol::is_modern)
    }

    fn part(&self, span: &Option<Range<usize>>) -> Option<&str> {
        self.0.text.get(span.clone()?)
    }

    fn text_of<'a>(&'a self, name: &'a Option<Name>) -> Option<&'a str> {
        match name.as_ref()? {
            Name::At(span) => self.0.text.get(span.clone()),
            Name::Copied(name) => Some(name),
        }
    }
}

/// Leaves out the arguments, which may be anyone's secrets.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("method", &self.method())
            .field("tool", &self.tool())
            .finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Params<'a> {
    name: Option<Cow<'a, str>>,
    arguments: Option<&'a str>,
    version: Option<String>,
}

fn read_params<'a>(
    method: &str,
    id: Option<&str>,
    params: impl Iterator<Item = (Key<'a>, &'a str)>,
) -> Result<Params<'a>, Refusal> {
    let is_call = method == TOOLS_CALL;
    // A lenient backend would run it, and the guard would not have looked.
    if !is_call && Key::fold(method.trim()) == TOOLS_CALL {
        return Err(malformed("write the method exactly as `tools/call`"));
    }
    let name_key = name_key(method);
    let [meta, name, arguments, proto] = pick(
        params,
        ["_meta", name_key.unwrap_or("_meta"), "arguments", PROTO],
    )?;
    refuse_proto(proto)?;
    let name = name_key
        .zip(name)
        .map(|(key, name)| text_of(key, name))
        .transpose()?;
    if is_call && (id.is_none() || name.is_none()) {
        return Err(malformed("a `tools/call` needs an `id` and `params.name`"));
    }
    let [version] = pick(json::members(meta.unwrap_or_default()), [META_VERSION])?;
    Ok(Params {
        name,
        arguments: if name_key == Some("name") {
            object("arguments", arguments)?
        } else {
            None
        },
        version: version.and_then(json::string).map(Cow::into_owned),
    })
}

fn pick<'a, const N: usize>(
    members: impl Iterator<Item = (Key<'a>, &'a str)>,
    names: [&'static str; N],
) -> Result<[Option<&'a str>; N], Refusal> {
    json::pick_among(members, names)
        .map_err(|json::CaseMismatch(name)| malformed(format!("write the key exactly as `{name}`")))
}

/// Copying an object in JavaScript can turn the members of `__proto__` into inherited ones.
fn refuse_proto(value: Option<&str>) -> Result<(), Refusal> {
    value.map_or(Ok(()), |_| {
        Err(malformed(
            "`__proto__` cannot be a key of the message or of `params`",
        ))
    })
}

fn text_of<'a>(key: &str, value: &'a str) -> Result<Cow<'a, str>, Refusal> {
    json::string(value).ok_or_else(|| malformed(format!("`{key}` must be a string of valid text")))
}

/// Positional or stringified arguments have no keys to guard, yet some backends take them.
fn object<'a>(key: &str, value: Option<&'a str>) -> Result<Option<&'a str>, Refusal> {
    match value {
        None | Some("null") => Ok(None),
        Some(value) if value.starts_with('{') => Ok(Some(value)),
        Some(_) => Err(malformed(format!("`{key}` must be an object"))),
    }
}

fn malformed(cause: impl Into<Cow<'static, str>>) -> Refusal {
    Refusal::MalformedMessage(cause.into())
}
