//! What only the binary does: configuration, forwarding and `dev`.

mod config;
mod connections;
mod dev;
mod error_pages;
mod forwarding;
mod landing;
mod routes;
mod surroundings;
mod tenants;

use crate::support::*;

pub const SEATS: &str =
    "[seats]\nplane = \"test\"\nregistry = \"registry.json\"\ntokens_dir = \"tokens\"\n";

/// A gateway with `config` and seats, and the token of the seat `alice`.
pub async fn with_seat(config: &str) -> (Gateway, String) {
    let folder = Folder::with_config(&format!("{config}\n{SEATS}"));
    let token = folder.mint("alice").await;
    (folder.serve().await, token)
}

pub fn route_to(upstream: &str) -> String {
    format!("[[route]]\npath = \"/mcp\"\nupstream = \"{upstream}\"\n")
}
