//! One JSON-RPC message: the original bytes, and what was read from them.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use bytestring::ByteString;

use super::json::{self, Key};
use super::limits::Limits;
use super::method::{LONGEST_NAME, TOOLS_CALL, name_key};
use super::protocol::{self, META_VERSION};
use super::refusal::Refusal;

pub(crate) const PROTO: &str = "__proto__";

/// A JSON-RPC request, notification or response that every JSON parser reads in the same way.
/// Clones share their bytes.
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
    /// The tool that the backend runs, if that differs from `name`.
    tool: Option<String>,
    version: Option<String>,
}

/// The method of a message, or the name of what it acts on.
#[derive(Clone)]
enum Name {
    /// The position of the string in the message's text.
    At(Range<usize>),
    /// A copy, for a string that has escapes or whose message's text is not kept.
    Copied(Box<str>),
}

impl Message {
    /// Parses one JSON-RPC message.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::TooLarge`] if `bytes` are over the body limit. Returns
    /// [`Refusal::MalformedMessage`] for a batch, for anything but JSON-RPC in UTF-8, for nesting
    /// past the depth limit, for a repeated key at any depth, and for a key of the message or of
    /// `params` in a spelling that only some backends would match.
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
        if let Some(id) = id {
            check_id(id, error.is_some())?;
        }
        let method = method.map(|method| text_of("method", method)).transpose()?;
        let params = object("params", params)?;
        let Params {
            name,
            arguments,
            version,
        } = match &method {
            Some(method) => read_params(method, id, outline.members(params.unwrap_or_default()))?,
            None => Params::default(),
        };

        let span = |part: &str| json::offset(text, part)..json::offset(text, part) + part.len();
        let id = id.map(span);
        let params = params.map(span);
        let arguments = arguments.map(span);
        let locate = |name: Cow<'_, str>| match name {
            Cow::Borrowed(name) => Name::At(span(name)),
            Cow::Owned(name) => Name::Copied(name.into()),
        };
        let method = method.map(locate);
        let name = name.map(locate);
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

    /// Returns the message as it was sent, with any argument that a
    /// [`TenancyLayer`](crate::TenancyLayer) has added.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.text.as_bytes()
    }

    /// Returns the id as JSON text, such as `7` or `"a"`. A notification has no id.
    pub fn id(&self) -> Option<&str> {
        self.part(&self.0.id)
    }

    /// Returns the method. A response has no method.
    pub fn method(&self) -> Option<&str> {
        self.text_of(&self.0.method)
    }

    /// Returns what the method acts on: a tool's or prompt's name, a resource's URI or a task's id.
    /// The header `Mcp-Name` repeats this value.
    pub fn name(&self) -> Option<&str> {
        self.text_of(&self.0.name)
    }

    /// Returns the tool's name, if this is a `tools/call`.
    ///
    /// Behind a [`Profile`](crate::Profile) it is the tool that the backend will run, which may be
    /// only a part of [`name`](Self::name).
    pub fn tool(&self) -> Option<&str> {
        if self.method() != Some(TOOLS_CALL) {
            return None;
        }
        self.0.tool.as_deref().or(self.name())
    }

    /// Returns the `params` object as JSON text.
    pub fn params(&self) -> Option<&str> {
        self.part(&self.0.params)
    }

    /// Returns the `arguments` object of a `tools/call` or `prompts/get` as JSON text.
    pub fn arguments(&self) -> Option<&str> {
        self.part(&self.0.arguments)
    }

    /// Returns the protocol revision that `_meta` names. Revisions before 2026-07-28 name none.
    pub fn protocol_version(&self) -> Option<&str> {
        self.0.version.as_deref()
    }

    /// Records which tool the backend runs. `run_for` maps the name that was called to that tool.
    pub(crate) fn resolve_tool(&mut self, run_for: fn(&str) -> &str) {
        let Some(called) = self.tool() else { return };
        let tool = run_for(called);
        if tool != called {
            let tool = tool.to_owned();
            Arc::make_mut(&mut self.0).tool = Some(tool);
        }
    }

    /// Returns the JSON text, of which [`params`](Self::params) and the other parts are slices.
    pub(crate) fn text(&self) -> &str {
        &self.0.text
    }

    /// Returns the keys and values of `params`, without scanning the arguments.
    pub(crate) fn params_members(&self) -> impl Iterator<Item = (Key<'_>, &str)> {
        json::members_with_known(self.params().unwrap_or_default(), self.arguments())
    }

    /// Returns the `_meta` of `params` as JSON text.
    pub(crate) fn meta(&self) -> Option<&str> {
        let (_, meta) = self
            .params_members()
            .find(|(key, _)| key.decoded() == "_meta")?;
        Some(meta)
    }

    pub(crate) fn bytes(&self) -> Bytes {
        self.0.text.as_bytes().clone()
    }

    /// Returns a copy that does not count against the memory budget for messages.
    pub(crate) fn detached(&self) -> Self {
        Self(Arc::new(Parsed {
            text: ByteString::from(&*self.0.text),
            ..Parsed::clone(&self.0)
        }))
    }

    /// Returns a copy with only the id and the names, which does not keep the body in memory.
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

    /// Prepares this message to replace `earlier`, by copying which tool the backend runs.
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

/// The output leaves out the arguments, because they may hold secrets.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("method", &self.method())
            .field("tool", &self.tool())
            .finish_non_exhaustive()
    }
}

/// What is read from a request's `params`.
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
    // A lenient backend would run `Tools/Call` as a tool call, which the guard would not check.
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
    let arguments = if name_key == Some("name") {
        object("arguments", arguments)?
    } else {
        None
    };
    Ok(Params {
        name,
        arguments,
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

/// Checks that `id` is a string or a number. Only an error response may have the id `null`.
fn check_id(id: &str, is_error: bool) -> Result<(), Refusal> {
    let is_string_or_number = id.starts_with(|first: char| matches!(first, '"' | '-' | '0'..='9'));
    if is_string_or_number || (is_error && id == "null") {
        return Ok(());
    }
    Err(malformed("`id` must be a string or a number"))
}

/// Refuses a `__proto__` member. Copying an object in JavaScript can turn its members into
/// inherited ones, which the guard would not have seen.
fn refuse_proto(value: Option<&str>) -> Result<(), Refusal> {
    if value.is_some() {
        return Err(malformed(
            "`__proto__` cannot be a key of the message or of `params`",
        ));
    }
    Ok(())
}

fn text_of<'a>(key: &str, value: &'a str) -> Result<Cow<'a, str>, Refusal> {
    json::string(value).ok_or_else(|| malformed(format!("`{key}` must be a string of valid text")))
}

/// Checks that the member `key` is an object, `null` or missing. Some backends accept arguments in
/// an array or a string, where the guard would find no keys to check.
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
