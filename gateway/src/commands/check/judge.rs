//! Judges a recorded call again, by one configuration's admission, rules and tool locks.

use std::collections::HashMap;

use futures_util::FutureExt;
use seatgate::{Identity, KnownCall, Prediction, Principal, Refusal, Rules};
use serde_json::value::RawValue;

use crate::assemble::routes::Routes;
use crate::assemble::rules::rules;
use crate::assemble::simulation::{Simulation, TOKEN};
use crate::config::route::RulesMode;
use crate::config::{Config, Context, Route};
use crate::error::UsageError;
use crate::trail::Line;

/// The most bytes of keys in the cache of callers. The cache is emptied when it grows past this.
const REMEMBERED: usize = 2 << 20;
/// The length from which the audit trail may have cut a tool's name.
const LONGEST_NAME: usize = 253;

/// What a configuration does with a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Allowed,
    NeedsApproval,
    Denied,
    /// A rule asks about something that was not recorded.
    DependsOnRule,
    /// It cannot be told for another reason.
    Unknown,
}

/// One configuration, built for made-up callers.
pub struct Judge {
    config: Config,
    routes: Routes,
    rules: Vec<Option<Rules>>,
    simulation: Simulation,
    /// The result of admitting each distinct caller, so that a long trail admits each only once.
    callers: HashMap<String, Result<Identity, Refusal>>,
    remembered: usize,
    /// A buffer for the current line's key in `callers`.
    key: String,
}

impl Judge {
    /// Builds a judge that takes every route's rules as enforced.
    ///
    /// # Errors
    ///
    /// Fails on a mistake in the configuration.
    pub fn new(mut config: Config, mut cx: Context) -> Result<Self, UsageError> {
        // Pins, blocks and the graph are state, and a replay shows the effect of the configuration alone.
        config.user_pins = Some("off".into());
        config.user_blocks = Some("off".into());
        config.graph = None;
        let simulation = Simulation::new(&mut config);
        let routes = Routes::build_for(&config, Some(&simulation), &mut cx)?;
        let rules = (0..config.route.len())
            .map(|index| rules(&config, index, &mut cx))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            config,
            routes,
            rules,
            simulation,
            callers: HashMap::new(),
            remembered: 0,
            key: String::new(),
        })
    }

    /// Leaves out the rules of each route on which they only report, as a running gateway does.
    pub fn without_reporting_rules(mut self) -> Self {
        for (route, rules) in self.config.route.iter().zip(&mut self.rules) {
            if route.rules_mode == RulesMode::Report {
                *rules = None;
            }
        }
        self
    }

    /// Returns the route at `path`.
    pub fn route(&self, path: &str) -> Option<&Route> {
        self.config.route.iter().find(|route| route.is_at(path))
    }

    /// Returns what would become of the call, and why.
    pub fn judge(&mut self, line: &Line<'_>) -> (Fate, String) {
        let Some(index) = self
            .config
            .route
            .iter()
            .position(|route| route.is_at(&line.route))
        else {
            return (Fate::Denied, "the route is gone".into());
        };
        let is_known = self
            .routes
            .sources
            .iter()
            .any(|source| source.name() == &*line.source);
        if !is_known || !self.config.route[index].accepts(&line.source) {
            let why = format!("the route takes no tokens from {}", &*line.source);
            return (Fate::Denied, why);
        }
        let missing = unrecorded(line);
        let missing: Vec<&str> = missing.iter().map(String::as_str).collect();
        let caller = match self.caller(index, line) {
            Ok(caller) => caller,
            Err(refusal @ (Refusal::NotAdmitted | Refusal::InsufficientScope(_)))
                if *line.reason != *refusal.reason() && line.groups.and(line.scopes).is_none() =>
            {
                let why = "admission may depend on groups or scopes, which were not recorded";
                return (Fate::Unknown, why.into());
            }
            Err(refusal) => return (Fate::Denied, refusal.reason().into()),
        };
        let has_claims = self
            .config
            .oidc
            .iter()
            .any(|it| it.name == *line.source && it.require_claims.is_some());
        if has_claims && *line.reason == *"not-admitted" {
            let why = "require_claims asks about claims, which are not recorded";
            return (Fate::Unknown, why.into());
        }
        let Some(method) = line.method.get() else {
            return (Fate::Allowed, "admitted".into());
        };
        let name = line.tool.get().or(line.prompt.get());
        let is_cut = name.is_some_and(|name| name.len() >= LONGEST_NAME);
        if let Some(layer) = &self.routes.all[index].tool_lock
            && let Some(tool) = line.tool.get()
            && !is_cut
            && layer.lock().tool(tool).is_none()
        {
            return (Fate::Denied, "the tool lock lacks it".into());
        }
        let Some(rules) = &self.rules[index] else {
            return (Fate::Allowed, "the route has no rules".into());
        };
        if is_cut {
            return (Fate::Unknown, "its name was cut".into());
        }
        let call = KnownCall {
            method,
            name,
            arguments: line.arguments.map(RawValue::get),
            missing: &missing,
        };
        by_rules(rules, &caller, call)
    }

    /// Admits the line's caller to the route at `index`, or takes the result from the cache.
    fn caller(&mut self, index: usize, line: &Line<'_>) -> Result<Identity, Refusal> {
        let lists = [line.groups, line.scopes, line.provider_scopes, line.unknown]
            .map(|list| list.map_or("", RawValue::get));
        let texts = [
            &*line.route,
            &*line.source,
            line.rule_name(),
            &*line.subject,
            &*line.issuer,
            &*line.client,
            &*line.actor,
            &*line.owner,
        ];
        self.key.clear();
        self.key
            .extend(texts.into_iter().chain(lists).flat_map(|part| [part, "\0"]));
        if let Some(known) = self.callers.get(&self.key) {
            return known.clone();
        }
        let source = self
            .routes
            .sources
            .iter()
            .find(|source| source.name() == &*line.source)
            .ok_or(Refusal::NotAdmitted)?;
        let login = line
            .rule_name()
            .strip_prefix(source.prefix())
            .ok_or(Refusal::UnusableIdentity)?;
        self.simulation.set(
            &self.config,
            &self.config.route[index],
            source,
            principal(line, login),
        );
        // Without pins and blocks, the future is ready at once.
        let verdict = self.routes.all[index]
            .gate
            .authenticate(TOKEN)
            .now_or_never()
            .unwrap_or(Err(Refusal::StoreUnavailable));
        self.remembered += self.key.len();
        if self.remembered > REMEMBERED {
            self.callers.clear();
            self.remembered = 0;
        }
        self.callers.insert(self.key.clone(), verdict.clone());
        verdict
    }
}

fn by_rules(rules: &Rules, caller: &Identity, call: KnownCall<'_>) -> (Fate, String) {
    let by = |rule: Option<String>, otherwise: &str| {
        rule.map_or(otherwise.into(), |rule| format!("rule {rule}"))
    };
    let depends = |rule: &str, on: &str| {
        let why = format!("rule {rule} asks about {on}, which was not recorded");
        (Fate::DependsOnRule, why)
    };
    let mut outcome = match rules.predict(caller, call) {
        Prediction::Allowed(rule) => (Fate::Allowed, by(rule, "it needs no rule")),
        Prediction::Denied(rule) => return (Fate::Denied, by(rule, "no rule allows it")),
        Prediction::Depends { rule, on } => return depends(&rule, &on),
    };
    for approval in rules.predict_approvals(caller, call) {
        match &approval.depends_on {
            Some(on) => outcome = depends(&approval.rule, on),
            None => return (Fate::NeedsApproval, format!("rule {}", approval.rule)),
        }
    }
    outcome
}

/// Rebuilds the caller's principal from an audit line.
fn principal(line: &Line<'_>, login: &str) -> Principal {
    let [groups, scopes, unknown] =
        [line.groups, line.scopes, line.unknown].map(|it| Line::list(it).unwrap_or_default());
    let mut principal = Principal::new(
        line.issuer.get().unwrap_or("unknown"),
        line.subject.get().unwrap_or(login),
        login,
    );
    if let Some(client) = line.client.get() {
        principal = principal.with_client(client);
    }
    if let Some(scopes) = Line::list(line.provider_scopes) {
        principal = principal.with_provider_scopes(scopes);
    }
    let principal = line.with_actor_and_owner(principal);
    Line::with_unknown(principal.with_groups(groups).with_scopes(scopes), &unknown)
}

/// Returns the facts that `line` does not record, as a condition names them.
fn unrecorded(line: &Line<'_>) -> Vec<String> {
    let mut facts = Vec::new();
    if line.groups.is_none() {
        facts.push("caller.groups");
    }
    if line.scopes.is_none() {
        facts.push("caller.scopes");
    }
    if !line.issuer.is_some() {
        facts.extend(["caller.issuer", "caller.client"]);
    }
    if line.arguments.is_none() || line.omitted.iter().any(|key| **key == *"*") {
        facts.push("args");
    }
    facts.extend(["caller.agent", "caller.plane"]);
    let omitted = line.omitted.iter().map(|key| format!("args.{}", &**key));
    facts
        .into_iter()
        .map(str::to_owned)
        .chain(omitted)
        .collect()
}
