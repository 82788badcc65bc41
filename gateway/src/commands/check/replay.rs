//! `check --replay`: judges each recorded call again, by this configuration's admission and rules.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use futures_util::FutureExt;
use seatgate::{Identity, KnownCall, Prediction, Principal, Refusal, Rules};
use serde_json::value::RawValue;

use super::report::{Change, Report};
use crate::assemble::routes::Routes;
use crate::assemble::rules::rules;
use crate::assemble::simulation::{Simulation, TOKEN};
use crate::config::{Config, Context};
use crate::trail::{self, Line};

/// The most bytes of keys in the cache of callers. The cache is emptied when it grows past this.
const REMEMBERED: usize = 2 << 20;
/// The length from which the audit trail may have cut a tool's name.
const LONGEST_NAME: usize = 253;

struct Replay {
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

/// Replays the audit `files` and prints what would change.
///
/// # Errors
///
/// Fails on a mistake in the configuration, or if a file cannot be read.
pub fn run(
    mut config: Config,
    mut cx: Context,
    files: &[PathBuf],
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    // Pins, blocks and the graph are state, and a replay shows the effect of the configuration alone.
    config.user_pins = Some("off".into());
    config.user_blocks = Some("off".into());
    config.graph = None;
    let simulation = Simulation::new(&mut config);
    let routes = Routes::build_for(&config, Some(&simulation), &mut cx)?;
    let rules = (0..config.route.len())
        .map(|index| rules(&config, index, &mut cx))
        .collect::<Result<_, _>>()?;

    let mut replay = Replay {
        config,
        routes,
        rules,
        simulation,
        callers: HashMap::new(),
        remembered: 0,
        key: String::new(),
    };
    let mut report = Report::default();
    let gaps = trail::read(files, "", |line, _| {
        let Some(was_allowed) = was_allowed(line) else {
            report.skip(line);
            return Ok(());
        };
        match replay.judge(line) {
            Ok((is_allowed, _)) if is_allowed == was_allowed => report.keep(),
            Ok((true, why)) => report.add(Change::Gain, line, &why),
            Ok((false, why)) => report.add(Change::Loss, line, &why),
            Err(why) => report.add(Change::Unknown, line, &why),
        }
        Ok(())
    })?;
    report.print(as_json)?;
    gaps.report();
    Ok(ExitCode::SUCCESS)
}

/// Returns whether the recorded call was allowed. It is `None` if something other than admission or
/// rules decided it.
fn was_allowed(line: &Line<'_>) -> Option<bool> {
    match (&*line.verdict, &*line.reason) {
        _ if line.event.is_some() || !line.caller.is_some() => None,
        ("allow" | "report", _) | ("deny", "rate-limited") => Some(true),
        ("deny", "denied-by-policy" | "insufficient-scope" | "not-admitted") => Some(false),
        _ => None,
    }
}

impl Replay {
    /// Returns whether the call would be allowed now, and why. The error says why that cannot be
    /// told.
    fn judge(&mut self, line: &Line<'_>) -> Result<(bool, String), String> {
        let Some(index) = self
            .config
            .route
            .iter()
            .position(|route| route.is_at(&line.route))
        else {
            return Ok((false, "the route is gone".into()));
        };
        let is_known = self
            .routes
            .sources
            .iter()
            .any(|source| source.name() == &*line.source);
        if !is_known || !self.config.route[index].accepts(&line.source) {
            return Ok((
                false,
                format!("the route takes no tokens from {}", &*line.source),
            ));
        }
        let missing = unrecorded(line);
        let missing: Vec<&str> = missing.iter().map(String::as_str).collect();
        let caller = match self.caller(index, line) {
            Ok(caller) => caller,
            Err(refusal) if *line.reason == *refusal.reason() => return Ok((false, String::new())),
            Err(Refusal::NotAdmitted | Refusal::InsufficientScope(_))
                if line.groups.and(line.scopes).is_none() =>
            {
                return Err(
                    "admission may depend on groups or scopes, which were not recorded".into(),
                );
            }
            Err(refusal) => return Ok((false, refusal.reason().into())),
        };
        let has_claims = self
            .config
            .oidc
            .iter()
            .any(|it| it.name == *line.source && it.require_claims.is_some());
        if has_claims && *line.reason == *"not-admitted" {
            return Err("require_claims asks about claims, which are not recorded".into());
        }
        let Some(method) = line.method.get() else {
            return Ok((true, "admitted".into()));
        };
        let Some(rules) = &self.rules[index] else {
            return Ok((true, "the route has no rules".into()));
        };
        let name = line.tool.get().or(line.prompt.get());
        if name.is_some_and(|name| name.len() >= LONGEST_NAME) {
            return Err("its name was cut".into());
        }
        let call = KnownCall {
            method,
            name,
            arguments: line.arguments.map(RawValue::get),
            missing: &missing,
        };
        let by = |rule: Option<String>, otherwise: &str| {
            rule.map_or(otherwise.into(), |rule| format!("rule {rule}"))
        };
        match rules.predict(&caller, call) {
            Prediction::Allowed(rule) => Ok((true, by(rule, "it needs no rule"))),
            Prediction::Denied(rule) => Ok((false, by(rule, "no rule allows it"))),
            Prediction::Depends { rule, on } => Err(format!(
                "rule {rule} asks about {on}, which was not recorded"
            )),
        }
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
