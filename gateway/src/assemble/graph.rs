//! The identity graph.

use std::path::PathBuf;

use seatgate::graph::{self, BindLayer};
use seatgate::{Finding, GateBuilder};

use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Has `gate` bind its callers, if there is a graph.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let Some(table) = &config.graph else {
        return Ok(gate);
    };
    let layer = BindLayer::new(&open(config, cx)?).auto_provision(&table.auto_provision);
    gate.graph(layer)
        .map_err(|error| cx.locate_error("graph", error))
}

/// The configured graph. Under [`Purpose::Check`] it is read-only, and a missing file stays missing.
pub fn open(config: &Config, cx: &mut Context) -> Result<graph::Graph, UsageError> {
    let path = path(config, cx)?;
    cx.reuse((&path, cx.purpose), |cx| {
        match cx.purpose {
            Purpose::Run => graph::Graph::open(&path),
            Purpose::Check => graph::Graph::open_read_only(&path),
        }
        .map_err(|error| cx.error("graph.path", error))
    })
}

pub fn path(config: &Config, cx: &Context) -> Result<PathBuf, UsageError> {
    let fix = r#"add [graph] with path = "graph.sqlite""#;
    let table = config
        .graph
        .as_ref()
        .ok_or_else(|| cx.error("graph", format!("there is no identity graph: {fix}")))?;
    Ok(cx.path(&table.path))
}

/// What `seatgate doctor` reports about the graph, which is nothing without `[graph]`.
pub fn diagnose(config: &Config, cx: &Context) -> Vec<Finding> {
    path(config, cx)
        .map(graph::Graph::diagnose)
        .unwrap_or_default()
}
