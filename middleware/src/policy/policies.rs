//! The policies of one route, all of which must allow a message.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::action::{Action, Target};
use super::approvers::Approvers;
use super::{ArgumentUse, Decision, Effect, Policy, tool_list};
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::audience::step_up;
use crate::identity::principal::Credential;
use crate::mcp::message::Message;
use crate::mcp::method::LONGEST_NAME;
use crate::mcp::refusal::Refusal;

/// A list of policies that is cheap to clone. An empty list allows everything.
#[derive(Clone, Default)]
pub(crate) struct Policies(Arc<[BoxPolicy]>);

/// A [`Policy`] of any type, for choosing a policy at run time. It is cheap to clone.
#[derive(Clone)]
pub struct BoxPolicy {
    policy: Arc<dyn DynPolicy>,
    fingerprint: Option<u64>,
    is_pure: bool,
    argument_passes: usize,
}

impl BoxPolicy {
    /// Wraps `policy`, which makes all the decisions.
    pub fn new(policy: impl Policy) -> Self {
        Self {
            fingerprint: policy.fingerprint(),
            is_pure: policy.is_pure(),
            argument_passes: policy.argument_passes(),
            policy: Arc::new(policy),
        }
    }
}

impl Policy for BoxPolicy {
    async fn decide(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        self.policy.decide(caller, action).await
    }

    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool {
        self.policy.lists(caller, target)
    }

    fn fingerprint(&self) -> Option<u64> {
        self.fingerprint
    }

    fn is_pure(&self) -> bool {
        self.is_pure
    }

    fn argument_passes(&self) -> usize {
        self.argument_passes
    }

    fn argument_use(&self, caller: &Identity, target: Target<'_>) -> ArgumentUse {
        self.policy.argument_use(caller, target)
    }
}

impl fmt::Debug for BoxPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxPolicy").finish_non_exhaustive()
    }
}

impl Policies {
    pub fn of(policy: impl Policy) -> Self {
        Self([BoxPolicy::new(policy)].into())
    }

    /// Returns these policies followed by `others`.
    pub fn and(&self, others: &Self) -> Self {
        Self(self.0.iter().chain(&*others.0).cloned().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether every policy is [pure](Policy::is_pure).
    pub fn are_pure(&self) -> bool {
        self.0.iter().all(Policy::is_pure)
    }

    /// Returns the work that the scheduler counts for judging `size` bytes for `caller`. Reading
    /// arguments into a condition's values costs about twice what parsing them does.
    pub fn cost(&self, caller: &Identity, size: usize) -> usize {
        let views = 1 + caller.other_views().count();
        let passes = self.0.iter().map(Policy::argument_passes);
        let passes = passes.fold(0, usize::saturating_add);
        passes.saturating_mul(2 * views * size)
    }

    /// Returns whether both lists are known to decide alike.
    pub fn are_the_same_as(&self, others: &Self) -> bool {
        let same = |(one, other): (&BoxPolicy, &BoxPolicy)| {
            Arc::ptr_eq(&one.policy, &other.policy)
                || (one.fingerprint.is_some() && one.fingerprint == other.fingerprint)
        };
        self.0.len() == others.0.len() && self.0.iter().zip(&*others.0).all(same)
    }

    /// Returns whether every policy lists `target` for `caller`.
    pub fn lists(&self, caller: &Identity, target: Target<'_>) -> bool {
        let is_listed_for = |caller: &Identity| {
            self.0
                .iter()
                .all(|boxed| boxed.policy.lists(caller, target))
        };
        tool_list::covers(caller, target)
            && is_listed_for(caller)
            && caller.other_views().all(|view| is_listed_for(&view))
    }

    /// Returns whether a call of which only the names in `stub` are left is certain to be allowed
    /// for `caller`, given that the policies `earlier` allowed it for `earlier_caller`.
    pub fn still_allow(
        &self,
        caller: &Identity,
        stub: &Message,
        earlier: &Self,
        earlier_caller: &Identity,
    ) -> bool {
        if self.is_empty() {
            return true;
        }
        // A stub shortens a long name to `LONGEST_NAME` bytes or up to three fewer. The rules
        // cannot judge a name that may have been shortened.
        if stub
            .name()
            .is_some_and(|name| name.len() + 4 > LONGEST_NAME)
        {
            return false;
        }
        let Ok(actions) = Action::all_of(stub) else {
            return false;
        };
        for action in &actions {
            let target = action.target();
            if !self.lists(caller, target)
                || !self.ask_nothing_new(caller, target, earlier, earlier_caller)
            {
                return false;
            }
            // A token is also judged as each token from which it was made.
            let mut earlier_views = earlier_caller.other_views();
            for view in caller.other_views() {
                let earlier_view = earlier_views.next();
                let earlier_view = earlier_view.as_ref().unwrap_or(earlier_caller);
                if !self.ask_nothing_new(&view, target, earlier, earlier_view) {
                    return false;
                }
            }
        }
        true
    }

    /// Returns whether each policy ignores the arguments of `caller`'s calls of `target`, or checks
    /// them exactly as one of `earlier` did for `earlier_caller`.
    fn ask_nothing_new(
        &self,
        caller: &Identity,
        target: Target<'_>,
        earlier: &Self,
        earlier_caller: &Identity,
    ) -> bool {
        self.0.iter().all(
            |policy| match Policy::argument_use(policy, caller, target) {
                ArgumentUse::Ignored => true,
                ArgumentUse::Unknown => false,
                checked => earlier.0.iter().any(|earlier| {
                    Policy::argument_use(earlier, earlier_caller, target) == checked
                }),
            },
        )
    }

    /// Asks every policy about every action in `message`, and stores the decision that settled
    /// the outcome in `decisive`.
    ///
    /// A token is judged as each token from which it was made, and then as itself. If only approval
    /// is missing, the error is [`Refusal::ApprovalRequired`], and `decisive` names every approver
    /// whom any policy asked for.
    pub async fn judge(
        &self,
        caller: &Identity,
        message: &Message,
        decisive: &mut Option<Decision>,
    ) -> Result<(), Refusal> {
        tool_list::check(caller, message)?;
        if self.is_empty() {
            return Ok(());
        }
        let actions = Action::all_of(message)?;
        let mut others = caller.other_views();
        // One challenge names every scope that the message needs.
        let mut needed: Vec<String> = Vec::new();
        let mut approvers = Vec::new();
        let mut is_last = false;
        while !is_last {
            let other = others.next();
            is_last = other.is_none();
            let view = other.as_ref().unwrap_or(caller);
            for boxed in &*self.0 {
                for action in &actions {
                    let decision = boxed.policy.decide(view, action).await?;
                    let earlier_stands = !needed.is_empty()
                        || (!approvers.is_empty() && decision.needed_scopes().is_empty())
                        || (decision.is_allowed()
                            && decisive.as_ref().is_some_and(Decision::is_only_reported));
                    if !earlier_stands || decision.effect == Effect::Deny {
                        *decisive = Some(decision.clone());
                    }
                    match decision.effect {
                        Effect::Allow => {}
                        Effect::NeedsScopes(scopes) if could_gain(caller, &scopes) => {
                            needed.extend(scopes);
                        }
                        Effect::NeedsApproval(more) if message.tool().is_some() => {
                            approvers.extend(more);
                        }
                        Effect::NeedsScopes(_) | Effect::NeedsApproval(_) | Effect::Deny => {
                            return Err(Refusal::DeniedByPolicy);
                        }
                    }
                }
            }
        }
        if needed.is_empty() {
            return require_approval(approvers, decisive);
        }
        needed.sort();
        needed.dedup();
        Err(step_up(caller, &needed))
    }
}

impl fmt::Debug for Policies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policies").finish_non_exhaustive()
    }
}

/// Refuses a call for which any `approvers` were asked, and names all of them in `decisive`.
fn require_approval(
    mut approvers: Vec<Approvers>,
    decisive: &mut Option<Decision>,
) -> Result<(), Refusal> {
    if approvers.is_empty() {
        return Ok(());
    }
    approvers.sort();
    approvers.dedup();
    decisive.get_or_insert_with(Decision::deny).effect = Effect::NeedsApproval(approvers);
    Err(Refusal::ApprovalRequired(None))
}

/// Returns whether a new login could give `caller` the `scopes` that they lack. If not, a challenge
/// would only send their client through a useless login.
fn could_gain(caller: &Identity, scopes: &[String]) -> bool {
    // An agent that holds a token of ours cannot log in.
    if caller.actor().is_some_and(Actor::holds_own_token) {
        return false;
    }
    matches!(
        caller.principal().credential(),
        Credential::OAuth(_) | Credential::Granted(_)
    ) && !scopes.iter().all(|scope| caller.has_scope(scope))
}

/// [`Policy`] as a trait object.
trait DynPolicy: Send + Sync {
    fn decide<'a>(
        &'a self,
        caller: &'a Identity,
        action: &'a Action<'_>,
    ) -> BoxFuture<'a, Result<Decision, Refusal>>;
    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool;
    fn argument_use(&self, caller: &Identity, target: Target<'_>) -> ArgumentUse;
}

impl<P: Policy> DynPolicy for P {
    fn decide<'a>(
        &'a self,
        caller: &'a Identity,
        action: &'a Action<'_>,
    ) -> BoxFuture<'a, Result<Decision, Refusal>> {
        Box::pin(Policy::decide(self, caller, action))
    }

    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool {
        Policy::lists(self, caller, target)
    }

    fn argument_use(&self, caller: &Identity, target: Target<'_>) -> ArgumentUse {
        Policy::argument_use(self, caller, target)
    }
}
