//! Servers that answer an unknown session with 400, where the specification has 404.

/// As the official SDKs and their examples have put it.
const PHRASES: [&str; 6] = [
    "no valid session id",
    "invalid session id",
    "invalid or missing session id",
    "session not found",
    "unknown session",
    "server not initialized",
];

/// Whether the body of a 400, to a request that named a session, says that the session is gone.
pub fn says_session_is_lost(body: &[u8]) -> bool {
    let start = String::from_utf8_lossy(&body[..body.len().min(256)]).to_lowercase();
    PHRASES.iter().any(|phrase| start.contains(phrase))
}
