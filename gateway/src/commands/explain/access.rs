//! `explain --as USER` without `--tool`: lists, route by route, the rules for a simulated caller
//! and the tools that they may use.

use std::process::ExitCode;

use http_body_util::BodyExt;
use seatgate::{Identity, KnownCall, Prediction, Refusal, Rules};
use serde::Serialize;
use serde_json::{Value, json};

use super::caller::MadeUp;
use super::pass;
use crate::assemble::routes::{self, Routes};
use crate::assemble::rules::rules;
use crate::assemble::simulation::{TOKEN, doctors_gate};
use crate::config::route::RulesMode;
use crate::config::rule::{Effect, Rule};
use crate::config::{Config, Context, Route};
use crate::operator::catalog;
use crate::operator::connections::{self, Explained};
use crate::operator::table::table;
use crate::upstream::Offer;

/// What the caller may do on one route.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    route: String,
    /// Why the caller may not enter, if they may not.
    refusal: Option<String>,
    only_reports: bool,
    /// The rules that are for the caller, or `None` on a route without rules.
    rules: Option<Vec<String>>,
    /// The verdict on each tool, or `None` if the upstream gave no list.
    tools: Option<Vec<Tool>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    connection: Option<Explained>,
}

#[derive(Serialize)]
struct Tool {
    name: String,
    verdict: &'static str,
    why: String,
}

/// Prints the caller's access to each of the `chosen` routes. The status is 0 if they may enter
/// any.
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
            caller.enter(config, route, &[])?;
            let verdict = routes.all[index].gate.authenticate(TOKEN).await;
            verdict.map_err(|refusal: Refusal| format!("{}. {refusal}", refusal.reason()))
        };
        let entry = entry.await;
        let connection = connections::explain(index, entry.as_ref().ok(), cx).await?;
        let access = match entry {
            Ok(identity) => access(caller, &identity, routes, index, config, cx).await?,
            Err(refusal) => Access {
                refusal: Some(refusal),
                ..Access::default()
            },
        };
        all.push(Access {
            route: route.path.clone(),
            connection,
            ..access
        });
    }
    if as_json {
        say!("{:#}", json!({"as": caller, "routes": all}));
    } else {
        say!("{caller}");
        for access in &all {
            access.print();
            if let Some(connection) = &access.connection {
                say!("  {connection}");
            }
        }
    }
    Ok(if all.iter().any(|access| access.refusal.is_none()) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Judges each of the upstream's tools for a `caller` who is admitted to the route at `index`.
async fn access(
    made_up: &MadeUp,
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
    let Some(Offer { tools, .. }) = catalog::try_upstream(&route.upstream, settings, &gate)
        .await
        .1
    else {
        return Ok(access);
    };

    // The list goes through the gate's own filter, which also hides what a profile forbids.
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
    let step_ups = step_ups(made_up, route, settings, config).await;
    let mut judged = Vec::new();
    for tool in &tools {
        let Some(name) = tool["name"].as_str() else {
            continue;
        };
        let lock = route.tool_lock.as_ref();
        let prediction = predict(rules.as_ref(), caller, name);
        let approval = approval(rules.as_ref(), caller, name);
        let (verdict, why) = match prediction {
            Prediction::Denied(Some(rule)) => ("denied", format!("rule {rule}")),
            Prediction::Denied(None) => {
                ("denied", why_not_allowed(rules.as_ref(), &step_ups, name))
            }
            _ if lock.is_some_and(|layer| !layer.lock().admits(tool)) => {
                ("denied", "it differs from the tool lock".to_owned())
            }
            _ if !is_shown(name) => ("denied", "the profile keeps tenants apart".to_owned()),
            Prediction::Allowed(_) if !approval.is_empty() => ("approval", approval),
            Prediction::Allowed(Some(rule)) => ("allowed", format!("rule {rule}")),
            Prediction::Allowed(None) => ("allowed", String::new()),
            Prediction::Depends { rule, .. } => {
                ("conditional", format!("rule {rule} reads the arguments"))
            }
        };
        judged.push(Tool {
            name: name.to_owned(),
            verdict,
            why,
        });
    }
    judged.sort_by_key(|tool| tool.verdict);
    access.tools = Some(judged);
    Ok(access)
}

/// The caller as they would be with the scopes of one allow rule, and how they can get those.
struct StepUp {
    caller: Identity,
    how: String,
}

/// Returns a [`StepUp`] for each allow rule whose scopes the caller lacks and could get.
async fn step_ups(
    made_up: &MadeUp,
    route: &routes::Route,
    settings: &Route,
    config: &Config,
) -> Vec<StepUp> {
    let mut step_ups = Vec::new();
    for rule in settings
        .rule
        .iter()
        .filter(|rule| rule.effect == Effect::Allow)
    {
        let scopes: Vec<String> = rule
            .scopes
            .iter()
            .flatten()
            .map(|scope| scope.trim().to_owned())
            .collect();
        if let Some(how) = made_up.how_to_get(config, &scopes)
            && made_up.enter(config, settings, &scopes).is_ok()
            && let Ok(caller) = route.gate.authenticate(TOKEN).await
        {
            step_ups.push(StepUp { caller, how });
        }
    }
    step_ups
}

/// Explains a tool that no rule allows to the caller, and names a scope that would change that.
fn why_not_allowed(rules: Option<&Rules>, step_ups: &[StepUp], tool: &str) -> String {
    for StepUp { caller, how } in step_ups {
        if let Prediction::Allowed(Some(rule)) | Prediction::Depends { rule, .. } =
            predict(rules, caller, tool)
        {
            return format!("rule {rule} needs {how}");
        }
    }
    "no rule allows it".to_owned()
}

/// Predicts what `rules` say about a call of `tool` with unknown arguments.
fn predict(rules: Option<&Rules>, caller: &Identity, tool: &str) -> Prediction {
    match rules {
        Some(rules) => rules.predict(caller, call_of(tool)),
        None => Prediction::Allowed(None),
    }
}

/// Says whose approval a call of `tool` needs. The text is empty if it needs none.
fn approval(rules: Option<&Rules>, caller: &Identity, tool: &str) -> String {
    let mut reasons = Vec::new();
    for needed in rules.map_or_else(Vec::new, |it| it.predict_approvals(caller, call_of(tool))) {
        let verb = match needed.depends_on {
            Some(_) => "reads the arguments, and may need",
            None => "needs",
        };
        reasons.push(format!("rule {} {verb} {}", needed.rule, needed.approvers));
    }
    reasons.join("; ")
}

fn call_of(tool: &str) -> KnownCall<'_> {
    KnownCall {
        method: "tools/call",
        name: Some(tool),
        arguments: None,
        missing: &["args"],
    }
}

/// Describes a rule in one line, such as `writers allows tools write_*`.
fn describe((name, rule): (String, &Rule)) -> String {
    let lists = [
        ("tools", &rule.tools),
        ("prompts", &rule.prompts),
        ("resources", &rule.resources),
        ("methods", &rule.methods),
    ];
    let mut parts = Vec::new();
    for (kind, globs) in lists {
        if let Some(globs) = globs {
            parts.push(format!("{kind} {}", globs.join(", ")));
        }
    }
    let about = if parts.is_empty() {
        "everything".to_owned()
    } else {
        parts.join("; ")
    };
    let verb = match (rule.effect, rule.mode) {
        (Effect::Allow, _) => "allows",
        (Effect::Deny, RulesMode::Enforce) => "denies",
        (Effect::Deny, RulesMode::Report) => "only reports that it would deny",
        (Effect::Approve, RulesMode::Enforce) => "needs approval for",
        (Effect::Approve, RulesMode::Report) => "only reports that it would need approval for",
    };
    match &rule.when {
        Some(condition) => format!("{name} {verb} {about} when {}", condition.trim()),
        None => format!("{name} {verb} {about}"),
    }
}

impl Access {
    fn print(&self) {
        say!("\n{}", self.route);
        match (&self.refusal, self.rules.as_deref()) {
            (Some(refusal), _) => return say!("  refused: {refusal}"),
            (None, None) => say!("  It has no rules."),
            (None, Some([])) => say!("  No rule is for them."),
            (None, Some(rules)) => {
                for rule in rules {
                    say!("  rule {rule}");
                }
            }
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
        for line in table(["TOOL", "VERDICT", "WHY"], rows).lines() {
            say!("  {line}");
        }
    }
}
