//! `[[route.rule]]`.

use seatgate::{ConfigError, Rules};
use serde::Deserialize;

use crate::config::{Config, Context, UsageError, providers, seats};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    effect: Effect,
    name: Option<String>,
    tools: Option<Vec<String>>,
    prompts: Option<Vec<String>>,
    resources: Option<Vec<String>>,
    methods: Option<Vec<String>>,
    users: Option<Vec<String>>,
    groups: Option<Vec<String>>,
    sources: Option<Vec<String>>,
    scopes: Option<Vec<String>>,
    when: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Effect {
    Allow,
    Deny,
}

impl Rule {
    /// Whether it needs to know the groups of callers from `source`.
    pub fn asks_groups_of(&self, source: &str) -> bool {
        let applies =
            self.sources.as_ref().is_none_or(|names| names.iter().any(|name| name.trim() == source));
        applies && (self.groups.is_some() || self.when.as_ref().is_some_and(|when| when.contains("groups")))
    }
}

/// The policy of `config.route[index]`, if it has rules.
pub(super) fn rules(config: &Config, index: usize, cx: &mut Context) -> Result<Option<Rules>, UsageError> {
    let route = &config.route[index];
    if route.rule.is_empty() {
        return Ok(None);
    }
    if route.rule.iter().all(|rule| rule.effect == Effect::Deny) {
        let fix = r#"to allow the rest, add a rule that has only effect = "allow""#;
        tracing::warn!(route = route.path, fix, "a route has deny rules only, so it allows no call");
    }
    let mut rules = Vec::new();
    for (number, rule) in route.rule.iter().enumerate() {
        let place = format!("route.{index}.rule.{number}");
        if let Some(names) = &rule.sources {
            check_sources(names, &place, config, cx)?;
        }
        rules.push(rule.compile().map_err(|error| cx.locate_error(&place, error))?);
    }
    Ok(Some(Rules::new(rules)))
}

impl Rule {
    fn compile(&self) -> Result<seatgate::Rule, ConfigError> {
        use seatgate::Rule;
        type Narrow = fn(Rule, &[String]) -> Result<Rule, ConfigError>;
        let lists: [(&Option<Vec<String>>, Narrow); 8] = [
            (&self.tools, |rule, list| rule.tools(list)),
            (&self.prompts, |rule, list| rule.prompts(list)),
            (&self.resources, |rule, list| rule.resources(list)),
            (&self.methods, |rule, list| rule.methods(list)),
            (&self.users, |rule, list| rule.users(list)),
            (&self.groups, |rule, list| rule.groups(list)),
            (&self.sources, |rule, list| rule.sources(list)),
            (&self.scopes, |rule, list| rule.scopes(list)),
        ];
        let mut rule = if self.effect == Effect::Allow { Rule::allow() } else { Rule::deny() };
        for (list, narrow) in lists {
            if let Some(list) = list {
                rule = narrow(rule, list)?;
            }
        }
        if let Some(name) = &self.name {
            rule = rule.named(name);
        }
        self.when.iter().try_fold(rule, |rule, condition| rule.when(condition))
    }
}

/// A deny rule for a misspelt source would deny nobody.
fn check_sources(names: &[String], place: &str, config: &Config, cx: &mut Context) -> Result<(), UsageError> {
    let sources = [seats::sources(config, cx)?, providers::sources(config, cx)?].concat();
    let known: Vec<&str> = sources.iter().map(|source| source.name()).collect();
    names.iter().find(|name| !known.contains(&name.trim())).map_or(Ok(()), |name| {
        Err(cx.error(
            &format!("{place}.sources"),
            format!("there is no source {name:?}: choose among {known:?}"),
        ))
    })
}
