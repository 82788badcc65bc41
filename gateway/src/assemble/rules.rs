//! A route's rules.

use crate::config::route::RulesMode;
use seatgate::{ConfigError, Rules};

use super::sources;
use crate::config::rule::{Effect, Rule};
use crate::config::{Config, Context};
use crate::error::UsageError;

/// The policy of `config.route[index]`, if it has rules.
pub fn rules(config: &Config, index: usize, cx: &mut Context) -> Result<Option<Rules>, UsageError> {
    let route = &config.route[index];
    if route.rule.is_empty() {
        return Ok(None);
    }
    if route.allows_nothing() {
        let fix = r#"to allow the rest, add a rule that has only effect = "allow""#;
        tracing::warn!(
            route = route.path,
            fix,
            "a route has deny rules only, so it allows no call"
        );
    }
    let mut rules = Vec::new();
    for (number, rule) in route.rule.iter().enumerate() {
        let place = format!("route.{index}.rule.{number}");
        if let Some(names) = &rule.sources {
            check_sources(names, &place, config, cx)?;
        }
        rules.push(compile(rule).map_err(|error| cx.locate_error(&place, error))?);
    }
    let rules = Rules::new(rules);
    Ok(Some(if route.rules_mode == RulesMode::Report {
        rules.only_report()
    } else {
        rules
    }))
}

/// A deny rule for a misspelt source would deny nobody.
fn check_sources(
    names: &[String],
    place: &str,
    config: &Config,
    cx: &mut Context,
) -> Result<(), UsageError> {
    let sources = sources::all(config, cx)?;
    let known: Vec<&str> = sources.iter().map(|source| source.name()).collect();
    names
        .iter()
        .find(|name| !known.contains(&name.trim()))
        .map_or(Ok(()), |name| {
            Err(cx.error(
                &format!("{place}.sources"),
                format!("there is no source {name:?}: choose among {known:?}"),
            ))
        })
}

fn compile(table: &Rule) -> Result<seatgate::Rule, ConfigError> {
    use seatgate::Rule;
    type Narrow = fn(Rule, &[String]) -> Result<Rule, ConfigError>;
    let lists: [(&Option<Vec<String>>, Narrow); 8] = [
        (&table.tools, |rule, list| rule.tools(list)),
        (&table.prompts, |rule, list| rule.prompts(list)),
        (&table.resources, |rule, list| rule.resources(list)),
        (&table.methods, |rule, list| rule.methods(list)),
        (&table.users, |rule, list| rule.users(list)),
        (&table.groups, |rule, list| rule.groups(list)),
        (&table.sources, |rule, list| rule.sources(list)),
        (&table.scopes, |rule, list| rule.scopes(list)),
    ];
    let mut rule = if table.effect == Effect::Allow {
        Rule::allow()
    } else {
        Rule::deny()
    };
    for (list, narrow) in lists {
        if let Some(list) = list {
            rule = narrow(rule, list)?;
        }
    }
    if let Some(name) = &table.name {
        rule = rule.named(name);
    }
    table
        .when
        .iter()
        .try_fold(rule, |rule, condition| rule.when(condition))
}
