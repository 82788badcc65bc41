//! The names that the bridge has to know.

pub const MODERN: &str = "2026-07-28";
/// Newest first.
pub const LEGACY: [&str; 5] = [
    "2025-11-25",
    "2025-06-18",
    "2025-03-26",
    "2024-11-05",
    "2024-10-07",
];

pub const INITIALIZE: &str = "initialize";
pub const INITIALIZED: &str = "notifications/initialized";
pub const DISCOVER: &str = "server/discover";
pub const LISTEN: &str = "subscriptions/listen";
pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
pub const CANCELLED: &str = "notifications/cancelled";
pub const PROGRESS: &str = "notifications/progress";
pub const LOG: &str = "notifications/message";
pub const UPDATED: &str = "notifications/resources/updated";
pub const SUBSCRIBE: &str = "resources/subscribe";
pub const UNSUBSCRIBE: &str = "resources/unsubscribe";
pub const SET_LEVEL: &str = "logging/setLevel";
pub const PING: &str = "ping";
/// What a server has lists of. Each is a capability, and has a `list_changed` notification.
pub const LISTS: [&str; 3] = ["tools", "prompts", "resources"];

pub const VERSION: &[&str] = &["params", "_meta", "io.modelcontextprotocol/protocolVersion"];
pub const CLIENT_INFO: &[&str] = &["params", "_meta", "io.modelcontextprotocol/clientInfo"];
pub const CAPABILITIES: &[&str] = &[
    "params",
    "_meta",
    "io.modelcontextprotocol/clientCapabilities",
];
pub const LOG_LEVEL: &[&str] = &["params", "_meta", "io.modelcontextprotocol/logLevel"];
pub const SUBSCRIPTION: &[&str] = &["params", "_meta", "io.modelcontextprotocol/subscriptionId"];
pub const SERVER_INFO: &[&str] = &["result", "_meta", "io.modelcontextprotocol/serverInfo"];
pub const ASKED_PROGRESS: &[&str] = &["params", "_meta", "progressToken"];
pub const PROGRESS_TOKEN: &[&str] = &["params", "progressToken"];
pub const REQUEST_ID: &[&str] = &["params", "requestId"];
pub const REQUEST_STATE: &[&str] = &["params", "requestState"];
pub const RESULT_TYPE: &[&str] = &["result", "resultType"];
pub const URI: &[&str] = &["params", "uri"];

pub const METHOD_NOT_FOUND: i32 = -32601;
pub const INVALID_PARAMS: i32 = -32602;
pub const INTERNAL_ERROR: i32 = -32603;
pub const UNSUPPORTED_VERSION: i32 = -32022;
