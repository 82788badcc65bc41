//! `check --replay`: each recorded call, judged by this configuration's admission and rules.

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

/// Of the callers that are remembered, by the bytes of what describes them.
const REMEMBERED: usize = 2 << 20;
/// A name this long may have been cut.
const LONGEST_NAME: usize = 253;

struct Replay {
    config: Config,
    routes: Routes,
    rules: Vec<Option<Rules>>,
    simulation: Simulation,
    callers: HashMap<String, Result<Identity, Refusal>>,
    remembered: usize,
    key: String,
}

pub fn run(
    mut config: Config,
    mut cx: Context,
    files: &[PathBuf],
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    // These are no part of a configuration's effect.
    (config.user_pins, config.user_blocks, config.graph) =
        (Some("off".into()), Some("off".into()), None);
    let simulation = Simulation::new(&mut config);
    let routes = Routes::build_for(&config, Some(&simulation), &mut cx)?;
    let rules = (0..config.route.len())
        .map(|index| rules(&config, index, &mut cx))
        .collect::<Result<_, _>>()?;
    let (callers, remembered, key) = Default::default();
    let mut replay = Replay {
        config,
        routes,
        rules,
        simulation,
        callers,
        remembered,
        key,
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

/// `None` for a line that admission and rules did not decide.
fn was_allowed(line: &Line<'_>) -> Option<bool> {
    match (&*line.verdict, &*line.reason) {
        _ if line.event.is_some() || !line.caller.is_some() => None,
        ("allow" | "report", _) | ("deny", "rate-limited") => Some(true),
        ("deny", "denied-by-policy" | "insufficient-scope" | "not-admitted") => Some(false),
        _ => None,
    }
}

impl Replay {
    /// Whether it is allowed now and why, or else why that cannot be told.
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
        let unrecorded = [
            (line.groups.is_none(), "caller.groups"),
            (line.scopes.is_none(), "caller.scopes"),
            (!line.issuer.is_some(), "caller.issuer"),
            (!line.issuer.is_some(), "caller.client"),
            (
                line.arguments.is_none() || line.omitted.iter().any(|key| **key == *"*"),
                "args",
            ),
            (true, "caller.agent"),
            (true, "caller.plane"),
        ];
        let omitted: Vec<String> = line
            .omitted
            .iter()
            .map(|key| format!("args.{}", &**key))
            .collect();
        let missing = unrecorded
            .into_iter()
            .filter(|(is_missing, _)| *is_missing)
            .map(|(_, name)| name);
        let missing: Vec<&str> = missing.chain(omitted.iter().map(String::as_str)).collect();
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
        let Some((rules, method)) = self.rules[index].as_ref().zip(line.method.get()) else {
            return Ok((
                true,
                if line.method.is_some() {
                    "the route has no rules"
                } else {
                    "admitted"
                }
                .into(),
            ));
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
        // Without pins and blocks, nothing waits.
        let verdict = self.routes.all[index]
            .gate
            .authenticate(TOKEN)
            .now_or_never()
            .unwrap_or(Err(Refusal::StoreUnavailable));
        self.remembered += self.key.len();
        if self.remembered > REMEMBERED {
            (self.callers, self.remembered) = Default::default();
        }
        self.callers.insert(self.key.clone(), verdict.clone());
        verdict
    }
}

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
    Line::with_unknown(principal.with_groups(groups).with_scopes(scopes), &unknown)
}
