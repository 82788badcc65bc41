//! A list of user names from the configuration, which may name a whole company.

use std::cmp::Ordering;

use super::principal::Principal;

/// Names that are sorted without regard to ASCII case, so that finding one takes a binary search.
#[derive(Clone, Debug, Default)]
pub(crate) struct NameList(Vec<String>);

impl NameList {
    /// Adds `names` to the list.
    pub fn extend(&mut self, names: impl IntoIterator<Item = String>) {
        self.0.extend(names);
        self.0.sort_by(|one, other| compare(one, other));
    }

    pub fn as_slice(&self) -> &[String] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether `name` is listed. Case is compared as the provider of `caller` does.
    pub fn has(&self, name: &str, caller: &Principal) -> bool {
        let first = self.0.partition_point(|entry| compare(entry, name).is_lt());
        self.0[first..]
            .iter()
            .take_while(|entry| entry.eq_ignore_ascii_case(name))
            .any(|entry| caller.same_name(entry, name))
    }
}

fn compare(one: &str, other: &str) -> Ordering {
    let one = one.bytes().map(|byte| byte.to_ascii_lowercase());
    one.cmp(other.bytes().map(|byte| byte.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn a_name_is_found_exactly_when_comparing_each_entry_finds_it(
            names in prop::collection::vec("[aAbB_é]{0,3}", 0..40),
            name in "[aAbB_éÉ]{0,3}",
            ignores_case: bool,
        ) {
            let mut caller = Principal::new("urn:test", "1", "a");
            if ignores_case {
                caller = caller.ignoring_case();
            }
            let mut list = NameList::default();
            for part in names.chunks(7) {
                list.extend(part.iter().cloned());
            }
            let expected = names.iter().any(|entry| caller.same_name(entry, &name));
            prop_assert_eq!(list.has(&name, &caller), expected);
        }
    }
}
