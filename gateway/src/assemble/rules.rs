//! Compiles a route's rules.

use seatgate::{ConfigError, Rules};

use super::sources;
use crate::config::route::RulesMode;
use crate::config::rule::{Approvers, Effect, OwnPerson, Rule};
use crate::config::{Config, Context};
use crate::error::UsageError;

/// Compiles the rules of `config.route[index]`, if it has any.
///
/// # Errors
///
/// Fails on a rule with an invalid glob or condition, or an unknown source. Also fails if the only
/// rules of a route have `mode = "report"`.
pub fn rules(config: &Config, index: usize, cx: &mut Context) -> Result<Option<Rules>, UsageError> {
    let route = &config.route[index];
    if route.rule.is_empty() {
        return Ok(None);
    }
    let mut rules = Vec::new();
    for (number, rule) in route.rule.iter().enumerate() {
        let place = format!("route.{index}.rule.{number}");
        if let Some(names) = &rule.sources {
            check_sources(names, &place, config, cx)?;
        }
        check_approvers(rule, &place, cx)?;
        rules.push(compile(rule).map_err(|error| cx.locate_error(&place, error))?);
    }
    if route.why_nothing_is_allowed().is_some() {
        let fix = r#"to allow the rest, add a rule that has only effect = "allow""#;
        // Whoever tries a route's first rule expects no call to be refused.
        if route.rule.iter().all(|rule| rule.mode == RulesMode::Report) {
            let message = format!(
                "this rule only reports, but a route with rules refuses whatever no rule allows: {fix}"
            );
            return Err(cx.error(&format!("route.{index}.rule.0.mode"), message));
        }
        tracing::warn!(
            route = route.path,
            fix,
            "a route has no allow rule, so it allows no call"
        );
    }
    let rules = Rules::new(rules);
    Ok(Some(if route.rules_mode == RulesMode::Report {
        rules.only_report()
    } else {
        rules
    }))
}

/// Refuses a source that does not exist. A deny rule for a misspelt one would deny nobody.
fn check_sources(
    names: &[String],
    place: &str,
    config: &Config,
    cx: &mut Context,
) -> Result<(), UsageError> {
    let sources = sources::all(config, cx)?;
    let known: Vec<&str> = sources.iter().map(|source| source.name()).collect();
    for name in names {
        if !known.contains(&name.trim()) {
            let message = format!("there is no source {name:?}: choose among {known:?}");
            return Err(cx.error(&format!("{place}.sources"), message));
        }
    }
    Ok(())
}

/// Refuses an approve rule without approvers, and any other rule with them.
fn check_approvers(rule: &Rule, place: &str, cx: &Context) -> Result<(), UsageError> {
    match (rule.effect == Effect::Approve, rule.approvers.is_some()) {
        (true, false) => Err(cx.error(
            &format!("{place}.effect"),
            r#"an approve rule must say who approves: add approvers = { groups = ["leads"] }, or approvers = "self""#,
        )),
        (false, true) => Err(cx.error(
            &format!("{place}.approvers"),
            r#"only an approve rule has approvers: write effect = "approve", or take them out"#,
        )),
        _ => Ok(()),
    }
}

fn compile(table: &Rule) -> Result<seatgate::Rule, ConfigError> {
    let mut rule = match &table.approvers {
        Some(Approvers::Own(OwnPerson::Person)) => {
            seatgate::Rule::approve(seatgate::Approvers::own_person())
        }
        Some(Approvers::Named(named)) => {
            seatgate::Rule::approve(seatgate::Approvers::named(&named.users, &named.groups)?)
        }
        None if table.effect == Effect::Allow => seatgate::Rule::allow(),
        None => seatgate::Rule::deny(),
    };
    if table.mode == RulesMode::Report {
        rule = rule.only_report()?;
    }
    if let Some(tools) = &table.tools {
        rule = rule.tools(tools)?;
    }
    if let Some(prompts) = &table.prompts {
        rule = rule.prompts(prompts)?;
    }
    if let Some(resources) = &table.resources {
        rule = rule.resources(resources)?;
    }
    if let Some(methods) = &table.methods {
        rule = rule.methods(methods)?;
    }
    if let Some(users) = &table.users {
        rule = rule.users(users)?;
    }
    if let Some(groups) = &table.groups {
        rule = rule.groups(groups)?;
    }
    if let Some(sources) = &table.sources {
        rule = rule.sources(sources)?;
    }
    if let Some(scopes) = &table.scopes {
        rule = rule.scopes(scopes)?;
    }
    if let Some(name) = &table.name {
        rule = rule.named(name);
    }
    if let Some(condition) = &table.when {
        rule = rule.when(condition)?;
    }
    Ok(rule)
}
