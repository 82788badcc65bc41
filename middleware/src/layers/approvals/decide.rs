//! Lists the calls that wait, and takes the decisions of people and of the operator.

use serde_json::json;

use super::record::{Account, Decider, Request};
use super::{Approval, ApprovalArguments, Approvals};
use crate::identity::Identity;
use crate::store::retry::{REQUEST_PATIENCE, Retry};
use crate::store::{StoreError, Written};

/// The result of allowing or denying a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ApprovalOutcome {
    /// The decision is stored. An allowed call still waits if [`Approval::approvers`] is not empty.
    Decided(Approval),
    /// The same decision was already in force.
    Unchanged(Approval),
    /// The call was denied earlier, and so cannot be allowed.
    DeniedEarlier(Approval),
    /// The person is none of this call's approvers.
    NotAnApprover,
    /// There is no such request. It may have expired, or have been used.
    Unknown,
}

impl Approvals {
    /// Lists the calls that wait, newest first.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn list(&self) -> Result<Vec<Approval>, StoreError> {
        let waiting = self.waiting().await?;
        let page = self.page.as_deref();
        Ok(waiting.iter().map(|it| it.describe(page)).collect())
    }

    /// Lists the waiting calls that `person` may decide, and those that are made for them, newest
    /// first. Each comes with whether they may decide it.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn list_for(&self, person: &Identity) -> Result<Vec<(Approval, bool)>, StoreError> {
        let mut listed = Vec::new();
        for request in self.waiting().await? {
            let may_decide = request
                .open_needs()
                .any(|need| request.accepts(&need.approvers, person));
            if may_decide || request.is_for(person) {
                listed.push((request.describe(self.page.as_deref()), may_decide));
            }
        }
        Ok(listed)
    }

    /// Returns what the call `id` would pass to its tool, or `None` if there is no such request.
    /// Show all of it before anyone decides, and only to those for whom the call is listed.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn arguments(&self, id: &str) -> Result<Option<ApprovalArguments>, StoreError> {
        let details = self.details.get(id).await?;
        Ok(details.map(|details| ApprovalArguments {
            arguments: details.record.arguments,
            other_params: details.record.other_params,
        }))
    }

    /// Allows or denies the call `id` as `person`, if they are one of its approvers. A denial is
    /// final, and also takes back an approval that has not been used.
    ///
    /// `person` must come from something that an agent cannot hold, such as a browser's session.
    /// Never take it from a bearer token.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn decide(
        &self,
        id: &str,
        person: &Identity,
        allows: bool,
    ) -> Result<ApprovalOutcome, StoreError> {
        let outcome = self.store_decision(id, Some(person), allows).await?;
        let outcome = outcome.log_warning();
        if let ApprovalOutcome::Decided(approval) = &outcome {
            let more = json!({
                "verdict": if allows { "allow" } else { "deny" },
                "approver": person.name(),
                "approver_subject": person.subject(),
            });
            self.record("approval-decision", approval, more);
        }
        Ok(outcome)
    }

    /// Allows or denies the call `id` in place of all its approvers. It writes no audit line, since
    /// only the code that calls it knows who the operator is.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn decide_as_operator(
        &self,
        id: &str,
        allows: bool,
    ) -> Result<Written<ApprovalOutcome>, StoreError> {
        self.store_decision(id, None, allows).await
    }

    async fn waiting(&self) -> Result<Vec<Request>, StoreError> {
        let mut waiting = Vec::new();
        for mut ledger in self.ledgers.list().await?.into_values() {
            ledger.drop_expired();
            waiting.extend(ledger.requests.into_iter().filter(Request::is_waiting));
        }
        waiting.sort_by_key(|request| request.requested_at);
        waiting.reverse();
        Ok(waiting)
    }

    /// Stores the decision of `person`, or of the operator.
    async fn store_decision(
        &self,
        id: &str,
        person: Option<&Identity>,
        allows: bool,
    ) -> Result<Written<ApprovalOutcome>, StoreError> {
        let unwritten = |value| Written {
            value,
            unconfirmed: None,
        };
        let Some(details) = self.details.get(id).await? else {
            return Ok(unwritten(ApprovalOutcome::Unknown));
        };
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let Some(mut ledger) = self.ledgers.get(&details.record.ledger).await? else {
                return Ok(unwritten(ApprovalOutcome::Unknown));
            };
            ledger.record.drop_expired();
            let outcome = match ledger.record.requests.iter_mut().find(|it| it.id == id) {
                Some(request) => self.apply(request, person, allows),
                None => ApprovalOutcome::Unknown,
            };
            if !matches!(outcome, ApprovalOutcome::Decided(_)) {
                return Ok(unwritten(outcome));
            }
            let written = self.ledgers.replace(&ledger).await?;
            if written.value {
                return Ok(written.map(|_| outcome));
            }
            retry.pause().await?;
        }
    }

    fn apply(
        &self,
        request: &mut Request,
        person: Option<&Identity>,
        allows: bool,
    ) -> ApprovalOutcome {
        let mut theirs = Vec::new();
        for (index, need) in request.needs.iter().enumerate() {
            if person.is_none_or(|person| request.accepts(&need.approvers, person)) {
                theirs.push(index);
            }
        }
        if theirs.is_empty() {
            return ApprovalOutcome::NotAnApprover;
        }
        let page = self.page.as_deref();
        if request.is_denied && allows {
            return ApprovalOutcome::DeniedEarlier(request.describe(page));
        }
        theirs.retain(|&index| request.needs[index].allowed_by.is_none());
        if request.is_denied || (allows && theirs.is_empty()) {
            return ApprovalOutcome::Unchanged(request.describe(page));
        }
        if allows {
            let decider = person.map_or(Decider::Operator, |it| Decider::Person(Account::of(it)));
            for index in theirs {
                request.needs[index].allowed_by = Some(decider.clone());
            }
        } else {
            request.is_denied = true;
        }
        ApprovalOutcome::Decided(request.describe(page))
    }
}
