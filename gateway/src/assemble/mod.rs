//! Builds the gates, upstreams and stores that a configuration describes.

mod assertion;
pub mod audit;
pub mod blocks;
pub mod connections;
pub mod gate;
pub mod grants;
pub mod graph;
pub mod left_behind;
mod location;
mod memory_bounds;
mod pages;
pub mod pins;
pub mod program;
mod rate_limits;
pub mod records;
mod redis;
pub mod routes;
pub mod rules;
pub mod seats;
pub mod secret;
pub mod setup;
pub mod sign_in;
pub mod simulation;
mod sources;
mod tls;
mod upstream;
mod upstream_token;
