//! The [`Policy`] trait, which decides what a caller may do, and its [`Decision`].

pub(crate) mod action;
pub(crate) mod approvers;
pub(crate) mod filter;
pub(crate) mod policies;
#[cfg(feature = "rules")]
pub(crate) mod rules;
pub(crate) mod started_by;
mod tool_list;
pub(crate) mod tool_lock;

use std::borrow::Cow;
use std::sync::Arc;

use self::action::{Action, Target};
use self::approvers::Approvers;
use crate::identity::Identity;
use crate::mcp::refusal::Refusal;

/// Decides what a caller may do. `Rules` is one; mount any with
/// [`PolicyLayer`](crate::PolicyLayer).
///
/// A policy is not asked about the handshake, discovery, pings, list calls, notifications or a
/// client's responses.
///
/// ```
/// use seatgate::{Action, Decision, Identity, Policy, PolicyLayer, Refusal, Target};
///
/// struct ReadOnly;
///
/// impl Policy for ReadOnly {
///     async fn decide(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
///         Ok(if self.lists(caller, action.target()) { Decision::allow() } else { Decision::deny() })
///     }
///
///     fn lists(&self, _: &Identity, target: Target<'_>) -> bool {
///         matches!(target, Target::Tool(name) if name.starts_with("get_"))
///     }
/// }
///
/// let layer = PolicyLayer::new(ReadOnly);
/// ```
pub trait Policy: Send + Sync + 'static {
    /// Decides whether `caller` may do `action`.
    ///
    /// # Errors
    ///
    /// An error denies the action, and the caller gets that refusal.
    fn decide(
        &self,
        caller: &Identity,
        action: &Action<'_>,
    ) -> impl Future<Output = Result<Decision, Refusal>> + Send;

    /// Returns whether `caller` sees `target` in lists. It should be true if some call of it could
    /// be allowed.
    fn lists(&self, caller: &Identity, target: Target<'_>) -> bool;

    /// Returns a number that two policies share only if they decide alike. When a gate [hands
    /// over](crate::Gate::hand_over) to one whose policy has another number, or none, its open
    /// streams are judged again.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// Returns whether [`decide`](Self::decide) only computes, and never waits for I/O or a timer.
    /// A pure policy judges long messages on a blocking thread, where it cannot delay other callers'
    /// requests. The default is `false`, and such a policy always runs in the request's task.
    fn is_pure(&self) -> bool {
        false
    }

    /// Returns how many times [`decide`](Self::decide) may read through a call's arguments. A message
    /// counts as long for a pure policy once that makes 16 KiB, and never below 4 KiB. The default
    /// is 4.
    fn argument_passes(&self) -> usize {
        4
    }

    /// Returns how the verdict on `caller`'s calls of `target` depends on their arguments.
    ///
    /// The arguments of a running call of over 4 KiB are not kept. When the policy changes, such a
    /// call goes on only if its arguments do not matter to the new policy, or are checked exactly
    /// as they were.
    fn argument_use(&self, _caller: &Identity, _target: Target<'_>) -> ArgumentUse {
        ArgumentUse::Unknown
    }
}

/// How a policy's verdict on a call depends on the call's arguments. See [`Policy::argument_use`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgumentUse {
    /// The arguments do not matter, so [`Policy::lists`] gives the whole verdict.
    Ignored,
    /// The arguments are checked. Two policies give the same number only if they allow the same
    /// arguments.
    Checked(u64),
    /// The policy does not say.
    Unknown,
}

/// A [`Policy`]'s verdict on one action. Comparing two decisions ignores their
/// [`cause`](Self::cause).
#[derive(Clone, Debug)]
#[must_use]
pub struct Decision {
    pub(super) effect: Effect,
    pub(super) rule: Option<Arc<str>>,
    cause: Option<Cow<'static, str>>,
    /// The reason of the refusal that the call would have got, if it is only reported.
    reported_reason: Option<&'static str>,
}

impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        (&self.effect, &self.rule) == (&other.effect, &other.rule)
    }
}

impl Eq for Decision {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Effect {
    Allow,
    Deny,
    NeedsScopes(Vec<String>),
    /// Each entry must be satisfied. There is at least one.
    NeedsApproval(Vec<Approvers>),
}

impl Decision {
    /// Creates a decision that allows the action.
    pub fn allow() -> Self {
        Self::new(Effect::Allow)
    }

    /// Creates a decision that denies the action.
    pub fn deny() -> Self {
        Self::new(Effect::Deny)
    }

    /// Creates a decision that the action needs a token with `scopes`. A caller with an OAuth token
    /// is challenged to get one. Any other caller cannot get one, and is denied.
    pub fn needs_scopes(scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let scopes = scopes.into_iter().map(Into::into).collect();
        Self::new(Effect::NeedsScopes(scopes))
    }

    /// Creates a decision that a tool call runs only after one of `approvers` has allowed it. The
    /// call is refused unless the gate or layer has [`Approvals`](crate::Approvals). An action that
    /// is no tool call is denied.
    pub fn needs_approval(approvers: Approvers) -> Self {
        Self::new(Effect::NeedsApproval(vec![approvers]))
    }

    /// Turns a need for approval into an allowance, once the approval `id` has been used.
    pub(crate) fn approved(self, id: &str) -> Self {
        Self {
            effect: Effect::Allow,
            ..self.because(format!("approval {id}"))
        }
    }

    fn new(effect: Effect) -> Self {
        Self {
            effect,
            rule: None,
            cause: None,
            reported_reason: None,
        }
    }

    /// Names the rule that decided, for the audit trail.
    pub fn by(self, rule: impl Into<Arc<str>>) -> Self {
        Self {
            rule: Some(rule.into()),
            ..self
        }
    }

    /// Sets the reason for the decision, which goes into the audit trail. The caller is not told.
    pub fn because(self, cause: impl Into<Cow<'static, str>>) -> Self {
        Self {
            cause: Some(cause.into()),
            ..self
        }
    }

    /// Turns a denial, or a need for approval, into an allowance that the audit trail marks
    /// `report`, with the same rule and cause.
    pub fn only_reported(self) -> Self {
        let reported_reason = match self.effect {
            Effect::Allow => self.reported_reason,
            Effect::NeedsApproval(_) => Some(Refusal::ApprovalRequired(None).reason()),
            Effect::Deny | Effect::NeedsScopes(_) => Some(Refusal::DeniedByPolicy.reason()),
        };
        Self {
            reported_reason,
            effect: Effect::Allow,
            ..self
        }
    }

    /// Returns whether this is a denial that [`only_reported`](Self::only_reported) has turned into
    /// an allowance.
    pub fn is_only_reported(&self) -> bool {
        self.reported_reason.is_some()
    }

    /// Returns the [reason](Refusal::reason) with which the action would have been refused, if the
    /// decision is only reported.
    pub fn reported_reason(&self) -> Option<&'static str> {
        self.reported_reason
    }

    /// Returns who has to allow the action: one person for each entry. The list is empty unless the
    /// action [needs approval](Self::needs_approval).
    pub fn approvers(&self) -> &[Approvers] {
        if let Effect::NeedsApproval(approvers) = &self.effect {
            approvers
        } else {
            &[]
        }
    }

    /// Returns the reason for the decision, if the policy gave one. `Rules` never quotes an
    /// argument in it.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    /// Returns the scopes with which the action would be allowed. The list is empty unless the
    /// decision was made by [`needs_scopes`](Self::needs_scopes).
    pub fn needed_scopes(&self) -> &[String] {
        if let Effect::NeedsScopes(scopes) = &self.effect {
            scopes
        } else {
            &[]
        }
    }

    /// Returns the name of the rule that decided, if the policy named one.
    pub fn rule(&self) -> Option<&str> {
        self.rule.as_deref()
    }

    /// Returns whether the action is allowed.
    pub fn is_allowed(&self) -> bool {
        self.effect == Effect::Allow
    }
}
