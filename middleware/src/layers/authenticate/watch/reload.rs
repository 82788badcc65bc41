//! Holds a request to the newest rules, if its gate was replaced while the request's body was
//! arriving.

use std::sync::Arc;

use super::RouteAuth;
use crate::layers::authorize;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, CheckResult, Next, Stage, StageResult};

/// Without this stage, a caller could start a request, wait for a reload that denies it, and only
/// then send the body. The old gate would pass it to the service.
pub(crate) struct ReloadCheck(pub Arc<RouteAuth>);

impl Stage for ReloadCheck {
    const NAME: &'static str = "reload";

    fn at_once(&self, _: &mut Call) -> Option<CheckResult> {
        if self.0.is_retired() {
            None
        } else {
            Some(Ok(None))
        }
    }

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let current = self.0.current().ok_or(Refusal::NotFound)?;
        if !current.policies.are_the_same_as(&self.0.policies) {
            call.decision = None;
            call.awaits_approval = false;
            authorize::judge(call, &current.policies, &current.limits).await?;
        }
        next.run(call).await
    }
}
