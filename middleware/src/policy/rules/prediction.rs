//! Predicts what the rules would decide about a call that is only partly known, for `explain` and
//! `check --replay`.

use super::condition::Arguments;
use super::glob::{MatchInput, Quantifier};
use super::{Named, Rules};
use crate::identity::Identity;
use crate::mcp::method::{self, TargetKind};
use crate::policy::action::Target;

/// Stands in for a resource's URI that is not known.
const ANY_URI: &str = "seatgate://unknown/resource";

/// The known parts of a call, such as those in an audit line.
#[derive(Clone, Copy, Debug, Default)]
pub struct KnownCall<'a> {
    /// The JSON-RPC method.
    pub method: &'a str,
    /// The name of the call's tool or prompt, or the URI of its resource.
    pub name: Option<&'a str>,
    /// The known arguments, as a JSON object.
    pub arguments: Option<&'a str>,
    /// The facts that are not known, as a condition names them: `args`, `args.path` or
    /// `caller.groups`.
    pub missing: &'a [&'a str],
}

/// The result of [`Rules::predict`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Prediction {
    /// The call is allowed by the named rule, or needs no rule.
    Allowed(Option<String>),
    /// The call is denied by the named rule, or because no rule allows it.
    Denied(Option<String>),
    /// The decision depends on a fact that is not known.
    Depends {
        /// The rule that would decide.
        rule: String,
        /// The fact: one of [`KnownCall::missing`], or `uri` for the call's target.
        on: String,
    },
}

impl Rules {
    /// Predicts what the rules would decide about `call` if they were enforced. A rule that
    /// [only reports](super::Rule::only_report) is left out. An allowed call may still
    /// [wait for approval](Self::predict_approvals).
    pub fn predict(&self, caller: &Identity, call: KnownCall<'_>) -> Prediction {
        let mut prediction = self.predict_once(caller, call);
        for view in caller.other_views() {
            prediction = match (self.predict_once(&view, call), prediction) {
                (denied @ Prediction::Denied(Some(_)), _)
                | (_, denied @ Prediction::Denied(_))
                | (denied @ Prediction::Denied(None), _) => denied,
                (open @ Prediction::Depends { .. }, _) => open,
                (Prediction::Allowed(_), own) => own,
            };
        }
        prediction
    }

    /// Predicts for the one set of scopes and the one actor that `caller` shows.
    fn predict_once(&self, caller: &Identity, call: KnownCall<'_>) -> Prediction {
        let name = call.name.unwrap_or_default();
        let mut missing = call.missing.to_vec();
        let target = match method::names(call.method) {
            TargetKind::Free => return Prediction::Allowed(None),
            TargetKind::Tool => Target::Tool(name),
            TargetKind::Prompt => Target::Prompt(name),
            TargetKind::Resource => {
                if call.name.is_none() {
                    missing.push("uri");
                }
                Target::Resource(call.name.unwrap_or(ANY_URI))
            }
            TargetKind::Reference | TargetKind::Subscriptions => {
                return self.predict_for_any_target(caller, call);
            }
            TargetKind::Nothing | TargetKind::Task => Target::Method(call.method),
        };
        self.predict_for(caller, call, target, &missing)
    }

    /// Returns the names of the rules that are for `caller`, whatever they cover.
    pub fn names_for(&self, caller: &Identity) -> Vec<&str> {
        let others = Vec::from_iter(caller.other_views());
        let mut names = Vec::new();
        let all = self.trial.as_deref().unwrap_or(self);
        for named in all.allow.iter().chain(&all.deny).chain(&all.approve) {
            let rule = &named.rule;
            let mut views = others.iter().chain([caller]);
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

    /// Predicts for a completion or subscription, whose target is not recorded. The result is
    /// certain only if it is the same for every kind of target, and no rule names prompts.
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
        let mut may_be_denied = None;
        for Named { name, rule } in self.denying(caller, target) {
            match rule.applies(caller, &subject, &arguments, missing) {
                Ok(true) => return Prediction::Denied(Some(name.to_string())),
                Ok(false) => {}
                Err(fact) => {
                    may_be_denied.get_or_insert_with(|| depends(name, fact));
                }
            }
        }
        let mut may_be_allowed = None;
        for Named { name, rule } in &self.allow {
            match rule.applies(caller, &subject, &arguments, missing) {
                Ok(true) => {
                    return may_be_denied.unwrap_or(Prediction::Allowed(Some(name.to_string())));
                }
                Ok(false) => {}
                Err(fact) => {
                    may_be_allowed.get_or_insert_with(|| depends(name, fact));
                }
            }
        }
        // A list needs no allow rule of its own.
        if matches!(target, Target::Method(name) if method::returns(name).is_some()) {
            return may_be_denied.unwrap_or(Prediction::Allowed(None));
        }
        may_be_allowed.unwrap_or(Prediction::Denied(None))
    }
}

fn depends(rule: &str, fact: &str) -> Prediction {
    Prediction::Depends {
        rule: rule.to_owned(),
        on: fact.to_owned(),
    }
}
