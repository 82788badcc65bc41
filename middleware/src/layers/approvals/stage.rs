//! The stage that records a call which needs approval, and later lets its repetition through once.

use std::sync::Arc;

use serde_json::json;

use super::call::{arguments_of, without_custom_meta};
use super::record::{Account, Decider, Details, Ledger, Need, Request, digest};
use super::{ApprovalArguments, Approvals};
use crate::base::clock;
use crate::identity::Identity;
use crate::identity::authenticator::Authenticator;
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;
use crate::mcp::waiting_call::WaitingCall;
use crate::policy::Decision;
use crate::stage::{Call, CheckResult, Next, Stage, StageResult};
use crate::store::StoreError;
use crate::store::retry::{REQUEST_PATIENCE, Retry};

/// The most requests that a user and their agents can have, counting those that were denied.
pub(super) const MOST_REQUESTS: usize = 20;
/// The most bytes of parameters that are stored, and shown to an approver.
pub(super) const LARGEST_CALL: usize = 256 << 10;
/// The longest name of a tool that can wait. MCP advises at most 128 characters.
const LONGEST_TOOL: usize = 256;

/// Settles a call for which the policy has asked for approval, and passes any other call on.
#[derive(Clone, Debug)]
pub(crate) struct ApprovalCheck {
    pub approvals: Approvals,
    pub route: Arc<str>,
    pub limits: Limits,
    /// An approval does not count once this has blocked or denied the person who gave it.
    pub authenticator: Option<Arc<Authenticator>>,
    pub phase: Phase,
}

/// A gate checks twice, so that a call which waits uses up no rate limit, and a call which a rate
/// limit or a tool lock refuses uses up no approval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// An approved call passes, and its approval is left as it is.
    Ask,
    /// An approved call passes, and its approval is used.
    Use,
}

/// What a ledger says about a call.
enum Standing {
    Waiting(Request),
    Allowed(Request),
    Denied(Request),
    NoRoom,
}

impl Stage for ApprovalCheck {
    const NAME: &'static str = "approval";

    fn at_once(&self, call: &mut Call) -> Option<CheckResult> {
        if call.awaits_approval {
            None
        } else {
            Some(Ok(None))
        }
    }

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        self.settle(call).await?;
        next.run(call).await
    }
}

impl ApprovalCheck {
    /// Refuses `call`, which awaits approval, unless it has been allowed.
    pub async fn settle(&self, call: &mut Call) -> Result<(), Refusal> {
        let caller = call.identity()?.clone();
        let decision = call.decision.clone().ok_or(Refusal::DeniedByPolicy)?;
        let message = call.message.clone().ok_or(Refusal::DeniedByPolicy)?;
        let approvers = decision.approvers();
        if approvers.is_empty() || approvers.iter().any(|it| it.are_absent_for(&caller)) {
            return Err(Refusal::DeniedByPolicy);
        }
        let name = message.name().unwrap_or_default().to_owned();
        let tool = message.tool().unwrap_or_default().to_owned();
        let size = message.params().unwrap_or_default().len();
        if size > LARGEST_CALL || name.len() > LONGEST_TOOL {
            return Err(refuse(call, "it is too large to approve", too_large()));
        }
        if let Some(text) = without_custom_meta(&message) {
            Box::pin(call.replace_message(text.into_bytes(), &self.limits)).await?;
        }
        let scheduler = self.limits.shared_scheduler();
        // Nested values are read once for each level, so this can cost more than parsing did.
        let shown = scheduler
            .run_for(caller.holder(), 8 * size, move || arguments_of(&message))
            .await;
        let fresh = self.new_request(&caller, &decision, [&name, &tool], &shown)?;

        let key = Ledger::key_of(&caller);
        let request_id = call.request_id.as_ref().and_then(|id| id.to_str().ok());
        let request_id = request_id.map(str::to_owned);
        match self.consult(&key, &fresh).await.map_err(unavailable)? {
            Standing::Allowed(_) if self.phase == Phase::Ask => Ok(()),
            Standing::Allowed(request) => {
                self.finish(&request, request_id).await;
                call.decision = Some(decision.approved(&request.id));
                call.awaits_approval = false;
                Ok(())
            }
            Standing::Waiting(request) => {
                call.decision = Some(decision.because(format!("approval {}", request.id)));
                let waiting = self.publish(key, &request, shown, request_id).await;
                let waiting = Box::new(waiting.map_err(unavailable)?);
                Err(Refusal::ApprovalRequired(Some(waiting)))
            }
            Standing::Denied(request) => {
                let text = "An approver denied this call, so it was not run. Do not repeat it, or \
                            try to get the same effect in another way. Tell your user.";
                let cause = format!("approval {} was denied", request.id);
                Err(refuse(call, &cause, text.to_owned()))
            }
            Standing::NoRoom => Err(refuse(call, "too many calls wait", no_room())),
        }
    }

    /// Returns the request to record if no equal call has one. `name` is the tool as it was called,
    /// and `tool` as the backend runs it.
    fn new_request(
        &self,
        caller: &Identity,
        decision: &Decision,
        [name, tool]: [&str; 2],
        shown: &ApprovalArguments,
    ) -> Result<Request, Refusal> {
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(|error| unavailable(error.into()))?;
        // The approvers and the owner are part of the call, so a change of either voids an approval.
        let terms = (decision.approvers(), caller.owner(), caller.client());
        let terms = serde_json::to_string(&terms).map_err(|_| Refusal::Misconfigured)?;
        let call = digest(&[
            caller.actor_id(),
            &terms,
            &self.route,
            name,
            tool,
            &shown.arguments,
            &shown.other_params,
        ]);
        let needs = decision.approvers().iter().map(|approvers| Need {
            approvers: approvers.clone(),
            allowed_by: None,
        });
        let now = clock::unix();
        Ok(Request {
            id: format!("{:032x}", u128::from_be_bytes(id)),
            call,
            caller: Account::of(caller),
            user_id: caller.user_id().to_owned(),
            source: caller.source_name().to_owned(),
            actor: caller.actor().map(|actor| actor.name().to_owned()),
            owner: caller.owner().cloned(),
            route: self.route.to_string(),
            tool: tool.to_owned(),
            rule: decision.rule().map(str::to_owned),
            needs: needs.collect(),
            is_denied: false,
            requested_at: now,
            expires_at: now + self.approvals.ttl,
        })
    }

    /// Looks the call of `fresh` up in the ledger `key`, and stores what that changes.
    async fn consult(&self, key: &str, fresh: &Request) -> Result<Standing, StoreError> {
        let ledgers = &self.approvals.ledgers;
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            if let Some(mut stored) = ledgers.get(key).await? {
                let (standing, has_changed) = self.update(&mut stored.record, fresh);
                let is_stored = match standing {
                    _ if !has_changed => true,
                    // A use is announced, so that a store which loses it is noticed.
                    Standing::Allowed(_) => ledgers.replace(&stored).await?.log_warning(),
                    _ => ledgers.replace_quietly(&stored).await?,
                };
                if is_stored {
                    return Ok(standing);
                }
            } else {
                let ledger = Ledger {
                    user: fresh.caller.name.clone(),
                    requests: vec![fresh.clone()],
                };
                if ledgers.insert(key, &ledger).await? {
                    return Ok(Standing::Waiting(fresh.clone()));
                }
            }
            retry.pause().await?;
        }
    }

    /// Applies the call of `fresh` to `ledger`. Also returns whether the ledger must be stored.
    fn update(&self, ledger: &mut Ledger, fresh: &Request) -> (Standing, bool) {
        ledger.drop_expired();
        let requests = &mut ledger.requests;
        let Some(index) = requests.iter().position(|it| it.call == fresh.call) else {
            if requests.len() >= MOST_REQUESTS {
                return (Standing::NoRoom, false);
            }
            requests.push(fresh.clone());
            return (Standing::Waiting(fresh.clone()), true);
        };
        let has_changed = self.withdraw_blocked(&mut requests[index]);
        let request = requests[index].clone();
        if request.is_denied {
            (Standing::Denied(request), false)
        } else if !request.is_allowed() {
            (Standing::Waiting(request), has_changed)
        } else if self.phase == Phase::Use {
            (Standing::Allowed(requests.remove(index)), true)
        } else {
            (Standing::Allowed(request), false)
        }
    }

    /// Takes back the approvals of people who have been blocked or denied, and returns whether there
    /// was any.
    fn withdraw_blocked(&self, request: &mut Request) -> bool {
        let mut has_changed = false;
        for need in &mut request.needs {
            if let Some(authenticator) = &self.authenticator
                && let Some(Decider::Person(person)) = &need.allowed_by
                && authenticator.is_blocked_or_denied(&person.name, &person.issuer, &person.subject)
            {
                need.allowed_by = None;
                has_changed = true;
            }
        }
        has_changed
    }

    /// Stores the details of `request` unless they are stored, and returns what to tell the caller.
    /// Of all equal calls, the one that stores them announces the request.
    async fn publish(
        &self,
        ledger: String,
        request: &Request,
        shown: ApprovalArguments,
        request_id: Option<String>,
    ) -> Result<WaitingCall, StoreError> {
        let approvals = &self.approvals;
        let approval = request.describe(approvals.page.as_deref());
        let details = Details {
            user: request.caller.name.clone(),
            ledger,
            arguments: shown.arguments,
            other_params: shown.other_params,
            expires_at: request.expires_at,
        };
        if approvals.details.insert(&request.id, &details).await? {
            let more = json!({"request_id": request_id});
            approvals.record("approval-request", &approval, more);
            if let Some(listener) = &approvals.listener {
                listener(&approval);
            }
        }
        let expires_at = jiff::Timestamp::try_from(approval.expires_at).unwrap_or_default();
        Ok(WaitingCall {
            id: approval.id,
            url: approval.url,
            approvers: approval.approvers,
            expires_at: expires_at.to_string(),
        })
    }

    /// Records the use of `request`, and deletes its arguments.
    async fn finish(&self, request: &Request, request_id: Option<String>) {
        let approvals = &self.approvals;
        let more = json!({"request_id": request_id});
        approvals.record("approval-use", &request.describe(None), more);
        if let Err(error) = approvals.details.revoke([&request.id]).await {
            tracing::warn!(%error, "the arguments of an approved call are kept until they expire");
        }
    }
}

/// Notes `cause` for the audit trail, and returns the refusal that tells the caller `text`.
fn refuse(call: &mut Call, cause: &str, text: String) -> Refusal {
    let mut denial = Decision::deny().because(cause.to_owned());
    if let Some(rule) = call.decision.as_ref().and_then(Decision::rule) {
        denial = denial.by(rule);
    }
    call.decision = Some(denial);
    Refusal::Denied(text.into())
}

fn too_large() -> String {
    format!(
        "This call needs a person's approval, and is too large to show to one, so it was not run. \
         Keep its arguments under {} KiB, and the tool's name under {LONGEST_TOOL} bytes.",
        LARGEST_CALL >> 10
    )
}

fn no_room() -> String {
    format!(
        "This call needs a person's approval, and you already have {MOST_REQUESTS} calls that wait \
         or were denied. It was not run. Try again once one of them has run or expired."
    )
}

fn unavailable(error: StoreError) -> Refusal {
    let fix = "run `seatgate doctor`";
    tracing::error!(%error, fix, "a call that needs approval is refused");
    Refusal::StoreUnavailable
}
