//! Opens the identity graph.

use std::path::PathBuf;

use seatgate::graph::{self, BindLayer};
use seatgate::{Finding, GateBuilder};

use crate::config::{Config, Context, Purpose, Reused, state};
use crate::error::UsageError;

/// Has `gate` bind its callers to their nodes, if there is a graph.
///
/// # Errors
///
/// Fails if the graph cannot be opened, or on a mistake in `[graph]`.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let Some(table) = &config.graph else {
        return Ok(gate);
    };
    let graph = open(config, cx)?;
    let layer = BindLayer::new(&graph).auto_provision(&table.auto_provision);
    gate.graph(layer)
        .map_err(|error| cx.locate_error("graph", error))
}

/// Opens the graph. Under [`Purpose::Check`] it is read-only, and a missing file stays missing.
///
/// # Errors
///
/// Fails if there is no `[graph]`, or its file cannot be opened.
pub fn open(config: &Config, cx: &mut Context) -> Result<Reused<graph::Graph>, UsageError> {
    let settings = (path(config, cx)?, cx.purpose);
    let graph = cx.parts.reuse(settings, |(path, purpose)| match purpose {
        Purpose::Run => graph::Graph::open(path),
        Purpose::Check => graph::Graph::open_read_only(path),
    });
    graph.map_err(|error| cx.error("graph.path", error))
}

/// Returns the graph's file.
///
/// # Errors
///
/// Fails if there is no `[graph]`.
pub fn path(config: &Config, cx: &Context) -> Result<PathBuf, UsageError> {
    let message = r#"there is no identity graph: add [graph] with path = "graph.sqlite""#;
    state::graph(config, cx).ok_or_else(|| cx.error("graph", message))
}

/// Returns what `seatgate doctor` reports about the graph, which is nothing without `[graph]`.
pub fn diagnose(config: &Config, cx: &Context) -> Vec<Finding> {
    path(config, cx)
        .map(graph::Graph::diagnose)
        .unwrap_or_default()
}
