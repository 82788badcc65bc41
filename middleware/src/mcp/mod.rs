//! The protocol: messages, their bounds, and the answers that refuse one.

pub(crate) mod budget;
pub(crate) mod challenge;
pub mod json;
pub(crate) mod limits;
pub(crate) mod lost_session;
pub(crate) mod message;
pub mod method;
pub(crate) mod mirror;
pub mod protocol;
pub(crate) mod refusal;
pub(crate) mod reply;
pub mod sse;
pub(crate) mod waiting_call;

pub(crate) use self::protocol::SESSION_ID;
