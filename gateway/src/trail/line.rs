//! One line of the trail, of any kind and from any release.

use seatgate::Principal;
use std::borrow::Cow;
use std::ops::Deref;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;

/// docs/audit.md describes the members.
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
    pub prompt: Text<'a>,
    pub cause: Text<'a>,
    pub backup_of: Text<'a>,
    pub event: Text<'a>,
    pub outcome: Text<'a>,
    pub operator: Text<'a>,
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

#[derive(Deserialize)]
pub struct FormerHolder<'a> {
    #[serde(borrow)]
    pub user: Text<'a>,
    pub subject: Text<'a>,
}

/// A string that is empty where it is absent or `null`.
#[derive(Default, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] Option<Borrowed<'a>>);

/// serde borrows only a `Cow` that is a field of its own.
#[derive(Deserialize)]
struct Borrowed<'a>(#[serde(borrow)] Cow<'a, str>);

impl Text<'_> {
    pub fn get(&self) -> Option<&str> {
        self.0.as_ref().map(|text| &*text.0)
    }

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
    /// The caller's name as rules match it.
    pub fn rule_name(&self) -> &str {
        self.name.get().unwrap_or(&self.caller)
    }

    /// Whether it is about `user`, by id, name or subject, or about a token that was theirs.
    pub fn is_about(&self, user: &str) -> bool {
        let former = self
            .token_of
            .iter()
            .flat_map(|holder| [&holder.user, &holder.subject]);
        let mut names = [&self.caller, &self.name, &self.subject, &self.seat]
            .into_iter()
            .chain(former);
        names.any(|name| name.eq_ignore_ascii_case(user))
    }

    /// `principal`, marked with what their provider had not told.
    pub fn with_unknown(principal: Principal, facts: &[String]) -> Principal {
        let cause = "their token did not tell, as the audit trail has it";
        let fix = "have the provider send the claim";
        facts
            .iter()
            .fold(principal, |principal, fact| match fact.as_str() {
                "groups" => principal.with_unknown_groups(cause, fix),
                "scopes" => principal.with_unknown_scopes(cause, fix),
                "client" => principal.with_unknown_client(cause, fix),
                _ => principal.with_unknown_login(cause, fix),
            })
    }

    /// One of its lists, or `None` if that was not recorded.
    pub fn list(member: Option<&RawValue>) -> Option<Vec<String>> {
        serde_json::from_str(member?.get()).ok()
    }
}

/// As lines have it, so that times compare as text.
pub fn written(time: Timestamp) -> String {
    format!("{time:.3}")
}
