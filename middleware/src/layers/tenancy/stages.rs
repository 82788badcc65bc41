//! The three parts of the tenancy layer, which resolve the tool's name, judge the tool, and confine
//! its arguments to the caller.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use http::HeaderValue;

use super::arguments::Arguments;
use super::knowledge_base;
use super::memory_core::{self, ToolRule, tool_run_for};
use crate::identity::Identity;
use crate::identity::names::Profile;
use crate::mcp::SESSION_ID;
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;
use crate::policy::action::{Action, Target};
use crate::policy::{ArgumentUse, Decision, Policy};
use crate::stage::{Call, CheckResult, Next, Stage, StageResult};

/// The stage that records in the message which tool the backend will run. Memory Core accepts
/// several names for one tool.
pub(super) struct Resolve(pub Limits);

impl Stage for Resolve {
    const NAME: &'static str = "tool";

    fn at_once(&self, call: &mut Call) -> Option<CheckResult> {
        call.message.as_mut()?.resolve_tool(tool_run_for);
        Some(Ok(None))
    }

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.inspect(&self.0).await?;
        self.at_once(call);
        next.run(call).await
    }
}

/// The policy that applies the profile's verdict on each tool, except for tools that the operator
/// trusts.
#[derive(Clone)]
pub(super) struct Tools {
    pub profile: Profile,
    pub trusted: BTreeSet<String>,
}

impl Tools {
    /// Returns the verdict on the tool that `name` runs, or `None` if the operator trusts it.
    fn verdict(&self, name: &str) -> Option<ToolRule> {
        let tool = tool_run_for(name);
        if self.trusted.contains(tool) {
            return None;
        }
        let table: &[_] = if self.profile.is_knowledge_base() {
            &knowledge_base::TOOLS
        } else {
            &memory_core::TOOLS
        };
        Some(memory_core::verdict(table, tool))
    }

    /// Returns what `target` does to other tenants, if it must be refused whatever its arguments.
    fn harm(&self, target: Target<'_>) -> Option<&'static str> {
        let Target::Tool(name) = target else {
            return None;
        };
        match self.verdict(name)? {
            ToolRule::Refuse(harm) => Some(harm),
            ToolRule::Pass(_) | ToolRule::Confine(..) => None,
        }
    }
}

impl Policy for Tools {
    async fn decide(&self, _: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        let Some(harm) = self.harm(action.target()) else {
            return Ok(Decision::allow());
        };
        Err(Refusal::CrossesTenants(
            format!("this tool {harm}. Use one that `tools/list` shows").into(),
        ))
    }

    fn lists(&self, _: &Identity, target: Target<'_>) -> bool {
        self.harm(target).is_none()
    }

    fn argument_use(&self, _: &Identity, _: Target<'_>) -> ArgumentUse {
        ArgumentUse::Ignored
    }

    fn is_pure(&self) -> bool {
        true
    }

    fn argument_passes(&self) -> usize {
        0
    }

    fn fingerprint(&self) -> Option<u64> {
        let settings = (self.profile.is_knowledge_base(), &self.trusted);
        Some(BuildHasherDefault::<DefaultHasher>::default().hash_one(settings))
    }
}

/// Refuses arguments that the profile does not know, and checks and completes those that it does.
pub(super) struct Confine {
    pub tools: Tools,
    pub limits: Limits,
}

impl Stage for Confine {
    const NAME: &'static str = "tenants";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let Some(message) = call.message.clone() else {
            return next.run(call).await;
        };
        let (known, confine) = match message.tool().and_then(|tool| self.tools.verdict(tool)) {
            Some(ToolRule::Pass(known)) => (known, None),
            Some(ToolRule::Confine(known, confine)) => (known, Some(confine)),
            // The policy stage refuses a whole tool, so that lists and calls agree.
            Some(ToolRule::Refuse(_)) | None => return next.run(call).await,
        };
        let caller = call.identity()?.clone();
        if !self.tools.profile.has_named(&caller) {
            tracing::error!(
                "TenancyLayer has a profile that the credential layer lacks: give both the same"
            );
            return Err(Refusal::Misconfigured);
        }
        let session = call.request.headers().get(SESSION_ID).cloned();
        let holder = caller.holder();
        let size = message.as_bytes().len();
        let edit = move || {
            let session = session.as_ref().map_or(&[][..], HeaderValue::as_bytes);
            let mut arguments = Arguments::new(&message, caller.user_id(), session);
            arguments.only(known)?;
            if let Some(confine) = confine {
                confine(&mut arguments)?;
            }
            Ok::<_, Refusal>(arguments.finish())
        };
        let scheduler = self.limits.shared_scheduler();
        if let Some(bytes) = scheduler.run_for(holder, size, edit).await? {
            let message = call.replace_message(bytes, &self.limits).await?;
            message.resolve_tool(tool_run_for);
        }
        next.run(call).await
    }
}
