//! What `connect`, `login` and `seat config` share.

pub mod endpoint;
pub(crate) mod entry;
pub(crate) mod login;
pub(crate) mod provider;
