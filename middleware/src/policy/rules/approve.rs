//! Applies the approve rules to a call that the other rules allow.

use std::sync::Arc;

use super::condition::{Arguments, Failure};
use super::glob::{MatchInput, Quantifier};
use super::{KnownCall, Named, Rules};
use crate::identity::Identity;
use crate::mcp::method::TOOLS_CALL;
use crate::mcp::refusal::Refusal;
use crate::policy::action::{Action, Target};
use crate::policy::approvers::Approvers;
use crate::policy::{Decision, Effect};

/// An approve rule that applies to a call, or may. See [`Rules::predict_approvals`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PredictedApproval {
    /// The rule's name.
    pub rule: String,
    /// Who would have to allow the call.
    pub approvers: Approvers,
    /// The one of [`KnownCall::missing`] that decides whether the rule applies, if any does.
    pub depends_on: Option<String>,
}

impl Rules {
    /// Returns the approvals that `call` would wait for, if [`predict`](Self::predict) allows it.
    pub fn predict_approvals(
        &self,
        caller: &Identity,
        call: KnownCall<'_>,
    ) -> Vec<PredictedApproval> {
        let mut predicted = Vec::new();
        if call.method != TOOLS_CALL {
            return predicted;
        }
        let target = Target::Tool(call.name.unwrap_or_default());
        let subject = MatchInput::new(call.method, target, Quantifier::All);
        let arguments = Arguments::new(call.arguments, &self.mentioned);
        let mut views = vec![caller.clone()];
        views.extend(caller.other_views());
        for (Named { name, rule }, approvers) in self.approve_rules() {
            let mut outcome = Ok(false);
            for view in &views {
                match rule.applies(view, &subject, &arguments, call.missing) {
                    Ok(false) => {}
                    Err(_) if outcome == Ok(true) => {}
                    other => outcome = other,
                }
            }
            if outcome != Ok(false) {
                predicted.push(PredictedApproval {
                    rule: name.to_string(),
                    approvers: approvers.clone(),
                    depends_on: outcome.err().map(str::to_owned),
                });
            }
        }
        predicted
    }

    /// Returns the decision of the approve rules about `action`, or `None` if none applies. As with
    /// a deny rule, a condition that fails to evaluate applies.
    pub(super) fn hold(
        &self,
        caller: &Identity,
        action: &Action<'_>,
    ) -> Result<Option<Decision>, Refusal> {
        let target = action.target();
        if self.approve.is_empty() || !matches!(target, Target::Tool(_)) {
            return Ok(None);
        }
        let subject = MatchInput::new(action.method(), target, Quantifier::All);
        let arguments = Arguments::new(action.arguments(), &self.mentioned);
        let mut first_rule = None;
        let mut needed = Vec::new();
        for (Named { name, rule }, approvers) in self.approve_rules() {
            if !rule.covers(&subject) || !rule.is_for(caller) || rule.missing_scopes(caller) > 0 {
                continue;
            }
            match rule.holds(caller, target, &arguments) {
                Ok(false) => continue,
                Ok(true) | Err(Failure::Failed(_)) => {}
                Err(Failure::Ambiguous(refusal)) => return Err(refusal),
            }
            if approvers.are_absent_for(caller) {
                let cause = "the caller's own person must approve, and this caller has none";
                return Ok(Some(Decision::deny().by(Arc::clone(name)).because(cause)));
            }
            first_rule.get_or_insert(name);
            needed.push(approvers.clone());
        }
        Ok(
            first_rule
                .map(|name| Decision::new(Effect::NeedsApproval(needed)).by(Arc::clone(name))),
        )
    }

    /// Returns the rules that deny `caller`'s calls of `target` where they apply. They are the deny
    /// rules, and the approve rules that nobody could satisfy for this caller.
    pub(super) fn denying(
        &self,
        caller: &Identity,
        target: Target<'_>,
    ) -> impl Iterator<Item = &Named> {
        let is_tool = matches!(target, Target::Tool(_));
        let hopeless = self
            .approve_rules()
            .filter(move |(_, approvers)| is_tool && approvers.are_absent_for(caller));
        self.deny.iter().chain(hopeless.map(|(named, _)| named))
    }

    fn approve_rules(&self) -> impl Iterator<Item = (&Named, &Approvers)> {
        self.approve
            .iter()
            .filter_map(|named| Some((named, named.rule.approvers.as_ref()?)))
    }
}
