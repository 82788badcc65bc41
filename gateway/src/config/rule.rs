//! `[[route.rule]]` and `[[route.limit]]`.

use serde::Deserialize;

use super::HumanDuration;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub effect: Effect,
    pub name: Option<String>,
    pub tools: Option<Vec<String>>,
    pub prompts: Option<Vec<String>>,
    pub resources: Option<Vec<String>>,
    pub methods: Option<Vec<String>>,
    pub users: Option<Vec<String>>,
    pub groups: Option<Vec<String>>,
    pub sources: Option<Vec<String>>,
    pub scopes: Option<Vec<String>>,
    pub when: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Effect {
    Allow,
    Deny,
}

impl Rule {
    /// Whether it needs to know the groups of callers from `source`.
    pub fn asks_groups_of(&self, source: &str) -> bool {
        let applies =
            self.sources.as_ref().is_none_or(|names| names.iter().any(|name| name.trim() == source));
        applies && (self.groups.is_some() || self.when.as_ref().is_some_and(|when| when.contains("groups")))
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    pub tools: Option<Vec<String>>,
    pub requests: u32,
    pub per: HumanDuration,
    #[serde(default)]
    pub per_tool: bool,
}
