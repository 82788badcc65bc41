//! Finds other spellings of a caller's names that a deny rule's condition could mean: an earlier
//! name, or another case.

use regex::{NoExpand, Regex, RegexBuilder};

use crate::identity::Identity;

/// A caller's names, as a condition reads them.
pub(super) struct CallerAlias {
    pub user: String,
    pub id: String,
    pub groups: Vec<String>,
}

/// The string literals of a condition, each with a pattern that finds it in any case.
#[derive(Debug, Default)]
pub(super) struct Literals(Vec<(Regex, String)>);

impl Literals {
    pub fn new(strings: &[String]) -> Self {
        let pattern = |text: &str| {
            RegexBuilder::new(&regex::escape(text))
                .case_insensitive(true)
                .build()
                .ok()
        };
        Self(
            strings
                .iter()
                .filter_map(|text| Some((pattern(text)?, text.clone())))
                .collect(),
        )
    }

    /// Returns each name that `caller` has had, respelled in the case that the condition uses. The
    /// present name is left out if respelling does not change it.
    pub fn spellings(&self, caller: &Identity) -> Vec<CallerAlias> {
        let groups: Vec<String> = caller
            .groups()
            .iter()
            .map(|group| self.respell(group))
            .collect();
        let spelling = |user: &str, id: &str| CallerAlias {
            user: self.respell(user),
            id: self.respell(id),
            groups: groups.clone(),
        };
        let mut spellings = Vec::new();
        let own = spelling(caller.name(), caller.user_id());
        if own.user != caller.name() || own.id != caller.user_id() || groups != caller.groups() {
            spellings.push(own);
        }
        for alias in caller.aliases() {
            spellings.push(spelling(alias, alias));
        }
        spellings
    }

    /// Replaces each part of `name` that matches a literal in any case with that literal.
    fn respell(&self, name: &str) -> String {
        let mut name = name.to_owned();
        for (pattern, literal) in &self.0 {
            name = pattern.replace_all(&name, NoExpand(literal)).into_owned();
        }
        name
    }
}
