//! From a configuration to gates and upstreams.

pub(crate) mod routes;
pub(crate) mod setup;
