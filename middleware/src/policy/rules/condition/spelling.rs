//! The other ways in which a deny rule's condition could mean its caller: by an earlier name, or in another case.

use regex::{NoExpand, Regex, RegexBuilder};

use crate::identity::Identity;

/// A caller's names, as a condition reads them.
pub(super) struct CallerAlias {
    pub user: String,
    pub id: String,
    pub groups: Vec<String>,
}

/// The strings of a condition, each with the pattern that finds it in any case.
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

    /// Each name that `caller` has had, in the condition's own case. None, if that changes nothing.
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
        let own = Some(spelling(caller.name(), caller.user_id())).filter(|own| {
            own.user != caller.name() || own.id != caller.user_id() || groups != caller.groups()
        });
        own.into_iter()
            .chain(caller.aliases().iter().map(|alias| spelling(alias, alias)))
            .collect()
    }

    fn respell(&self, name: &str) -> String {
        let respell = |name: String, (pattern, literal): &(Regex, String)| {
            pattern.replace_all(&name, NoExpand(literal)).into_owned()
        };
        self.0.iter().fold(name.to_owned(), respell)
    }
}
