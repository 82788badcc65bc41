//! Servers that answer an unknown session with 400 or 401, where the specification has 404.

use serde_json::Value;

/// As the official SDKs and their examples have put it.
const MESSAGES: [&str; 7] = [
    "no valid session id provided",
    "no valid session id",
    "invalid session id",
    "invalid or missing session id",
    "session not found",
    "unknown session",
    "server not initialized",
];

/// Whether the body of such a reply, to a request that named a session, says that the session is gone. Clients then
/// send the request again, so a tool's own error that merely mentions a session does not count.
pub fn says_session_is_lost(body: &[u8]) -> bool {
    let text = str::from_utf8(body)
        .ok()
        .filter(|text| text.len() <= 1024)
        .unwrap_or_default();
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
