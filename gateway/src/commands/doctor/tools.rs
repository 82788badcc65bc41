//! A route's rules, limits and guard, beside the tools that its upstream lists.

use crate::config::route::RulesMode;
use seatgate::{Finding, Limits, Message};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::Outcome;
use crate::assemble::gate::guard;
use crate::config::Route;
use crate::config::rule::Effect;
use crate::operator::health::{ALLOW_THE_REST, ALLOWS_NOTHING};

const CHECK: &str = "tools";

pub(super) fn compare(route: &Route, tools: Option<&[Value]>) -> Vec<Outcome> {
    let rules = route
        .allows_nothing()
        .then(|| Outcome::Found(Finding::fail("rules", ALLOWS_NOTHING, ALLOW_THE_REST)));
    let reports = || Outcome::Skipped("rules", "they only report, and deny nothing".to_owned());
    let rules = rules.or((route.rules_mode == RulesMode::Report).then(reports));
    let Some(tools) = tools else {
        let why = "the upstream gave no list, so the rules and the guard were not compared with it";
        return rules
            .into_iter()
            .chain([Outcome::Skipped(CHECK, why.to_owned())])
            .collect();
    };
    let mut findings = [
        missing_tools(route, tools),
        guarded_parameters(route, tools),
    ]
    .concat();
    if findings.is_empty() {
        findings.push(Finding::pass(
            CHECK,
            format!(
                "the rules and the guard fit the {} that it lists",
                tools.len()
            ),
        ));
    }
    rules
        .into_iter()
        .chain(findings.into_iter().map(Outcome::Found))
        .collect()
}

fn missing_tools(route: &Route, tools: &[Value]) -> Vec<Finding> {
    let rules = route.named_rules().map(|(name, rule)| {
        (
            format!("rule {name}"),
            &rule.tools,
            rule.effect == Effect::Deny,
        )
    });
    let limits = route
        .limit
        .iter()
        .zip(1..)
        .map(|(limit, place)| (format!("limit #{place}"), &limit.tools, true));
    let mut findings = Vec::new();
    for (owner, globs, ignores_case) in rules.chain(limits) {
        let fold = |text: &str| {
            if ignores_case {
                text.to_lowercase()
            } else {
                text.to_owned()
            }
        };
        let names = || tools.iter().filter_map(|tool| tool["name"].as_str());
        let is_idle = |glob: &&String| {
            !names().any(|name| WildMatch::new(&fold(glob.trim())).matches(&fold(name)))
        };
        for glob in globs
            .iter()
            .flatten()
            .filter(|glob| glob.trim() != "*")
            .filter(is_idle)
        {
            let detail = format!("{owner} names {glob:?}, and the upstream lists no such tool");
            findings.push(Finding::fail(
                CHECK,
                detail,
                "correct it, or take it out; `seatgate explain --as` shows the names",
            ));
        }
    }
    findings
}

/// A profile's backend has such parameters, and there they are guarded on purpose.
fn guarded_parameters(route: &Route, tools: &[Value]) -> Vec<Finding> {
    let Some(guard) = guard(&route.guard)
        .ok()
        .filter(|_| route.profile().is_none())
    else {
        return Vec::new();
    };
    let refused = |tool: &Value| {
        let is_refused = |key: &&String| {
            let params = json!({"name": tool["name"], "arguments": {key.as_str(): null}});
            let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
            Message::parse(call.to_string(), &Limits::default())
                .is_ok_and(|call| guard.check(&call).is_err())
        };
        let keys: Vec<&String> = tool["inputSchema"]["properties"]
            .as_object()?
            .keys()
            .filter(is_refused)
            .collect();
        let name = &tool["name"];
        let keys = json!(Some(keys).filter(|keys| !keys.is_empty())?);
        let fix = format!(
            "unless that says who is calling, add {name} = {keys} under [route.guard.allow]"
        );
        Some(Finding::fail(
            "guard",
            format!("{name} has the parameter {keys}, and a call with it is refused"),
            fix,
        ))
    };
    tools.iter().filter_map(refused).collect()
}
