//! Records in the audit trail how a reload has changed each route's rules and tool lock.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::assemble::setup::Setup;
use crate::config::route::RulesMode;
use crate::config::{Config, Route};

/// A configuration, and what was built from it.
pub(super) struct Version<'a> {
    pub config: &'a Config,
    pub setup: &'a Setup,
}

/// Writes a `rules-change` line for each route whose rules, `rules_mode` or lock differ.
pub(super) fn record(old: &Version<'_>, new: &Version<'_>) {
    // A reload that also turns the trail off is recorded in the old one.
    let Some(log) = new.setup.audit.as_ref().or(old.setup.audit.as_ref()) else {
        return;
    };
    let routes = old.config.route.iter().chain(&new.config.route);
    let paths: BTreeSet<&str> = routes.map(|route| route.path.as_str()).collect();
    for path in paths {
        let mut details = rule_changes(old.route(path), new.route(path));
        let lock = match (old.lock(path), new.lock(path)) {
            (None, Some(_)) => Some("added"),
            (Some(_), None) => Some("removed"),
            (Some(old), Some(new)) if old != new => Some("changed"),
            _ => None,
        };
        if let Some(change) = lock {
            details.insert("tools_lock".into(), change.into());
        }
        if !details.is_empty() {
            details.insert("route".into(), path.into());
            log.record("rules-change", &details);
        }
    }
}

impl Version<'_> {
    fn route(&self, path: &str) -> Option<&Route> {
        self.config.route.iter().find(|route| route.path == path)
    }

    /// Returns the text of the lock of the route at `path`.
    fn lock(&self, path: &str) -> Option<String> {
        let route = self.setup.routes.all.iter().find(|it| it.path == path)?;
        Some(route.tool_lock.as_ref()?.lock().to_json())
    }
}

/// Names the rules that were added, removed and changed, and gives `rules_mode` if that has changed.
///
/// Rules are matched by their content first. So one that has only moved is no change, although a rule without a name
/// then has another number.
fn rule_changes(old: Option<&Route>, new: Option<&Route>) -> Map<String, Value> {
    let mut before: Vec<_> = old.into_iter().flat_map(Route::named_rules).collect();
    let mut unmatched = Vec::new();
    for (name, rule) in new.into_iter().flat_map(Route::named_rules) {
        if let Some(position) = before.iter().position(|(_, other)| *other == rule) {
            before.remove(position);
        } else {
            unmatched.push(name);
        }
    }
    let mut removed: Vec<String> = before.into_iter().map(|(name, _)| name).collect();
    let (changed, added): (Vec<String>, Vec<String>) = unmatched
        .into_iter()
        .partition(|name| removed.contains(name));
    removed.retain(|name| !changed.contains(name));

    let mut details = Map::new();
    for (key, names) in [("added", added), ("removed", removed), ("changed", changed)] {
        if !names.is_empty() {
            details.insert(key.into(), names.into());
        }
    }
    if let Some(new) = new
        && new.rules_mode != old.map(|old| old.rules_mode).unwrap_or_default()
    {
        let mode = match new.rules_mode {
            RulesMode::Enforce => "enforce",
            RulesMode::Report => "report",
        };
        details.insert("rules_mode".into(), mode.into());
    }
    details
}
