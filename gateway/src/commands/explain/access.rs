//! All that a made-up caller may use, route by route.

use std::process::ExitCode;

use http_body_util::BodyExt;
use seatgate::{Identity, KnownCall, Prediction, Refusal, Rules};
use serde::Serialize;
use serde_json::{Value, json};

use super::caller::MadeUp;
use super::pass;
use crate::assemble::routes::Routes;
use crate::assemble::rules::rules;
use crate::assemble::simulation::{TOKEN, doctors_gate};
use crate::config::route::RulesMode;
use crate::config::rule::{Effect, Rule};
use crate::config::{Config, Context, Route};
use crate::operator::catalog;
use crate::operator::table::table;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    route: String,
    /// Why they may not enter.
    refusal: Option<String>,
    only_reports: bool,
    /// Those that are for the caller. `None` on a route without any.
    rules: Option<Vec<String>>,
    /// `None` if the upstream gave no list.
    tools: Option<Vec<Tool>>,
}

#[derive(Serialize)]
struct Tool {
    name: String,
    verdict: &'static str,
    why: String,
}

pub async fn report(
    caller: &MadeUp,
    routes: &Routes,
    chosen: &[(usize, &Route)],
    config: &Config,
    cx: &mut Context,
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let mut all = Vec::new();
    for &(index, route) in chosen {
        let entry = async {
            caller.enter(config, route)?;
            let verdict = routes.all[index].gate.authenticate(TOKEN).await;
            verdict.map_err(|refusal: Refusal| format!("{}. {refusal}", refusal.reason()))
        };
        let access = match entry.await {
            Ok(identity) => access(&identity, routes, index, config, cx).await?,
            Err(refusal) => Access {
                refusal: Some(refusal),
                ..Access::default()
            },
        };
        all.push(Access {
            route: route.path.clone(),
            ..access
        });
    }
    if as_json {
        say!("{:#}", json!({"as": caller, "routes": all}));
    } else {
        say!("{caller}");
        all.iter().for_each(Access::print);
    }
    Ok(if all.iter().any(|access| access.refusal.is_none()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn access(
    caller: &Identity,
    routes: &Routes,
    index: usize,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<Access> {
    let route = &routes.all[index];
    let settings = &config.route[index];
    let rules = rules(config, index, cx)?;
    let theirs = |rules: &Rules| {
        let names = rules.names_for(caller);
        settings
            .named_rules()
            .filter(|(name, _)| names.contains(&name.as_str()))
            .map(describe)
            .collect()
    };
    let mut access = Access {
        rules: rules.as_ref().map(theirs),
        only_reports: settings.rules_mode == RulesMode::Report,
        ..Access::default()
    };
    let gate = doctors_gate(config, index, cx)?;
    let Some(tools) = catalog::try_upstream(&route.upstream, settings, &gate)
        .await
        .1
    else {
        return Ok(access);
    };

    // The gate's own filter knows what a profile hides too.
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).to_string();
    let reply = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}}).to_string();
    let body = pass(route, TOKEN, request, reply)
        .await?
        .into_body()
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?;
    let shown: Value = serde_json::from_slice(&body.to_bytes())?;
    let is_shown = |name: &str| {
        shown["result"]["tools"]
            .as_array()
            .is_some_and(|all| all.iter().any(|it| it["name"] == name))
    };
    let judge = |name: &str| {
        let call = KnownCall {
            method: "tools/call",
            name: Some(name),
            arguments: None,
            missing: &["args"],
        };
        let by = |rule: String| format!("rule {rule}");
        let (verdict, why) = match rules.as_ref().map_or(Prediction::Allowed(None), |rules| {
            rules.predict(caller, call)
        }) {
            Prediction::Denied(rule) => ("denied", rule.map_or("no rule allows it".to_owned(), by)),
            _ if !is_shown(name) => ("denied", "the profile keeps tenants apart".to_owned()),
            Prediction::Allowed(rule) => ("allowed", rule.map(by).unwrap_or_default()),
            Prediction::Depends { rule, .. } => {
                ("conditional", format!("rule {rule} reads the arguments"))
            }
        };
        Tool {
            name: name.to_owned(),
            verdict,
            why,
        }
    };
    let mut judged: Vec<Tool> = tools
        .iter()
        .filter_map(|tool| tool["name"].as_str())
        .map(judge)
        .collect();
    judged.sort_by_key(|tool| tool.verdict);
    access.tools = Some(judged);
    Ok(access)
}

fn describe((name, rule): (String, &Rule)) -> String {
    let lists = [
        ("tools", &rule.tools),
        ("prompts", &rule.prompts),
        ("resources", &rule.resources),
        ("methods", &rule.methods),
    ];
    let about = lists
        .iter()
        .filter_map(|(kind, globs)| Some(format!("{kind} {}", globs.as_ref()?.join(", "))));
    let about = about
        .reduce(|all, next| format!("{all}; {next}"))
        .unwrap_or("everything".to_owned());
    let when = rule
        .when
        .as_ref()
        .map(|when| format!(" when {}", when.trim()))
        .unwrap_or_default();
    format!(
        "{name} {} {about}{when}",
        if rule.effect == Effect::Allow {
            "allows"
        } else {
            "denies"
        }
    )
}

impl Access {
    fn print(&self) {
        say!("\n{}", self.route);
        match (&self.refusal, self.rules.as_deref()) {
            (Some(refusal), _) => return say!("  refused: {refusal}"),
            (None, None) => say!("  It has no rules."),
            (None, Some([])) => say!("  No rule is for them."),
            (None, Some(rules)) => rules.iter().for_each(|rule| say!("  rule {rule}")),
        }
        if self.only_reports {
            say!("  The rules only report, so what they deny still works.");
        }
        let Some(tools) = &self.tools else {
            return say!("  The upstream gave no list of tools: try `seatgate doctor`.");
        };
        let rows = tools
            .iter()
            .map(|tool| [tool.name.clone(), tool.verdict.to_owned(), tool.why.clone()]);
        table(["TOOL", "VERDICT", "WHY"], rows)
            .lines()
            .for_each(|line| say!("  {line}"));
    }
}
