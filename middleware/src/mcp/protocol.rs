//! The revisions of MCP, and the names that it gives to headers, `_meta` keys and error codes.
//!
//! A *legacy* revision starts with an `initialize` handshake and may have sessions. A *modern*
//! revision has neither, and names itself in the `_meta` of every request.

use http::HeaderName;

/// The first modern revision, and the newest revision that Seatgate speaks.
pub const MODERN: &str = "2026-07-28";
/// The newest legacy revision.
pub const NEWEST_LEGACY: &str = "2025-11-25";
/// The revision that a server assumes when a request names none.
pub const ASSUMED_LEGACY: &str = "2025-03-26";
/// All legacy revisions, newest first.
pub const LEGACY: [&str; 5] = [
    NEWEST_LEGACY,
    "2025-06-18",
    ASSUMED_LEGACY,
    "2024-11-05",
    "2024-10-07",
];

/// Returns whether `revision` is [`MODERN`] or later. Revisions are dates, so they sort as text.
pub fn is_modern(revision: &str) -> bool {
    revision >= MODERN
}

/// The prefix of the `_meta` keys that MCP itself defines.
pub const META_PREFIX: &str = "io.modelcontextprotocol/";
/// The `_meta` key for the revision of a modern request.
pub const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
/// The `_meta` key for the client's name and version.
pub const META_CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
/// The `_meta` key for the client's capabilities.
pub const META_CLIENT_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
/// The `_meta` key for the lowest level of log message that the client wants.
pub const META_LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
/// The `_meta` key for the id of the `subscriptions/listen` request that a notification belongs to.
pub const META_SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
/// The `_meta` key for the server's name and version.
pub const META_SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";

/// The header that names a legacy session.
pub const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
/// The header that names a request's revision.
pub const VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");
/// The header that repeats a request's method.
pub const METHOD_HEADER: HeaderName = HeaderName::from_static("mcp-method");
/// The header that repeats the tool, prompt, resource or task that a request names.
pub const NAME_HEADER: HeaderName = HeaderName::from_static("mcp-name");
/// The header with which a client resumes an event stream.
pub const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

/// The JSON-RPC error code for a method that the server does not have.
pub const METHOD_NOT_FOUND: i32 = -32601;
/// The JSON-RPC error code for parameters that the method cannot take.
pub const INVALID_PARAMS: i32 = -32602;
/// The JSON-RPC error code for a failure inside the server.
pub const INTERNAL_ERROR: i32 = -32603;
/// The MCP error code for an `Mcp-*` header that is missing or disagrees with the body.
pub const HEADER_MISMATCH: i32 = -32020;
/// The MCP error code for a revision that the server does not speak.
pub const UNSUPPORTED_VERSION: i32 = -32022;
