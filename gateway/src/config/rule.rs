//! `[[route.rule]]` and `[[route.limit]]`.

use schemars::JsonSchema;
use serde::Deserialize;

use super::HumanDuration;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A deny rule wins over any allow rule.
    pub effect: Effect,
    /// What the audit trail and the metrics call it.
    pub name: Option<String>,
    /// Globs for the tools that it is about.
    pub tools: Option<Vec<String>>,
    /// Globs for prompts.
    pub prompts: Option<Vec<String>>,
    /// Globs for resources' URIs.
    pub resources: Option<Vec<String>>,
    /// Globs for methods.
    pub methods: Option<Vec<String>>,
    /// It is for any of these users.
    pub users: Option<Vec<String>>,
    /// It is for members of any of these groups.
    pub groups: Option<Vec<String>>,
    /// It is for callers from any of these sources.
    pub sources: Option<Vec<String>>,
    /// It is for tokens with all of these scopes.
    pub scopes: Option<Vec<String>>,
    /// A CEL condition over `args`, `caller` and `tool`.
    pub when: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Deny,
}

impl Rule {
    /// Whether it needs to know the groups of callers from `source`.
    pub fn asks_groups_of(&self, source: &str) -> bool {
        let applies = self
            .sources
            .as_ref()
            .is_none_or(|names| names.iter().any(|name| name.trim() == source));
        applies
            && (self.groups.is_some()
                || self
                    .when
                    .as_ref()
                    .is_some_and(|when| when.contains("groups")))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    /// Globs for the tools that count.
    pub tools: Option<Vec<String>>,
    /// How many calls.
    pub requests: u32,
    /// In what time.
    pub per: HumanDuration,
    /// Counts each tool by itself.
    #[serde(default)]
    pub per_tool: bool,
}
