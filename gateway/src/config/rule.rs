//! The keys of `[[route.rule]]` and `[[route.limit]]`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::HumanDuration;
use super::route::RulesMode;

/// A rule that allows or denies calls, or holds them for approval.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A deny rule wins over any allow rule.
    pub effect: Effect,
    /// For an approve rule: who may allow the call.
    pub approvers: Option<Approvers>,
    /// With "report", this deny or approve rule only records what it would do.
    #[serde(default)]
    pub mode: RulesMode,
    /// The rule's name in the audit trail and the metrics.
    pub name: Option<String>,
    /// Globs for the tools that the rule matches.
    pub tools: Option<Vec<String>>,
    /// Globs for prompts.
    pub prompts: Option<Vec<String>>,
    /// Globs for resources' URIs.
    pub resources: Option<Vec<String>>,
    /// Globs for methods.
    pub methods: Option<Vec<String>>,
    /// The rule applies to any of these users.
    pub users: Option<Vec<String>>,
    /// The rule applies to members of any of these groups.
    pub groups: Option<Vec<String>>,
    /// The rule applies to callers from any of these sources.
    pub sources: Option<Vec<String>>,
    /// The rule applies to tokens with all of these scopes.
    pub scopes: Option<Vec<String>>,
    /// A CEL condition over `args`, `caller` and `tool`.
    pub when: Option<String>,
}

/// What a rule does to the calls that it matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Deny,
    Approve,
}

/// Who may allow a call that an approve rule holds.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = r#"`approvers` is "self", or a table such as { groups = ["leads"], users = ["ada"] }"#
)]
pub enum Approvers {
    Own(OwnPerson),
    Named(NamedApprovers),
}

/// The caller, or a seat's owner.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
pub enum OwnPerson {
    #[serde(rename = "self")]
    Person,
}

/// Approvers by name. The caller and a seat's owner never count as one.
#[derive(Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NamedApprovers {
    /// Any of these users may approve.
    pub users: Vec<String>,
    /// Members of any of these groups may approve.
    pub groups: Vec<String>,
}

impl Rule {
    /// Whether the rule needs to know the groups of callers or approvers from `source`.
    pub fn asks_groups_of(&self, source: &str) -> bool {
        if let Some(Approvers::Named(named)) = &self.approvers
            && !named.groups.is_empty()
        {
            return true;
        }
        if let Some(names) = &self.sources
            && !names.iter().any(|name| name.trim() == source)
        {
            return false;
        }
        let condition = self.when.as_deref().unwrap_or_default();
        self.groups.is_some() || condition.contains("groups")
    }
}

/// A limit on each caller's rate of calls.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    /// Globs for the tools that count.
    pub tools: Option<Vec<String>>,
    /// How many calls are allowed in each period.
    pub requests: u32,
    /// The length of the period.
    pub per: HumanDuration,
    /// Counts each tool by itself.
    #[serde(default)]
    pub per_tool: bool,
}
