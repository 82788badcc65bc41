//! The stage that asks a policy about requests, and has replies filtered by it.

use http::header::ACCEPT_ENCODING;

use crate::base::work;
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;
use crate::policy::Policy;
use crate::policy::filter::Filter;
use crate::policy::policies::Policies;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Refuses what a [`Policy`] does not allow, and takes what it does not list out of replies: tools, prompts,
/// resources, their contents and news of them. It needs a credential layer outside it.
#[derive(Clone, Debug)]
pub struct PolicyLayer {
    policies: Policies,
    limits: Limits,
}

impl PolicyLayer {
    /// Enforces `policy`.
    pub fn new(policy: impl Policy) -> Self {
        Self::of(Policies::of(policy))
    }

    pub(crate) fn of(policies: Policies) -> Self {
        Self {
            policies,
            limits: Limits::default(),
        }
    }

    /// Counts the replies that it holds against the budget of `limits`.
    pub(crate) fn within(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }
}

stage_layer!(PolicyLayer);

impl Stage for PolicyLayer {
    const NAME: &'static str = "authorize";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.ensure_inspected(&self.limits).await?;
        let caller = call.identity()?.clone();
        let holder = caller.holder();
        if let Some(message) = &call.message {
            // Each condition may read all of it.
            work::turn(
                holder,
                if message.as_bytes().len() < work::SHORT {
                    0
                } else {
                    usize::MAX
                },
            )
            .await;
            self.policies
                .judge(&caller, message, &mut call.decision)
                .await?;
        }
        if !call
            .resumes
            .iter()
            .all(|earlier| earlier.is_allowed(|target| self.policies.lists(&caller, target)))
        {
            return Err(Refusal::DeniedByPolicy);
        }
        let policies = self.policies.clone();
        let Some(filter) =
            Filter::for_reply_to(&call.request, call.message.as_ref(), move |target| {
                policies.lists(&caller, target)
            })
        else {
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
