//! Finds rules that are valid, and do not do what they seem to.

use std::collections::BTreeSet;

use seatgate::util::method;
use wildmatch::WildMatch;

use crate::config::rule::{Effect, Rule};
use crate::config::{Config, Context, Route};
use crate::operator::people::roster;

/// The requests that a server sends to its client.
const SERVER_REQUESTS: [&str; 3] = ["roots/list", "sampling/createMessage", "elicitation/create"];

/// Returns the groups that any seat is in, or none if the registry cannot be read from here.
pub async fn seat_groups(config: &Config, cx: &mut Context) -> BTreeSet<String> {
    let mut groups = BTreeSet::new();
    let mut rules = config.route.iter().flat_map(|route| &route.rule);
    if rules.any(|rule| rule.groups.is_some())
        && let Ok(Some(roster)) = roster(config, cx).await
    {
        for seat in roster.seats.iter().filter(|seat| !seat.revoked) {
            groups.extend(seat.terms.groups().iter().cloned());
        }
    }
    groups
}

/// Returns the warnings about the rules of `route`. `seat_groups` are the groups that any seat is in.
pub fn warnings(config: &Config, route: &Route, seat_groups: &BTreeSet<String>) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, rule) in route.named_rules() {
        match rule.effect {
            Effect::Deny => {
                for glob in rule.methods.iter().flatten() {
                    warnings.extend(unjudged_method(&name, glob.trim()));
                }
            }
            Effect::Allow => {
                warnings.extend(shared_groups(&name, rule, config, route, seat_groups))
            }
            Effect::Approve => {}
        }
    }
    warnings
}

/// Warns of a `glob` of the deny rule `name` that matches only methods which no rule is asked about.
fn unjudged_method(name: &str, glob: &str) -> Option<String> {
    // Deny rules ignore case.
    let pattern = WildMatch::new(&glob.to_lowercase());
    let matches = |method: &str| pattern.matches(&method.to_lowercase());
    let mut exempt = None;
    for (method, is_judged) in method::requests() {
        if matches(method) {
            if is_judged {
                return None;
            }
            exempt.get_or_insert(method);
        }
    }
    let start = format!("rule {name} denies the method {glob:?}, which has no effect");
    if let Some(method) = SERVER_REQUESTS.into_iter().find(|method| matches(method)) {
        let fix = match method {
            "roots/list" => {
                "take it out, and note that a stdio server gets roots only with client_roots"
            }
            _ => "take it out, and turn the feature off in the client or the server",
        };
        return Some(format!(
            "{start}: a server sends {method} to its client, and rules judge only what clients send; {fix}"
        ));
    }
    let method = exempt?;
    Some(format!(
        "{start}: rules never block {method}, which clients need; take it out"
    ))
}

/// Warns of each group of the allow rule `name` that several of the route's sources could name.
///
/// A deny rule that reaches further than it was meant to gives nobody a right, so it gets no warning.
fn shared_groups(
    name: &str,
    rule: &Rule,
    config: &Config,
    route: &Route,
    seat_groups: &BTreeSet<String>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if rule.sources.is_some() {
        return warnings;
    }
    let mut providers: Vec<&str> = config.oidc.iter().map(|it| it.name.as_str()).collect();
    if config.gitlab.is_some() {
        providers.push("gitlab");
    }
    if config.github.is_some() {
        providers.push("github");
    }
    for group in rule.groups.iter().flatten() {
        let group = group.trim();
        let mut sources = providers.clone();
        if seat_groups.contains(group) {
            sources.push("seats");
        }
        sources.retain(|source| route.accepts(source));
        if sources.len() > 1 {
            warnings.push(format!(
                "rule {name} allows the group {group:?} from each of the sources {sources:?}, so whoever can name \
                 a group at one of them gets this right; add `sources` to the rule, with those that you mean"
            ));
        }
    }
    warnings
}
