//! Scopes that imply others, and what a scope may look like.

use std::collections::{BTreeMap, BTreeSet};

use super::error::ConfigError;

/// For each scope, all that it implies, directly or through others.
#[derive(Clone, Debug, Default)]
pub(crate) struct Implications(BTreeMap<String, BTreeSet<String>>);

impl Implications {
    pub fn add(&mut self, broad: String, narrow: String) {
        let mut gained = self.0.get(&narrow).cloned().unwrap_or_default();
        gained.insert(narrow);
        self.0.entry(broad.clone()).or_default();
        for (scope, implied) in &mut self.0 {
            if *scope == broad || implied.contains(&broad) {
                implied.extend(gained.iter().cloned());
            }
        }
    }

    pub fn implies(&self, held: &str, wanted: &str) -> bool {
        self.0.get(held).is_some_and(|implied| implied.contains(wanted))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// RFC 6749's `scope-token`, which is also what can stand inside a challenge's quotes.
pub(crate) fn is_scope(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\'))
}

pub(crate) fn check(setting: &'static str, scopes: &[String]) -> Result<(), ConfigError> {
    scopes.iter().find(|scope| !is_scope(scope)).map_or(Ok(()), |scope| {
        let fix = "give each scope as its own entry, without spaces or quotes";
        Err(ConfigError::new(setting, format!("{scope:?} is not a scope: {fix}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn implication_is_transitive_in_any_order_and_never_upward() {
        for pairs in [[("admin", "write"), ("write", "read")], [("write", "read"), ("admin", "write")]] {
            let mut table = Implications::default();
            for (broad, narrow) in pairs {
                table.add(broad.into(), narrow.into());
            }
            assert!(table.implies("admin", "read"));
            assert!(!table.implies("read", "write"));
            assert!(!table.implies("write", "admin"));
        }
    }
}
