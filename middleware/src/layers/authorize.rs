//! The layer that asks a policy about each request, and filters the lists in replies by it.

use http::header::ACCEPT_ENCODING;
use tokio::runtime::Handle;

use super::approvals::{ApprovalCheck, Approvals, Phase};
use crate::base::scheduler::{LONG, SHORT};
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;
use crate::policy::Policy;
use crate::policy::filter::Filter;
use crate::policy::policies::Policies;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Refuses what a [`Policy`] does not allow, and removes from replies what it does not list: tools,
/// prompts, resources, their contents and notifications about them. See [`Policy`] for an example.
///
/// It needs a credential layer outside it. A [`SessionLayer`](crate::SessionLayer) must be outside
/// it too, since that layer finds out which earlier call a resumed stream or a task belongs to.
#[derive(Clone, Debug)]
pub struct PolicyLayer {
    policies: Policies,
    limits: Limits,
    approvals: Option<ApprovalCheck>,
}

impl PolicyLayer {
    /// Creates a layer that enforces `policy`.
    pub fn new(policy: impl Policy) -> Self {
        Self::of(Policies::of(policy), Limits::default())
    }

    /// Sets the memory budget for the replies that the layer holds in order to filter them, the
    /// scheduler for long messages, and the limits for reading the body if no layer further out has
    /// read it.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        if let Some(check) = &mut self.approvals {
            check.limits = limits.clone();
        }
        self.limits = limits;
        self
    }

    /// Lets calls wait in `approvals` when the policy asks for that. `route` is the endpoint's path,
    /// and an approval holds for no other. Without this, such calls are refused.
    #[must_use]
    pub fn approvals(mut self, route: &str, approvals: Approvals) -> Self {
        self.approvals = Some(ApprovalCheck {
            approvals,
            route: route.into(),
            limits: self.limits.clone(),
            authenticator: None,
            phase: Phase::Use,
        });
        self
    }

    pub(crate) fn of(policies: Policies, limits: Limits) -> Self {
        Self {
            policies,
            limits,
            approvals: None,
        }
    }
}

stage_layer!(PolicyLayer, Policy);

impl Stage for PolicyLayer {
    const NAME: &'static str = "authorize";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.ensure_inspected(&self.limits).await?;
        judge(call, &self.policies, &self.limits).await?;
        if call.awaits_approval
            && let Some(check) = &self.approvals
        {
            Box::pin(check.settle(call)).await?;
        }

        let caller = call.identity()?.clone();
        let holder = caller.holder();
        let policies = self.policies.clone();
        let filter = Filter::for_reply_to(&call.request, call.message.as_ref(), move |target| {
            policies.lists(&caller, target)
        });
        let Some(filter) = filter else {
            return next.run(call).await;
        };
        call.request.headers_mut().remove(ACCEPT_ENCODING);
        let response = next.run(call).await?;
        if filter.spares(&response) {
            return Ok(response);
        }
        Box::pin(filter.apply(response, self.limits.reserve_reply(holder))).await
    }
}

/// Refuses the call unless `policies` allow its message, and every earlier call whose stream or
/// task it resumes. The decision is noted in the call, as is a need for approval.
pub(crate) async fn judge(
    call: &mut Call,
    policies: &Policies,
    limits: &Limits,
) -> Result<(), Refusal> {
    let caller = call.identity()?.clone();
    let cost = match &call.message {
        Some(message) if message.as_bytes().len() >= SHORT && policies.are_pure() => {
            policies.cost(&caller, message.as_bytes().len())
        }
        _ => 0,
    };
    if (SHORT..LONG).contains(&cost) {
        Box::pin(limits.shared_scheduler().turn(caller.holder(), cost)).await;
    }
    let verdict = match &call.message {
        Some(message) if cost >= LONG => {
            let holder = caller.holder();
            let caller = caller.clone();
            let message = message.clone();
            let policies = policies.clone();
            let mut decision = call.decision.clone();
            let judge = move || {
                let judging = policies.judge(&caller, &message, &mut decision);
                (Handle::current().block_on(judging), decision)
            };
            let (verdict, decision) =
                Box::pin(limits.shared_scheduler().offload(holder, judge)).await;
            call.decision = decision;
            verdict
        }
        Some(message) => policies.judge(&caller, message, &mut call.decision).await,
        None => Ok(()),
    };
    match verdict {
        Err(Refusal::ApprovalRequired(_)) => call.awaits_approval = true,
        verdict => verdict?,
    }
    for earlier in &call.resumes {
        if !earlier.is_allowed(|target| policies.lists(&caller, target)) {
            return Err(Refusal::DeniedByPolicy);
        }
    }
    Ok(())
}
