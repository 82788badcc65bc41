//! The built-in policy: allow, deny and approve rules, with conditions in CEL.

mod approve;
mod condition;
mod glob;
mod prediction;
mod rule;
#[cfg(test)]
mod tests;
mod uri;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

pub use approve::PredictedApproval;
pub use prediction::{KnownCall, Prediction};
pub use rule::Rule;

use self::condition::{Arguments, Failure};
use self::glob::{MatchInput, Quantifier};
use super::action::{Action, Target};
use super::{ArgumentUse, Decision, Policy};
use crate::identity::Identity;
use crate::identity::unknown::Unknown;
use crate::mcp::json::Key;
use crate::mcp::method;
use crate::mcp::refusal::Refusal;

/// A [`Policy`] of [`Rule`]s. An action needs an allow rule, any deny rule wins, and order does not
/// matter.
///
/// ```
/// use seatgate::{PolicyLayer, Rule, Rules};
///
/// let rules = Rules::new([
///     Rule::allow().tools(["query_*"])?.when("args.owner == caller.user")?,
///     Rule::allow().groups(["admins"])?,
///     Rule::deny().tools(["drop_*"])?.named("no-drops"),
/// ]);
/// let layer = PolicyLayer::new(rules);
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rules {
    /// See [`Arguments`].
    mentioned: HashSet<String>,
    allow: Vec<Named>,
    deny: Vec<Named>,
    approve: Vec<Named>,
    only_report: bool,
    /// All the rules, if some only report. Those are in none of the lists above, so they cannot
    /// affect what is enforced.
    trial: Option<Box<Rules>>,
}

#[derive(Clone, Debug)]
struct Named {
    name: Arc<str>,
    rule: Rule,
}

impl Rules {
    /// A rule without a name is known by its place: `#1`, `#2` and so on. With no rules, all is
    /// denied.
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        let named = rules.into_iter().zip(1..).map(|(rule, place)| Named {
            name: rule
                .name
                .clone()
                .unwrap_or_else(|| format!("#{place}").into()),
            rule,
        });
        let mut all: Vec<Named> = named.collect();
        let mut trial = None;
        if all.iter().any(|named| named.rule.only_reports) {
            trial = Some(Box::new(Self::enforcing(all.clone())));
            all.retain(|named| !named.rule.only_reports);
        }
        Self {
            trial,
            ..Self::enforcing(all)
        }
    }

    fn enforcing(all: Vec<Named>) -> Self {
        let keys = all.iter().flat_map(|named| named.rule.mentions());
        let mentioned = keys
            .map(|key| Key::fold(key).to_ascii_lowercase())
            .collect();
        let (allow, others): (Vec<Named>, Vec<Named>) =
            all.into_iter().partition(|named| named.rule.allows);
        let (approve, deny) = others
            .into_iter()
            .partition(|named| named.rule.approvers.is_some());
        Self {
            mentioned,
            allow,
            deny,
            approve,
            only_report: false,
            trial: None,
        }
    }

    /// Allows and lists everything, and has the audit trail say what would have been denied.
    #[must_use]
    pub fn only_report(self) -> Self {
        Self {
            only_report: true,
            ..self
        }
    }

    /// Judges `action` by the allow and deny rules, and then by the approve rules.
    fn enforce(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        let decision = self.judge(caller, action)?;
        if !decision.is_allowed() {
            return Ok(decision);
        }
        Ok(self.hold(caller, action)?.unwrap_or(decision))
    }

    /// Allows `action`, and says what enforcing these rules would have done.
    fn report(&self, caller: &Identity, action: &Action<'_>) -> Decision {
        let decision = self.enforce(caller, action).unwrap_or_else(|_| {
            Decision::deny().because("a backend could read the arguments in another way")
        });
        decision.only_reported()
    }

    fn judge(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        // Completions tell of every resource that a template can name, so all of those must be
        // allowed.
        let subject = MatchInput::new(action.method(), action.target(), Quantifier::All);
        let arguments = Arguments::new(action.arguments(), &self.mentioned);
        let holds = |named: &Named| match named.rule.holds(caller, action.target(), &arguments) {
            Ok(holds) => Ok(Ok(holds)),
            Err(Failure::Failed(cause)) => Ok(Err(cause)),
            Err(Failure::Ambiguous(refusal)) => Err(refusal),
        };
        let report =
            |expected: &dyn Fn() -> String, fix: &str| explain(caller, action, expected, fix);

        for named in &self.deny {
            let Named { name, rule } = named;
            if rule.covers(&subject) && rule.is_for(caller) && rule.missing_scopes(caller) == 0 {
                let outcome = holds(named)?;
                if outcome != Ok(false) {
                    let expected =
                        || format!("no deny rule to apply, but {name} does{}", failure(outcome));
                    report(&expected, "change the call, or narrow that rule");
                    explain_unknown(caller, [named]);
                    let cause = format!("a deny rule applies{}", failure(outcome));
                    return Ok(Decision::deny().by(Arc::clone(name)).because(cause));
                }
            }
        }

        // Its entries are judged one by one, so a list needs no allow rule of its own.
        if matches!(action.target(), Target::Method(name) if method::returns(name).is_some()) {
            return Ok(Decision::allow());
        }

        let mut nearest = None::<(usize, &Named)>;
        let mut unmet = None;
        for named in self
            .allow
            .iter()
            .filter(|Named { rule, .. }| rule.covers(&subject) && rule.is_for(caller))
        {
            match (holds(named)?, named.rule.missing_scopes(caller)) {
                (Ok(true), 0) => return Ok(Decision::allow().by(Arc::clone(&named.name))),
                (Ok(true), missing) if nearest.is_none_or(|(fewest, _)| missing < fewest) => {
                    nearest = Some((missing, named));
                }
                (Ok(true), _) => {}
                (outcome, _) => unmet = unmet.or(Some((&named.name, outcome))),
            }
        }
        if let Some((_, Named { name, rule })) = nearest {
            let expected = || format!("the scopes {:?}, which rule {name} asks for", rule.scopes);
            report(
                &expected,
                "get an OAuth token with them, or change that rule",
            );
            return Ok(Decision::needs_scopes(&rule.scopes)
                .by(Arc::clone(name))
                .because("the token lacks a scope"));
        }
        let cause = match unmet {
            Some((name, outcome)) => {
                format!(
                    "the condition of rule {name} does not hold{}",
                    failure(outcome)
                )
            }
            None => {
                let mut cause = "no allow rule is for this caller and call".to_owned();
                for Named { name, rule } in &self.allow {
                    if rule.covers(&subject)
                        && let Some(unknown) = rule.unknown(caller)
                    {
                        cause += &format!("; rule {name} may be, but {}", unknown.cause);
                        break;
                    }
                }
                cause
            }
        };
        match unmet {
            Some((name, outcome)) => {
                let expected =
                    || format!("the condition of rule {name} to hold{}", failure(outcome));
                report(&expected, "change the call, or that rule's `when`");
            }
            None => report(
                &|| "an allow rule for this caller and call".into(),
                "add one, or widen one",
            ),
        }
        explain_unknown(
            caller,
            self.allow
                .iter()
                .filter(|named| named.rule.covers(&subject)),
        );
        Ok(Decision::deny().because(cause))
    }
}

impl Policy for Rules {
    async fn decide(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        let trial = self.trial.as_deref();
        if self.only_report {
            return Ok(trial.unwrap_or(self).report(caller, action));
        }
        let decision = self.enforce(caller, action)?;
        match trial {
            Some(trial) if decision.is_allowed() => Ok(trial.report(caller, action)),
            _ => Ok(decision),
        }
    }

    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool {
        let (method, takes_arguments) = match target {
            Target::Tool(_) => (method::TOOLS_CALL, true),
            Target::Prompt(_) => (method::PROMPTS_GET, true),
            Target::Resource(_) | Target::Template(_) => (method::RESOURCES_READ, false),
            Target::Method(method) => (method, false),
        };
        let subject = MatchInput::new(method, target, Quantifier::Some);
        let applies = |Named { rule, .. }: &Named| {
            if !rule.covers(&subject) || !rule.is_for(caller) || rule.missing_scopes(caller) > 0 {
                false
            } else if takes_arguments && rule.reads_arguments() {
                rule.allows
            } else {
                rule.holds(caller, target, &Arguments::new(None, &self.mentioned))
                    .unwrap_or(!rule.allows)
            }
        };
        self.only_report
            || (!self.denying(caller, target).any(applies) && self.allow.iter().any(applies))
    }

    fn argument_use(&self, caller: &Identity, target: Target<'_>) -> ArgumentUse {
        let method = match target {
            _ if self.only_report => return ArgumentUse::Ignored,
            Target::Tool(_) => method::TOOLS_CALL,
            Target::Prompt(_) => method::PROMPTS_GET,
            _ => return ArgumentUse::Ignored,
        };
        let subject = MatchInput::new(method, target, Quantifier::All);
        let no_arguments = Arguments::new(None, &self.mentioned);
        let mut denying = Vec::new();
        let mut allowing = Vec::new();
        let mut is_allowed_outright = false;
        for Named { rule, .. } in self.denying(caller, target).chain(&self.allow) {
            if !rule.covers(&subject) || !rule.is_for(caller) || rule.missing_scopes(caller) > 0 {
                continue;
            }
            match (rule.allows, rule.reads_arguments()) {
                (false, true) => denying.push(rule),
                (true, true) => allowing.push(rule),
                (true, false) => {
                    is_allowed_outright |=
                        rule.holds(caller, target, &no_arguments).unwrap_or(false);
                }
                (false, false) => {}
            }
        }
        if is_allowed_outright {
            allowing.clear();
        }
        if denying.is_empty() && allowing.is_empty() {
            return ArgumentUse::Ignored;
        }
        // A condition may compare an argument with the caller's groups, which can change while a
        // call runs.
        let mut hasher = DefaultHasher::new();
        format!("{:?}", (denying, allowing, caller.groups())).hash(&mut hasher);
        ArgumentUse::Checked(hasher.finish())
    }

    fn is_pure(&self) -> bool {
        true
    }

    fn argument_passes(&self) -> usize {
        let rules = self.allow.iter().chain(&self.deny).chain(&self.approve);
        let enforced = rules.filter(|named| named.rule.reads_arguments()).count();
        enforced + self.trial.as_deref().map_or(0, Policy::argument_passes)
    }

    fn fingerprint(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        let all = self.trial.as_deref().unwrap_or(self);
        let rules = (&all.allow, &all.deny, &all.approve, self.only_report);
        format!("{rules:?}").hash(&mut hasher);
        Some(hasher.finish())
    }
}

fn explain(caller: &Identity, action: &Action<'_>, expected: &dyn Fn() -> String, fix: &str) {
    let received = || {
        // A URI can hold values of the caller's, as arguments do.
        let what = match action.target() {
            Target::Resource(_) | Target::Template(_) => "a resource".to_owned(),
            named => format!("{:?}", named.name().chars().take(128).collect::<String>()),
        };
        let user = caller.name();
        let source = caller.source_name();
        let groups = caller.groups();
        let scopes = caller.scopes();
        format!(
            "{what} for user {user:?} of source {source:?}, with groups {groups:?} and scopes {scopes:?}"
        )
    };
    tracing::debug!(
        expected = expected(),
        received = received(),
        fix,
        "the rules deny a call"
    );
}

fn explain_unknown<'a>(caller: &Identity, rules: impl IntoIterator<Item = &'a Named>) {
    let first = rules
        .into_iter()
        .find_map(|Named { name, rule }| Some((name, rule.unknown(caller)?)));
    if let Some((name, Unknown { cause, fix, .. })) = first {
        tracing::debug!(
            received = &**cause,
            fix = &**fix,
            "rule {name} asks what is not known of this caller"
        );
    }
}

fn failure(outcome: Result<bool, &'static str>) -> String {
    outcome
        .err()
        .map(|cause| format!(" (the condition failed: {cause})"))
        .unwrap_or_default()
}
