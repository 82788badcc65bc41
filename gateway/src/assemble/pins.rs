//! Opens the store of user pins.

use seatgate::graph::Graph;
use seatgate::{ConfigError, Finding, UserPins};

use super::graph;
use super::location::Location;
use super::redis::redis;
use crate::config::pins::{KEY, Place, chosen, has_provider, place, without_file};
use crate::config::{Config, Context, Purpose, Reused, state};
use crate::error::UsageError;

/// Opens the pins, or returns `None` if they are off. Under [`Purpose::Check`] they are read-only,
/// and a missing file stays missing.
///
/// # Errors
///
/// Fails if the configuration names no usable place for them.
pub fn open(config: &Config, cx: &mut Context) -> Result<Option<UserPins>, UsageError> {
    let place = place(config, cx)?;
    let store = match &place {
        Place::Off => return Ok(None),
        Place::Graph => None,
        Place::Redis => Some(Location::of(
            state::Place::Redis,
            KEY,
            "there is no Redis to keep user pins in: add [redis]",
            config,
            cx,
        )?),
        Place::File(path) => Some(Location::File(path.clone())),
    };
    let mut graph = None;
    if config.graph.is_some() || place == Place::Graph {
        graph = Some(graph::open(config, cx)?);
    }
    let settings = PinSettings {
        store,
        graph,
        purpose: cx.purpose,
    };
    match cx.parts.reuse(settings, PinSettings::build) {
        Ok(pins) => Ok(pins.get()),
        Err(error) => Err(cx.error(KEY, format!("{error}{}", without_file(cx)))),
    }
}

/// Returns what `seatgate doctor` reports about the pins.
///
/// # Errors
///
/// Fails if the configuration names no usable place for them.
pub async fn diagnose(config: &Config, cx: &mut Context) -> Result<Vec<Finding>, UsageError> {
    let Some(pins) = open(config, cx)? else {
        let detail = if has_provider(config) {
            "off, so whoever has a name at the provider gets its data"
        } else {
            "none are kept, since the operator chooses every name"
        };
        return Ok(vec![Finding::pass("user pins", detail)]);
    };
    let mut findings = pins.diagnose().await;
    if chosen(config, cx).is_none()
        && place(config, cx)? == Place::Graph
        && let Some(redis) = redis(config, cx)?
        && UserPins::in_redis(&redis)
            .accounts()
            .await
            .is_ok_and(|accounts| !accounts.is_empty())
    {
        let detail = "Redis holds user pins, which are not in force now that there is a graph";
        findings.push(Finding::fail(
            "user pins",
            detail,
            r#"set user_pins = "redis""#,
        ));
    }
    Ok(findings)
}

/// What the pins are built from. A reload keeps their cache while these stay the same.
#[derive(PartialEq)]
struct PinSettings {
    /// `None` keeps the pins in the graph.
    store: Option<Location>,
    graph: Option<Reused<Graph>>,
    purpose: Purpose,
}

impl PinSettings {
    fn build(&self) -> Result<Option<UserPins>, ConfigError> {
        let mut pins = match (&self.store, self.purpose) {
            (None, _) => return Ok(self.graph.as_deref().map(UserPins::in_graph)),
            (Some(Location::Redis(redis)), _) => UserPins::in_redis(redis),
            (Some(Location::File(path)), Purpose::Run) => UserPins::open(path)?,
            (Some(Location::File(path)), Purpose::Check) => UserPins::open_read_only(path)?,
        };
        if let Some(graph) = &self.graph {
            pins = pins.honouring(graph);
        }
        if self.purpose == Purpose::Check {
            pins = pins.read_only();
        }
        Ok(Some(pins))
    }
}
