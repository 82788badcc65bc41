//! Utilities that every other module may use. They know nothing of MCP or of identities.

pub(crate) mod address;
pub(crate) mod body;
pub(crate) mod clock;
pub(crate) mod digest;
pub(crate) mod error;
pub(crate) mod headers;
pub(crate) mod resource;
pub(crate) mod scheduler;
pub(crate) mod scopes;
pub(crate) mod share;
pub(crate) mod status;
#[cfg(test)]
pub(crate) mod test_support;
pub(crate) mod trace;
