//! From a configuration to gates and upstreams.

mod assertion;
mod audit;
pub mod gate;
pub mod graph;
pub mod pins;
mod rate_limits;
mod redis;
pub mod routes;
mod rules;
pub mod seats;
mod secret;
pub mod setup;
mod sources;
mod tls;
mod upstream;
