//! The identity graph.

mod binding;
mod commands;

use serde_json::Value;

use crate::support::{Folder, Upstream};

const SEATS: &str =
    "[seats]\nplane = \"local\"\nregistry = \"registry.json\"\ntokens_dir = \"tokens\"\n";

/// A route for seats, and a graph that provisions `sources`.
fn config(upstream: &Upstream, sources: &str) -> String {
    format!(
        "{}{SEATS}[graph]\npath = \"graph.sqlite\"\nauto_provision = {sources}\n",
        upstream.route()
    )
}

/// Runs `seatgate identity`, which must succeed.
async fn identity(folder: &Folder, args: &[&str]) -> String {
    let output = folder.run(&[&["identity"], args].concat()).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout
}

async fn identities(folder: &Folder) -> Vec<Value> {
    serde_json::from_str(&identity(folder, &["list", "--json"]).await).unwrap()
}
