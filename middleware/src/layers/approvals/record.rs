//! The stored form of approvals.
//!
//! One [`Ledger`] holds all requests of one user. So a single compare-and-set keeps their number
//! bounded, lets equal calls share a request, and uses an approval once. The arguments are large,
//! and are kept apart in [`Details`].

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Approval;
use crate::base::clock;
use crate::base::digest::sha256;
use crate::identity::Identity;
use crate::identity::owner::SeatOwner;
use crate::identity::unknown::ClaimKind;
use crate::policy::approvers::{Approvers, Who};
use crate::store::Record;

/// The requests of one user and of their agents.
#[derive(Deserialize, Serialize)]
pub(super) struct Ledger {
    pub user: String,
    pub requests: Vec<Request>,
}

/// One call that waits, or was allowed or denied. A request that is used is removed.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    pub id: String,
    /// The digest of everything that a repeated call must share with this one.
    pub call: String,
    pub caller: Account,
    pub user_id: String,
    pub source: String,
    pub actor: Option<String>,
    pub owner: Option<SeatOwner>,
    pub route: String,
    pub tool: String,
    pub rule: Option<String>,
    pub needs: Vec<Need>,
    pub is_denied: bool,
    /// In Unix seconds, as `expires_at` is.
    pub requested_at: u64,
    pub expires_at: u64,
}

/// One of the approvals that a call needs.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Need {
    pub approvers: Approvers,
    pub allowed_by: Option<Decider>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Decider {
    Operator,
    Person(Account),
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Account {
    pub name: String,
    pub issuer: String,
    pub subject: String,
}

/// What an approver reads about a request. Its key is the request's id.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Details {
    pub user: String,
    /// The key of the ledger that has the request.
    pub ledger: String,
    pub arguments: String,
    pub other_params: String,
    pub expires_at: u64,
}

impl Record for Ledger {
    const KIND: &'static str = "approval-list";
    const SEALED: bool = true;

    fn expires_at(&self) -> Option<SystemTime> {
        let last = self.requests.iter().map(|request| request.expires_at).max();
        Some(time(last.unwrap_or_default()))
    }

    fn owner(&self) -> Option<String> {
        Some(self.user.clone())
    }
}

impl Record for Details {
    const KIND: &'static str = "approval-request";
    const SEALED: bool = true;

    fn expires_at(&self) -> Option<SystemTime> {
        Some(time(self.expires_at))
    }

    fn owner(&self) -> Option<String> {
        Some(self.user.clone())
    }
}

impl Ledger {
    /// Returns the key of `caller`'s ledger, which their agents share.
    pub fn key_of(caller: &Identity) -> String {
        digest(&[caller.issuer(), caller.subject()])
    }

    pub fn drop_expired(&mut self) {
        let now = clock::unix();
        self.requests.retain(|request| request.expires_at > now);
    }
}

impl Request {
    /// Returns whether the call may run.
    pub fn is_allowed(&self) -> bool {
        !self.is_denied && self.open_needs().next().is_none()
    }

    pub fn is_waiting(&self) -> bool {
        !self.is_denied && !self.is_allowed()
    }

    pub fn open_needs(&self) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(|need| need.allowed_by.is_none())
    }

    /// Returns whether `person` is the one for whom the call is made.
    pub fn is_for(&self, person: &Identity) -> bool {
        match &self.owner {
            Some(owner) => owner.is(person),
            // With `shared_names`, one person has accounts at several issuers.
            None => {
                self.caller.is(person)
                    || (person.issuer() != self.caller.issuer && person.name() == self.caller.name)
            }
        }
    }

    /// Returns whether `person` counts as one of `approvers` for this call. No agent or seat does.
    pub fn accepts(&self, approvers: &Approvers, person: &Identity) -> bool {
        if person.actor().is_some() || person.plane().is_some() || person.is_anonymous() {
            return false;
        }
        let Who::Named { users, groups } = &approvers.0 else {
            return self.is_for(person);
        };
        // Someone whose name is not known could be an owner who is known only by name.
        let is_nameless = person.principal().unknown(ClaimKind::Login).is_some();
        let may_be_owner =
            |owner: &SeatOwner| owner.may_be(person) || (is_nameless && owner.accounts.is_empty());
        let may_be_involved = self.caller.is(person)
            || person.may_be_named(&self.caller.name)
            || self.owner.as_ref().is_some_and(may_be_owner);
        let is_listed = |own: &str, names: &[String]| {
            let principal = person.principal();
            names.iter().any(|name| principal.same_name(own, name))
        };
        let is_member = person.groups().iter().any(|own| is_listed(own, groups));
        !may_be_involved && (is_listed(person.name(), users) || is_member)
    }

    /// Returns the request as the public API shows it. `page` is where people decide.
    pub fn describe(&self, page: Option<&str>) -> Approval {
        let owner = self.owner.as_ref().map(|owner| owner.user.clone());
        let person = owner.as_ref().unwrap_or(&self.caller.name);
        let mut approvers = Vec::new();
        for need in self.open_needs() {
            approvers.push(words_for(&need.approvers, person));
        }
        Approval {
            id: self.id.clone(),
            user: self.user_id.clone(),
            source: self.source.clone(),
            subject: self.caller.subject.clone(),
            actor: self.actor.clone(),
            owner,
            route: self.route.clone(),
            tool: self.tool.clone(),
            rule: self.rule.clone(),
            approvers: approvers.join(", and also "),
            url: page.map(|page| format!("{page}?approval={}", self.id)),
            requested_at: time(self.requested_at),
            expires_at: time(self.expires_at),
        }
    }
}

impl Account {
    pub fn of(identity: &Identity) -> Self {
        Self {
            name: identity.name().to_owned(),
            issuer: identity.issuer().to_owned(),
            subject: identity.subject().to_owned(),
        }
    }

    fn is(&self, identity: &Identity) -> bool {
        self.issuer == identity.issuer() && self.subject == identity.subject()
    }
}

/// Names those of `approvers` who may decide about a call that is made for `person`.
fn words_for(approvers: &Approvers, person: &str) -> String {
    let Who::Named { users, groups } = &approvers.0 else {
        return person.to_owned();
    };
    let mut users = users.clone();
    users.retain(|user| !unicase::eq(user.as_str(), person));
    if users.is_empty() && groups.is_empty() {
        return "the operator".to_owned();
    }
    let groups = groups.clone();
    Approvers(Who::Named { users, groups }).to_string()
}

/// Returns a digest of `parts` in hex. No two lists have the same encoding.
pub(super) fn digest(parts: &[&str]) -> String {
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend((part.len() as u64).to_be_bytes());
        bytes.extend(part.as_bytes());
    }
    // A caller chooses both calls of a collision, so half of the digest would be too short.
    sha256(bytes).map(|byte| format!("{byte:02x}")).concat()
}

fn time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}
