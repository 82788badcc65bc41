//! A list of denied user names, which matches more loosely than a list of allowed ones.

use std::collections::BTreeSet;

use unicase::UniCase;

use super::Identity;
use super::names::mapped;

/// Names that are indexed in each form in which a denial matches them.
#[derive(Clone, Debug, Default)]
pub(crate) struct DenyList {
    /// The names after Unicode case folding.
    folded: BTreeSet<String>,
    /// The ids that a profile would map the names to.
    mapped: BTreeSet<String>,
}

impl DenyList {
    pub fn new(names: &[String]) -> Self {
        Self {
            folded: names.iter().map(|name| fold(name)).collect(),
            mapped: names.iter().map(|name| mapped(name)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.folded.is_empty()
    }

    /// Returns whether `caller` [may be named](Identity::may_be_named) by an entry.
    pub fn may_name(&self, caller: &Identity) -> bool {
        !self.is_empty()
            && (self.has(caller.name())
                || (caller.user_id() != caller.name() && self.has(caller.user_id()))
                || self.has_any(caller.aliases()))
    }

    /// Returns whether an entry [is among](super::names::is_among) the `known` names of an account.
    pub fn has_any(&self, known: &[String]) -> bool {
        known
            .iter()
            .any(|own| self.has(own) || self.mapped.contains(own))
    }

    fn has(&self, name: &str) -> bool {
        self.folded.contains(&fold(name))
    }
}

fn fold(name: &str) -> String {
    UniCase::new(name).to_folded_case()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::identity::names::is_among;
    use crate::identity::test_support::user;

    const NAME: &str = "[kK\u{212a}sſßéÉİi]{1,2}";

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn a_caller_is_denied_exactly_when_comparing_each_entry_denies_them(
            names in prop::collection::vec(NAME, 0..30),
            own in NAME,
            earlier in NAME,
        ) {
            let list = DenyList::new(&names);
            let known = [own.clone(), mapped(&earlier), mapped(&own).to_uppercase()];
            for known in known.chunks(1) {
                let expected = names.iter().any(|name| is_among(known, name));
                prop_assert_eq!(list.has_any(known), expected);
            }
            let caller = user(&own);
            let renamed = caller.pinned(own.clone(), Some(mapped(&own)), vec![mapped(&earlier)]);
            for caller in [caller, renamed] {
                let expected = names.iter().any(|name| caller.may_be_named(name));
                prop_assert_eq!(list.may_name(&caller), expected);
            }
        }
    }
}
