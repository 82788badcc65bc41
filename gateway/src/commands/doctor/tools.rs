//! Compares a route's rules, limits and guard with the tools that its upstream lists.

use seatgate::{AntiSpoofLayer, Finding, Limits, Message};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::Outcome;
use crate::assemble::gate::guard;
use crate::config::Route;
use crate::config::route::RulesMode;
use crate::config::rule::Effect;
use crate::operator::health::ALLOW_THE_REST;

const CHECK: &str = "tools";

/// Returns what is wrong with `route`, given the `tools` of its upstream, which are `None` if it
/// gave no list.
pub(super) fn compare(route: &Route, tools: Option<&[Value]>) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    if let Some(why) = route.why_nothing_is_allowed() {
        let finding = Finding::fail("rules", why, ALLOW_THE_REST);
        outcomes.push(Outcome::Found(finding));
    } else if route.rules_mode == RulesMode::Report {
        let why = "they only report, and deny nothing";
        outcomes.push(Outcome::Skipped("rules", why.to_owned()));
    }
    let Some(tools) = tools else {
        let why = "the upstream gave no list, so the rules and the guard were not compared with it";
        outcomes.push(Outcome::Skipped(CHECK, why.to_owned()));
        return outcomes;
    };
    let mut findings = missing_tools(route, tools);
    findings.extend(guarded_parameters(route, tools));
    if findings.is_empty() {
        let count = tools.len();
        let detail = format!("the rules and the guard fit the {count} that it lists");
        findings.push(Finding::pass(CHECK, detail));
    }
    outcomes.extend(findings.into_iter().map(Outcome::Found));
    outcomes
}

/// Reports each glob of a rule or a limit that matches no tool.
fn missing_tools(route: &Route, tools: &[Value]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut check = |owner: String, globs: &Option<Vec<String>>, ignores_case: bool| {
        for glob in globs.iter().flatten() {
            if glob.trim() != "*" && !matches_any(glob.trim(), tools, ignores_case) {
                findings.push(Finding::fail(
                    CHECK,
                    format!("{owner} names {glob:?}, and the upstream lists no such tool"),
                    "correct it, or take it out; `seatgate explain --as` shows the names",
                ));
            }
        }
    };
    // Only allow rules match with regard to case.
    for (name, rule) in route.named_rules() {
        check(
            format!("rule {name}"),
            &rule.tools,
            rule.effect != Effect::Allow,
        );
    }
    for (index, limit) in route.limit.iter().enumerate() {
        check(format!("limit #{}", index + 1), &limit.tools, true);
    }
    findings
}

fn matches_any(glob: &str, tools: &[Value], ignores_case: bool) -> bool {
    let fold = |text: &str| {
        if ignores_case {
            text.to_lowercase()
        } else {
            text.to_owned()
        }
    };
    let glob = WildMatch::new(&fold(glob));
    let mut names = tools.iter().filter_map(|tool| tool["name"].as_str());
    names.any(|name| glob.matches(&fold(name)))
}

/// Reports each tool with a parameter for which the guard refuses calls.
fn guarded_parameters(route: &Route, tools: &[Value]) -> Vec<Finding> {
    let mut findings = Vec::new();
    // A profile's backend has such parameters, and there they are guarded on purpose.
    if route.profile().is_some() {
        return findings;
    }
    let Ok(guard) = guard(&route.guard) else {
        return findings;
    };
    for tool in tools {
        let Some(properties) = tool["inputSchema"]["properties"].as_object() else {
            continue;
        };
        let name = &tool["name"];
        let mut keys: Vec<&String> = properties.keys().collect();
        keys.retain(|key| is_refused(&guard, name, key));
        if keys.is_empty() {
            continue;
        }
        let keys = json!(keys);
        findings.push(Finding::fail(
            "guard",
            format!("{name} has the parameter {keys}, and a call with it is refused"),
            format!(
                "unless that says who is calling, add {name} = {keys} under [route.guard.allow]"
            ),
        ));
    }
    findings
}

/// Whether `guard` refuses a call of `tool` that has the argument `key`.
fn is_refused(guard: &AntiSpoofLayer, tool: &Value, key: &str) -> bool {
    let params = json!({"name": tool, "arguments": {key: null}});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    Message::parse(call.to_string(), &Limits::default())
        .is_ok_and(|call| guard.check(&call).is_err())
}
