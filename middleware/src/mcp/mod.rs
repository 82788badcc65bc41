//! The protocol: messages, their bounds, and the answers that refuse one.

pub(crate) mod budget;
pub(crate) mod challenge;
pub(crate) mod json;
pub(crate) mod limits;
pub(crate) mod lost_session;
pub(crate) mod message;
pub(crate) mod method;
pub(crate) mod mirror;
pub(crate) mod refusal;
pub(crate) mod reply;

use http::HeaderName;

pub(crate) const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
