//! Parses one line of the audit trail, of any kind and from any release.

use std::borrow::Cow;
use std::ops::Deref;

use jiff::Timestamp;
use seatgate::{Actor, Principal, SeatOwner};
use serde::Deserialize;
use serde_json::value::RawValue;

/// One line of the audit trail. docs/audit.md describes its members.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Line<'a> {
    #[serde(borrow)]
    pub time: Text<'a>,
    pub request_id: Text<'a>,
    pub caller: Text<'a>,
    pub source: Text<'a>,
    pub route: Text<'a>,
    pub method: Text<'a>,
    pub tool: Text<'a>,
    pub verdict: Text<'a>,
    pub reason: Text<'a>,
    pub rule: Text<'a>,
    pub subject: Text<'a>,
    pub issuer: Text<'a>,
    pub name: Text<'a>,
    pub client: Text<'a>,
    pub actor: Text<'a>,
    pub actor_id: Text<'a>,
    pub owner: Text<'a>,
    pub prompt: Text<'a>,
    pub cause: Text<'a>,
    pub backup_of: Text<'a>,
    pub event: Text<'a>,
    pub outcome: Text<'a>,
    pub operator: Text<'a>,
    pub approval: Text<'a>,
    pub approver: Text<'a>,
    pub grant: Text<'a>,
    pub seat: Text<'a>,
    pub started: Text<'a>,
    pub token_of: Option<FormerHolder<'a>>,
    pub groups: Option<&'a RawValue>,
    pub scopes: Option<&'a RawValue>,
    pub provider_scopes: Option<&'a RawValue>,
    pub unknown: Option<&'a RawValue>,
    pub arguments: Option<&'a RawValue>,
    pub omitted: Vec<Text<'a>>,
    pub accounts: Vec<(String, String)>,
    pub revision: Option<u64>,
    pub lost: Option<u64>,
}

/// The former holder of an expired or revoked token.
#[derive(Deserialize)]
pub struct FormerHolder<'a> {
    #[serde(borrow)]
    pub user: Text<'a>,
    pub subject: Text<'a>,
    #[serde(default)]
    pub actor: Text<'a>,
}

/// A string member of a line. It dereferences to an empty string if the member is absent or `null`.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Option<Borrowed<'a>>);

/// A wrapper that lets serde borrow the string, which it does not do for a `Cow` inside an
/// `Option`.
#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

impl Text<'_> {
    /// Returns the string, or `None` if the member is absent or `null`.
    pub fn get(&self) -> Option<&str> {
        self.0.as_ref().map(|text| &*text.0)
    }

    /// Whether the line has this member.
    pub fn is_some(&self) -> bool {
        self.0.is_some()
    }
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        self.get().unwrap_or_default()
    }
}

impl Line<'_> {
    /// Returns the caller's name as rules match it.
    pub fn rule_name(&self) -> &str {
        self.name.get().unwrap_or(&self.caller)
    }

    /// Whether the line is about `user`, by id, name or subject, or about a seat that they own or a token
    /// that was theirs.
    pub fn is_about(&self, user: &str) -> bool {
        let is_user = |name: &Text<'_>| name.eq_ignore_ascii_case(user);
        if let Some(holder) = &self.token_of
            && (is_user(&holder.user) || is_user(&holder.subject))
        {
            return true;
        }
        [
            &self.caller,
            &self.name,
            &self.subject,
            &self.seat,
            &self.owner,
        ]
        .into_iter()
        .any(is_user)
    }

    /// Returns the chain of agents that acted, also if their token had expired or was revoked.
    pub fn acting_agent(&self) -> Option<&str> {
        let former = || self.token_of.as_ref()?.actor.get();
        self.actor.get().or_else(former)
    }

    /// Gives `principal` the line's actor, without its list of tools, and its seat's owner.
    pub fn with_actor_and_owner(&self, mut principal: Principal) -> Principal {
        if let Some(chain) = self.actor.get() {
            principal = principal.with_actor(Actor::from_chain(chain));
        }
        if let Some(user) = self.owner.get() {
            principal = principal.with_owner(SeatOwner::new(user, Vec::new()));
        }
        principal
    }

    /// Marks each of `facts`, from a line's `unknown` list, as unknown for `principal`.
    pub fn with_unknown(mut principal: Principal, facts: &[String]) -> Principal {
        let cause = "their token did not tell, as the audit trail has it";
        let fix = "have the provider send the claim";
        for fact in facts {
            principal = match fact.as_str() {
                "groups" => principal.with_unknown_groups(cause, fix),
                "scopes" => principal.with_unknown_scopes(cause, fix),
                "client" => principal.with_unknown_client(cause, fix),
                _ => principal.with_unknown_login(cause, fix),
            };
        }
        principal
    }

    /// Parses a member that is a list of strings. Returns `None` if it was not recorded.
    pub fn list(member: Option<&RawValue>) -> Option<Vec<String>> {
        serde_json::from_str(member?.get()).ok()
    }
}

/// Formats a time as audit lines do, so that it can be compared with theirs as text.
pub fn written(time: Timestamp) -> String {
    format!("{time:.3}")
}
