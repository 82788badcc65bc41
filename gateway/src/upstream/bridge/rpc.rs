//! JSON-RPC messages as the bridge holds them, and the paths of the members that it reads or changes.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use seatgate::Refusal;
use seatgate::util::json::Object;
use seatgate::util::{BufferPermit, protocol, sse};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

pub const VERSION: &[&str] = &["params", "_meta", protocol::META_VERSION];
pub const CLIENT_INFO: &[&str] = &["params", "_meta", protocol::META_CLIENT_INFO];
pub const CAPABILITIES: &[&str] = &["params", "_meta", protocol::META_CLIENT_CAPABILITIES];
pub const LOG_LEVEL: &[&str] = &["params", "_meta", protocol::META_LOG_LEVEL];
pub const SUBSCRIPTION: &[&str] = &["params", "_meta", protocol::META_SUBSCRIPTION_ID];
pub const ENDED_SUBSCRIPTION: &[&str] = &["result", "_meta", protocol::META_SUBSCRIPTION_ID];
pub const SERVER_INFO: &[&str] = &["result", "_meta", protocol::META_SERVER_INFO];
pub const ASKED_PROGRESS: &[&str] = &["params", "_meta", "progressToken"];
pub const PROGRESS_TOKEN: &[&str] = &["params", "progressToken"];
pub const REQUEST_ID: &[&str] = &["params", "requestId"];
pub const REQUEST_STATE: &[&str] = &["params", "requestState"];
pub const INPUT_RESPONSES: &[&str] = &["params", "inputResponses"];
pub const RESULT_TYPE: &[&str] = &["result", "resultType"];
pub const LEVEL: &[&str] = &["params", "level"];
pub const URI: &[&str] = &["params", "uri"];

/// The most bytes in a request id or progress token. Both are kept for as long as their call is open.
pub const LONGEST_ID: usize = 1024;

/// The log levels of MCP, from the most verbose to the most severe.
const LEVELS: [&str; 8] = [
    "debug",
    "info",
    "notice",
    "warning",
    "error",
    "critical",
    "alert",
    "emergency",
];

/// One JSON-RPC message. Members that the bridge does not change stay as they were written.
#[derive(Clone, Default)]
pub struct Rpc {
    object: Object,
    /// Counts the message against `limits.buffered` until its last copy has been written or dropped.
    permit: Option<Arc<BufferPermit>>,
}

/// A log level of MCP. More severe levels compare as greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(usize);

impl Rpc {
    pub fn new(object: Object, permit: Option<Arc<BufferPermit>>) -> Self {
        Self { object, permit }
    }

    /// Builds a notification, or a request that still lacks its id.
    pub fn calling(method: &str, params: &impl Serialize) -> Self {
        let object = Object::of(&json!({"jsonrpc": "2.0", "method": method}));
        Self::new(object.with(&["params"], params), None)
    }

    /// Builds the successful response to this request.
    pub fn result(&self, result: &impl Serialize) -> Self {
        self.envelope().with(&["result"], result)
    }

    /// Builds an error response to this request.
    pub fn error(&self, code: i32, message: &str) -> Self {
        self.envelope()
            .with(&["error"], &json!({"code": code, "message": message}))
    }

    /// Builds the error response that tells the sender of this request about `refusal`.
    pub fn refusal(&self, refusal: &Refusal) -> Self {
        let object = Object::parse(refusal.to_json(None).as_bytes()).unwrap_or_default();
        Self::new(object.with(&["id"], &self.id()), None)
    }

    /// Copies only this message's id. That is enough to answer it, and keeps no large request in memory.
    pub fn envelope(&self) -> Self {
        let object = Object::of(&json!({"jsonrpc": "2.0"}));
        Self::new(object.with(&["id"], &self.id()), None)
    }

    pub fn id(&self) -> Option<&RawValue> {
        self.raw(&["id"])
    }

    /// Returns the method, or an empty string for a response.
    pub fn method(&self) -> String {
        self.get(&["method"]).unwrap_or_default()
    }

    pub fn is_response(&self) -> bool {
        !self.has(&["method"])
    }

    pub fn is_request(&self) -> bool {
        !self.is_response() && self.has(&["id"])
    }

    /// Returns the size of the message in bytes.
    pub fn size(&self) -> usize {
        self.as_str().len()
    }

    /// Sets the member at `path`, and creates any object on the way to it.
    #[must_use]
    pub fn with(mut self, path: &[&str], value: &impl Serialize) -> Self {
        self.object = self.object.with(path, value);
        self
    }

    /// Removes the member at `path`, if there is one.
    #[must_use]
    pub fn without(mut self, path: &[&str]) -> Self {
        self.object = self.object.without(path);
        self
    }

    /// Stops counting the message against `limits.buffered`. Whoever keeps it must bound it in another way.
    #[must_use]
    pub fn uncounted(self) -> Self {
        Self::new(self.object, None)
    }

    /// Counts the message under the permit of `source`, from which it was made.
    #[must_use]
    pub fn counted_with(self, source: &Self) -> Self {
        Self::new(self.object, source.permit.clone())
    }

    /// Encodes the message as one line of JSON, with its line ending.
    pub fn into_line(self) -> Bytes {
        let mut line = self.object.into_line();
        line.reserve_exact(1);
        line.push('\n');
        counted(line, self.permit)
    }

    /// Encodes the message as the body of an `application/json` response.
    pub fn into_json(self) -> Bytes {
        counted(self.object.into_line(), self.permit)
    }

    /// Encodes the message as one server-sent event.
    pub fn into_event(self) -> Bytes {
        counted(sse::message(self.object.as_str()), self.permit)
    }
}

impl Deref for Rpc {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.object
    }
}

impl Level {
    pub const INFO: Self = Self(1);

    /// Reads the level at `path` of `message`. Returns `None` if there is none, or if MCP has no such level.
    pub fn at(message: &Rpc, path: &[&str]) -> Option<Self> {
        let name: String = message.get(path)?;
        LEVELS.iter().position(|level| *level == name).map(Self)
    }

    pub fn name(self) -> &'static str {
        LEVELS[self.0]
    }
}

/// Wraps `text` in bytes that hold `permit` until their last copy is dropped.
fn counted(text: String, permit: Option<Arc<BufferPermit>>) -> Bytes {
    struct Counted {
        text: String,
        _permit: Arc<BufferPermit>,
    }

    impl AsRef<[u8]> for Counted {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }

    match permit {
        Some(permit) => Bytes::from_owner(Counted {
            text,
            _permit: permit,
        }),
        None => text.into(),
    }
}
