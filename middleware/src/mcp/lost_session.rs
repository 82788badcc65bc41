//! Recognizes servers that answer an unknown session with 400 or 401, where MCP specifies 404.

use serde_json::Value;

/// A longer body is not one of the known messages, so it is not parsed.
const LONGEST_BODY: usize = 1024;

/// The messages that the official SDKs and their examples send for an unknown session.
const MESSAGES: [&str; 7] = [
    "no valid session id provided",
    "no valid session id",
    "invalid session id",
    "invalid or missing session id",
    "session not found",
    "unknown session",
    "server not initialized",
];

/// Returns whether `body`, from a 400 or 401 reply to a request in a session, says that the server
/// does not know the session.
///
/// Only the whole message of a known SDK counts. Clients send the request again after a lost
/// session, so a tool's own error that mentions a session must not match.
pub fn says_session_is_lost(body: &[u8]) -> bool {
    if body.len() > LONGEST_BODY {
        return false;
    }
    let text = str::from_utf8(body).unwrap_or_default();
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let message = json["error"]["message"]
        .as_str()
        .or(json["error"].as_str())
        .unwrap_or(text)
        .to_lowercase();
    let message = message
        .trim()
        .trim_start_matches("bad request: ")
        .trim_start_matches("unauthorized: ");
    MESSAGES.contains(&message.trim_end_matches('.'))
}
