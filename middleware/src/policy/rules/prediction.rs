//! What the rules would decide about a call of which not everything is known.

use super::Rules;
use super::condition::Arguments;
use super::glob::{MatchInput, Quantifier};
use crate::identity::Identity;
use crate::mcp::method::{self, TargetKind};
use crate::policy::action::Target;

/// Stands in for a resource's URI that is not known.
const ANY_URI: &str = "seatgate://unknown/resource";

/// A call as far as it is known, such as from an audit line.
#[derive(Clone, Copy, Debug, Default)]
pub struct KnownCall<'a> {
    /// The JSON-RPC method.
    pub method: &'a str,
    /// The name of its tool or prompt, or the URI of its resource.
    pub name: Option<&'a str>,
    /// Those of its arguments that are known, as a JSON object.
    pub arguments: Option<&'a str>,
    /// What is not known, as a condition would name it: `args`, `args.path` or `caller.groups`.
    pub missing: &'a [&'a str],
}

/// What [`Rules::predict`] finds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prediction {
    /// By this rule, if the call needs one.
    Allowed(Option<String>),
    /// By this rule, or for want of one that allows it.
    Denied(Option<String>),
    /// It cannot be told.
    Depends {
        /// The rule that would decide.
        rule: String,
        /// What that asks about: one of [`KnownCall::missing`], or `uri` for what the call names.
        on: String,
    },
}

impl Rules {
    /// What they would decide if they were enforced.
    pub fn predict(&self, caller: &Identity, call: KnownCall<'_>) -> Prediction {
        let own = self.predict_once(caller, call);
        let Some(at_provider) = caller.at_provider() else {
            return own;
        };
        match (self.predict_once(&at_provider, call), own) {
            (denied @ Prediction::Denied(Some(_)), _)
            | (_, denied @ Prediction::Denied(_))
            | (denied @ Prediction::Denied(None), _) => denied,
            (open @ Prediction::Depends { .. }, _) => open,
            (Prediction::Allowed(_), own) => own,
        }
    }

    /// Predicts for the one set of scopes that `caller` shows.
    fn predict_once(&self, caller: &Identity, call: KnownCall<'_>) -> Prediction {
        let name = call.name.unwrap_or_default();
        let mut missing = call.missing.to_vec();
        let target = match method::names(call.method) {
            TargetKind::Free => return Prediction::Allowed(None),
            TargetKind::Tool => Target::Tool(name),
            TargetKind::Prompt => Target::Prompt(name),
            TargetKind::Resource => {
                missing.extend(call.name.is_none().then_some("uri"));
                Target::Resource(call.name.unwrap_or(ANY_URI))
            }
            TargetKind::Reference | TargetKind::Subscriptions => {
                return self.predict_for_any_target(caller, call);
            }
            TargetKind::Nothing | TargetKind::Task => Target::Method(call.method),
        };
        self.predict_for(caller, call, target, &missing)
    }

    /// The names of the allow and the deny rules that are for `caller`, whatever they are about.
    pub fn names_for(&self, caller: &Identity) -> Vec<&str> {
        let at_provider = caller.at_provider();
        let mut names = Vec::new();
        for named in self.allow.iter().chain(&self.deny) {
            let rule = &named.rule;
            let mut views = at_provider.iter().chain([caller]);
            let has_scopes = if rule.allows {
                rule.missing_scopes(caller) == 0
            } else {
                views.any(|view| rule.missing_scopes(view) == 0)
            };
            if has_scopes && rule.is_for(caller) {
                names.push(&*named.name);
            }
        }
        names
    }

    /// It can be told only where no rule that is for the caller names prompts or resources.
    fn predict_for_any_target(&self, caller: &Identity, call: KnownCall<'_>) -> Prediction {
        let missing = [call.missing, &["uri", "args"]].concat();
        let targets = [
            Target::Resource(ANY_URI),
            Target::Prompt(""),
            Target::Method(call.method),
        ];
        let [first, others @ ..] =
            targets.map(|target| self.predict_for(caller, call, target, &missing));
        let selective = self
            .allow
            .iter()
            .chain(&self.deny)
            .find(|named| named.rule.names_prompts());
        match (&first, selective) {
            (Prediction::Depends { .. }, _) => first,
            (_, None) if others.iter().all(|other| *other == first) => first,
            (_, rule) => {
                let rule = rule
                    .or(self.allow.first())
                    .map(|named| named.name.to_string())
                    .unwrap_or_default();
                Prediction::Depends {
                    rule,
                    on: "uri".to_owned(),
                }
            }
        }
    }

    fn predict_for(
        &self,
        caller: &Identity,
        call: KnownCall<'_>,
        target: Target<'_>,
        missing: &[&str],
    ) -> Prediction {
        let subject = MatchInput::new(call.method, target, Quantifier::All);
        let arguments = Arguments::new(call.arguments, &self.mentioned);
        // The first rule that surely applies, and the first that might.
        let scan = |rules: &[super::Named]| {
            let mut open = None;
            for named in rules {
                match named.rule.applies(caller, &subject, &arguments, missing) {
                    Ok(true) => return (Some(named.name.to_string()), None),
                    Ok(false) => {}
                    Err(on) => {
                        open.get_or_insert_with(|| Prediction::Depends {
                            rule: named.name.to_string(),
                            on: on.into(),
                        });
                    }
                }
            }
            (None, open)
        };
        let (denied, may_be_denied) = scan(&self.deny);
        let is_list = matches!(target, Target::Method(name) if method::returns(name).is_some());
        match scan(&self.allow) {
            _ if denied.is_some() => Prediction::Denied(denied),
            (None, open) if !is_list => open.unwrap_or(Prediction::Denied(None)),
            (rule, _) => may_be_denied.unwrap_or(Prediction::Allowed(rule)),
        }
    }
}
